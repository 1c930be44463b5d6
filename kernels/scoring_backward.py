"""The backward of scoring.py: from the scores' gradient de to the gradients of the keys, the queries and w1.

With t = tanh(q_i + k_j), which is computed again, and w one element of w1, each of the A columns has

    dk_j = w sum_i de_ij (1 - t^2)      dq_i = w sum_j de_ij (1 - t^2)      dw = sum_ij de_ij t

Documents play no part here, since these sums run over all rows alike. The keys' gradient is written at real rows only,
and not at all if its pointer is None. plan.py explains the letters in the shape notes.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.layout import load_real, trim_padding
from tae_fast.kernels.primitives import (
    copysign,
    exp_2x,
    expm1_2x,
    kernel,
    load_upcast,
    new_accumulator,
    reciprocal,
    runtime_range,
    store_or_add,
    tanh,
)
from tae_fast.kernels.scoring import MAX_FACTORED_QUERY, max_abs_queries, row_products


@triton.jit
def _group_backward(
    real_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    grad_keys_ptr: tl.tensor,
    queries: tl.tensor,  # [BN, BA]
    score_weight: tl.tensor,  # [BA]
    first_topic: tl.tensor,
    columns: tl.tensor,  # [BA]
    part: tl.tensor,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    factored: tl.constexpr,
    plan: tl.constexpr,
) -> tuple[Any, Any]:
    """Takes one group of topics through this part's rows. Adds to dk, and returns dq, [BN, BA], and dw, [BA].

    Each thread has one column for all BN topics and BR rows, so no sum crosses threads. With Q = exp(2q),
    a / b = exp(2k) and v = 1 / (b + Q a), the `factored` form uses two identities in which nothing cancels:

        1 - t^2 = 4 Q a b v^2        t - tanh(q) = (1 + tanh(q)) (a - b) v

    For dw it sums de (t - tanh(q)), and at the end adds tanh(q) times the sum of de. Each term has a division of its
    own. A separate unit computes it, in parallel with the term's six other instructions, so sharing divisions among
    terms would only add multiplications.
    """
    topics = first_topic + tl.arange(0, plan.group_topics)[None, :]
    grad_queries = new_accumulator(keys_ptr, plan.group_topics, plan.backward_columns)
    grad_score_weight = new_accumulator(keys_ptr, plan.backward_columns)
    if factored:
        exp_2q = exp_2x(queries)
        one_plus_tanh_q = 2 * exp_2q * reciprocal(1 + exp_2q, plan)
    # A plain term needs more registers, and a kernel reserves those of its hungriest loop. So it takes half the rows.
    step: tl.constexpr = plan.backward_step if factored else max(plan.backward_step // 2, 1)
    grad_score_sums = new_accumulator(keys_ptr, step, plan.group_topics)
    for first_row in runtime_range(part * plan.backward_span, num_rows, num_parts * plan.backward_span):
        begin, end = trim_padding(real_ptr, first_row, num_rows, plan.backward_span)
        for position in runtime_range(begin, end, step):
            positions = position + tl.arange(0, step)[:, None]
            rows = first_row + positions  # [BR, 1]
            real = load_real(real_ptr, rows, positions < end)
            key_elements = rows * plan.attention_dim + columns[None, :]  # [BR, BA]
            key_mask = real & (columns[None, :] < plan.attention_dim)
            # A new axis costs a trip through shared memory, so it is added once, before anything is computed.
            keys = load_upcast(keys_ptr + key_elements, key_mask)[:, None, :]
            grad_score_ptrs = grad_scores_ptr + rows * plan.num_topics + topics
            grad_scores = load_upcast(grad_score_ptrs, real & (topics < plan.num_topics))
            grad_score_sums += grad_scores
            grad_scores = grad_scores[:, :, None]
            if factored:
                # A factor that all terms of a sum have in common is applied after the sum. The sums over axis 1 of
                # `a_times_b` and `a_minus_b` only drop that axis, whose length is 1.
                a_times_b = exp_2x(-tl.abs(keys))  # The larger of a and b is 1, so this is also the smaller.
                a = tl.where(keys < 0, a_times_b, 1)
                b = tl.where(keys < 0, 1, a_times_b)
                a_minus_b = copysign(expm1_2x(-tl.abs(keys), a_times_b, keys_ptr.dtype.element_ty), keys)
                v = reciprocal(b + exp_2q[None, :, :] * a, plan)  # [BR, BN, BA]
                de_v = grad_scores * v
                de_v2 = de_v * v
                grad_queries += tl.sum(de_v2 * a_times_b, 0)
                grad_keys = 4 * tl.sum(a_times_b, 1) * tl.sum(de_v2 * exp_2q[None, :, :], 1)
                grad_score_weight += tl.sum(tl.sum(a_minus_b, 1) * tl.sum(de_v * one_plus_tanh_q[None, :, :], 1), 0)
            else:
                activation = tanh(queries[None, :, :] + keys, keys_ptr.dtype.element_ty, plan)
                de_t = grad_scores * activation
                de_slope = grad_scores - de_t * activation  # This is de (1 - t^2).
                grad_queries += tl.sum(de_slope, 0)
                grad_keys = tl.sum(de_slope, 1)
                grad_score_weight += tl.sum(tl.sum(de_t, 1), 0)
            if grad_keys_ptr is not None:
                grad_keys *= score_weight[None, :]
                grad_key_ptrs = grad_keys_ptr + key_elements
                if plan.num_topics > plan.group_topics:
                    store_or_add(grad_key_ptrs, grad_keys, key_mask, add=first_topic > 0)
                else:
                    tl.store(grad_key_ptrs, grad_keys, key_mask)
    if factored:
        grad_queries *= 4 * exp_2q
        grad_score_weight += tl.sum((one_plus_tanh_q - 1) * tl.sum(grad_score_sums, 0)[:, None], 0)
    return grad_queries * score_weight[None, :], grad_score_weight


@kernel
def shared_backward_kernel(
    queries_ptr: tl.tensor,  # [N, A]
    real_ptr: tl.tensor,  # [R] or None
    keys_ptr: tl.tensor,  # [R, A]
    score_weight_ptr: tl.tensor,  # [A]
    grad_scores_ptr: tl.tensor,  # [R, N]
    grad_keys_ptr: tl.tensor,  # [R, A] out, or None
    query_partials_ptr: tl.tensor,  # [num_parts, N, A] out: each part's sum for dq
    score_weight_partials_ptr: tl.tensor,  # [num_parts, A] out: each part's sum for dw
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """The backward with shared weights. There is a program for each part of the rows and each block of BA columns.

    The rows are cut into spans, which are dealt out to the parts in turn.
    """
    column_blocks: tl.constexpr = (plan.attention_dim - 1) // plan.backward_columns + 1
    part = (tl.program_id(0) // column_blocks).to(tl.int64)
    columns = tl.program_id(0) % column_blocks * plan.backward_columns + tl.arange(0, plan.backward_columns)
    score_weight = load_upcast(score_weight_ptr + columns, columns < plan.attention_dim)
    grad_score_weight = new_accumulator(keys_ptr, plan.backward_columns)
    may_factor = tl.max(max_abs_queries(queries_ptr, columns, plan.backward_columns, plan)) <= MAX_FACTORED_QUERY
    for first_topic in range(0, plan.num_topics, plan.group_topics):
        topics = first_topic + tl.arange(0, plan.group_topics)[:, None]
        elements = topics * plan.attention_dim + columns[None, :]  # [BN, BA]
        mask = (topics < plan.num_topics) & (columns[None, :] < plan.attention_dim)
        queries = load_upcast(queries_ptr + elements, mask)
        # Each form is compiled as a loop of its own, so `factored` must be a constant in each call.
        if may_factor:
            grad_queries, group_grad_score_weight = _group_backward(
                real_ptr,
                keys_ptr,
                grad_scores_ptr,
                grad_keys_ptr,
                queries,
                score_weight,
                first_topic,
                columns,
                part,
                num_parts,
                num_rows,
                factored=True,
                plan=plan,
            )
        else:
            grad_queries, group_grad_score_weight = _group_backward(
                real_ptr,
                keys_ptr,
                grad_scores_ptr,
                grad_keys_ptr,
                queries,
                score_weight,
                first_topic,
                columns,
                part,
                num_parts,
                num_rows,
                factored=False,
                plan=plan,
            )
        grad_score_weight += group_grad_score_weight
        tl.store(query_partials_ptr + part * plan.num_topics * plan.attention_dim + elements, grad_queries, mask)
        tl.debug_barrier()  # The next group of topics adds to the keys' gradient that this one stored.
    partial_ptrs = score_weight_partials_ptr + part * plan.attention_dim + columns
    tl.store(partial_ptrs, grad_score_weight, columns < plan.attention_dim)


@kernel
def per_topic_backward_kernel(
    values_ptr: tl.tensor,  # [R, D]
    queries_ptr: tl.tensor,  # [N, A]
    real_ptr: tl.tensor,  # [R] or None
    keys_ptr: tl.tensor,  # the chunk's keys, [chunk's rows, N, A]; but on tensor cores W3, [N, A, D]
    score_weight_ptr: tl.tensor,  # [N, A]
    grad_scores_ptr: tl.tensor,  # [R, N]
    grad_keys_ptr: tl.tensor,  # [chunk's rows, N, A] out, or None
    query_partials_ptr: tl.tensor,  # [tiles, N, A] out: each tile's sum for dq
    score_weight_partials_ptr: tl.tensor,  # [tiles, N, A] out: each tile's sum for dw
    chunk_begin: tl.tensor,
    chunk_end: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """The backward with per-topic weights, for one chunk of rows.

    There is a program for each tile of BM rows, each topic and each block of BM columns. The first chunk is the
    longest, so it sets every partial sum, and the later chunks add to them.
    """
    column_blocks: tl.constexpr = (plan.attention_dim - 1) // plan.product_block + 1
    program = tl.program_id(0)
    tile = (program // (column_blocks * plan.num_topics)).to(tl.int64)
    topic = program // column_blocks % plan.num_topics
    topic_columns = program % column_blocks * plan.product_block + tl.arange(0, plan.product_block)  # among its A
    columns = topic * plan.attention_dim + topic_columns  # [BM], among all K columns
    column_mask = topic_columns < plan.attention_dim
    first_row = chunk_begin + tile * plan.product_block
    local = tl.arange(0, plan.product_block)
    rows = first_row + local  # [BM]
    in_bounds = local < (chunk_end - first_row).to(tl.int32)  # A chunk has far fewer than 2^31 rows.
    real = load_real(real_ptr, rows, in_bounds)

    grad_queries = new_accumulator(values_ptr, plan.product_block)
    grad_score_weight = grad_queries
    if tl.max(real.to(tl.int32)) > 0:
        key_elements = (rows[None, :] - chunk_begin) * plan.key_dim + columns[:, None]  # [BM columns, BM rows]
        if plan.tensor_cores:
            keys = row_products(keys_ptr, columns, column_mask, values_ptr, rows, real, plan)
        else:
            keys = load_upcast(keys_ptr + key_elements, real[None, :] & column_mask[:, None])
        queries = load_upcast(queries_ptr + columns, column_mask)[:, None]
        activation = tanh(keys + queries, values_ptr.dtype.element_ty, plan)
        grad_score_ptrs = grad_scores_ptr + (first_row * plan.num_topics + topic) + local * plan.num_topics
        grad_scores = load_upcast(grad_score_ptrs, in_bounds)[None, :]
        de_t = grad_scores * activation
        grad_score_weight = tl.sum(de_t, 1)
        grad_keys = (grad_scores - de_t * activation) * load_upcast(score_weight_ptr + columns, column_mask)[:, None]
        grad_queries = tl.sum(grad_keys, 1)
        if grad_keys_ptr is not None:
            tl.store(grad_keys_ptr + key_elements, grad_keys, real[None, :] & column_mask[:, None])
    query_partial_ptrs = query_partials_ptr + tile * plan.key_dim + columns
    store_or_add(query_partial_ptrs, grad_queries, column_mask, add=chunk_begin > 0)
    score_weight_partial_ptrs = score_weight_partials_ptr + tile * plan.key_dim + columns
    store_or_add(score_weight_partial_ptrs, grad_score_weight, column_mask, add=chunk_begin > 0)
