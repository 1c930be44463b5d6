"""The fallback: a backend in plain PyTorch, where `auto` lands inside the op when no kernel can run.

It takes one topic at a time, so it never holds a topics x tokens x attention tensor. Autograd is off inside an op,
so the backward is written out; it follows the derivation in docs/kernels.md step by step.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tae_fast import reference
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.tokens import Tokens


def check(device: torch.device) -> None:
    """Plain PyTorch runs on every device."""


def _precise(terms: Tensor) -> Tensor:
    """The terms in float64, for a sum that cancels or that torch adds up one by one. MPS has no float64."""
    return terms if terms.is_mps else terms.double()


class _Batch:
    """The tokens' states in the accumulation dtype, with zeros at padding, and the sums over them."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.documents = tokens, tokens.document_of_each()
        self.rows = tokens.values_with_unused_zeroed().to(accumulation_dtype(tokens.values.dtype))
        self.states = self.rows if tokens.index is None else self.rows[tokens.index]
        lengths = torch.bincount(self.documents, minlength=tokens.documents)
        self.lengths: list[int] = lengths.tolist()

    def by_document(self, by_token: Tensor) -> tuple[Tensor, ...]:
        return by_token.split(self.lengths)

    def zero_padding(self, by_token: Tensor) -> Tensor:
        return by_token if self.tokens.real is None else by_token.masked_fill(~self.tokens.real[:, None], 0)

    def sum_by_row(self, by_token: Tensor) -> Tensor:
        if self.tokens.index is None:
            return self.zero_padding(by_token)
        order, starts = self.tokens.uses()
        return torch.segment_reduce(_precise(by_token[order]), "sum", offsets=starts).to(by_token.dtype)

    def attend(self, scores: Tensor, score_bias: Tensor | None) -> Tensor:
        """From each row's scores, [R, N], each token's attention, [T, N]."""
        scores = scores if self.tokens.index is None else scores[self.tokens.index]
        scores = scores if score_bias is None else scores + score_bias[:, None]
        if self.tokens.real is not None:
            scores = scores.masked_fill(~self.tokens.real[:, None], -torch.inf)
        return torch.cat([part.T.softmax(1).T for part in self.by_document(scores)]).masked_fill(
            scores == -torch.inf, 0
        )

    def pool(self, attention: Tensor) -> Tensor:
        """The topic vectors, [B, N, D]."""
        pairs = zip(self.by_document(attention), self.by_document(self.states), strict=True)
        return torch.stack([part.T @ states for part, states in pairs])

    def pool_backward(self, attention: Tensor, grad_vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the attention and of the rows."""
        parts = list(zip(self.by_document(attention), self.by_document(self.states), grad_vectors, strict=True))
        grad_attention = torch.cat([states @ gradient.T for _, states, gradient in parts])
        return grad_attention, self.sum_by_row(torch.cat([part @ gradient for part, _, gradient in parts]))


def _widened(inputs: Inputs) -> list[Tensor]:
    weights = inputs.best_queries, inputs.key_weight, inputs.score_weight, inputs.gate_down, inputs.gate_up
    return [weight.to(accumulation_dtype(weight.dtype)) for weight in weights]


def _tanh(rows: Tensor, queries: Tensor, key_weight: Tensor) -> Iterator[tuple[int, int | slice, Tensor, Tensor]]:
    """Yields for each topic its number, its index into the weights, its keys, and tanh(query + keys)."""
    per_topic = key_weight.dim() == 3
    for topic, query in enumerate(queries):
        own = topic if per_topic else slice(None)
        if per_topic or topic == 0:
            keys = rows @ key_weight[own].T
        yield topic, own, keys, (keys + query).tanh_()


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    inputs.tokens.check()
    batch, values = _Batch(inputs.tokens), inputs.tokens.values
    queries, key_weight, score_weight, gate_down, gate_up = _widened(inputs)
    scores, kept = queries.new_empty(len(values), len(queries)), values.new_empty(inputs.kept_shape(training))
    for topic, own, keys, tanh in _tanh(batch.rows, queries, key_weight):
        scores[:, topic] = tanh @ score_weight[own]
        if topic == 0 and len(kept):
            kept.copy_(keys)
    attention = batch.attend(scores, inputs.score_bias)
    vectors = batch.pool(attention)
    averaged_axis = 1 if inputs.feature_gate else 2
    summary = vectors.mean(averaged_axis)
    if inputs.with_vectors:
        output = vectors
    else:
        output = (reference.compute_gate(summary, gate_down, gate_up).unsqueeze(averaged_axis) * vectors).sum(1)
    return output.to(values.dtype), Saved(attention, summary, kept)


def _gate_backward(inputs: Inputs, batch: _Batch, saved: Saved, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    """Equations (4) to (7) in reverse: the gradients of the topic vectors, of `gate_down` and of `gate_up`."""
    summary, (*_, gate_down, gate_up) = saved.summary, _widened(inputs)
    grad_output = upstream.output.to(summary.dtype)[:, None, :]
    averaged_axis = 1 if inputs.feature_gate else 2
    vectors = batch.pool(saved.attention)  # [B, N, D]
    bottleneck = torch.relu(summary @ gate_down.T)
    gate = torch.sigmoid(bottleneck @ gate_up.T)
    grad_logits = (grad_output * vectors).sum(averaged_axis) * gate * (1 - gate)
    grad_bottleneck = (grad_logits @ gate_up).masked_fill(bottleneck <= 0, 0)
    grad_summary = grad_bottleneck @ gate_down + (0 if upstream.summary is None else upstream.summary)
    grad_vectors = (
        gate.unsqueeze(averaged_axis) * grad_output
        + grad_summary.unsqueeze(averaged_axis) / vectors.shape[averaged_axis]
    )
    return grad_vectors.expand_as(vectors), grad_bottleneck.T @ summary, grad_logits.T @ bottleneck


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    batch, attention = _Batch(inputs.tokens), saved.attention
    queries, key_weight, score_weight, gate_down, gate_up = _widened(inputs)
    if inputs.with_vectors:  # The gate has no part in the topic vectors.
        grad_vectors = upstream.output.to(attention.dtype)
        grad_gate_down, grad_gate_up = torch.zeros_like(gate_down), torch.zeros_like(gate_up)
    else:
        grad_vectors, grad_gate_down, grad_gate_up = _gate_backward(inputs, batch, saved, upstream)
    grad_gate = grad_gate_down, grad_gate_up
    if not needs.softmax:
        return Gradients(None, None, None, None, *grad_gate)

    grad_attention, grad_values = batch.pool_backward(attention, grad_vectors)
    if upstream.attention is not None:
        grad_attention += upstream.attention.masked_fill(attention == 0, 0)
    # This is the softmax's backward. Dividing by the attention's sum, which is 1 or 0, undoes its rounding.
    pairs = zip(batch.by_document(_precise(attention)), batch.by_document(grad_attention), strict=True)
    expected = torch.stack([(part * gradient).sum(0) / part.sum(0).clamp(min=0.5) for part, gradient in pairs])
    by_token = batch.zero_padding(attention * (grad_attention - expected[batch.documents]).to(attention.dtype))
    grad_scores, grad_score_bias = batch.sum_by_row(by_token), by_token.sum(1) if needs.score_bias else None
    if not needs.scoring:
        return Gradients(None, None, None, None, *grad_gate, grad_score_bias)

    grad_queries, grad_key_weight, grad_score_weight = map(torch.zeros_like, (queries, key_weight, score_weight))
    for topic, own, _, tanh in _tanh(batch.rows, queries, key_weight):
        grad_score_weight[own] += grad_scores[:, topic] @ tanh
        grad_sum = (1 - tanh * tanh) * grad_scores[:, topic, None] * score_weight[own]
        grad_queries[topic] = grad_sum.sum(0)
        if inputs.per_topic or topic == 0:
            grad_keys = torch.zeros_like(grad_sum)
        grad_keys += grad_sum
        if inputs.per_topic or topic == len(queries) - 1:
            if needs.key_weight:
                grad_key_weight[own] = grad_keys.T @ batch.rows
            if needs.values:
                grad_values.addmm_(grad_keys, key_weight[own])
    # An unused row's gradient must be exactly 0, even where a weight is NaN.
    grad_values = inputs.tokens._replace(values=grad_values).values_with_unused_zeroed()
    return Gradients(grad_values, grad_queries, grad_key_weight, grad_score_weight, *grad_gate, grad_score_bias)
