"""For indexed input: sums over the tokens that use a row, in the order of `Tokens.uses`.

Its `starts` are to rows what offsets are to documents, so a frequent row is divided among programs as a long document
is. Only a row with more than `span` uses needs partial sums. Its uses cross k >= 1 multiples of `span` and make at most
2k parts, so it gets the ticket start // span, and the partial sums from twice that on.
"""

import triton.language as tl

from tae_fast.kernels.layout import divide, documents_of, locate
from tae_fast.kernels.primitives import arrives_last, kernel, load_rows, load_wide, steps, sum_parts, wide_zeros


@kernel
def row_sums_kernel(
    order_ptr: tl.tensor,  # [T]
    starts_ptr: tl.tensor,  # [R + 1]
    partials_ptr: tl.tensor,  # [2 (T // span), D + N] scratch
    tickets_ptr: tl.tensor,  # [T // span] zeros
    directions_ptr: tl.tensor,  # [B, D]; but for the topic vectors each token's own gradient, [T, D]
    grad_rows_ptr: tl.tensor,  # [R, D] out, or None: the pooling's part of the values' gradient
    owners_ptr: tl.tensor,  # [T]: each token's document. None for the topic vectors, as are the next four.
    shares_ptr: tl.tensor,  # [T, 2]
    grad_scores_ptr: tl.tensor,  # [T, N]
    grad_row_scores_ptr: tl.tensor,  # [R, N] out
    used_ptr: tl.tensor,  # [R] out, bool
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each part of a row's uses. The last of a row to finish adds the parts up."""
    row, start, uses, part = locate(starts_ptr, tl.program_id(0), row_count, total, plan.span)
    parts, first, last = divide(uses, part, plan.span, plan)
    if part >= parts:
        return
    step: tl.constexpr = max(plan.alignment_rows // 2, 1)  # most rows have a use or two
    within = tl.arange(0, step)
    grad_row = wide_zeros(partials_ptr, step, plan.padded_width)
    grad_scores = wide_zeros(partials_ptr, step, plan.padded_topics)
    for position in steps(first, last, step):
        inside = within < last - position
        tokens = tl.load(order_ptr + start + position + within, inside, other=0)
        if grad_scores_ptr is not None:
            grad_scores += load_rows(grad_scores_ptr, tokens, inside, plan.topics, plan.padded_topics)
        if grad_rows_ptr is not None:
            if owners_ptr is None:
                grad_row += load_rows(directions_ptr, tokens, inside, plan.width, plan.padded_width)
            else:
                owners = documents_of(owners_ptr, tokens, inside, documents)
                directions = load_rows(directions_ptr, owners, inside, plan.width, plan.padded_width)
                grad_row += load_wide(shares_ptr + 2 * tokens, inside)[:, None] * directions
                if not plan.feature_gate:
                    grad_row += load_wide(shares_ptr + 2 * tokens + 1, inside)[:, None]

    features, topics = tl.arange(0, plan.padded_width), tl.arange(0, plan.padded_topics)
    of_row, of_scores = tl.sum(grad_row, 0), tl.sum(grad_scores, 0)
    finishes = parts == 1
    if parts > 1:
        stride: tl.constexpr = plan.width + plan.topics
        partials_ptr += start // plan.span * 2 * stride
        tl.store(partials_ptr + part * stride + features, of_row, features < plan.width)
        tl.store(partials_ptr + part * stride + plan.width + topics, of_scores, topics < plan.topics)
        finishes = arrives_last(tickets_ptr + start // plan.span, parts)
        if finishes:
            of_row = sum_parts(partials_ptr, parts, stride, plan.width, plan.padded_width, step)
            of_scores = sum_parts(partials_ptr + plan.width, parts, stride, plan.topics, plan.padded_topics, step)
    if finishes:
        if grad_rows_ptr is not None:
            tl.store(grad_rows_ptr + row * plan.width + features, of_row, features < plan.width)
        if grad_scores_ptr is not None:
            tl.store(grad_row_scores_ptr + row * plan.topics + topics, of_scores, topics < plan.topics)
            tl.store(used_ptr + row, uses > 0)
