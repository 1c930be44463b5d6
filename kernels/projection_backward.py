"""The backward of the keys' projection, for one chunk of rows: dH = dK W3 and dW3 = dK^T H.

H is the values, and dK the keys' gradient. W3 is taken as [K, D] for shared and per-topic weights alike. Neither
product reads a row that is not real, since it may hold NaN. plan.py explains the letters in the shape notes.
"""

import triton
import triton.language as tl

from tae_fast.kernels.layout import load_document_ids, load_real, trim_padding
from tae_fast.kernels.primitives import add_product, kernel, load_upcast, new_accumulator, runtime_range, store_or_add

KEY_GRADIENT_SPAN = tl.constexpr(256)  # The rows are dealt out to the parts of dW3 in spans of this many.


@triton.jit
def _grad_values(
    grad_keys_ptr: tl.tensor,
    real_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    grad_pooled_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    document_ids_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    block: tl.tensor,
    chunk_begin: tl.tensor,
    chunk_end: tl.tensor,
    num_documents: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Stores one [BM, BM] block of dH: dK W3 plus the gradient through the pooling, and 0 in rows that are not real."""
    feature_blocks: tl.constexpr = (plan.width - 1) // plan.product_block + 1
    rows_in_chunk = (block // feature_blocks).to(tl.int64) * plan.product_block + tl.arange(0, plan.product_block)
    features = block % feature_blocks * plan.product_block + tl.arange(0, plan.product_block)[None, :]
    rows = chunk_begin + rows_in_chunk
    feature_mask = features < plan.width
    real = load_real(real_ptr, rows, rows < chunk_end)
    grad_value_ptrs = grad_values_ptr + rows[:, None] * plan.width + features

    grad_values = new_accumulator(grad_pooled_ptr, plan.product_block, plan.product_block)
    if tl.max(real.to(tl.int32)) > 0:
        if plan.tensor_cores:
            columns = tl.arange(0, plan.product_depth)
            grad_key_ptrs = grad_keys_ptr + rows_in_chunk[:, None] * plan.key_dim + columns[None, :]  # [BM, BK]
            weight_ptrs = key_weight_ptr + columns[:, None] * plan.width + features  # [BK, BM]
            for first_column in range(0, plan.key_dim, plan.product_depth):
                column_mask = first_column + columns < plan.key_dim
                grad_keys = tl.load(grad_key_ptrs, real[:, None] & column_mask[None, :], other=0.0)
                key_weight = tl.load(weight_ptrs, column_mask[:, None] & feature_mask, other=0.0)
                grad_values = add_product(grad_values, grad_keys, key_weight, plan)
                grad_key_ptrs += plan.product_depth
                weight_ptrs += plan.product_depth * plan.width
        else:  # Torch has already written dK W3 here.
            grad_values = load_upcast(grad_value_ptrs, real[:, None] & feature_mask)
            tl.debug_barrier()  # The thread that loads an element need not be the one that stores it.
        if shares_ptr is None:  # `row_sums_kernel` has summed the gradient through the pooling for each row.
            row_sum_ptrs = grad_pooled_ptr + rows[:, None] * plan.width + features
            grad_values += load_upcast(row_sum_ptrs, real[:, None] & feature_mask)
        else:  # Each row is one token, whose gradient through the pooling is share * grad_pooled + shift.
            documents = load_document_ids(document_ids_ptr, rows, real, num_documents)
            grad_pooled_ptrs = grad_pooled_ptr + documents[:, None] * plan.width + features
            grad_pooled = load_upcast(grad_pooled_ptrs, real[:, None] & feature_mask)
            grad_values += load_upcast(shares_ptr + 2 * rows, real)[:, None] * grad_pooled
            if not plan.feature_gate:
                grad_values += load_upcast(shares_ptr + 2 * rows + 1, real)[:, None]
        grad_values = tl.where(real[:, None], grad_values, 0)  # A NaN in W3 must not reach the padding.
    tl.store(grad_value_ptrs, grad_values, (rows[:, None] < chunk_end) & feature_mask)


@triton.jit
def _grad_key_weight(
    grad_keys_ptr: tl.tensor,
    real_ptr: tl.tensor,
    values_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    program: tl.tensor,
    num_programs: tl.tensor,
    chunk_begin: tl.tensor,
    chunk_end: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Sums one [BM, BM] block of dW3 over one part of the rows. Later chunks add to the first one's sums."""
    feature_blocks: tl.constexpr = (plan.width - 1) // plan.product_block + 1
    num_blocks: tl.constexpr = feature_blocks * ((plan.key_dim - 1) // plan.product_block + 1)
    part = (program // num_blocks).to(tl.int64)
    num_parts = num_programs // num_blocks
    columns = program % num_blocks // feature_blocks * plan.product_block + tl.arange(0, plan.product_block)[:, None]
    features = program % feature_blocks * plan.product_block + tl.arange(0, plan.product_block)[None, :]

    total = new_accumulator(values_ptr, plan.product_block, plan.product_block)
    for first_row in runtime_range(chunk_begin + part * KEY_GRADIENT_SPAN, chunk_end, num_parts * KEY_GRADIENT_SPAN):
        begin, end = trim_padding(real_ptr, first_row, chunk_end, KEY_GRADIENT_SPAN)
        for position in runtime_range(begin, end, plan.product_depth):
            positions = position + tl.arange(0, plan.product_depth)
            rows = first_row + positions  # [BK]
            real = load_real(real_ptr, rows, positions < end)
            grad_key_ptrs = grad_keys_ptr + (rows[None, :] - chunk_begin) * plan.key_dim + columns  # [BM, BK]
            grad_keys = tl.load(grad_key_ptrs, real[None, :] & (columns < plan.key_dim), other=0.0)
            value_ptrs = values_ptr + rows[:, None] * plan.width + features  # [BK, BM]
            values = tl.load(value_ptrs, real[:, None] & (features < plan.width), other=0.0)
            total = add_product(total, grad_keys, values, plan)
    partial_ptrs = partials_ptr + (part * plan.key_dim + columns) * plan.width + features
    mask = (columns < plan.key_dim) & (features < plan.width)
    store_or_add(partial_ptrs, total, mask, add=chunk_begin > 0)


@kernel
def projection_backward_kernel(
    grad_keys_ptr: tl.tensor,  # [chunk's rows, K]
    real_ptr: tl.tensor,  # [R] or None
    values_ptr: tl.tensor,  # [R, D]
    key_weight_ptr: tl.tensor,  # [K, D]
    grad_pooled_ptr: tl.tensor,  # [B, D]; but for indexed input each row's gradient through the pooling, [R, D]
    shares_ptr: tl.tensor,  # [R, 2] from `softmax_backward_kernel`, or None for indexed input
    document_ids_ptr: tl.tensor,  # [R] from `softmax_backward_kernel`, or None for indexed input
    grad_values_ptr: tl.tensor,  # [R, D] out, or None. Without tensor cores it must already hold dK W3.
    partials_ptr: tl.tensor,  # [parts, K, D] out, or None: each part's sum for dW3
    chunk_begin: tl.tensor,
    chunk_end: tl.tensor,
    num_documents: tl.tensor,
    key_weight_programs: tl.tensor,  # This many programs compute dW3. They come first, since they take longest.
    plan: tl.constexpr,
) -> None:
    """Computes both products in one launch. They are independent: neither reads what the other writes."""
    program = tl.program_id(0)
    if program < key_weight_programs:
        if partials_ptr is not None:
            _grad_key_weight(
                grad_keys_ptr,
                real_ptr,
                values_ptr,
                partials_ptr,
                program,
                key_weight_programs,
                chunk_begin,
                chunk_end,
                plan,
            )
    elif grad_values_ptr is not None:
        _grad_values(
            grad_keys_ptr,
            real_ptr,
            key_weight_ptr,
            grad_pooled_ptr,
            shares_ptr,
            document_ids_ptr,
            grad_values_ptr,
            program - key_weight_programs,
            chunk_begin,
            chunk_end,
            num_documents,
            plan,
        )
