"""From the gradients of the results to that of the scores, through the gate, the weighted sum and the softmax.

docs/kernels.md derives it. The scores' gradient needs what each topic expects of three things: a token's alignment,
its mean, and the gradient that came back to its attention. Those are sums over the whole document, hence two kernels.
Each has a program for every part of a document.

A topic's de must sum to 0, or what is left over is multiplied by a tanh common to all tokens. So expectations are
summed in float64, divided by the sum of the rounded attention, and subtracted without being rounded first.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.gate import excite_backward
from tae_fast.kernels.layout import divide, locate, real_tokens, rows_of
from tae_fast.kernels.primitives import holding, kernel, load_rows, load_wide, steps, sum_parts


@triton.jit
def _upstream(
    grad_attention_ptr: tl.tensor, attention: tl.tensor, tokens: tl.tensor, real: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The gradient that came back to the attention, [BR, PN], but 0 where that is 0: an entropy's is infinite there."""
    return tl.where(attention != 0, load_rows(grad_attention_ptr, tokens, real, plan.topics, plan.padded_topics), 0)


@kernel
def alignment_kernel(
    attention_ptr: tl.tensor,  # [T, N]
    real_ptr: tl.tensor,  # [T] or None
    offsets_ptr: tl.tensor,  # [B + 1] or None
    gate_down_ptr: tl.tensor,  # [G, C]
    gate_up_ptr: tl.tensor,  # [C, G]
    summary_ptr: tl.tensor,  # [B, C]
    grad_attention_ptr: tl.tensor,  # [T, N] or None
    grad_summary_ptr: tl.tensor,  # [B, C] or None
    alignments_ptr: tl.tensor,  # [T, 2] out: p and m
    partials_ptr: tl.tensor,  # [slots, 4, N] out, float64: a part's sums of alpha times 1, p, m and `grad_attention`
    factors_ptr: tl.tensor,  # [B, C + 2G] out, for the feature gate: see `excite_backward`
    values_ptr: tl.tensor,  # [R, D]
    index_ptr: tl.tensor,  # [T] or None
    grad_output_ptr: tl.tensor,  # [B, D]
    directions_ptr: tl.tensor,  # [B, D] out
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    document, start, length, part = locate(offsets_ptr, slot, documents, total, plan.span)
    parts, first, last = divide(length, part, plan.span, plan)
    if part >= parts:
        return
    features, topics = tl.arange(0, plan.padded_width), tl.arange(0, plan.padded_topics)
    places, live = document * plan.width + features, features < plan.width
    direction = load_wide(grad_output_ptr + places, live)  # [PD]
    if plan.feature_gate:
        summary = load_wide(summary_ptr + places, live)
        factors_ptr += document * (plan.gated + 2 * plan.gate_dim)
        gate, grad_summary = excite_backward(
            summary, direction * summary * plan.topics, gate_down_ptr, gate_up_ptr, factors_ptr, part == 0, plan
        )
        if grad_summary_ptr is not None:
            grad_summary += load_wide(grad_summary_ptr + places, live)
        direction = direction * gate + grad_summary / plan.topics
    if part == 0:
        tl.store(directions_ptr + places, direction, live)

    mass = tl.full([plan.alignment_rows, plan.padded_topics], 0, tl.float64)
    of_alignments, of_means, of_upstream = mass, mass, mass
    within = tl.arange(0, plan.alignment_rows)
    for position in steps(first, last, plan.alignment_rows):
        tokens = start + position + within
        rows, real = rows_of(real_ptr, index_ptr, tokens, within < last - position, row_count)
        values = load_rows(values_ptr, rows, real, plan.width, plan.padded_width)  # [BR, PD]
        attention = load_rows(attention_ptr, tokens, real, plan.topics, plan.padded_topics).to(tl.float64)  # [BR, PN]
        # A plain product could be fused into the sum across threads, each of which would then hold other last bits.
        # The alignment that is stored must be the very one that is expected.
        alignments = tl.sum(tl.fma(values, direction[None, :], tl.full(values.shape, 0, values.dtype)), 1)  # [BR]
        tl.store(alignments_ptr + 2 * tokens, alignments, real)
        mass += attention
        of_alignments += attention * alignments[:, None]
        if not plan.feature_gate:
            means = tl.sum(values, 1) / plan.width
            tl.store(alignments_ptr + 2 * tokens + 1, means, real)
            of_means += attention * means[:, None]
        if grad_attention_ptr is not None:
            of_upstream += attention * _upstream(grad_attention_ptr, attention, tokens, real, plan)
    partial_ptrs = holding(partials_ptr, tl.float64) + slot.to(tl.int64) * 4 * plan.topics + topics
    tl.store(partial_ptrs, tl.sum(mass, 0), topics < plan.topics)
    tl.store(partial_ptrs + plan.topics, tl.sum(of_alignments, 0), topics < plan.topics)
    if not plan.feature_gate:
        tl.store(partial_ptrs + 2 * plan.topics, tl.sum(of_means, 0), topics < plan.topics)
    if grad_attention_ptr is not None:
        tl.store(partial_ptrs + 3 * plan.topics, tl.sum(of_upstream, 0), topics < plan.topics)


@triton.jit
def _expected(
    partials_ptr: tl.tensor, parts: tl.tensor, mass: tl.tensor, wide: tl.constexpr, plan: tl.constexpr
) -> tuple[Any, Any]:
    """An expectation rounded to `wide`, and what the rounding lost: twice [PN].

    Under a peaked softmax the expectation all but equals one token's own term, and their difference is in that rest.
    """
    exact = sum_parts(partials_ptr, parts, 4 * plan.topics, plan.topics, plan.padded_topics, plan.partial_rows) / mass
    rounded = exact.to(wide)
    return rounded, (exact - rounded).to(wide)


@kernel
def softmax_backward_kernel(
    attention_ptr: tl.tensor,
    real_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    grad_attention_ptr: tl.tensor,
    grad_summary_ptr: tl.tensor,
    alignments_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    factors_ptr: tl.tensor,  # out, for the topic gate
    grad_scores_ptr: tl.tensor,  # [T, N] out, 0 at padding
    grad_score_bias_ptr: tl.tensor,  # [T] out, 0 at padding; or None
    shares_ptr: tl.tensor,  # [T, 2] out at real tokens: the pooling's part of dh_j is shares_j . (direction, 1)
    owners_ptr: tl.tensor,  # [T] out at real tokens, int32: each token's document
    documents: tl.tensor,
    total: tl.tensor,
    plan: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    document, start, length, part = locate(offsets_ptr, slot, documents, total, plan.span)
    parts, first, last = divide(length, part, plan.span, plan)
    if part >= parts:
        return
    wide: tl.constexpr = attention_ptr.dtype.element_ty
    topics = tl.arange(0, plan.padded_topics)
    live = topics < plan.topics
    partials_ptr = holding(partials_ptr, tl.float64) + (slot - part).to(tl.int64) * 4 * plan.topics
    mass = sum_parts(partials_ptr, parts, 4 * plan.topics, plan.topics, plan.padded_topics, plan.partial_rows)
    mass = tl.where(mass == 0, 1, mass)  # a document without a real token
    expected, rest = _expected(partials_ptr + plan.topics, parts, mass, wide, plan)
    if not plan.feature_gate:
        expected_mean, rest_of_mean = _expected(partials_ptr + 2 * plan.topics, parts, mass, wide, plan)
        summary = load_wide(summary_ptr + document * plan.topics + topics, live)
        factors_ptr += document * (plan.gated + 2 * plan.gate_dim)
        gate, grad_summary = excite_backward(
            summary, expected, gate_down_ptr, gate_up_ptr, factors_ptr, part == 0, plan
        )
        if grad_summary_ptr is not None:
            grad_summary += load_wide(grad_summary_ptr + document * plan.topics + topics, live)
        rest = gate * rest + grad_summary * rest_of_mean
    if grad_attention_ptr is not None:
        expected_upstream, rest_of_upstream = _expected(partials_ptr + 3 * plan.topics, parts, mass, wide, plan)
        rest += rest_of_upstream

    within = tl.arange(0, plan.partial_rows)
    for position in steps(first, last, plan.partial_rows):
        tokens, inside = start + position + within, within < last - position
        real = real_tokens(real_ptr, tokens, inside)
        attention = load_rows(attention_ptr, tokens, real, plan.topics, plan.padded_topics)  # [BR, PN]
        centred = load_wide(alignments_ptr + 2 * tokens, real)[:, None] - expected[None, :]
        if not plan.feature_gate:
            means = load_wide(alignments_ptr + 2 * tokens + 1, real)
            centred = gate[None, :] * centred + grad_summary[None, :] * (means[:, None] - expected_mean[None, :])
        if grad_attention_ptr is not None:
            centred += _upstream(grad_attention_ptr, attention, tokens, real, plan) - expected_upstream[None, :]
        grad_scores = tl.where(real[:, None], attention * (centred - rest[None, :]), 0)
        places = tokens[:, None] * plan.topics + topics[None, :]
        tl.store(grad_scores_ptr + places, grad_scores, inside[:, None] & live[None, :])
        if grad_score_bias_ptr is not None:
            tl.store(grad_score_bias_ptr + tokens, tl.sum(grad_scores, 1), inside)
        if not plan.feature_gate:
            tl.store(shares_ptr + 2 * tokens + 1, tl.sum(attention * grad_summary[None, :], 1) / plan.width, real)
            attention *= gate[None, :]
        tl.store(shares_ptr + 2 * tokens, tl.sum(attention, 1), real)
        tl.store(holding(owners_ptr, tl.int32) + tokens, document, real)
