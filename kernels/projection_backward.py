"""The two products with the keys' gradient, for the chunk of rows `start` to `stop`.

W3 is taken as [K, D] for either kind of weights. Neither product reads a row that is not real, which may hold NaN.
"""

import triton
import triton.language as tl

from tae_fast.kernels.layout import documents_of, real_extent, real_tokens
from tae_fast.kernels.primitives import add_product, kernel, load_wide, steps, store_or_add, wide_zeros

PRODUCT_SPAN = tl.constexpr(256)  # the rows that are dealt to a program of dK^T H at a time


@triton.jit
def _grad_values(
    grad_keys_ptr: tl.tensor,
    real_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    grad_values_ptr: tl.tensor,
    program: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    documents: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """dH = dK W3 plus the pooling's part, and exactly 0 where a row is not real. A program for each [BM, BM] of it."""
    blocks: tl.constexpr = (plan.width - 1) // plan.block + 1
    places = (program // blocks).to(tl.int64) * plan.block + tl.arange(0, plan.block)
    features = program % blocks * plan.block + tl.arange(0, plan.block)[None, :]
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


@triton.jit
def _grad_key_weight(
    grad_keys_ptr: tl.tensor,
    real_ptr: tl.tensor,
    values_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """dW3 = dK^T H, summed in float32. A program for each part of the rows and [BM, BM] of the result."""
    across: tl.constexpr = (plan.width - 1) // plan.block + 1
    blocks: tl.constexpr = across * ((plan.key_dim - 1) // plan.block + 1)
    part, parts = (program // blocks).to(tl.int64), programs // blocks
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


@kernel
def projection_backward_kernel(
    grad_keys_ptr: tl.tensor,  # [stop - start, K]
    real_ptr: tl.tensor,  # [R] or None
    values_ptr: tl.tensor,  # [R, D]
    key_weight_ptr: tl.tensor,  # [K, D]
    directions_ptr: tl.tensor,  # [B, D]; but for indexed input the pooling's part of dH itself, [R, D]
    shares_ptr: tl.tensor,  # [R, 2], or None for indexed input
    owners_ptr: tl.tensor,  # [R], likewise
    grad_values_ptr: tl.tensor,  # [R, D] out, or None. Without tensor cores it comes holding torch's dK W3.
    partials_ptr: tl.tensor,  # [parts, K, D] of dW3, or None: set by the first chunk and added to by the others
    start: tl.tensor,
    stop: tl.tensor,
    documents: tl.tensor,
    split: tl.tensor,  # the programs of dW3. They come first, since they take longest.
    plan: tl.constexpr,
) -> None:
    """The products share a launch, and nothing that either writes."""
    program = tl.program_id(0)
    if program < split:
        if partials_ptr is not None:
            _grad_key_weight(grad_keys_ptr, real_ptr, values_ptr, partials_ptr, program, split, start, stop, plan)
    elif grad_values_ptr is not None:
        _grad_values(
            grad_keys_ptr, real_ptr, key_weight_ptr, directions_ptr, shares_ptr, owners_ptr, grad_values_ptr,
            program - split, start, stop, documents, plan,
        )  # fmt: skip
