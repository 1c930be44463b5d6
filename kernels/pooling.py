"""From scores to the output: the softmax in tiles, its merge, the weighted sum and the gate.

A tile's partial softmax is three rows of N: the largest score; the mass, which is the sum of exp(score - largest); and
for the topic gate the moment, the same sum weighted by each token's mean.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.gate import excite
from tae_fast.kernels.layout import count_parts, rows_of
from tae_fast.kernels.primitives import load_rows, load_wide, steps, wide_zeros

LOWEST_FLOAT32, LOWEST_FLOAT64 = tl.constexpr(-3.4028234663852886e38), tl.constexpr(-1.7976931348623157e308)


@triton.jit
def lowest(like: tl.tensor) -> tl.tensor:
    """The largest of no scores. It is finite, so that it can be subtracted from itself, and no finite bias is lower."""
    return tl.full(like.shape, LOWEST_FLOAT64 if like.dtype == tl.float64 else LOWEST_FLOAT32, like.dtype)


@triton.jit
def _feature_means(values_ptr: tl.tensor, rows: tl.tensor, real: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = min(2048 // plan.tile, plan.padded_width)
    sums = wide_zeros(values_ptr, plan.tile, columns)
    for start in range(0, plan.width, columns):
        features = start + tl.arange(0, columns)[None, :]
        sums += load_wide(values_ptr + rows[:, None] * plan.width + features, real[:, None] & (features < plan.width))
    return tl.sum(sums, 1) / plan.width


@triton.jit
def partial_softmax(
    scores: tl.tensor, values_ptr: tl.tensor, rows: tl.tensor, real: tl.tensor, plan: tl.constexpr
) -> tuple[Any, Any, Any]:
    """Of [BN, BL] scores: three times [BN]."""
    largest = tl.max(tl.where(real[None, :], scores, -float("inf")), 1)  # may pass over a NaN, which the sum does not
    largest = tl.maximum(largest, lowest(largest))  # every bias may be minus infinity
    powers = tl.where(real[None, :], tl.exp(scores - largest[:, None]), 0)
    mass = tl.sum(powers, 1)
    moment = mass
    if not plan.feature_gate:
        moment = tl.sum(powers * _feature_means(values_ptr, rows, real, plan)[None, :], 1)
    return largest, mass, moment


@triton.jit
def _merge(partials_ptr: tl.tensor, tiles: tl.tensor, plan: tl.constexpr) -> tuple[Any, Any, Any]:
    """A document's partial softmaxes as one, three times [PN]. The order is the tiles', not that of their arrival."""
    topics = tl.arange(0, plan.padded_topics)[None, :]
    mass = wide_zeros(partials_ptr, plan.padded_topics)
    moment = mass
    largest = lowest(mass)
    for start in steps(0, tiles, plan.partial_rows):
        places = (start + tl.arange(0, plan.partial_rows)[:, None]).to(tl.int64)
        pointers = partials_ptr + places * 3 * plan.topics + topics  # [BR, PN]
        live = (places < tiles) & (topics < plan.topics)
        # Other programs stored these. ".cg" reads from L2, the cache that all multiprocessors share.
        peaks = tl.load(pointers, live, other=-float("inf"), cache_modifier=".cg")
        masses = tl.load(pointers + plan.topics, live, other=0.0, cache_modifier=".cg")
        moments = tl.load(pointers + 2 * plan.topics, live, other=0.0, cache_modifier=".cg")
        peak = tl.maximum(largest, tl.max(peaks, 0))
        kept, scales = tl.exp(largest - peak), tl.exp(peaks - peak[None, :])
        mass = mass * kept + tl.sum(masses * scales, 0)
        moment = moment * kept + tl.sum(moments * scales, 0)
        largest = peak
    return largest, mass, moment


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
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """Stores the attention of a document's positions `first` to `last`, and returns their sum of beta_j h_j, [PD]."""
    topics = tl.arange(0, plan.padded_topics)
    tiles = count_parts(length, plan.tile)
    first_slot = document * tiles if offsets_ptr is None else start // plan.tile + document
    largest, mass, moment = _merge(partials_ptr + first_slot * 3 * plan.topics, tiles, plan)
    inverse = 1 / tl.where(mass == 0, 1, mass)  # the mass is at least 1 if any token may have attention
    if not plan.feature_gate:
        summary = moment * inverse
        if first == 0:
            tl.store(summary_ptr + document * plan.topics + topics, summary, topics < plan.topics)
        gate = excite(summary, gate_down_ptr, gate_up_ptr, plan)

    pooled = wide_zeros(values_ptr, plan.padded_width)
    within, own = tl.arange(0, plan.token_rows), topics[None, :] < plan.topics
    for position in steps(first, last, plan.token_rows):
        tokens, inside = start + position + within, within < last - position
        rows, real = rows_of(real_ptr, index_ptr, tokens, inside, row_count)
        live = real[:, None] & own  # [BR, PN]
        score_ptrs = scores_ptr + rows[:, None] * plan.topics + topics[None, :]
        scores = tl.load(score_ptrs, live, other=0.0, cache_modifier=".cg")  # from other programs too
        if score_bias_ptr is not None:
            scores += load_wide(score_bias_ptr + tokens, real)[:, None]
        values = load_rows(values_ptr, rows, real, plan.width, plan.padded_width)  # [BR, PD]
        attention = tl.where(live, tl.exp(scores - largest[None, :]) * inverse[None, :], 0)
        tl.store(attention_ptr + tokens[:, None] * plan.topics + topics[None, :], attention, inside[:, None] & own)
        if not plan.feature_gate:
            attention *= gate[None, :]
        pooled += tl.sum(tl.sum(attention, 1)[:, None] * values, 0)
    return pooled


@triton.jit
def store_output(
    pooled: tl.tensor,  # [PD], over the whole document
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    output_ptr: tl.tensor,
    document: tl.tensor,
    plan: tl.constexpr,
) -> None:
    features = tl.arange(0, plan.padded_width)
    places, live = document * plan.width + features, features < plan.width
    if plan.feature_gate:
        summary = pooled / plan.topics
        tl.store(summary_ptr + places, summary, live)
        pooled *= excite(summary, gate_down_ptr, gate_up_ptr, plan)
    tl.store(output_ptr + places, pooled, live)
