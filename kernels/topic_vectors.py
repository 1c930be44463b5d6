"""Equation (3), c_i = sum_j alpha_ij h_j, and its backward, for a user who asks for the topic vectors themselves."""

import triton.language as tl

from tae_fast.kernels.layout import divide, locate, rows_of
from tae_fast.kernels.primitives import (
    add_product,
    arrives_last,
    holding,
    kernel,
    load_rows,
    load_wide,
    steps,
    wide_zeros,
)


@kernel
def topic_vectors_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [T] or None
    offsets_ptr: tl.tensor,  # [B + 1] or None
    index_ptr: tl.tensor,  # [T] or None
    attention_ptr: tl.tensor,  # [T, N]
    partials_ptr: tl.tensor,  # [2 (T // vector_span), N, D] scratch, given out as in row_sums.py
    tickets_ptr: tl.tensor,  # [T // vector_span, blocks] zeros
    vectors_ptr: tl.tensor,  # [B, N, D] out
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each part of a document and block of [N, D]. The last of a block to finish adds the parts up."""
    across: tl.constexpr = (plan.width - 1) // plan.sweep_columns + 1
    blocks: tl.constexpr = across * ((plan.topics - 1) // plan.vector_topics + 1)
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    document, start, length, part = locate(offsets_ptr, slot, documents, total, plan.vector_span)
    parts, first, last = divide(length, part, plan.vector_span, plan)
    if part >= parts:
        return
    topics = block // across * plan.vector_topics + tl.arange(0, plan.vector_topics)[:, None]
    features = block % across * plan.sweep_columns + tl.arange(0, plan.sweep_columns)[None, :]
    vectors = wide_zeros(values_ptr, plan.vector_topics, plan.sweep_columns)
    within = tl.arange(0, plan.vector_tokens)
    for position in steps(first, last, plan.vector_tokens):
        tokens = start + position + within
        rows, real = rows_of(real_ptr, index_ptr, tokens, within < last - position, row_count)
        attention_ptrs = attention_ptr + tokens[None, :] * plan.topics + topics
        attention = load_wide(attention_ptrs, real[None, :] & (topics < plan.topics))
        values = load_wide(values_ptr + rows[:, None] * plan.width + features, real[:, None] & (features < plan.width))
        if vectors.dtype == tl.float64:  # Triton 3.6 cannot compile its `tl.dot` beside a mask of bytes
            vectors += tl.sum(tl.trans(attention)[:, :, None] * values[:, None, :], 0)
        else:
            vectors = add_product(vectors, attention, values, plan)

    size: tl.constexpr = plan.topics * plan.width
    places, live = topics * plan.width + features, (topics < plan.topics) & (features < plan.width)
    if parts == 1:
        tl.store(vectors_ptr + document * size + places, vectors, live)
    else:
        ticket = start // plan.vector_span
        tl.store(partials_ptr + (2 * ticket + part) * size + places, vectors, live)
        if arrives_last(tickets_ptr + ticket * blocks + block, parts):
            whole = wide_zeros(values_ptr, plan.vector_topics, plan.sweep_columns)
            for other in steps(0, parts, 1):
                partial_ptrs = partials_ptr + (2 * ticket + other) * size + places
                whole += tl.load(partial_ptrs, live, other=0.0, cache_modifier=".cg")
            tl.store(vectors_ptr + document * size + places, whole, live)


@kernel
def topic_vectors_backward_kernel(
    values_ptr: tl.tensor,
    real_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    index_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    grad_vectors_ptr: tl.tensor,  # [B, N, D]
    grad_attention_ptr: tl.tensor,  # [T, N] out
    grad_values_ptr: tl.tensor,  # [R, D] out, or None, as always for indexed input
    owners_ptr: tl.tensor,  # [T] out, or None: each token's document, for `row_sums_kernel`
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each BR tokens of a document."""
    document, start, length, tile = locate(offsets_ptr, tl.program_id(0), documents, total, plan.alignment_rows)
    position = tile.to(tl.int64) * plan.alignment_rows
    if position >= length:
        return
    within, features = tl.arange(0, plan.alignment_rows), tl.arange(0, plan.padded_width)[None, :]
    tokens, inside = start + position + within, within < length - position
    rows, real = rows_of(real_ptr, index_ptr, tokens, inside, row_count)
    values = load_rows(values_ptr, rows, real, plan.width, plan.padded_width)  # [BR, PD]
    grad_values = wide_zeros(values_ptr, plan.alignment_rows, plan.padded_width)
    for topic in range(plan.topics):
        grad_vector_ptrs = grad_vectors_ptr + (document * plan.topics + topic) * plan.width + features
        grad_vector = load_wide(grad_vector_ptrs, features < plan.width)
        tl.store(grad_attention_ptr + tokens * plan.topics + topic, tl.sum(values * grad_vector, 1), inside)
        if grad_values_ptr is not None:
            grad_values += load_wide(attention_ptr + tokens * plan.topics + topic, real)[:, None] * grad_vector
    if grad_values_ptr is not None:
        grad_value_ptrs = grad_values_ptr + tokens[:, None] * plan.width + features
        tl.store(grad_value_ptrs, tl.where(real[:, None], grad_values, 0), inside[:, None] & (features < plan.width))
    if owners_ptr is not None:
        tl.store(holding(owners_ptr, tl.int32) + tokens, document, inside)
