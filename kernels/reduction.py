"""The last launch of the backward, which adds up each weight's gradient from its partial sums.

The sums have a fixed order, where atomic additions would not. plan.py explains the letters in the shape notes.
"""

import triton
import triton.language as tl

from tae_fast.kernels.primitives import kernel, load_upcast, new_accumulator, runtime_range


@triton.jit
def _sum_partials(
    partials_ptr: tl.tensor,  # [num_parts, size]
    gradient_ptr: tl.tensor,  # [size] out
    num_parts: tl.tensor,
    block: tl.tensor,
    size: tl.constexpr,
    step: tl.constexpr,  # The loop loads this many parts at a time.
    block_size: tl.constexpr,
) -> tl.tensor:
    """Sums one block of the gradient's elements, or does nothing if the gradient has no block of that number.

    Returns `block` less this gradient's number of blocks, which is the program's block in the next gradient.
    """
    if (block >= 0) & (block * block_size < size):
        elements = block * block_size + tl.arange(0, block_size)
        sums = new_accumulator(partials_ptr, step, block_size)
        for first_part in runtime_range(0, num_parts, step):
            parts = (first_part + tl.arange(0, step)[:, None]).to(tl.int64)
            mask = (parts < num_parts) & (elements[None, :] < size)
            sums += load_upcast(partials_ptr + parts * size + elements[None, :], mask)
        tl.store(gradient_ptr + elements, tl.sum(sums, 0), elements < size)
    return block - ((size - 1) // block_size + 1)


@triton.jit
def _sum_outer_products(
    left_ptr: tl.tensor,  # [B, left_size], with rows that lie `left_stride` apart
    right_ptr: tl.tensor,  # [B, right_size], with rows that lie `right_stride` apart
    gradient_ptr: tl.tensor,  # [left_size, right_size] out
    num_documents: tl.tensor,
    block: tl.tensor,
    left_stride: tl.constexpr,
    right_stride: tl.constexpr,
    left_size: tl.constexpr,
    right_size: tl.constexpr,
    block_size: tl.constexpr,
) -> tl.tensor:
    """Computes one block of the elements of `left.T @ right`. It takes and returns `block` as `_sum_partials` does."""
    size: tl.constexpr = left_size * right_size
    step: tl.constexpr = 16
    if (block >= 0) & (block * block_size < size):
        elements = block * block_size + tl.arange(0, block_size)
        sums = new_accumulator(left_ptr, step, block_size)
        for first_document in runtime_range(0, num_documents, step):
            documents = (first_document + tl.arange(0, step)[:, None]).to(tl.int64)
            mask = (documents < num_documents) & (elements[None, :] < size)
            left = load_upcast(left_ptr + documents * left_stride + elements[None, :] // right_size, mask)
            sums += left * load_upcast(right_ptr + documents * right_stride + elements[None, :] % right_size, mask)
        tl.store(gradient_ptr + elements, tl.sum(sums, 0), elements < size)
    return block - ((size - 1) // block_size + 1)


@kernel
def reduction_kernel(
    query_partials_ptr: tl.tensor,  # [scoring_parts, N, A]
    score_weight_partials_ptr: tl.tensor,  # [scoring_parts, K]
    key_weight_partials_ptr: tl.tensor,  # [key_weight_parts, K, D]
    summary_ptr: tl.tensor,  # [B, C]: the gate's input
    gate_factors_ptr: tl.tensor,  # [B, C + 2G], as `gate_backward` stores them
    grad_queries_ptr: tl.tensor,  # [N, A] out
    grad_score_weight_ptr: tl.tensor,  # [K] out
    grad_gate_down_ptr: tl.tensor,  # [G, C] out
    grad_gate_up_ptr: tl.tensor,  # [C, G] out
    grad_key_weight_ptr: tl.tensor,  # [K, D] out, or None
    num_documents: tl.tensor,
    scoring_parts: tl.tensor,
    key_weight_parts: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """The blocks of all five gradients are numbered one after another, and there is a program for each block."""
    factors_stride: tl.constexpr = plan.gate_channels + 2 * plan.gate_dim
    bottleneck_ptr = gate_factors_ptr + plan.gate_channels
    block = tl.program_id(0).to(tl.int64)
    block = _sum_partials(
        query_partials_ptr,
        grad_queries_ptr,
        scoring_parts,
        block,
        size=plan.num_topics * plan.attention_dim,
        step=32,
        block_size=plan.reduction_block,
    )
    block = _sum_partials(
        score_weight_partials_ptr,
        grad_score_weight_ptr,
        scoring_parts,
        block,
        size=plan.key_dim,
        step=32,
        block_size=plan.reduction_block,
    )
    grad_bottleneck_ptr = bottleneck_ptr + plan.gate_dim
    block = _sum_outer_products(
        grad_bottleneck_ptr,
        summary_ptr,
        grad_gate_down_ptr,
        num_documents,
        block,
        left_stride=factors_stride,
        right_stride=plan.gate_channels,
        left_size=plan.gate_dim,
        right_size=plan.gate_channels,
        block_size=plan.reduction_block,
    )
    grad_logits_ptr = gate_factors_ptr
    block = _sum_outer_products(
        grad_logits_ptr,
        bottleneck_ptr,
        grad_gate_up_ptr,
        num_documents,
        block,
        left_stride=factors_stride,
        right_stride=factors_stride,
        left_size=plan.gate_channels,
        right_size=plan.gate_dim,
        block_size=plan.reduction_block,
    )
    if grad_key_weight_ptr is not None:
        _sum_partials(
            key_weight_partials_ptr,
            grad_key_weight_ptr,
            key_weight_parts,
            block,
            size=plan.key_dim * plan.width,
            step=4,
            block_size=plan.key_reduction_block,
        )
