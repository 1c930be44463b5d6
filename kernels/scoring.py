"""Equation (2) for one tile of rows and one group of topics."""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.layout import real_tokens
from tae_fast.kernels.primitives import add_product, exp_twice, kernel, load_wide, reciprocal, tanh, wide_zeros

# Up to this |q|, the factored forms' denominators and their products are normal float32 numbers.
LARGEST_QUERY = tl.constexpr(16.0)
# The forward's factored form errs by two epsilons of w in each term, however small tanh is, and rounds its sum at the
# size of w1's. Up to so many float32 epsilons in all, a score's error is a tenth of the accuracy rule's floor.
LARGEST_ERROR = tl.constexpr(16.0)
LARGEST_ERROR_OF_HALVES = tl.constexpr(1024.0)


@triton.jit
def largest_queries(queries_ptr: tl.tensor, columns: tl.tensor, size: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """The largest |q| in each of `size` columns. It may miss a NaN, which either form of tanh passes on."""
    largest = wide_zeros(queries_ptr, size)
    for first in range(0, plan.topics, plan.group):
        topics = first + tl.arange(0, plan.group)[:, None]
        query_ptrs = queries_ptr + topics * plan.attention_dim + columns[None, :]
        queries = load_wide(query_ptrs, (topics < plan.topics) & (columns[None, :] < plan.attention_dim))
        largest = tl.maximum(largest, tl.max(tl.abs(queries), 0))
    return largest


@triton.jit
def _may_factor(queries_ptr: tl.tensor, score_weight_ptr: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """It looks at no token, so every tile of every document gets the same answer."""
    sums = wide_zeros(queries_ptr, 256)
    squares = sums
    for start in range(0, plan.attention_dim, 256):
        columns = start + tl.arange(0, 256)
        weights = load_wide(score_weight_ptr + columns, columns < plan.attention_dim)
        in_range = largest_queries(queries_ptr, columns, 256, plan) <= LARGEST_QUERY
        sums += weights
        squares += tl.where(in_range, weights * weights, float("inf"))
    half: tl.constexpr = queries_ptr.dtype.element_ty.primitive_bitwidth == 16
    allowed: tl.constexpr = LARGEST_ERROR_OF_HALVES if half else LARGEST_ERROR
    total = tl.sum(sums)
    return 4 * tl.sum(squares) + total * total <= allowed * allowed


@triton.jit
def _load_opaquely(pointers: tl.tensor, live: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`load_wide`. Where it sees a half type widen, Triton 3.6 shares the narrow values among the threads rather than
    their exponentials, which every thread then repeats."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if plan.ptx and dtype.primitive_bitwidth == 16:
        widen: tl.constexpr = "cvt.f32.f16 $0, $1;" if dtype == tl.float16 else "mov.b32 $0, {0, $1};"
        loaded = tl.inline_asm_elementwise(widen, "=f,h", [tl.load(pointers, live, other=0.0)], tl.float32, True, 1)
    else:
        loaded = load_wide(pointers, live)
    return loaded


@triton.jit
def _load_columns(
    query_rows: tl.tensor,
    key_rows: tl.tensor,
    score_weight_ptr: tl.tensor,
    live_topics: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    plan: tl.constexpr,
) -> tuple[Any, Any, Any]:
    """BP columns of the queries, [BN, BP], the keys, [BL, BP], and w1, [1, BP]."""
    columns = start + tl.arange(0, plan.pairs)[None, :]
    live = columns < plan.attention_dim
    return (
        _load_opaquely(query_rows[:, None] + columns, live_topics[:, None] & live, plan),
        _load_opaquely(key_rows[:, None] + columns, real[:, None] & live, plan),
        load_wide(score_weight_ptr + columns, live),
    )


@triton.jit
def _fraction(queries: tl.tensor, keys: tl.tensor, score_weight: tl.tensor) -> tuple[Any, Any]:
    """w (1 - tanh(q + k)) / 2 = w b / (b + exp(2q) a): the numerator, [1, BL, BP], and denominator, [BN, BL, BP].

    a / b = exp(2k), and the larger of them is 1, so that no key overflows and nothing cancels.
    """
    smaller = exp_twice(-tl.abs(keys))
    a = tl.where(keys > 0, 1, smaller)
    b = tl.where(keys > 0, smaller, 1)
    return (score_weight * b)[None, :, :], exp_twice(queries)[:, None, :] * a[None, :, :] + b[None, :, :]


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
    """[BN, BL], up to a constant for each topic: the factored form leaves out the sum of w1.

    Triton spreads a tile's last axes over the threads. Each thread so has one row and one pair of columns for all BN
    topics, and the loops sum nothing across threads.
    """
    query_rows = queries_ptr + topics * plan.attention_dim
    key_rows = keys_ptr + rows * plan.attention_dim
    live = topics < plan.topics
    terms = wide_zeros(keys_ptr, plan.group, plan.tile, plan.pairs)
    if _may_factor(queries_ptr, score_weight_ptr, plan):
        for start in range(0, plan.attention_dim, 2 * plan.pairs):
            queries, keys, weight = _load_columns(query_rows, key_rows, score_weight_ptr, live, real, start, plan)
            left, below_left = _fraction(queries, keys, -2 * weight)
            second = start + plan.pairs
            queries, keys, weight = _load_columns(query_rows, key_rows, score_weight_ptr, live, real, second, plan)
            right, below_right = _fraction(queries, keys, -2 * weight)
            terms += (left * below_right + right * below_left) * reciprocal(below_left * below_right, plan)
    else:
        for start in range(0, plan.attention_dim, plan.pairs):
            queries, keys, weight = _load_columns(query_rows, key_rows, score_weight_ptr, live, real, start, plan)
            terms += weight[None, :, :] * tanh(queries[:, None, :] + keys[None, :, :], keys_ptr.dtype.element_ty, plan)
    return tl.sum(terms, 2)


@triton.jit
def row_products(
    left_ptr: tl.tensor,
    left_rows: tl.tensor,  # [BM]
    left_live: tl.tensor,
    right_ptr: tl.tensor,
    right_rows: tl.tensor,  # [BM]
    right_live: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """[BM, BM] dot products of rows of D: with rows of H and of W3, keys that never leave the registers.

    The caller puts on the right what it will sum over, since a row of the result lies in few threads.
    """
    total = wide_zeros(left_ptr, plan.block, plan.block)
    features = tl.arange(0, plan.depth)
    left_ptrs = left_ptr + left_rows[:, None].to(tl.int64) * plan.width + features[None, :]  # [BM, BK]
    right_ptrs = right_ptr + right_rows[None, :].to(tl.int64) * plan.width + features[:, None]  # [BK, BM]
    for start in range(0, plan.width, plan.depth):
        inside = start + features < plan.width
        left = tl.load(left_ptrs + start, left_live[:, None] & inside[None, :], other=0.0)
        right = tl.load(right_ptrs + start, inside[:, None] & right_live[None, :], other=0.0)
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
    """[1, BL]."""
    scores = wide_zeros(values_ptr, plan.tile)
    for start in range(0, plan.attention_dim, plan.block):
        own = start + tl.arange(0, plan.block)
        columns, live = topic * plan.attention_dim + own, own < plan.attention_dim
        if plan.tensor_cores:
            keys = row_products(values_ptr, rows, real, keys_ptr, columns, live, plan)  # [BL, BM]
        else:
            keys = load_wide(keys_ptr + rows[:, None] * plan.key_dim + columns[None, :], real[:, None] & live[None, :])
        activation = tanh(keys + load_wide(queries_ptr + columns, live)[None, :], values_ptr.dtype.element_ty, plan)
        scores += tl.sum(activation * load_wide(score_weight_ptr + columns, live)[None, :], 1)
    return scores[None, :]


@triton.jit
def score(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # [R, K]; but with per-topic weights on tensor cores W3, [K, D], which makes the keys here
    score_weight_ptr: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,  # [BL]
    real: tl.tensor,  # [BL]
    plan: tl.constexpr,
) -> tl.tensor:
    """[BN, BL]."""
    if plan.per_topic:
        scores = _per_topic_scores(values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, rows, real, plan)
    else:
        topics = group * plan.group + tl.arange(0, plan.group)
        scores = _shared_scores(queries_ptr, keys_ptr, score_weight_ptr, topics, rows, real, plan)
    return scores


@kernel
def row_scores_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [R] or None
    queries_ptr: tl.tensor,  # [N, A]
    keys_ptr: tl.tensor,  # see `score`. Its keys are those of the rows from `start` on.
    score_weight_ptr: tl.tensor,  # [A] or [N, A]
    scores_ptr: tl.tensor,  # [R, N] out, at real rows
    start: tl.tensor,
    stop: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Scores the rows `start` to `stop` ahead of the forward: a program for each tile of rows and group of topics."""
    groups: tl.constexpr = (plan.topics - 1) // plan.group + 1
    tile, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    places = tile * plan.tile + tl.arange(0, plan.tile)
    rows, topics = start + places, group * plan.group + tl.arange(0, plan.group)[:, None]
    real = real_tokens(real_ptr, rows, rows < stop)
    values_ptr += start.to(tl.int64) * plan.width
    scores = score(values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, places, real, plan)
    tl.store(scores_ptr + rows[None, :] * plan.topics + topics, scores, (topics < plan.topics) & real[None, :])
