"""The backward of pooling.py: from the output's gradient to that of the scores. docs/kernels.md derives it.

The forward pools a document as the sum of share_j * h_j over its tokens. With alpha the attention, s the topic gate and
dz the gradient of that gate's input, the gradient of a score is

    de_ij = alpha_ij (s_i (p_j - E_i p) + dz_i (m_j - E_i m) + g_ij - E_i g)

    p_j     the gradient of token j's share, which is grad_pooled . h_j
    m_j     the mean of h_j
    g_ij    the gradient that a loss sends straight to the attention, if any does
    E_i f   the expectation of f under topic i's attention, the sum of alpha_ij f_j

The feature gate has s = 1 and dz = 0 here. The expectations are sums over a whole document, so one kernel computes
their partial sums and a second uses them. Both have a program for each part of a document.

A topic's de must sum to 0 over a document, because any remainder is later multiplied by a tanh that all tokens have in
common. So the expectations are summed in float64, divided by the sum of the rounded attention, and subtracted without
being rounded first. plan.py explains the letters in the shape notes.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.gate import gate_backward
from tae_fast.kernels.layout import find_document, find_rows, load_real, part_bounds
from tae_fast.kernels.primitives import cast_pointer, kernel, load_rows, load_upcast, runtime_range, sum_parts


@triton.jit
def _load_grad_attention(
    grad_attention_ptr: tl.tensor, attention: tl.tensor, tokens: tl.tensor, real: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Loads g, [BR, PN], with 0 wherever the attention is 0. An entropy's gradient would be infinite there."""
    return tl.where(attention != 0, load_rows(grad_attention_ptr, tokens, real, plan.num_topics, plan.padded_topics), 0)


@kernel
def expectations_kernel(
    attention_ptr: tl.tensor,  # [T, N]
    real_ptr: tl.tensor,  # [T] or None
    offsets_ptr: tl.tensor,  # [B + 1] or None
    gate_down_ptr: tl.tensor,  # [G, C]
    gate_up_ptr: tl.tensor,  # [C, G]
    summary_ptr: tl.tensor,  # [B, C]: the gate's input
    grad_attention_ptr: tl.tensor,  # [T, N] or None
    grad_summary_ptr: tl.tensor,  # [B, C] or None
    token_terms_ptr: tl.tensor,  # [T, 2] out: each real token's p and m
    partials_ptr: tl.tensor,  # [slots, 4, N] out, float64: each part's sums of alpha, alpha p, alpha m and alpha g
    gate_factors_ptr: tl.tensor,  # [B, C + 2G] out for the feature gate, as `gate_backward` stores them
    values_ptr: tl.tensor,  # [R, D]
    index_ptr: tl.tensor,  # [T] or None
    grad_output_ptr: tl.tensor,  # [B, D]
    grad_pooled_ptr: tl.tensor,  # [B, D] out: the gradient of the weighted sum
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Goes back through the feature gate, and computes p, m and the partial sums of the expectations."""
    slot = tl.program_id(0)
    document, first_token, length, part = find_document(offsets_ptr, slot, num_documents, num_tokens, plan.part_size)
    num_parts, begin, end = part_bounds(length, part, plan.part_size, plan)
    if part >= num_parts:
        return
    features = tl.arange(0, plan.padded_width)
    topics = tl.arange(0, plan.padded_topics)
    elements = document * plan.width + features
    feature_mask = features < plan.width
    grad_output = load_upcast(grad_output_ptr + elements, feature_mask)  # [PD]
    grad_pooled = grad_output
    if plan.feature_gate:  # The output is gate * pooled, and the gate's input is pooled / N.
        summary = load_upcast(summary_ptr + elements, feature_mask)
        gate_factors_ptr += document * (plan.gate_channels + 2 * plan.gate_dim)
        grad_gate = grad_output * summary * plan.num_topics
        gate, grad_summary = gate_backward(
            summary, grad_gate, gate_down_ptr, gate_up_ptr, gate_factors_ptr, stores_factors=part == 0, plan=plan
        )
        if grad_summary_ptr is not None:
            grad_summary += load_upcast(grad_summary_ptr + elements, feature_mask)
        grad_pooled = grad_output * gate + grad_summary / plan.num_topics
    if part == 0:
        tl.store(grad_pooled_ptr + elements, grad_pooled, feature_mask)

    sum_alpha = tl.full([plan.expectation_step, plan.padded_topics], 0, tl.float64)
    sum_alpha_p, sum_alpha_m, sum_alpha_g = sum_alpha, sum_alpha, sum_alpha
    local = tl.arange(0, plan.expectation_step)
    for position in runtime_range(begin, end, plan.expectation_step):
        tokens = first_token + position + local
        rows, real = find_rows(real_ptr, index_ptr, tokens, local < end - position, num_rows)
        values = load_rows(values_ptr, rows, real, plan.width, plan.padded_width)  # [BR, PD]
        attention = load_rows(attention_ptr, tokens, real, plan.num_topics, plan.padded_topics).to(tl.float64)
        # The p that is stored must equal, to the last bit, the p that enters the expectation. The compiler could fuse
        # a plain product into the sum across threads, and each thread would round differently. `tl.fma` prevents that.
        grad_shares = tl.sum(tl.fma(values, grad_pooled[None, :], tl.full(values.shape, 0, values.dtype)), 1)  # [BR]
        tl.store(token_terms_ptr + 2 * tokens, grad_shares, real)
        sum_alpha += attention
        sum_alpha_p += attention * grad_shares[:, None]
        if not plan.feature_gate:
            means = tl.sum(values, 1) / plan.width
            tl.store(token_terms_ptr + 2 * tokens + 1, means, real)
            sum_alpha_m += attention * means[:, None]
        if grad_attention_ptr is not None:
            sum_alpha_g += attention * _load_grad_attention(grad_attention_ptr, attention, tokens, real, plan)
    partial_ptrs = cast_pointer(partials_ptr, tl.float64) + slot.to(tl.int64) * 4 * plan.num_topics + topics
    tl.store(partial_ptrs, tl.sum(sum_alpha, 0), topics < plan.num_topics)
    tl.store(partial_ptrs + plan.num_topics, tl.sum(sum_alpha_p, 0), topics < plan.num_topics)
    if not plan.feature_gate:
        tl.store(partial_ptrs + 2 * plan.num_topics, tl.sum(sum_alpha_m, 0), topics < plan.num_topics)
    if grad_attention_ptr is not None:
        tl.store(partial_ptrs + 3 * plan.num_topics, tl.sum(sum_alpha_g, 0), topics < plan.num_topics)


@triton.jit
def _sum_over_document(partials_ptr: tl.tensor, num_parts: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Adds up one of the four sums that `expectations_kernel` stored for each part. Returns [PN] in float64."""
    stride: tl.constexpr = 4 * plan.num_topics
    return sum_parts(partials_ptr, num_parts, stride, plan.num_topics, plan.padded_topics, plan.softmax_step)


@triton.jit
def _expectation(
    partials_ptr: tl.tensor, num_parts: tl.tensor, sum_alpha: tl.tensor, dtype: tl.constexpr, plan: tl.constexpr
) -> tuple[Any, Any]:
    """Returns an expectation rounded to `dtype`, and the residual that this rounding lost, both [PN].

    Where one token has nearly all the attention, its term differs from the expectation by no more than that residual.
    """
    exact = _sum_over_document(partials_ptr, num_parts, plan) / sum_alpha
    rounded = exact.to(dtype)
    return rounded, (exact - rounded).to(dtype)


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
    token_terms_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    gate_factors_ptr: tl.tensor,  # out for the topic gate
    grad_scores_ptr: tl.tensor,  # [T, N] out, 0 at padding
    grad_score_bias_ptr: tl.tensor,  # [T] out, 0 at padding; or None
    shares_ptr: tl.tensor,  # [T, 2] out: each real token's share and shift
    document_ids_ptr: tl.tensor,  # [T] out, int32: each real token's document
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Goes back through the topic gate and the softmax. It shares its first arguments with `expectations_kernel`.

    Pooling also gives each token's row the gradient share * grad_pooled + shift, where the shift is one number that
    comes through the row's mean. Later kernels add that gradient from the shares and shifts that this one stores.
    """
    slot = tl.program_id(0)
    document, first_token, length, part = find_document(offsets_ptr, slot, num_documents, num_tokens, plan.part_size)
    num_parts, begin, end = part_bounds(length, part, plan.part_size, plan)
    if part >= num_parts:
        return
    dtype: tl.constexpr = attention_ptr.dtype.element_ty
    topics = tl.arange(0, plan.padded_topics)
    topic_mask = topics < plan.num_topics
    partials_ptr = cast_pointer(partials_ptr, tl.float64) + (slot - part).to(tl.int64) * 4 * plan.num_topics
    sum_alpha = _sum_over_document(partials_ptr, num_parts, plan)
    sum_alpha = tl.where(sum_alpha == 0, 1, sum_alpha)  # A document may have no real token.
    # `residual` gathers what all three expectations lose in rounding, each with its factor in de.
    expected_p, residual = _expectation(partials_ptr + plan.num_topics, num_parts, sum_alpha, dtype, plan)
    if not plan.feature_gate:
        expected_m, residual_m = _expectation(partials_ptr + 2 * plan.num_topics, num_parts, sum_alpha, dtype, plan)
        summary = load_upcast(summary_ptr + document * plan.num_topics + topics, topic_mask)
        gate_factors_ptr += document * (plan.gate_channels + 2 * plan.gate_dim)
        # The gradient of the topic gate is E_i p.
        gate, grad_summary = gate_backward(
            summary, expected_p, gate_down_ptr, gate_up_ptr, gate_factors_ptr, stores_factors=part == 0, plan=plan
        )
        if grad_summary_ptr is not None:
            grad_summary += load_upcast(grad_summary_ptr + document * plan.num_topics + topics, topic_mask)
        residual = gate * residual + grad_summary * residual_m
    if grad_attention_ptr is not None:
        expected_g, residual_g = _expectation(partials_ptr + 3 * plan.num_topics, num_parts, sum_alpha, dtype, plan)
        residual += residual_g

    local = tl.arange(0, plan.softmax_step)
    for position in runtime_range(begin, end, plan.softmax_step):
        tokens = first_token + position + local
        in_bounds = local < end - position
        real = load_real(real_ptr, tokens, in_bounds)
        attention = load_rows(attention_ptr, tokens, real, plan.num_topics, plan.padded_topics)  # [BR, PN]
        centred = load_upcast(token_terms_ptr + 2 * tokens, real)[:, None] - expected_p[None, :]
        if not plan.feature_gate:
            means = load_upcast(token_terms_ptr + 2 * tokens + 1, real)
            centred = gate[None, :] * centred + grad_summary[None, :] * (means[:, None] - expected_m[None, :])
        if grad_attention_ptr is not None:
            centred += _load_grad_attention(grad_attention_ptr, attention, tokens, real, plan) - expected_g[None, :]
        grad_scores = tl.where(real[:, None], attention * (centred - residual[None, :]), 0)
        elements = tokens[:, None] * plan.num_topics + topics[None, :]
        tl.store(grad_scores_ptr + elements, grad_scores, in_bounds[:, None] & topic_mask[None, :])
        if grad_score_bias_ptr is not None:
            tl.store(grad_score_bias_ptr + tokens, tl.sum(grad_scores, 1), in_bounds)
        if not plan.feature_gate:
            shift_ptrs = shares_ptr + 2 * tokens + 1
            tl.store(shift_ptrs, tl.sum(attention * grad_summary[None, :], 1) / plan.width, real)
            attention *= gate[None, :]
        tl.store(shares_ptr + 2 * tokens, tl.sum(attention, 1), real)
        tl.store(cast_pointer(document_ids_ptr, tl.int32) + tokens, document, real)
