"""From the scores to the output: the softmax, the weighted sum and the gate. plan.py explains the letters.

The softmax is taken in tiles, as in FlashAttention. A tile's partial softmax has three numbers for each topic:

    max_score      the tile's largest score
    sum_exp        the sum of exp(score - max_score) over the tile's tokens
    sum_exp_mean   the same sum, with each term times the mean of that token's features; only the topic gate needs it

The output is the sum of the tokens' rows, each weighted by one number, its *share*. A token's share is the sum of its
attention over the topics, with each topic weighted by the topic gate if the layer has that gate.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.gate import compute_gate
from tae_fast.kernels.layout import count_parts, find_rows
from tae_fast.kernels.primitives import load_rows, load_upcast, new_accumulator, runtime_range

LOWEST_FLOAT32 = tl.constexpr(-3.4028234663852886e38)
LOWEST_FLOAT64 = tl.constexpr(-1.7976931348623157e308)


@triton.jit
def lowest_finite(like: tl.tensor) -> tl.tensor:
    """The start of a running maximum, shaped as `like`. Minus infinity would give NaN when subtracted from itself."""
    return tl.full(like.shape, LOWEST_FLOAT64 if like.dtype == tl.float64 else LOWEST_FLOAT32, like.dtype)


@triton.jit
def _feature_means(values_ptr: tl.tensor, rows: tl.tensor, real: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """The mean of each of a tile's rows, [BL]."""
    step: tl.constexpr = min(2048 // plan.tile_tokens, plan.padded_width)  # A step holds at most 2,048 values.
    sums = new_accumulator(values_ptr, plan.tile_tokens, step)
    for first_feature in range(0, plan.width, step):
        features = first_feature + tl.arange(0, step)[None, :]
        sums += load_upcast(values_ptr + rows[:, None] * plan.width + features, real[:, None] & (features < plan.width))
    return tl.sum(sums, 1) / plan.width


@triton.jit
def partial_softmax(
    scores: tl.tensor, values_ptr: tl.tensor, rows: tl.tensor, real: tl.tensor, plan: tl.constexpr
) -> tuple[Any, Any, Any]:
    """From a tile's scores, [BN, BL], returns max_score, sum_exp and sum_exp_mean, each [BN]."""
    # The maximum may ignore a NaN score, but sum_exp passes it on.
    max_score = tl.max(tl.where(real[None, :], scores, -float("inf")), 1)
    max_score = tl.maximum(max_score, lowest_finite(max_score))  # Every token's bias may be minus infinity.
    exponentials = tl.where(real[None, :], tl.exp(scores - max_score[:, None]), 0)
    sum_exp = tl.sum(exponentials, 1)
    sum_exp_mean = sum_exp  # The feature gate never uses this value.
    if not plan.feature_gate:
        sum_exp_mean = tl.sum(exponentials * _feature_means(values_ptr, rows, real, plan)[None, :], 1)
    return max_score, sum_exp, sum_exp_mean


@triton.jit
def _merge_softmax(partials_ptr: tl.tensor, num_tiles: tl.tensor, plan: tl.constexpr) -> tuple[Any, Any, Any]:
    """Merges a document's partial softmaxes, [num_tiles, 3, N], into max_score, sum_exp and sum_exp_mean, each [PN].

    The sums follow the order of the tiles and not the order in which programs finished, so they repeat bit for bit.
    """
    topics = tl.arange(0, plan.padded_topics)[None, :]
    sum_exp = new_accumulator(partials_ptr, plan.padded_topics)
    sum_exp_mean = sum_exp
    max_score = lowest_finite(sum_exp)
    for first_tile in runtime_range(0, num_tiles, plan.softmax_step):
        tiles = (first_tile + tl.arange(0, plan.softmax_step)[:, None]).to(tl.int64)
        pointers = partials_ptr + tiles * 3 * plan.num_topics + topics  # [BR, PN]
        mask = (tiles < num_tiles) & (topics < plan.num_topics)
        # Other programs stored these, so the loads bypass this multiprocessor's own cache (".cg").
        tile_max = tl.load(pointers, mask, other=-float("inf"), cache_modifier=".cg")
        tile_sum_exp = tl.load(pointers + plan.num_topics, mask, other=0.0, cache_modifier=".cg")
        tile_sum_exp_mean = tl.load(pointers + 2 * plan.num_topics, mask, other=0.0, cache_modifier=".cg")
        new_max = tl.maximum(max_score, tl.max(tile_max, 0))
        old_scale = tl.exp(max_score - new_max)
        tile_scales = tl.exp(tile_max - new_max[None, :])
        sum_exp = sum_exp * old_scale + tl.sum(tile_sum_exp * tile_scales, 0)
        sum_exp_mean = sum_exp_mean * old_scale + tl.sum(tile_sum_exp_mean * tile_scales, 0)
        max_score = new_max
    return max_score, sum_exp, sum_exp_mean


@triton.jit
def pool(
    values_ptr: tl.tensor,
    real_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    index_ptr: tl.tensor,
    score_bias_ptr: tl.tensor,
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    document: tl.tensor,
    first_token: tl.tensor,
    length: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """Pools the positions from `begin` to `end` of a scored document. `forward_kernel` describes the pointers.

    It stores those tokens' attention, and returns the sum of their rows weighted by their shares, [PD]. With the topic
    gate, the call that begins at 0 also stores the summary.
    """
    topics = tl.arange(0, plan.padded_topics)
    num_tiles = count_parts(length, plan.tile_tokens)
    first_slot = document * num_tiles if offsets_ptr is None else first_token // plan.tile_tokens + document
    max_score, sum_exp, sum_exp_mean = _merge_softmax(partials_ptr + first_slot * 3 * plan.num_topics, num_tiles, plan)
    inverse_sum = 1 / tl.where(sum_exp == 0, 1, sum_exp)  # The sum is 0 only where no token can get attention.
    if not plan.feature_gate:
        summary = sum_exp_mean * inverse_sum
        if begin == 0:
            tl.store(summary_ptr + document * plan.num_topics + topics, summary, topics < plan.num_topics)
        gate = compute_gate(summary, gate_down_ptr, gate_up_ptr, plan)

    pooled = new_accumulator(values_ptr, plan.padded_width)
    local = tl.arange(0, plan.pool_step)
    topic_mask = topics[None, :] < plan.num_topics
    for position in runtime_range(begin, end, plan.pool_step):
        tokens = first_token + position + local
        in_bounds = local < end - position
        rows, real = find_rows(real_ptr, index_ptr, tokens, in_bounds, num_rows)
        score_mask = real[:, None] & topic_mask  # [BR, PN]
        score_ptrs = scores_ptr + rows[:, None] * plan.num_topics + topics[None, :]
        scores = tl.load(score_ptrs, score_mask, other=0.0, cache_modifier=".cg")  # Other programs stored these too.
        if score_bias_ptr is not None:
            scores += load_upcast(score_bias_ptr + tokens, real)[:, None]
        values = load_rows(values_ptr, rows, real, plan.width, plan.padded_width)  # [BR, PD]
        attention = tl.where(score_mask, tl.exp(scores - max_score[None, :]) * inverse_sum[None, :], 0)
        attention_ptrs = attention_ptr + tokens[:, None] * plan.num_topics + topics[None, :]
        tl.store(attention_ptrs, attention, in_bounds[:, None] & topic_mask)
        if not plan.feature_gate:
            attention *= gate[None, :]
        shares = tl.sum(attention, 1)  # [BR]
        pooled += tl.sum(shares[:, None] * values, 0)
    return pooled


@triton.jit
def store_output(
    pooled: tl.tensor,  # [PD], the weighted sum over the whole document
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    output_ptr: tl.tensor,
    document: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Stores a document's output. The feature gate acts on the weighted sum, so it is applied here."""
    features = tl.arange(0, plan.padded_width)
    elements = document * plan.width + features
    feature_mask = features < plan.width
    if plan.feature_gate:
        summary = pooled / plan.num_topics
        tl.store(summary_ptr + elements, summary, feature_mask)
        pooled *= compute_gate(summary, gate_down_ptr, gate_up_ptr, plan)
    tl.store(output_ptr + elements, pooled, feature_mask)
