"""TAE in plain PyTorch, as fast as we can write it. Each form is a function of a TAE's weights and its input.

Unlike the reference they spend nothing on NaN in padding or on empty documents.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, linear

from tae_fast import TAE, reference

Form = Callable[..., Tensor]


def _queries(layer: TAE) -> Tensor:
    return reference.project_topics(layer.topics, layer.query_weight, layer.query_bias)


def _pool(layer: TAE, scores: Tensor, hidden: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        scores = scores.masked_fill(~mask[:, None, :], -torch.inf)
    contexts = scores.softmax(-1) @ hidden  # [B, N, D]
    squeezed = 1 if layer.gate == "feature" else 2
    gate = reference.compute_gate(contexts.mean(squeezed), layer.gate_down, layer.gate_up)
    return (gate.unsqueeze(squeezed) * contexts).sum(1)


def broadcast(layer: TAE, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
    """All topics at once, through a [B, N, L, A] tensor."""
    return _pool(layer, reference.score(hidden, _queries(layer), layer.key_weight, layer.score_weight), hidden, mask)


def loop(layer: TAE, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
    """One topic at a time. Shared keys are projected once, and a topic's own take its query as their bias."""
    if layer.per_topic:
        topics = zip(_queries(layer), layer.key_weight, layer.score_weight, strict=True)
        scores = [linear(hidden, key_weight, query).tanh() @ weight for query, key_weight, weight in topics]
        return _pool(layer, torch.stack(scores, 1), hidden, mask)
    return _pool(layer, _looped_scores(layer, hidden, 1), hidden, mask)


def reduction(layer: TAE, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
    """The score as a product and a sum, which `torch.compile` fuses with the tanh into one loop."""
    keys = linear(hidden, layer.key_weight.flatten(0, -2)).unflatten(2, (-1, layer.attention_dim))
    scores = (torch.tanh(keys + _queries(layer)) * layer.score_weight).sum(3)  # [B, L, N]
    return _pool(layer, scores.mT, hidden, mask)


def _sigmoid_scores(layer: TAE, states: Tensor) -> Tensor:
    """[..., D] to [..., N], through tanh(x) = 2 sigmoid(2x) - 1, whose constant the softmax drops."""
    keys = linear(states, 2 * layer.key_weight).unsqueeze(-2)
    return (torch.sigmoid(keys + 2 * _queries(layer)) * (2 * layer.score_weight)).sum(-1)


def sigmoid_reduction(layer: TAE, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
    """`reduction` for shared weights. `torch.compile`'s CPU sigmoid takes half the time of its tanh."""
    return _pool(layer, _sigmoid_scores(layer, hidden).mT, hidden, mask)


def _looped_scores(layer: TAE, states: Tensor, topic_axis: int) -> Tensor:
    keys = linear(states, layer.key_weight)
    return torch.stack([(keys + query).tanh_() @ layer.score_weight for query in _queries(layer)], topic_axis)


def _by_row(layer: TAE, scores: Tensor, rows: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    """Pools packed tokens from their rows' scores, under the topic gate. Nothing of size tokens x D is built."""

    def total(table: Tensor, shares: Tensor | None = None) -> Tensor:
        return embedding_bag(index, table, offsets, mode="sum", per_sample_weights=shares, include_last_offset=True)

    powers = (scores - scores.detach().amax(0)).exp()
    masses = total(powers)
    gate = reference.compute_gate(total(powers * rows.mean(1, keepdim=True)) / masses, layer.gate_down, layer.gate_up)
    documents = torch.repeat_interleave(offsets.diff(), output_size=len(index))
    return total(rows, (embedding(index, powers) * embedding(documents, gate / masses)).sum(1))


def each_word_once(layer: TAE, rows: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    return _by_row(layer, _looped_scores(layer, rows, 1), rows, offsets, index)


def each_word_once_compiled(layer: TAE, rows: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    return _by_row(layer, compiled(_sigmoid_scores)(layer, rows), rows, offsets, index)


def each_token_compiled(layer: TAE, rows: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    return each_word_once_compiled(layer, embedding(index, rows), offsets, torch.arange(len(index)).to(index))


def padded_topic_vectors(layer: TAE, rows: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
    """Each word is scored once, by compiled code, and the documents are padded for one batched product."""
    lengths = offsets.diff()
    real = torch.arange(int(lengths.max()), device=rows.device) < lengths[:, None]
    words = index.new_zeros(real.shape).masked_scatter(real, index)
    scores = embedding(words, compiled(_sigmoid_scores)(layer, rows)).masked_fill(~real[:, :, None], -torch.inf)
    return scores.softmax(1).mT @ embedding(words, rows)


@cache
def compiled(form: Form) -> Form:
    """For static shapes, which give the fastest code. Past the limit of recompilations it raises."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(form, dynamic=False, fullgraph=True)


def projection(layer: TAE, hidden: Tensor, **layout: Tensor) -> Tensor:
    """The key projection alone."""
    return linear(hidden, layer.key_weight.flatten(0, -2))
