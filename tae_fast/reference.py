"""The paper's equations in plain PyTorch. Every backend is tested against this file.

B documents, L tokens, D features, N topics, attention size A. Weights with a leading N are per topic.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.tokens import Tokens


class Encoding(NamedTuple):
    output: Tensor  # [B, D]: x
    attention: Tensor  # [B, L, N] for padded input, and [T, N] for T packed tokens: alpha
    summary: Tensor  # [B, D] or [B, N]: z
    topic_vectors: Tensor  # [B, N, D]: c


def project_topics(topics: Tensor, query_weight: Tensor, query_bias: Tensor | None) -> Tensor:
    """W2 t_i of equation (2): the queries, [N, A]."""
    if query_weight.dim() == 2:
        return linear(topics, query_weight, query_bias)
    if topics.is_cuda:  # there torch takes the gradient of a `bmm` like this with Triton, which may be broken
        queries = (topics[:, None, :] * query_weight).sum(2).to(topics.dtype)
    else:
        queries = (topics[:, None, :] @ query_weight.mT).squeeze(1)
    return queries if query_bias is None else queries + query_bias


def score(hidden: Tensor, queries: Tensor, key_weight: Tensor, score_weight: Tensor) -> Tensor:
    """Equation (2), e_ij = w1 . tanh(W2 t_i + W3 h_j): [B, N, L], by way of a [B, N, L, A] tensor."""
    if key_weight.dim() == 2:
        keys = linear(hidden, key_weight)[:, None]  # [B, 1, L, A]
        return torch.tanh(queries[:, None, :] + keys) @ score_weight
    keys = torch.einsum("bld,nad->bnla", hidden, key_weight)
    return torch.einsum("bnla,na->bnl", torch.tanh(queries[:, None, :] + keys), score_weight)


def attend(scores: Tensor, real: Tensor | None, score_bias: Tensor | None = None) -> Tensor:
    """Equation (1), a softmax over the real tokens: [B, N, L]. A document with none gets zeros."""
    if score_bias is not None:  # [B, L]
        present = score_bias != -torch.inf
        return attend(scores + score_bias[:, None, :], present if real is None else real & present).to(scores.dtype)
    if real is None:
        return torch.softmax(scores, dim=-1)
    padding = ~real[:, None, :]
    padding_beside_real = padding & real.any(-1)[:, None, None]
    scores = scores.masked_fill(padding, 0).masked_fill(padding_beside_real, -torch.inf)
    return torch.softmax(scores, dim=-1).masked_fill(padding, 0)


def excite(summary: Tensor, gate_down: Tensor, gate_up: Tensor) -> Tensor:
    """Equation (5), s = sigmoid(W4 relu(W5 z))."""
    return torch.sigmoid(linear(torch.relu(linear(summary, gate_down)), gate_up))


def encode(inputs: Inputs) -> Encoding:
    """Equations (1) to (7)."""
    tokens, scoring = inputs.tokens, (inputs.queries, inputs.key_weight, inputs.score_weight)
    values = tokens.without_junk()
    if tokens.offsets is None:
        hidden = values.view(tokens.documents, tokens.max_length, values.shape[1])  # type: ignore[arg-type]
        real = None if tokens.real is None else tokens.real.view(hidden.shape[:2])
        score_bias = None if inputs.score_bias is None else inputs.score_bias.view(hidden.shape[:2])
        attention = attend(score(hidden, *scoring), real, score_bias).mT  # (2) and (1)
        topic_vectors = attention.mT @ hidden  # (3)
    else:
        attention = attend_packed(score(values[None], *scoring)[0].T, tokens, inputs.score_bias)
        states = values if tokens.index is None else values[tokens.index]
        documents = tokens.document_of_each()
        # One topic at a time: all at once would take a tensor of [T, N, D].
        each = [sum_by_document(alpha[:, None] * states, documents, tokens.documents) for alpha in attention.unbind(1)]
        topic_vectors = torch.stack(each, 1).to(values.dtype)
    squeezed = 1 if inputs.feature_gate else 2
    summary = topic_vectors.mean(squeezed)  # (4)
    gate = excite(summary, inputs.gate_down, inputs.gate_up)  # (5)
    gated = gate.unsqueeze(squeezed) * topic_vectors  # (6)
    return Encoding(gated.sum(1), attention, summary, topic_vectors)  # (7)


def sum_by_document(terms: Tensor, documents: Tensor, count: int) -> Tensor:
    """[T, X] to [B, X], given each token's document."""
    return terms.new_zeros(count, terms.shape[1]).scatter_add(0, documents[:, None].expand_as(terms), terms)


def attend_packed(scores: Tensor, tokens: Tokens, score_bias: Tensor | None = None) -> Tensor:
    """Equation (1) where documents have no common length: the rows' scores, [R, N], to [T, N], in float32 or wider."""
    scores = scores.to(accumulation_dtype(scores.dtype))
    scores = scores if tokens.index is None else scores[tokens.index]
    scores = scores if score_bias is None else scores + score_bias[:, None]
    documents = tokens.document_of_each()
    peaks = scores.new_full((tokens.documents, scores.shape[1]), torch.finfo(scores.dtype).min)
    peaks = peaks.scatter_reduce(0, documents[:, None].expand_as(scores), scores.detach(), "amax")
    powers = (scores - peaks[documents]).exp()
    masses = sum_by_document(powers, documents, tokens.documents)
    return powers / masses.masked_fill(masses == 0, 1)[documents]
