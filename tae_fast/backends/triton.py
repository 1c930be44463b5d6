"""The Triton backend: it allocates tensors and launches the kernels of `tae_fast.kernels`. docs/triton.md explains it.

The division of the work depends only on the sizes, the offsets and the index, so every sum has a fixed order. Each
kernel's signature gives the shapes of its buffers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends import two_pass
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.backends.triton_backward import output_backward, topic_vectors_backward
from tae_fast.backends.triton_sizes import (
    allocate_scratch,
    chunk_bounds,
    count_slots,
    layer_plan,
    layout_arguments,
    rows_per_chunk,
    scoring_registers,
    slice_rows,
    topic_vectors_plan,
)
from tae_fast.inputs import Inputs
from tae_fast.kernels.forward import forward_kernel, spread_pooling_kernel
from tae_fast.kernels.layout import PREPARE_BLOCK, prepare_kernel
from tae_fast.kernels.plan import Plan, Tiles, ceil_div
from tae_fast.kernels.scoring import row_scores_kernel
from tae_fast.kernels.topic_vectors import topic_vectors_kernel
from tae_fast.tokens import Tokens


def check(device: torch.device) -> None:
    runtime.hardware(device)


def _max_pooled_length(tokens: Tokens, num_tokens: int, tiles: Tiles) -> int:
    """The length up to which one program pools a document. It is `num_tokens` where no document can be longer.

    A `max_length` that is too small only costs time: `forward_kernel` then pools every document, however long.
    """
    is_small_batch = tokens.documents < tiles.small_batch
    limit = tiles.max_pooled_in_small_batch if is_small_batch else tiles.max_pooled_in_large_batch
    if tokens.max_length is not None and tokens.max_length <= limit:
        return num_tokens
    return min(limit, num_tokens)


def _prepare(tokens: Tokens, num_tokens: int, tickets: Tensor) -> None:
    """Zeroes each document's ticket, and checks the offsets and the index on the device."""
    items = tokens.documents if tokens.index is None else max(tokens.documents, num_tokens)
    runtime.launch(
        prepare_kernel,
        ceil_div(items, PREPARE_BLOCK.value),
        None,
        warps=4,
        tickets_ptr=tickets,
        offsets_ptr=tokens.offsets,
        index_ptr=tokens.index,
        num_documents=tokens.documents,
        num_tokens=num_tokens,
        num_rows=tokens.values.shape[0],
    )


def _score_rows(inputs: Inputs, keys: Tensor | None, scores: Tensor, plan: Plan, tiles: Tiles) -> None:
    """Fills `scores`, [R, N], ahead of `forward_kernel`.

    `keys` is the kernel's `keys_ptr`. None stands for per-topic keys that torch computes here, one chunk at a time.
    """
    values = inputs.values
    num_rows = chunk_rows = values.shape[0]
    torch_makes_keys = keys is None
    if keys is None:
        chunk_rows = rows_per_chunk(values, plan, tiles)
        projection = inputs.key_weight.view(-1, plan.width).t()
        keys = values.new_empty(chunk_rows, plan.key_dim)
    for begin, end in chunk_bounds(num_rows, chunk_rows):
        if torch_makes_keys:
            torch.mm(slice_rows(values, begin, end), projection, out=slice_rows(keys, 0, end - begin))
        runtime.launch(
            row_scores_kernel,
            ceil_div(end - begin, plan.tile_tokens) * ceil_div(plan.num_topics, plan.group_topics),
            plan,
            warps=plan.forward_warps,
            stages=plan.stages,
            max_registers=scoring_registers(plan),
            values_ptr=values,
            real_ptr=inputs.tokens.real,
            queries_ptr=inputs.queries,
            keys_ptr=keys,
            score_weight_ptr=inputs.score_weight,
            scores_ptr=scores,
            chunk_begin=begin,
            chunk_end=end,
        )


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    tokens = inputs.tokens
    values, num_documents, num_tokens = tokens.values, tokens.documents, tokens.total
    scoring_plan, tiles = layer_plan(inputs)
    # The rows are scored by a launch of their own where tokens share them, or where their keys come in chunks.
    keys_in_chunks = scoring_plan.per_topic and not scoring_plan.tensor_cores
    prescored = keys_in_chunks or tokens.index is not None
    plan = layer_plan(inputs, prescored=True)[0] if prescored else scoring_plan
    max_pooled_length = _max_pooled_length(tokens, num_tokens, tiles)
    spreads_pooling = max_pooled_length < num_tokens
    tile_slots = count_slots(tokens, num_tokens, plan.tile_tokens)
    part_slots = count_slots(tokens, num_tokens, plan.part_size) if spreads_pooling else 0

    with runtime.device_guard(values.device):
        scores, partials, part_sums, tickets = allocate_scratch(
            values,
            values.shape[0] * plan.num_topics,
            tile_slots * 3 * plan.num_topics,
            part_slots * plan.width,
            num_documents,
        )
        # Long padded documents need no preparing: they have no offsets, and `forward_kernel` zeroes their tickets.
        if tokens.offsets is not None or not spreads_pooling:
            _prepare(tokens, num_tokens, tickets)
        # With per-topic weights on tensor cores, the kernels take W3 in place of the keys and compute them.
        keys = inputs.key_weight if plan.per_topic else linear(values, inputs.key_weight)
        if prescored:
            _score_rows(inputs, None if keys_in_chunks else keys, scores, scoring_plan, tiles)
        attention = scores.new_empty(num_tokens, plan.num_topics)
        summary = scores.new_empty(num_documents, plan.gate_channels)
        output = values.new_empty(num_documents, plan.width)
        pooling_arguments: dict[str, Any] = layout_arguments(tokens) | {
            "score_bias_ptr": inputs.score_bias,
            "gate_down_ptr": inputs.gate_down,
            "gate_up_ptr": inputs.gate_up,
            "scores_ptr": scores,
            "partials_ptr": partials,
            "tickets_ptr": tickets,
            "attention_ptr": attention,
            "summary_ptr": summary,
            "output_ptr": output,
            "max_pooled_length": max_pooled_length,
        }
        runtime.launch(
            forward_kernel,
            tile_slots * ceil_div(plan.num_topics, plan.group_topics),
            plan,
            warps=plan.forward_warps,
            stages=plan.stages,
            max_registers=scoring_registers(plan),
            **pooling_arguments,
            queries_ptr=inputs.queries,
            keys_ptr=None if prescored else keys,
            score_weight_ptr=inputs.score_weight,
        )
        if spreads_pooling:
            runtime.launch(
                spread_pooling_kernel, part_slots, plan, warps=plan.warps, **pooling_arguments, part_sums_ptr=part_sums
            )
    saved_keys = keys if training and not plan.per_topic else values.new_empty(0, plan.key_dim)
    if inputs.with_vectors:
        output = topic_vectors(tokens, attention)
    return output, Saved(attention, summary, saved_keys)


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    return two_pass.backward(output_backward, topic_vectors_backward, inputs, saved, upstream, needs)


def topic_vectors(tokens: Tokens, attention: Tensor) -> Tensor:
    """Pools the tokens once for each topic, by their `attention`, [T, N]. Returns [B, N, D]."""
    values, num_tokens = tokens.values, tokens.total
    plan = topic_vectors_plan(values, attention)
    blocks = ceil_div(plan.width, plan.vector_features) * ceil_div(plan.num_topics, plan.vector_topics)
    num_tickets = num_tokens // plan.vector_part_size
    with runtime.device_guard(values.device):
        vectors = values.new_empty(tokens.documents, plan.num_topics, plan.width)
        runtime.launch(
            topic_vectors_kernel,
            count_slots(tokens, num_tokens, plan.vector_part_size) * blocks,
            plan,
            warps=plan.vector_warps,
            stages=plan.stages,
            **layout_arguments(tokens),
            attention_ptr=attention,
            vectors_ptr=vectors,
            partials_ptr=attention.new_empty(2 * num_tickets, plan.num_topics, plan.width),
            tickets_ptr=values.new_zeros(num_tickets, blocks, dtype=torch.int32),
        )
    return vectors
