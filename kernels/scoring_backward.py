"""From the gradient of the rows' scores to those of the keys, the queries and w1, with tanh computed again.

From here on documents play no part: the rows are one list. The keys' gradient is written at real rows only, and not
at all if its pointer is None.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.layout import real_extent, real_tokens
from tae_fast.kernels.primitives import (
    excess,
    exp_twice,
    kernel,
    load_wide,
    reciprocal,
    steps,
    store_or_add,
    tanh,
    wide_zeros,
    with_sign,
)
from tae_fast.kernels.scoring import LARGEST_QUERY, largest_queries, row_products


@triton.jit
def _sweep(
    real_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    grad_keys_ptr: tl.tensor,
    queries: tl.tensor,  # [BN, BA]
    score_weight: tl.tensor,  # [BA]
    first_topic: tl.tensor,
    columns: tl.tensor,  # [BA]
    part: tl.tensor,
    parts: tl.tensor,
    row_count: tl.tensor,
    factored: tl.constexpr,
    plan: tl.constexpr,
) -> tuple[Any, Any]:
    """One group of topics over this part's rows: the gradients of the queries, [BN, BA], and of w1, [BA].

    Each thread has one column for all BN topics and BT rows, so no sum crosses threads. One division for each term
    keeps pace with the six other instructions, and sharing it would add to those.

    For w1's gradient the factored form sums de (tanh(q + k) - tanh(q)), and then adds tanh(q) times the sum of de.
    """
    topics = first_topic + tl.arange(0, plan.group)[None, :]
    grad_queries = wide_zeros(keys_ptr, plan.group, plan.sweep_columns)
    grad_score_weight = wide_zeros(keys_ptr, plan.sweep_columns)
    if factored:
        queries = exp_twice(queries)
        lifts = 2 * queries * reciprocal(1 + queries, plan)  # 1 + tanh(q)
    # The plain tanh needs more registers for a term, which the factored loop would have to reserve too.
    size: tl.constexpr = plan.sweep_tokens if factored else max(plan.sweep_tokens // 2, 1)
    totals = wide_zeros(keys_ptr, size, plan.group)  # of de
    for start in steps(part * plan.sweep_span, row_count, parts * plan.sweep_span):
        first, last = real_extent(real_ptr, start, row_count, plan.sweep_span)
        for step in steps(first, last, size):
            within = step + tl.arange(0, size)[:, None]
            rows = start + within  # [BT, 1]
            real = real_tokens(real_ptr, rows, within < last)
            places = rows * plan.attention_dim + columns[None, :]  # [BT, BA]
            live = real & (columns[None, :] < plan.attention_dim)
            # A new axis costs a trip through shared memory, so it is added once, before anything is computed.
            keys = load_wide(keys_ptr + places, live)[:, None, :]
            grad_score_ptrs = grad_scores_ptr + rows * plan.topics + topics
            grad_scores = load_wide(grad_score_ptrs, real & (topics < plan.topics))
            totals += grad_scores
            grad_scores = grad_scores[:, :, None]
            if factored:  # the factors that a whole sum has in common wait until it is done
                smaller = exp_twice(-tl.abs(keys))  # exp(2k) = above / below, and the larger of them is 1
                above, below = tl.where(keys < 0, smaller, 1), tl.where(keys < 0, 1, smaller)
                difference = with_sign(excess(-tl.abs(keys), smaller, keys_ptr.dtype.element_ty), keys)
                inverse = reciprocal(below + queries[None, :, :] * above, plan)  # [BT, BN, BA]
                once = grad_scores * inverse
                twice = once * inverse
                grad_queries += tl.sum(twice * smaller, 0)
                grad_keys = 4 * tl.sum(smaller, 1) * tl.sum(twice * queries[None, :, :], 1)
                grad_score_weight += tl.sum(tl.sum(difference, 1) * tl.sum(once * lifts[None, :, :], 1), 0)
            else:
                activation = tanh(queries[None, :, :] + keys, keys_ptr.dtype.element_ty, plan)
                weighted = grad_scores * activation
                grad_sums = grad_scores - weighted * activation  # of q + k, less the factor w
                grad_queries += tl.sum(grad_sums, 0)
                grad_keys = tl.sum(grad_sums, 1)
                grad_score_weight += tl.sum(tl.sum(weighted, 1), 0)
            if grad_keys_ptr is not None:
                grad_keys *= score_weight[None, :]
                if plan.topics > plan.group:
                    store_or_add(grad_keys_ptr + places, grad_keys, live, first_topic > 0)
                else:
                    tl.store(grad_keys_ptr + places, grad_keys, live)
    if factored:
        grad_queries *= 4 * queries
        grad_score_weight += tl.sum((lifts - 1) * tl.sum(totals, 0)[:, None], 0)
    return grad_queries * score_weight[None, :], grad_score_weight


@kernel
def shared_backward_kernel(
    queries_ptr: tl.tensor,  # [N, A]
    real_ptr: tl.tensor,  # [R] or None
    keys_ptr: tl.tensor,  # [R, A]
    score_weight_ptr: tl.tensor,  # [A]
    grad_scores_ptr: tl.tensor,  # [R, N]
    grad_keys_ptr: tl.tensor,  # [R, A] out
    query_partials_ptr: tl.tensor,  # [parts, N, A] out
    score_partials_ptr: tl.tensor,  # [parts, A] out
    parts: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each part of the rows and block of columns."""
    blocks: tl.constexpr = (plan.attention_dim - 1) // plan.sweep_columns + 1
    part = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * plan.sweep_columns + tl.arange(0, plan.sweep_columns)
    score_weight = load_wide(score_weight_ptr + columns, columns < plan.attention_dim)
    grad_score_weight = wide_zeros(keys_ptr, plan.sweep_columns)
    factored = tl.max(largest_queries(queries_ptr, columns, plan.sweep_columns, plan)) <= LARGEST_QUERY
    for first_topic in range(0, plan.topics, plan.group):
        topics = first_topic + tl.arange(0, plan.group)[:, None]
        places = topics * plan.attention_dim + columns[None, :]  # [BN, BA]
        live = (topics < plan.topics) & (columns[None, :] < plan.attention_dim)
        queries = load_wide(queries_ptr + places, live)
        if factored:
            grad_queries, of_group = _sweep(
                real_ptr, keys_ptr, grad_scores_ptr, grad_keys_ptr, queries, score_weight, first_topic, columns,
                part, parts, row_count, True, plan,
            )  # fmt: skip
        else:
            grad_queries, of_group = _sweep(
                real_ptr, keys_ptr, grad_scores_ptr, grad_keys_ptr, queries, score_weight, first_topic, columns,
                part, parts, row_count, False, plan,
            )  # fmt: skip
        grad_score_weight += of_group
        tl.store(query_partials_ptr + part * plan.topics * plan.attention_dim + places, grad_queries, live)
        tl.debug_barrier()  # the next group adds to the keys' gradient that this one stored
    tl.store(score_partials_ptr + part * plan.attention_dim + columns, grad_score_weight, columns < plan.attention_dim)


@kernel
def per_topic_backward_kernel(
    values_ptr: tl.tensor,  # [R, D]
    queries_ptr: tl.tensor,  # [N, A]
    real_ptr: tl.tensor,  # [R] or None
    keys_ptr: tl.tensor,  # on tensor cores W3, [N, A, D]; otherwise the chunk's keys, [stop - start, N, A]
    score_weight_ptr: tl.tensor,  # [N, A]
    grad_scores_ptr: tl.tensor,  # [R, N]
    grad_keys_ptr: tl.tensor,  # [stop - start, N, A] out
    query_partials_ptr: tl.tensor,  # [tiles, N, A]: set by the first chunk, the longest, and added to by the others
    score_partials_ptr: tl.tensor,  # [tiles, N, A] likewise
    start: tl.tensor,
    stop: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """For the chunk of rows `start` to `stop`: a program for each tile of rows, topic and block of columns."""
    blocks: tl.constexpr = (plan.attention_dim - 1) // plan.block + 1
    program = tl.program_id(0)
    tile, topic = (program // (blocks * plan.topics)).to(tl.int64), program // blocks % plan.topics
    own = program % blocks * plan.block + tl.arange(0, plan.block)
    columns, live = topic * plan.attention_dim + own, own < plan.attention_dim  # [BM]
    first, within = start + tile * plan.block, tl.arange(0, plan.block)
    rows, inside = first + within, within < (stop - first).to(tl.int32)  # [BM]; a chunk is far under 2^31 rows
    real = real_tokens(real_ptr, rows, inside)

    grad_queries = wide_zeros(values_ptr, plan.block)
    grad_score_weight = grad_queries
    if tl.max(real.to(tl.int32)) > 0:
        places = (rows[None, :] - start) * plan.key_dim + columns[:, None]  # [BM columns, BM rows]
        if plan.tensor_cores:
            keys = row_products(keys_ptr, columns, live, values_ptr, rows, real, plan)
        else:
            keys = load_wide(keys_ptr + places, real[None, :] & live[:, None])
        activation = tanh(keys + load_wide(queries_ptr + columns, live)[:, None], values_ptr.dtype.element_ty, plan)
        grad_scores = load_wide(grad_scores_ptr + (first * plan.topics + topic) + within * plan.topics, inside)[None, :]
        weighted = grad_scores * activation
        grad_score_weight = tl.sum(weighted, 1)
        grad_keys = (grad_scores - weighted * activation) * load_wide(score_weight_ptr + columns, live)[:, None]
        grad_queries = tl.sum(grad_keys, 1)
        if grad_keys_ptr is not None:
            tl.store(grad_keys_ptr + places, grad_keys, real[None, :] & live[:, None])
    store_or_add(query_partials_ptr + tile * plan.key_dim + columns, grad_queries, live, start > 0)
    store_or_add(score_partials_ptr + tile * plan.key_dim + columns, grad_score_weight, live, start > 0)
