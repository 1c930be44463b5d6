"""Equation (3), the topic vectors, and its derivative: three matrix products for each document.

    c_i = sum_j alpha_ij h_j        dalpha_ij = dc_i . h_j        dh_j = sum_i alpha_ij dc_i

A block of a result has BL tokens, BN topics or BD features along each axis, and a step sums over BK.
"""

import triton
import triton.language as tl

from tae_fast.kernels.layout import divide, locate, rows_of
from tae_fast.kernels.primitives import add_product, arrives_last, kernel, steps, wide_zeros

# The attention is at most 1. Scaled by this, that of a long document stays among float16's normal numbers.
FLOAT16_SCALE = tl.constexpr(2.0**15)


@triton.jit
def _load_attention(pointers: tl.tensor, live: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In the values' `dtype`, as tensor cores want it. A product with it then goes through `_unscaled`."""
    attention = tl.load(pointers, live, other=0.0)
    if dtype == tl.float16:
        attention *= FLOAT16_SCALE
    return attention.to(dtype)


@triton.jit
def _unscaled(product: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:
        product *= 1 / FLOAT16_SCALE
    return product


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
    across: tl.constexpr = (plan.width - 1) // plan.vector_features + 1
    blocks: tl.constexpr = across * ((plan.topics - 1) // plan.vector_topics + 1)
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    document, start, length, part = locate(offsets_ptr, slot, documents, total, plan.vector_span)
    parts, first, last = divide(length, part, plan.vector_span, plan)
    if part >= parts:
        return
    dtype: tl.constexpr = values_ptr.dtype.element_ty
    topics = block // across * plan.vector_topics + tl.arange(0, plan.vector_topics)[:, None]
    features = block % across * plan.vector_features + tl.arange(0, plan.vector_features)[None, :]
    vectors = wide_zeros(values_ptr, plan.vector_topics, plan.vector_features)
    within = tl.arange(0, plan.vector_depth)
    for position in steps(first, last, plan.vector_depth):
        tokens = start + position + within
        rows, real = rows_of(real_ptr, index_ptr, tokens, within < last - position, row_count)
        attention_ptrs = attention_ptr + tokens[None, :] * plan.topics + topics  # [BN, BK]
        attention = _load_attention(attention_ptrs, real[None, :] & (topics < plan.topics), dtype)
        value_ptrs = values_ptr + rows[:, None] * plan.width + features  # [BK, BD]
        values = tl.load(value_ptrs, real[:, None] & (features < plan.width), other=0.0)
        vectors = add_product(vectors, attention, values, plan)
    vectors = _unscaled(vectors, dtype)

    size: tl.constexpr = plan.topics * plan.width
    places, live = topics * plan.width + features, (topics < plan.topics) & (features < plan.width)
    if parts == 1:
        tl.store(vectors_ptr + document * size + places, vectors, live)
    else:
        ticket = start // plan.vector_span
        tl.store(partials_ptr + (2 * ticket + part) * size + places, vectors, live)
        if arrives_last(tickets_ptr + ticket * blocks + block, parts):
            whole = wide_zeros(values_ptr, plan.vector_topics, plan.vector_features)
            for other in steps(0, parts, 1):
                partial_ptrs = partials_ptr + (2 * ticket + other) * size + places
                whole += tl.load(partial_ptrs, live, other=0.0, cache_modifier=".cg")
            tl.store(vectors_ptr + document * size + places, whole, live)


@triton.jit
def _grad_attention(
    values_ptr: tl.tensor,
    grad_vectors_ptr: tl.tensor,  # [N, D] of this document
    rows: tl.tensor,  # [BL, 1]
    real: tl.tensor,  # [BL, 1]
    topics: tl.tensor,  # [1, BN]
    plan: tl.constexpr,
) -> tl.tensor:
    """[BL, BN]."""
    total = wide_zeros(values_ptr, plan.vector_tokens, plan.vector_topics)
    for first in range(0, plan.width, plan.vector_depth):
        features = first + tl.arange(0, plan.vector_depth)
        live = features < plan.width
        values = tl.load(values_ptr + rows * plan.width + features[None, :], real & live[None, :], other=0.0)
        grad_vector_ptrs = grad_vectors_ptr + topics * plan.width + features[:, None]  # [BK, BN]
        grad_vectors = tl.load(grad_vector_ptrs, live[:, None] & (topics < plan.topics), other=0.0)
        total = add_product(total, values, grad_vectors, plan)
    return total


@triton.jit
def _grad_tokens(
    attention_ptr: tl.tensor,
    grad_vectors_ptr: tl.tensor,  # [N, D] of this document
    tokens: tl.tensor,  # [BL, 1]
    real: tl.tensor,  # [BL, 1]
    features: tl.tensor,  # [1, BD]
    plan: tl.constexpr,
) -> tl.tensor:
    """[BL, BD]."""
    dtype: tl.constexpr = grad_vectors_ptr.dtype.element_ty
    total = wide_zeros(attention_ptr, plan.vector_tokens, plan.vector_features)
    for first in range(0, plan.topics, plan.vector_depth):
        topics = first + tl.arange(0, plan.vector_depth)
        live = topics < plan.topics
        attention = _load_attention(attention_ptr + tokens * plan.topics + topics[None, :], real & live[None, :], dtype)
        grad_vector_ptrs = grad_vectors_ptr + topics[:, None] * plan.width + features  # [BK, BD]
        grad_vectors = tl.load(grad_vector_ptrs, live[:, None] & (features < plan.width), other=0.0)
        total = add_product(total, attention, grad_vectors, plan)
    return tl.where(real, _unscaled(total, dtype), 0)  # dc may hold a NaN, which a 0 of the attention passes on


@kernel
def topic_vectors_backward_kernel(
    values_ptr: tl.tensor,
    real_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    index_ptr: tl.tensor,
    attention_ptr: tl.tensor,
    grad_vectors_ptr: tl.tensor,  # [B, N, D]
    grad_attention_ptr: tl.tensor,  # [T, N] out
    grad_tokens_ptr: tl.tensor,  # [T, D] out, or None: the gradient of each token's own copy of its row
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """A program for each BL tokens of a document and block of either gradient. No program reads what another writes."""
    of_attention: tl.constexpr = (plan.topics - 1) // plan.vector_topics + 1
    of_tokens: tl.constexpr = 0 if grad_tokens_ptr is None else (plan.width - 1) // plan.vector_features + 1
    slot, block = tl.program_id(0) // (of_attention + of_tokens), tl.program_id(0) % (of_attention + of_tokens)
    document, start, length, tile = locate(offsets_ptr, slot, documents, total, plan.vector_tokens)
    position = tile.to(tl.int64) * plan.vector_tokens
    if position >= length:
        return
    within = tl.arange(0, plan.vector_tokens)[:, None]
    tokens, inside = start + position + within, within < length - position
    rows, real = rows_of(real_ptr, index_ptr, tokens, inside, row_count)
    grad_vectors_ptr += document * plan.topics * plan.width
    if block < of_attention:
        topics = block * plan.vector_topics + tl.arange(0, plan.vector_topics)[None, :]
        grad_attention = _grad_attention(values_ptr, grad_vectors_ptr, rows, real, topics, plan)
        tl.store(grad_attention_ptr + tokens * plan.topics + topics, grad_attention, inside & (topics < plan.topics))
    elif grad_tokens_ptr is not None:
        features = (block - of_attention) * plan.vector_features + tl.arange(0, plan.vector_features)[None, :]
        grad_tokens = _grad_tokens(attention_ptr, grad_vectors_ptr, tokens, real, features, plan)
        tl.store(grad_tokens_ptr + tokens * plan.width + features, grad_tokens, inside & (features < plan.width))
