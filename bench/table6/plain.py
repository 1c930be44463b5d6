"""TAE in plain PyTorch for every layout that the classifiers use, with each saving that needs no kernel of ours.

It scores no padding, scores each row of indexed input once, and never builds the topic vectors.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, linear

from tae_fast import TAE, reference

Scoring = Callable[[TAE, Tensor, Tensor], Tensor]  # a layer, its queries and rows, [R, D], to scores, [R, N]


def loop(layer: TAE, queries: Tensor, rows: Tensor) -> Tensor:
    if layer.per_topic:
        topics = zip(queries, layer.key_weight, layer.score_weight, strict=True)
        return torch.stack([linear(rows, keys, query).tanh_() @ weight for query, keys, weight in topics], 1)
    keys = linear(rows, layer.key_weight)
    return torch.stack([(keys + query).tanh_() @ layer.score_weight for query in queries], 1)


def broadcast(layer: TAE, queries: Tensor, rows: Tensor) -> Tensor:
    return reference.score(rows[None], queries, layer.key_weight, layer.score_weight)[0].T


@cache
def _compiled_sums() -> Callable[..., Tensor]:
    def sums(keys: Tensor, queries: Tensor, weight: Tensor) -> Tensor:
        return (torch.sigmoid(keys[:, None] + queries) * weight).sum(2)

    # The loop over the rows is then parallel, however few of them the first call has.
    return torch.compile(sums, fullgraph=True, options={"cpp.dynamic_threads": True})


def compiled(layer: TAE, queries: Tensor, rows: Tensor) -> Tensor:
    """For shared weights, through tanh(x) = 2 sigmoid(2x) - 1, whose constant the softmax drops."""
    keys = linear(rows, 2 * layer.key_weight)
    torch._dynamo.maybe_mark_dynamic(keys, 0)  # so that one compilation serves every model and batch
    return _compiled_sums()(keys, 2 * queries, 2 * layer.score_weight)


def scorings(per_topic: bool, device: torch.device) -> list[Scoring]:
    """The ways of scoring that may be the fastest. On a CPU the others lose clearly: see docs/benchmarks.md."""
    return [loop] + [compiled] * (not per_topic) + [broadcast] * (device.type == "cuda")


class Plain(nn.Module):
    """Takes a TAE's place and weights. No document may be empty."""

    def __init__(self, layer: TAE, scoring: Scoring) -> None:
        super().__init__()
        self.layer, self.scoring = layer, scoring

    def forward(
        self,
        hidden: Tensor,
        mask: Tensor | None = None,
        offsets: Tensor | None = None,
        index: Tensor | None = None,
        max_length: int = 0,
    ) -> Tensor:
        layer = self.layer
        if mask is None:
            mask = torch.arange(max_length, device=hidden.device) < offsets.diff()[:, None]
        places = mask.flatten().cumsum(0).view_as(mask) - 1  # [B, L]: each place's row; padding repeats the last token
        if offsets is None:
            hidden = hidden.contiguous()  # or every topic would copy a convolution's output
            rows = hidden.flatten(0, 1)
            rows = rows if mask.all() else rows.index_select(0, mask.flatten().nonzero()[:, 0])
        else:
            rows, places = hidden, places if index is None else index[places]

        def pool(share: Tensor) -> Tensor:
            if offsets is None:
                return (share[:, None] @ hidden)[:, 0]
            if index is None and mask.all():
                return (share[:, None] @ rows.view(*mask.shape, -1))[:, 0]
            tokens = places[mask], rows, offsets[:-1]
            return embedding_bag(*tokens, mode="sum", per_sample_weights=share[mask].to(rows.dtype))

        queries = reference.project_topics(layer.topics, layer.query_weight, layer.query_bias)
        scores = embedding(places, self.scoring(layer, queries, rows))
        weights = scores.mT.masked_fill(~mask[:, None], -torch.inf).softmax(2)  # [B, N, L]
        if layer.gate == "feature":
            pooled = pool(weights.sum(1))
            return pooled * reference.compute_gate(pooled / layer.num_topics, layer.gate_down, layer.gate_up)
        summary = (weights @ embedding(places, rows.mean(1, keepdim=True)))[:, :, 0]
        return pool((reference.compute_gate(summary, layer.gate_down, layer.gate_up)[:, None] @ weights)[:, 0])
