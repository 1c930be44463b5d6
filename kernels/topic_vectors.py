"""The topic vectors, the paper's equation (3), and their derivative. That is three matrix products for each document:

    c_i = sum_j alpha_ij h_j        dalpha_ij = dc_i . h_j        dh_j = sum_i alpha_ij dc_i

Here alpha is the attention, and h_j the row that token j uses. Each axis of a result is cut into blocks of BL tokens,
BN topics or BD features, and each step of a product sums over BK elements. plan.py explains the other letters.
"""

import triton
import triton.language as tl

from tae_fast.kernels.layout import find_document, find_rows, part_bounds
from tae_fast.kernels.primitives import add_product, arrives_last, kernel, new_accumulator, runtime_range

# A long document's attention would underflow in float16. It is at most 1, so it can be scaled by this without overflow.
FLOAT16_SCALE = tl.constexpr(2.0**15)


@triton.jit
def _load_scaled_attention(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loads attention in the values' `dtype`, as tensor cores need it. A product with it must go through `_unscale`."""
    attention = tl.load(pointers, mask, other=0.0)
    if dtype == tl.float16:
        attention *= FLOAT16_SCALE
    return attention.to(dtype)


@triton.jit
def _unscale(product: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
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
    partials_ptr: tl.tensor,  # [2 (T // vector_part_size), N, D] scratch
    tickets_ptr: tl.tensor,  # [T // vector_part_size, blocks] zeros
    vectors_ptr: tl.tensor,  # [B, N, D] out
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """There is a program for each part of a document and each [BN, BD] block of its topic vectors.

    Where a document has several parts, the last program of a block to finish adds them up. Such a document gets its
    tickets and partial sums in the way that row_sums.py describes for a frequent row.
    """
    feature_blocks: tl.constexpr = (plan.width - 1) // plan.vector_features + 1
    num_blocks: tl.constexpr = feature_blocks * ((plan.num_topics - 1) // plan.vector_topics + 1)
    part_size: tl.constexpr = plan.vector_part_size
    slot = tl.program_id(0) // num_blocks
    block = tl.program_id(0) % num_blocks
    document, first_token, length, part = find_document(offsets_ptr, slot, num_documents, num_tokens, part_size)
    num_parts, begin, end = part_bounds(length, part, part_size, plan)
    if part >= num_parts:
        return
    dtype: tl.constexpr = values_ptr.dtype.element_ty
    topics = block // feature_blocks * plan.vector_topics + tl.arange(0, plan.vector_topics)[:, None]
    features = block % feature_blocks * plan.vector_features + tl.arange(0, plan.vector_features)[None, :]
    part_sum = new_accumulator(values_ptr, plan.vector_topics, plan.vector_features)
    local = tl.arange(0, plan.vector_depth)
    for position in runtime_range(begin, end, plan.vector_depth):
        tokens = first_token + position + local
        rows, real = find_rows(real_ptr, index_ptr, tokens, local < end - position, num_rows)
        attention_ptrs = attention_ptr + tokens[None, :] * plan.num_topics + topics  # [BN, BK]
        attention = _load_scaled_attention(attention_ptrs, real[None, :] & (topics < plan.num_topics), dtype)
        value_ptrs = values_ptr + rows[:, None] * plan.width + features  # [BK, BD]
        values = tl.load(value_ptrs, real[:, None] & (features < plan.width), other=0.0)
        part_sum = add_product(part_sum, attention, values, plan)
    part_sum = _unscale(part_sum, dtype)

    vectors_size: tl.constexpr = plan.num_topics * plan.width
    elements = topics * plan.width + features
    mask = (topics < plan.num_topics) & (features < plan.width)
    if num_parts == 1:
        tl.store(vectors_ptr + document * vectors_size + elements, part_sum, mask)
    else:
        ticket = first_token // part_size
        tl.store(partials_ptr + (2 * ticket + part) * vectors_size + elements, part_sum, mask)
        if arrives_last(tickets_ptr + ticket * num_blocks + block, num_parts):
            vectors = new_accumulator(values_ptr, plan.vector_topics, plan.vector_features)
            for each_part in runtime_range(0, num_parts, 1):
                partial_ptrs = partials_ptr + (2 * ticket + each_part) * vectors_size + elements
                # Other programs stored these, so the load bypasses this multiprocessor's own cache (".cg").
                vectors += tl.load(partial_ptrs, mask, other=0.0, cache_modifier=".cg")
            tl.store(vectors_ptr + document * vectors_size + elements, vectors, mask)


@triton.jit
def _grad_attention(
    values_ptr: tl.tensor,
    grad_vectors_ptr: tl.tensor,  # [N, D] of this document
    rows: tl.tensor,  # [BL, 1]
    real: tl.tensor,  # [BL, 1]
    topics: tl.tensor,  # [1, BN]
    plan: tl.constexpr,
) -> tl.tensor:
    """One block of dalpha, [BL, BN]."""
    total = new_accumulator(values_ptr, plan.vector_tokens, plan.vector_topics)
    for first_feature in range(0, plan.width, plan.vector_depth):
        features = first_feature + tl.arange(0, plan.vector_depth)
        feature_mask = features < plan.width
        values = tl.load(values_ptr + rows * plan.width + features[None, :], real & feature_mask[None, :], other=0.0)
        grad_vector_ptrs = grad_vectors_ptr + topics * plan.width + features[:, None]  # [BK, BN]
        grad_vectors = tl.load(grad_vector_ptrs, feature_mask[:, None] & (topics < plan.num_topics), other=0.0)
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
    """One block of dh, [BL, BD], with zeros at padding."""
    dtype: tl.constexpr = grad_vectors_ptr.dtype.element_ty
    total = new_accumulator(attention_ptr, plan.vector_tokens, plan.vector_features)
    for first_topic in range(0, plan.num_topics, plan.vector_depth):
        topics = first_topic + tl.arange(0, plan.vector_depth)
        topic_mask = topics < plan.num_topics
        attention_ptrs = attention_ptr + tokens * plan.num_topics + topics[None, :]  # [BL, BK]
        attention = _load_scaled_attention(attention_ptrs, real & topic_mask[None, :], dtype)
        grad_vector_ptrs = grad_vectors_ptr + topics[:, None] * plan.width + features  # [BK, BD]
        grad_vectors = tl.load(grad_vector_ptrs, topic_mask[:, None] & (features < plan.width), other=0.0)
        total = add_product(total, attention, grad_vectors, plan)
    return tl.where(real, _unscale(total, dtype), 0)  # Padding has no attention, but 0 times a NaN in dc is NaN.


@kernel
def topic_vectors_backward_kernel(
    values_ptr: tl.tensor,  # [R, D]
    real_ptr: tl.tensor,  # [T] or None
    offsets_ptr: tl.tensor,  # [B + 1] or None
    index_ptr: tl.tensor,  # [T] or None
    attention_ptr: tl.tensor,  # [T, N]
    grad_vectors_ptr: tl.tensor,  # [B, N, D]
    grad_attention_ptr: tl.tensor,  # [T, N] out
    grad_tokens_ptr: tl.tensor,  # [T, D] out, or None: dh for each token, even where several tokens use one row
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Each tile of BL tokens has a program for each block of dalpha, and then one for each block of dh."""
    topic_blocks: tl.constexpr = (plan.num_topics - 1) // plan.vector_topics + 1
    feature_blocks: tl.constexpr = 0 if grad_tokens_ptr is None else (plan.width - 1) // plan.vector_features + 1
    tile_size: tl.constexpr = plan.vector_tokens
    slot = tl.program_id(0) // (topic_blocks + feature_blocks)
    block = tl.program_id(0) % (topic_blocks + feature_blocks)
    document, first_token, length, tile = find_document(offsets_ptr, slot, num_documents, num_tokens, tile_size)
    position = tile.to(tl.int64) * tile_size
    if position >= length:
        return
    local = tl.arange(0, tile_size)[:, None]
    tokens = first_token + position + local
    in_bounds = local < length - position
    rows, real = find_rows(real_ptr, index_ptr, tokens, in_bounds, num_rows)
    grad_vectors_ptr += document * plan.num_topics * plan.width
    if block < topic_blocks:
        topics = block * plan.vector_topics + tl.arange(0, plan.vector_topics)[None, :]
        grad_attention = _grad_attention(values_ptr, grad_vectors_ptr, rows, real, topics, plan)
        grad_attention_ptrs = grad_attention_ptr + tokens * plan.num_topics + topics
        tl.store(grad_attention_ptrs, grad_attention, in_bounds & (topics < plan.num_topics))
    elif grad_tokens_ptr is not None:
        features = (block - topic_blocks) * plan.vector_features + tl.arange(0, plan.vector_features)[None, :]
        grad_tokens = _grad_tokens(attention_ptr, grad_vectors_ptr, tokens, real, features, plan)
        tl.store(grad_tokens_ptr + tokens * plan.width + features, grad_tokens, in_bounds & (features < plan.width))
