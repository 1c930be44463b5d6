"""The two products with the keys' gradient, for the chunk of rows `start` to `stop`.

W3 is taken as [K, D] for either kind of weights. Neither kernel reads a row that is not real, which may hold NaN.
"""

import triton.language as tl

from tae_fast.kernels.layout import documents_of, real_extent, real_tokens
from tae_fast.kernels.primitives import add_product, kernel, load_wide, steps, store_or_add, wide_zeros

PRODUCT_SPAN = tl.constexpr(256)  # the rows that are dealt to a program of `grad_key_weight_kernel` at a time


@kernel
def grad_values_kernel(
    grad_values_ptr: tl.tensor,  # [R, D] out. Without tensor cores it comes holding dK W3.
    real_ptr: tl.tensor,  # [R] or None
    key_weight_ptr: tl.tensor,  # [K, D]
    grad_keys_ptr: tl.tensor,  # [stop - start, K]
    directions_ptr: tl.tensor,  # [B, D]; but for indexed input the pooling's part itself, [R, D]
    shares_ptr: tl.tensor,  # [R, 2], or None for indexed input
    owners_ptr: tl.tensor,  # [R], likewise
    start: tl.tensor,
    stop: tl.tensor,
    documents: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """dH = dK W3 plus the pooling's part, and exactly 0 where a row is not real. A program for each [BM, BM] of it."""
    blocks: tl.constexpr = (plan.width - 1) // plan.block + 1
    places = (tl.program_id(0) // blocks).to(tl.int64) * plan.block + tl.arange(0, plan.block)
    features = tl.program_id(0) % blocks * plan.block + tl.arange(0, plan.block)[None, :]
    rows, live = start + places, features < plan.width
    real = real_tokens(real_ptr, rows, rows < stop)
    grad_value_ptrs = grad_values_ptr + rows[:, None] * plan.width + features

    grad_values = wide_zeros(directions_ptr, plan.block, plan.block)
    if tl.max(real.to(tl.int32)) > 0:
        if plan.tensor_cores:
            columns = tl.arange(0, plan.depth)
            grad_key_ptrs = grad_keys_ptr + places[:, None] * plan.key_dim + columns[None, :]  # [BM, BK]
            weight_ptrs = key_weight_ptr + columns[:, None] * plan.width + features  # [BK, BM]
            for first in range(0, plan.key_dim, plan.depth):
                inside = first + columns < plan.key_dim
                grad_keys = tl.load(grad_key_ptrs, real[:, None] & inside[None, :], other=0.0)
                key_weight = tl.load(weight_ptrs, inside[:, None] & live, other=0.0)
                grad_values = add_product(grad_values, grad_keys, key_weight, plan)
                grad_key_ptrs += plan.depth
                weight_ptrs += plan.depth * plan.width
        else:
            grad_values = load_wide(grad_value_ptrs, real[:, None] & live)
            tl.debug_barrier()  # the thread that loads an element need not be the one that stores it
        if shares_ptr is None:
            grad_values += load_wide(directions_ptr + rows[:, None] * plan.width + features, real[:, None] & live)
        else:
            owners = documents_of(owners_ptr, rows, real, documents)
            directions = load_wide(directions_ptr + owners[:, None] * plan.width + features, real[:, None] & live)
            grad_values += load_wide(shares_ptr + 2 * rows, real)[:, None] * directions
            if not plan.feature_gate:
                grad_values += load_wide(shares_ptr + 2 * rows + 1, real)[:, None]
        grad_values = tl.where(real[:, None], grad_values, 0)  # W3 may hold a NaN
    tl.store(grad_value_ptrs, grad_values, (rows[:, None] < stop) & live)


@kernel
def grad_key_weight_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [R] or None
    grad_keys_ptr: tl.tensor,  # [stop - start, K]
    partials_ptr: tl.tensor,  # [parts, K, D]: set by the first chunk and added to by the others
    start: tl.tensor,
    stop: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """dW3 = dK^T H, summed in float32. A program for each part of the rows and [BM, BM] of the result."""
    across: tl.constexpr = (plan.width - 1) // plan.block + 1
    blocks: tl.constexpr = across * ((plan.key_dim - 1) // plan.block + 1)
    program = tl.program_id(0)
    part, parts = (program // blocks).to(tl.int64), tl.num_programs(0) // blocks
    columns = program % blocks // across * plan.block + tl.arange(0, plan.block)[:, None]
    features = program % across * plan.block + tl.arange(0, plan.block)[None, :]

    total = wide_zeros(values_ptr, plan.block, plan.block)
    for base in steps(start + part * PRODUCT_SPAN, stop, parts * PRODUCT_SPAN):
        first, last = real_extent(real_ptr, base, stop, PRODUCT_SPAN)
        for step in steps(first, last, plan.depth):
            within = step + tl.arange(0, plan.depth)
            rows = base + within  # [BK]
            real = real_tokens(real_ptr, rows, within < last)
            grad_key_ptrs = grad_keys_ptr + (rows[None, :] - start) * plan.key_dim + columns  # [BM, BK]
            grad_keys = tl.load(grad_key_ptrs, real[None, :] & (columns < plan.key_dim), other=0.0)
            values_ptrs = values_ptr + rows[:, None] * plan.width + features  # [BK, BM]
            values = tl.load(values_ptrs, real[:, None] & (features < plan.width), other=0.0)
            total = add_product(total, grad_keys, values, plan)
    pointers = partials_ptr + (part * plan.key_dim + columns) * plan.width + features
    store_or_add(pointers, total, (columns < plan.key_dim) & (features < plan.width), start > 0)
