"""The paper's equations in plain PyTorch. Every backend is tested against this file.

B documents, L tokens, D features, N topics, attention size A. Weights with a leading N are per topic. The numbers
in parentheses are those of the paper's equations, and a comment after a shape gives the paper's symbol.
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
    if topics.is_cuda:  # On CUDA, torch differentiates the `bmm` below with Triton, which may not work here.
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
    # A document without a real token keeps finite scores, because a softmax of minus infinities alone is NaN.
    padding = ~real[:, None, :]
    padding_beside_real = padding & real.any(-1)[:, None, None]
    scores = scores.masked_fill(padding, 0).masked_fill(padding_beside_real, -torch.inf)
    return torch.softmax(scores, dim=-1).masked_fill(padding, 0)


def compute_gate(summary: Tensor, gate_down: Tensor, gate_up: Tensor) -> Tensor:
    """Equation (5), s = sigmoid(W4 relu(W5 z))."""
    return torch.sigmoid(linear(torch.relu(linear(summary, gate_down)), gate_up))


def encode(inputs: Inputs) -> Encoding:
    """Equations (1) to (7)."""
    tokens, scoring = inputs.tokens, (inputs.queries, inputs.key_weight, inputs.score_weight)
    values = tokens.values_with_unused_zeroed()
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
        # The topics are pooled one at a time, since all at once would take a tensor of [T, N, D].
        each = [sum_by_document(alpha[:, None] * states, documents, tokens.documents) for alpha in attention.unbind(1)]
        topic_vectors = torch.stack(each, 1).to(values.dtype)
    averaged_axis = 1 if inputs.feature_gate else 2
    summary = topic_vectors.mean(averaged_axis)  # (4)
    gate = compute_gate(summary, inputs.gate_down, inputs.gate_up)  # (5)
    gated = gate.unsqueeze(averaged_axis) * topic_vectors  # (6)
    return Encoding(gated.sum(1), attention, summary, topic_vectors)  # (7)


def sum_by_document(terms: Tensor, documents: Tensor, count: int) -> Tensor:
    """Sums `terms`, [T, X], into [count, X]. `documents`, [T], has each token's document."""
    return terms.new_zeros(count, terms.shape[1]).scatter_add(0, documents[:, None].expand_as(terms), terms)


def attend_packed(scores: Tensor, tokens: Tokens, score_bias: Tensor | None = None) -> Tensor:
    """Equation (1) for packed input: from each row's scores, [R, N], each token's attention, [T, N].

    The result is in float32 or wider.
    """
    scores = scores.to(accumulation_dtype(scores.dtype))
    scores = scores if tokens.index is None else scores[tokens.index]
    scores = scores if score_bias is None else scores + score_bias[:, None]
    documents = tokens.document_of_each()
    max_scores = scores.new_full((tokens.documents, scores.shape[1]), torch.finfo(scores.dtype).min)
    max_scores = max_scores.scatter_reduce(0, documents[:, None].expand_as(scores), scores.detach(), "amax")
    exponentials = (scores - max_scores[documents]).exp()
    sum_exp = sum_by_document(exponentials, documents, tokens.documents)
    return exponentials / sum_exp.masked_fill(sum_exp == 0, 1)[documents]
