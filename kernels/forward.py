"""The forward: every program scores a tile, and the last of a document to finish pools it. No program ever waits."""

import triton.language as tl

from tae_fast.kernels.layout import count_parts, divide, locate, rows_of
from tae_fast.kernels.pooling import lowest, partial_softmax, pool, store_output
from tae_fast.kernels.primitives import arrives_last, holding, kernel, load_wide, sum_parts, wide_zeros
from tae_fast.kernels.scoring import score


@kernel
def forward_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [T] or None
    offsets_ptr: tl.tensor,  # [B + 1] or None
    index_ptr: tl.tensor,  # [T] or None
    score_bias_ptr: tl.tensor,  # [T] or None
    gate_down_ptr: tl.tensor,  # [G, C]
    gate_up_ptr: tl.tensor,  # [C, G]
    scores_ptr: tl.tensor,  # [R, N] scratch, written at real rows, without the bias
    partials_ptr: tl.tensor,  # [slots, 3, N] scratch
    tickets_ptr: tl.tensor,  # [B], int32: zeros for the documents that are pooled here
    attention_ptr: tl.tensor,  # [T, N] out
    summary_ptr: tl.tensor,  # [B, C] out
    output_ptr: tl.tensor,  # [B, D] out
    queries_ptr: tl.tensor,  # [N, A]
    keys_ptr: tl.tensor,  # see `score`; None where `row_scores_kernel` has written the scores
    score_weight_ptr: tl.tensor,  # [A] or [N, A]
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    longest: tl.tensor,  # a document with more tokens is left to `spread_pooling_kernel`
    plan: tl.constexpr,
) -> None:
    """A program for each tile of a document's tokens and group of topics."""
    groups: tl.constexpr = (plan.topics - 1) // plan.group + 1
    slot, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    document, start, length, tile = locate(offsets_ptr, slot, documents, total, plan.tile)
    tiles = count_parts(length, plan.tile)
    if tile >= tiles:
        return
    within = tl.arange(0, plan.tile)
    tokens, inside = start + tile * plan.tile + within, within < length - tile * plan.tile  # [BL]
    rows, real = rows_of(real_ptr, index_ptr, tokens, inside, row_count)
    topics = group * plan.group + tl.arange(0, plan.group)  # [BN]
    live = topics < plan.topics

    mass = wide_zeros(values_ptr, plan.group)
    moment = mass
    largest = lowest(mass)
    if tl.max(real.to(tl.int32)) > 0:
        score_ptrs, scored = scores_ptr + rows[None, :] * plan.topics + topics[:, None], live[:, None] & real[None, :]
        if keys_ptr is None:
            scores = load_wide(score_ptrs, scored)
        else:
            scores = score(values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, rows, real, plan)
            tl.store(score_ptrs, scores, scored)
        if score_bias_ptr is not None:
            scores += load_wide(score_bias_ptr + tokens, real)[None, :]
        largest, mass, moment = partial_softmax(scores, values_ptr, rows, real, plan)
    partial_ptrs = partials_ptr + slot.to(tl.int64) * 3 * plan.topics + topics
    tl.store(partial_ptrs, largest, live)
    tl.store(partial_ptrs + plan.topics, mass, live)
    tl.store(partial_ptrs + 2 * plan.topics, moment, live)

    if length > longest:  # alike in all of the document's programs, so none takes this ticket before the next launch
        if (tile == 0) & (group == 0):
            tl.store(holding(tickets_ptr, tl.int32) + document, 0)
    elif arrives_last(holding(tickets_ptr, tl.int32) + document, tiles * groups):
        pooled = pool(
            values_ptr, real_ptr, offsets_ptr, index_ptr, score_bias_ptr, gate_down_ptr, gate_up_ptr, scores_ptr,
            partials_ptr, attention_ptr, summary_ptr, document, start, length, 0, length, row_count, plan,
        )  # fmt: skip
        store_output(pooled, gate_down_ptr, gate_up_ptr, summary_ptr, output_ptr, document, plan)


@kernel
def spread_pooling_kernel(
    values_ptr: tl.tensor,
    real_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    index_ptr: tl.tensor,
    score_bias_ptr: tl.tensor,
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tickets_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    output_ptr: tl.tensor,
    pooled_ptr: tl.tensor,  # [slots, D] scratch
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    longest: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """For the documents that `forward_kernel` left: a program for each part, and the last to finish adds them up."""
    slot = tl.program_id(0)
    document, start, length, part = locate(offsets_ptr, slot, documents, total, plan.span)
    parts, first, last = divide(length, part, plan.span, plan)
    if (length <= longest) | (part >= parts):
        return
    pooled = pool(
        values_ptr, real_ptr, offsets_ptr, index_ptr, score_bias_ptr, gate_down_ptr, gate_up_ptr, scores_ptr,
        partials_ptr, attention_ptr, summary_ptr, document, start, length, first, last, row_count, plan,
    )  # fmt: skip
    features = tl.arange(0, plan.padded_width)
    tl.store(pooled_ptr + slot.to(tl.int64) * plan.width + features, pooled, features < plan.width)
    if arrives_last(holding(tickets_ptr, tl.int32) + document, parts):
        pooled_ptr += (slot - part).to(tl.int64) * plan.width
        whole = sum_parts(pooled_ptr, parts, plan.width, plan.width, plan.padded_width, plan.token_rows)
        store_output(whole, gate_down_ptr, gate_up_ptr, summary_ptr, output_ptr, document, plan)
