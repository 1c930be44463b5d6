"""The forward's kernels, from the keys to the output. plan.py explains the letters, and layout.py the slots.

Many programs share a document. Each scores one tile of its tokens, and the last to finish pools the document. A counter
for each document, its *ticket*, tells a program whether it is the last, so no program ever waits for another.
"""

import triton.language as tl

from tae_fast.kernels.layout import count_parts, find_document, find_rows, part_bounds
from tae_fast.kernels.pooling import lowest_finite, partial_softmax, pool, store_output
from tae_fast.kernels.primitives import arrives_last, cast_pointer, kernel, load_upcast, new_accumulator, sum_parts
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
    scores_ptr: tl.tensor,  # [R, N] scratch: the scores of real rows, without the bias
    partials_ptr: tl.tensor,  # [slots, 3, N] scratch: each tile's partial softmax, as pooling.py describes it
    tickets_ptr: tl.tensor,  # [B], int32: 0 for each document that this kernel pools
    attention_ptr: tl.tensor,  # [T, N] out
    summary_ptr: tl.tensor,  # [B, C] out: the gate's input
    output_ptr: tl.tensor,  # [B, D] out
    queries_ptr: tl.tensor,  # [N, A]
    keys_ptr: tl.tensor,  # as `score` takes it, or None where `row_scores_kernel` has written the scores
    score_weight_ptr: tl.tensor,  # [A], or [N, A] per topic
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    max_pooled_length: tl.tensor,  # A longer document is only scored here, and `spread_pooling_kernel` pools it.
    plan: tl.constexpr,
) -> None:
    """Scores and pools. There is a program for each tile of a document's tokens and each group of topics."""
    num_groups: tl.constexpr = (plan.num_topics - 1) // plan.group_topics + 1
    slot = tl.program_id(0) // num_groups
    group = tl.program_id(0) % num_groups
    document, first_token, length, tile = find_document(offsets_ptr, slot, num_documents, num_tokens, plan.tile_tokens)
    num_tiles = count_parts(length, plan.tile_tokens)
    if tile >= num_tiles:
        return
    local = tl.arange(0, plan.tile_tokens)
    tokens = first_token + tile * plan.tile_tokens + local  # [BL]
    in_bounds = local < length - tile * plan.tile_tokens
    rows, real = find_rows(real_ptr, index_ptr, tokens, in_bounds, num_rows)
    topics = group * plan.group_topics + tl.arange(0, plan.group_topics)  # [BN]
    topic_mask = topics < plan.num_topics

    # A tile of padding skips the scoring, and keeps the partial softmax of no tokens.
    sum_exp = new_accumulator(values_ptr, plan.group_topics)
    sum_exp_mean = sum_exp
    max_score = lowest_finite(sum_exp)
    if tl.max(real.to(tl.int32)) > 0:
        score_ptrs = scores_ptr + rows[None, :] * plan.num_topics + topics[:, None]  # [BN, BL]
        score_mask = topic_mask[:, None] & real[None, :]
        if keys_ptr is None:
            scores = load_upcast(score_ptrs, score_mask)
        else:
            scores = score(values_ptr, queries_ptr, keys_ptr, score_weight_ptr, group, rows, real, plan)
            tl.store(score_ptrs, scores, score_mask)
        if score_bias_ptr is not None:
            scores += load_upcast(score_bias_ptr + tokens, real)[None, :]
        max_score, sum_exp, sum_exp_mean = partial_softmax(scores, values_ptr, rows, real, plan)
    partial_ptrs = partials_ptr + slot.to(tl.int64) * 3 * plan.num_topics + topics
    tl.store(partial_ptrs, max_score, topic_mask)
    tl.store(partial_ptrs + plan.num_topics, sum_exp, topic_mask)
    tl.store(partial_ptrs + 2 * plan.num_topics, sum_exp_mean, topic_mask)

    if length > max_pooled_length:
        # All programs of the document come this way, so none uses its ticket, and one can zero it for the next launch.
        if (tile == 0) & (group == 0):
            tl.store(cast_pointer(tickets_ptr, tl.int32) + document, 0)
    elif arrives_last(cast_pointer(tickets_ptr, tl.int32) + document, num_tiles * num_groups):
        pooled = pool(
            values_ptr,
            real_ptr,
            offsets_ptr,
            index_ptr,
            score_bias_ptr,
            gate_down_ptr,
            gate_up_ptr,
            scores_ptr,
            partials_ptr,
            attention_ptr,
            summary_ptr,
            document,
            first_token,
            length,
            begin=0,
            end=length,
            num_rows=num_rows,
            plan=plan,
        )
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
    part_sums_ptr: tl.tensor,  # [slots, D] scratch: each part's weighted sum
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    max_pooled_length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Pools the documents that were too long for one program of `forward_kernel`, whose arguments it shares.

    There is a program for each part of a document, and the last of them to finish adds the parts up.
    """
    slot = tl.program_id(0)
    document, first_token, length, part = find_document(offsets_ptr, slot, num_documents, num_tokens, plan.part_size)
    num_parts, begin, end = part_bounds(length, part, plan.part_size, plan)
    if (length <= max_pooled_length) | (part >= num_parts):
        return
    part_sum = pool(
        values_ptr,
        real_ptr,
        offsets_ptr,
        index_ptr,
        score_bias_ptr,
        gate_down_ptr,
        gate_up_ptr,
        scores_ptr,
        partials_ptr,
        attention_ptr,
        summary_ptr,
        document,
        first_token,
        length,
        begin,
        end,
        num_rows,
        plan,
    )
    features = tl.arange(0, plan.padded_width)
    tl.store(part_sums_ptr + slot.to(tl.int64) * plan.width + features, part_sum, features < plan.width)
    if arrives_last(cast_pointer(tickets_ptr, tl.int32) + document, num_parts):
        first_part_ptr = part_sums_ptr + (slot - part).to(tl.int64) * plan.width
        pooled = sum_parts(first_part_ptr, num_parts, plan.width, plan.width, plan.padded_width, plan.pool_step)
        store_output(pooled, gate_down_ptr, gate_up_ptr, summary_ptr, output_ptr, document, plan)
