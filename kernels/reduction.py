"""The last launch of the backward: every weight's gradient from its partial sums, in a fixed order."""

import triton
import triton.language as tl

from tae_fast.kernels.primitives import kernel, load_wide, steps, wide_zeros


@triton.jit
def _sum_block(
    partials_ptr: tl.tensor,  # [parts, size]
    gradient_ptr: tl.tensor,  # [size]
    parts: tl.tensor,
    block: tl.tensor,
    size: tl.constexpr,
    step: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """Sums `columns` elements if `block` is one of this gradient's. Returns its number within the next gradient."""
    if (block >= 0) & (block * columns < size):
        elements = block * columns + tl.arange(0, columns)
        sums = wide_zeros(partials_ptr, step, columns)
        for start in steps(0, parts, step):
            places = (start + tl.arange(0, step)[:, None]).to(tl.int64)
            live = (places < parts) & (elements[None, :] < size)
            sums += load_wide(partials_ptr + places * size + elements[None, :], live)
        tl.store(gradient_ptr + elements, tl.sum(sums, 0), elements < size)
    return block - ((size - 1) // columns + 1)


@triton.jit
def _sum_outer_products(
    left_ptr: tl.tensor,  # [B, height]
    right_ptr: tl.tensor,  # [B, width]
    gradient_ptr: tl.tensor,  # [height, width]
    documents: tl.tensor,
    block: tl.tensor,
    left_stride: tl.constexpr,
    right_stride: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """As `_sum_block`, where each document's part is an outer product."""
    size: tl.constexpr = height * width
    if (block >= 0) & (block * columns < size):
        elements = block * columns + tl.arange(0, columns)
        sums = wide_zeros(left_ptr, 16, columns)
        for start in steps(0, documents, 16):
            places = (start + tl.arange(0, 16)[:, None]).to(tl.int64)
            live = (places < documents) & (elements[None, :] < size)
            left = load_wide(left_ptr + places * left_stride + elements[None, :] // width, live)
            sums += left * load_wide(right_ptr + places * right_stride + elements[None, :] % width, live)
        tl.store(gradient_ptr + elements, tl.sum(sums, 0), elements < size)
    return block - ((size - 1) // columns + 1)


@kernel
def reduction_kernel(
    query_partials_ptr: tl.tensor,  # [scoring_parts, N, A]
    score_partials_ptr: tl.tensor,  # [scoring_parts, K]
    key_partials_ptr: tl.tensor,  # [product_parts, K, D]
    summary_ptr: tl.tensor,  # [B, C]
    factors_ptr: tl.tensor,  # [B, C + 2G]: see `excite_backward`
    grad_queries_ptr: tl.tensor,  # out, as are the next four
    grad_score_weight_ptr: tl.tensor,
    grad_gate_down_ptr: tl.tensor,
    grad_gate_up_ptr: tl.tensor,
    grad_key_weight_ptr: tl.tensor,  # or None
    documents: tl.tensor,
    scoring_parts: tl.tensor,
    product_parts: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each block of each gradient, one gradient after another."""
    columns: tl.constexpr = plan.sum_columns
    stride: tl.constexpr = plan.gated + 2 * plan.gate_dim
    bottleneck_ptr = factors_ptr + plan.gated
    block = tl.program_id(0).to(tl.int64)
    block = _sum_block(
        query_partials_ptr, grad_queries_ptr, scoring_parts, block, plan.topics * plan.attention_dim, 32, columns
    )
    block = _sum_block(score_partials_ptr, grad_score_weight_ptr, scoring_parts, block, plan.key_dim, 32, columns)
    block = _sum_outer_products(
        bottleneck_ptr + plan.gate_dim, summary_ptr, grad_gate_down_ptr, documents, block,
        stride, plan.gated, plan.gate_dim, plan.gated, columns,
    )  # fmt: skip
    block = _sum_outer_products(
        factors_ptr, bottleneck_ptr, grad_gate_up_ptr, documents, block,
        stride, stride, plan.gated, plan.gate_dim, columns,
    )  # fmt: skip
    if grad_key_weight_ptr is not None:
        size: tl.constexpr = plan.key_dim * plan.width
        _sum_block(key_partials_ptr, grad_key_weight_ptr, product_parts, block, size, 4, plan.key_sum_columns)
