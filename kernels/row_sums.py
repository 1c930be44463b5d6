"""For indexed input, sums the gradients of all the tokens that use one row. plan.py explains the letters.

`Tokens.uses` sorts the tokens by row: row r is used by the tokens order[starts[r] : starts[r + 1]]. So `starts` is to
rows what the offsets are to documents, and a frequent row is cut into parts as a long document is.

Only a row with more than S = `plan.part_size` uses has several parts, and needs a ticket and partial sums. Its uses
then cross k >= 1 multiples of S, and make at most 2k parts. So it takes the ticket starts[r] // S, and the partial sums
from twice that number on. The next such row starts at least k multiples of S later, so its partial sums start at least
2k later, and the two do not overlap.
"""

import triton.language as tl

from tae_fast.kernels.layout import find_document, load_document_ids, part_bounds
from tae_fast.kernels.primitives import (
    arrives_last,
    kernel,
    load_rows,
    load_upcast,
    new_accumulator,
    runtime_range,
    sum_parts,
)


@kernel
def row_sums_kernel(
    order_ptr: tl.tensor,  # [T]
    starts_ptr: tl.tensor,  # [R + 1]
    partials_ptr: tl.tensor,  # [2 (T // S), D + N] scratch
    tickets_ptr: tl.tensor,  # [T // S] zeros
    grad_pooled_ptr: tl.tensor,  # [B, D]
    grad_rows_ptr: tl.tensor,  # [R, D] out, or None: each row's gradient through the pooling
    document_ids_ptr: tl.tensor,  # [T] from `softmax_backward_kernel`
    shares_ptr: tl.tensor,  # [T, 2] from `softmax_backward_kernel`
    grad_scores_ptr: tl.tensor,  # [T, N]
    grad_row_scores_ptr: tl.tensor,  # [R, N] out
    used_ptr: tl.tensor,  # [R] out, bool: whether any token uses the row
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """There is a program for each part of a row's uses, and the last of a row to finish adds the parts up.

    The topic vectors' backward has each token's gradient ready, [T, D]. It passes that as `grad_pooled_ptr`, and None
    for the five pointers from `document_ids_ptr` on.
    """
    row, first_use, num_uses, part = find_document(starts_ptr, tl.program_id(0), num_rows, num_tokens, plan.part_size)
    num_parts, begin, end = part_bounds(num_uses, part, plan.part_size, plan)
    if part >= num_parts:
        return
    step: tl.constexpr = max(plan.expectation_step // 2, 1)  # The step is short because most rows have few uses.
    local = tl.arange(0, step)
    row_terms = new_accumulator(partials_ptr, step, plan.padded_width)
    score_terms = new_accumulator(partials_ptr, step, plan.padded_topics)
    for position in runtime_range(begin, end, step):
        in_bounds = local < end - position
        tokens = tl.load(order_ptr + first_use + position + local, in_bounds, other=0)
        if grad_scores_ptr is not None:
            score_terms += load_rows(grad_scores_ptr, tokens, in_bounds, plan.num_topics, plan.padded_topics)
        if grad_rows_ptr is not None:
            if document_ids_ptr is None:
                row_terms += load_rows(grad_pooled_ptr, tokens, in_bounds, plan.width, plan.padded_width)
            else:  # A token's gradient through the pooling is share * grad_pooled + shift.
                documents = load_document_ids(document_ids_ptr, tokens, in_bounds, num_documents)
                grad_pooled = load_rows(grad_pooled_ptr, documents, in_bounds, plan.width, plan.padded_width)
                row_terms += load_upcast(shares_ptr + 2 * tokens, in_bounds)[:, None] * grad_pooled
                if not plan.feature_gate:
                    row_terms += load_upcast(shares_ptr + 2 * tokens + 1, in_bounds)[:, None]

    features = tl.arange(0, plan.padded_width)
    topics = tl.arange(0, plan.padded_topics)
    grad_row = tl.sum(row_terms, 0)
    grad_scores = tl.sum(score_terms, 0)
    is_last = num_parts == 1
    if num_parts > 1:
        stride: tl.constexpr = plan.width + plan.num_topics
        partials_ptr += first_use // plan.part_size * 2 * stride
        tl.store(partials_ptr + part * stride + features, grad_row, features < plan.width)
        tl.store(partials_ptr + part * stride + plan.width + topics, grad_scores, topics < plan.num_topics)
        is_last = arrives_last(tickets_ptr + first_use // plan.part_size, num_parts)
        if is_last:
            grad_row = sum_parts(partials_ptr, num_parts, stride, plan.width, plan.padded_width, step)
            score_partials_ptr = partials_ptr + plan.width
            grad_scores = sum_parts(score_partials_ptr, num_parts, stride, plan.num_topics, plan.padded_topics, step)
    if is_last:
        if grad_rows_ptr is not None:
            tl.store(grad_rows_ptr + row * plan.width + features, grad_row, features < plan.width)
        if grad_scores_ptr is not None:
            tl.store(grad_row_scores_ptr + row * plan.num_topics + topics, grad_scores, topics < plan.num_topics)
            tl.store(used_ptr + row, num_uses > 0)
