"""The scores e_ij = w1 . tanh(q_i + k_j), the paper's equation (2), for one tile of rows and one group of topics.

With shared weights every key meets every query. tanh(q + k) is then *factored* into exp(2q) and exp(2k), which are
computed outside the inner loop. Where that would overflow or lose too many digits, and with per-topic weights, each
term takes a *plain* tanh. plan.py explains the letters in the shape notes.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.layout import load_real
from tae_fast.kernels.primitives import add_product, exp_2x, kernel, load_upcast, new_accumulator, reciprocal, tanh

# Up to this |q|, the factored form's denominators, and the product of two of them, are normal float32 numbers.
MAX_FACTORED_QUERY = tl.constexpr(16.0)
# The factored form may add this much absolute error to a score, in float32 epsilons. It is a tenth of the relative
# error that docs/interface.md allows any float32 result.
MAX_SCORE_ERROR = tl.constexpr(16.0)
MAX_SCORE_ERROR_16_BIT = tl.constexpr(1024.0)  # float16 and bfloat16 results are allowed a larger error.


@triton.jit
def max_abs_queries(
    queries_ptr: tl.tensor, columns: tl.tensor, num_columns: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """The largest |q| of any topic in each of `columns`. It may miss a NaN, which both forms of tanh pass on."""
    largest = new_accumulator(queries_ptr, num_columns)
    for first_topic in range(0, plan.num_topics, plan.group_topics):
        topics = first_topic + tl.arange(0, plan.group_topics)[:, None]
        query_ptrs = queries_ptr + topics * plan.attention_dim + columns[None, :]
        queries = load_upcast(query_ptrs, (topics < plan.num_topics) & (columns[None, :] < plan.attention_dim))
        largest = tl.maximum(largest, tl.max(tl.abs(queries), 0))
    return largest


@triton.jit
def _may_factor(queries_ptr: tl.tensor, score_weight_ptr: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Whether the factored form is safe for these weights. It reads no token, so all programs get the same answer.

    Each term errs by about two epsilons times its weight w, however small tanh is, and the terms' sum is rounded at
    the size of sum(w). A score's error in epsilons is therefore about the root of 4 sum(w^2) + sum(w)^2.
    """
    step: tl.constexpr = 256
    sums = new_accumulator(queries_ptr, step)
    squares = sums
    for first_column in range(0, plan.attention_dim, step):
        columns = first_column + tl.arange(0, step)
        weights = load_upcast(score_weight_ptr + columns, columns < plan.attention_dim)
        in_range = max_abs_queries(queries_ptr, columns, step, plan) <= MAX_FACTORED_QUERY
        sums += weights
        squares += tl.where(in_range, weights * weights, float("inf"))  # Too large a query counts as infinite error.
    is_16_bit: tl.constexpr = queries_ptr.dtype.element_ty.primitive_bitwidth == 16
    max_error: tl.constexpr = MAX_SCORE_ERROR_16_BIT if is_16_bit else MAX_SCORE_ERROR
    total = tl.sum(sums)
    return 4 * tl.sum(squares) + total * total <= max_error * max_error


@triton.jit
def _load_with_hidden_upcast(pointers: tl.tensor, mask: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`load_upcast`, with the cast from a 16-bit dtype hidden from the compiler in inline PTX.

    Where Triton 3.6 sees that cast, it passes the 16-bit values between threads instead of their exponentials. Every
    thread then computes the same exponentials again.
    """
    dtype: tl.constexpr = pointers.dtype.element_ty
    if plan.inline_ptx and dtype.primitive_bitwidth == 16:
        upcast: tl.constexpr = "cvt.f32.f16 $0, $1;" if dtype == tl.float16 else "mov.b32 $0, {0, $1};"
        loaded = tl.inline_asm_elementwise(upcast, "=f,h", [tl.load(pointers, mask, other=0.0)], tl.float32, True, 1)
    else:
        loaded = load_upcast(pointers, mask)
    return loaded


@triton.jit
def _load_columns(
    query_ptrs: tl.tensor,  # [BN], the start of each topic's query
    key_ptrs: tl.tensor,  # [BL], the start of each row's key
    score_weight_ptr: tl.tensor,
    topic_mask: tl.tensor,
    real: tl.tensor,
    first_column: tl.tensor,
    plan: tl.constexpr,
) -> tuple[Any, Any, Any]:
    """Loads BP columns of the queries, [BN, BP], of the keys, [BL, BP], and of w1, [1, BP]."""
    columns = first_column + tl.arange(0, plan.column_pairs)[None, :]
    column_mask = columns < plan.attention_dim
    return (
        _load_with_hidden_upcast(query_ptrs[:, None] + columns, topic_mask[:, None] & column_mask, plan),
        _load_with_hidden_upcast(key_ptrs[:, None] + columns, real[:, None] & column_mask, plan),
        load_upcast(score_weight_ptr + columns, column_mask),
    )


@triton.jit
def _factored_fraction(queries: tl.tensor, keys: tl.tensor, weight: tl.tensor) -> tuple[Any, Any]:
    """Writes weight * (1 - tanh(q + k)) / 2 as weight * b / (b + exp(2q) a).

    Here a / b = exp(2k), and the larger of a and b is 1, so that no key overflows and nothing cancels. Returns the
    numerator, [1, BL, BP], and the denominator, [BN, BL, BP].
    """
    smaller = exp_2x(-tl.abs(keys))
    a = tl.where(keys > 0, 1, smaller)
    b = tl.where(keys > 0, smaller, 1)
    return (weight * b)[None, :, :], exp_2x(queries)[:, None, :] * a[None, :, :] + b[None, :, :]


@triton.jit
def _shared_scores(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    score_weight_ptr: tl.tensor,
    topics: tl.tensor,  # [BN]
    rows: tl.tensor,  # [BL]
    real: tl.tensor,  # [BL]
    plan: tl.constexpr,
) -> tl.tensor:
    """The scores with shared weights, [BN, BL]. The factored form leaves out sum(w1), which the softmax removes anyway.

    Triton spreads the last axes of a block over the threads. So each thread has one row and one pair of columns for all
    BN topics, and the loops sum nothing across threads.
    """
    query_ptrs = queries_ptr + topics * plan.attention_dim
    key_ptrs = keys_ptr + rows * plan.attention_dim
    topic_mask = topics < plan.num_topics
    terms = new_accumulator(keys_ptr, plan.group_topics, plan.tile_tokens, plan.column_pairs)
    if _may_factor(queries_ptr, score_weight_ptr, plan):
        # Two columns share one division: n1 / d1 + n2 / d2 = (n1 d2 + n2 d1) / (d1 d2).
        for first in range(0, plan.attention_dim, 2 * plan.column_pairs):
            queries, keys, weight = _load_columns(query_ptrs, key_ptrs, score_weight_ptr, topic_mask, real, first, plan)
            n1, d1 = _factored_fraction(queries, keys, -2 * weight)
            other = first + plan.column_pairs
            queries, keys, weight = _load_columns(query_ptrs, key_ptrs, score_weight_ptr, topic_mask, real, other, plan)
            n2, d2 = _factored_fraction(queries, keys, -2 * weight)
            terms += (n1 * d2 + n2 * d1) * reciprocal(d1 * d2, plan)
    else:
        for first in range(0, plan.attention_dim, plan.column_pairs):
            queries, keys, weight = _load_columns(query_ptrs, key_ptrs, score_weight_ptr, topic_mask, real, first, plan)
            terms += weight[None, :, :] * tanh(queries[:, None, :] + keys[None, :, :], keys_ptr.dtype.element_ty, plan)
    return tl.sum(terms, 2)


@triton.jit
def row_products(
    left_ptr: tl.tensor,  # a matrix with D columns
    left_rows: tl.tensor,  # [BM]
    left_mask: tl.tensor,  # [BM]
    right_ptr: tl.tensor,  # a matrix with D columns
    right_rows: tl.tensor,  # [BM]
    right_mask: tl.tensor,  # [BM]
    plan: tl.constexpr,
) -> tl.tensor:
    """`left[left_rows] @ right[right_rows].T`, [BM, BM]. From the values and W3, it makes keys that stay in registers.

    Sums along a row of the result are cheap, so a caller puts on the right the axis that it will sum over next.
    """
    total = new_accumulator(left_ptr, plan.product_block, plan.product_block)
    features = tl.arange(0, plan.product_depth)
    left_ptrs = left_ptr + left_rows[:, None].to(tl.int64) * plan.width + features[None, :]  # [BM, BK]
    right_ptrs = right_ptr + right_rows[None, :].to(tl.int64) * plan.width + features[:, None]  # [BK, BM]
    for first_feature in range(0, plan.width, plan.product_depth):
        feature_mask = first_feature + features < plan.width
        left = tl.load(left_ptrs + first_feature, left_mask[:, None] & feature_mask[None, :], other=0.0)
        right = tl.load(right_ptrs + first_feature, feature_mask[:, None] & right_mask[None, :], other=0.0)
        total = add_product(total, left, right, plan)
    return total


@triton.jit
def _per_topic_scores(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    score_weight_ptr: tl.tensor,
    topic: tl.tensor,
    rows: tl.tensor,  # [BL]
    real: tl.tensor,  # [BL]
    plan: tl.constexpr,
) -> tl.tensor:
    """One topic's scores with per-topic weights, [1, BL]."""
    scores = new_accumulator(values_ptr, plan.tile_tokens)
    for first_column in range(0, plan.attention_dim, plan.product_block):
        topic_columns = first_column + tl.arange(0, plan.product_block)  # among this topic's A columns
        columns = topic * plan.attention_dim + topic_columns  # among all K columns
        column_mask = topic_columns < plan.attention_dim
        if plan.tensor_cores:
            keys = row_products(values_ptr, rows, real, keys_ptr, columns, column_mask, plan)  # [BL, BM]
        else:
            key_ptrs = keys_ptr + rows[:, None] * plan.key_dim + columns[None, :]
            keys = load_upcast(key_ptrs, real[:, None] & column_mask[None, :])
        queries = load_upcast(queries_ptr + columns, column_mask)[None, :]
        activation = tanh(keys + queries, values_ptr.dtype.element_ty, plan)
        scores += tl.sum(activation * load_upcast(score_weight_ptr + columns, column_mask)[None, :], 1)
    return scores[None, :]


@triton.jit
def score(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    score_weight_ptr: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,  # [BL]
    real: tl.tensor,  # [BL]
    plan: tl.constexpr,
) -> tl.tensor:
    """The scores of `rows` for one group of topics, [BN, BL]. With per-topic weights a group is one topic.

    `keys_ptr` points to the keys, [R, K]. With per-topic weights on tensor cores it points to W3, [K, D], instead, and
    the keys are computed here.
    """
    if plan.per_topic:
        scores = _per_topic_scores(values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, rows, real, plan)
    else:
        topics = group * plan.group_topics + tl.arange(0, plan.group_topics)
        scores = _shared_scores(queries_ptr, keys_ptr, score_weight_ptr, topics, rows, real, plan)
    return scores


@kernel
def row_scores_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [R] or None
    queries_ptr: tl.tensor,  # [N, A]
    keys_ptr: tl.tensor,  # as `score` takes it, but with the keys of this chunk only
    score_weight_ptr: tl.tensor,  # [A], or [N, A] per topic
    scores_ptr: tl.tensor,  # [R, N] out, at real rows
    chunk_begin: tl.tensor,
    chunk_end: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Scores a chunk of rows ahead of `forward_kernel`, with a program for each tile of rows and group of topics."""
    num_groups: tl.constexpr = (plan.num_topics - 1) // plan.group_topics + 1
    tile = (tl.program_id(0) // num_groups).to(tl.int64)
    group = tl.program_id(0) % num_groups
    rows_in_chunk = tile * plan.tile_tokens + tl.arange(0, plan.tile_tokens)
    rows = chunk_begin + rows_in_chunk
    topics = group * plan.group_topics + tl.arange(0, plan.group_topics)[:, None]
    real = load_real(real_ptr, rows, rows < chunk_end)
    chunk_values_ptr = values_ptr + chunk_begin.to(tl.int64) * plan.width
    scores = score(chunk_values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, rows_in_chunk, real, plan)
    tl.store(scores_ptr + rows[None, :] * plan.num_topics + topics, scores, (topics < plan.num_topics) & real[None, :])
