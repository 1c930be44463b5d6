"""The Triton backend: allocates, launches the kernels of `tae_fast.kernels`, and returns. See docs/triton.md.

How the work is divided depends on the sizes and offsets alone, so every sum has a fixed order.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends import two_pass
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.backends.triton_backward import output_backward, topic_vectors_backward
from tae_fast.backends.triton_sizes import (
    ALL_REGISTERS,
    ceil_div,
    chunk_size,
    chunks,
    cut,
    layout_of,
    plan_of,
    plan_of_vectors,
    scratch,
    slots,
)
from tae_fast.inputs import Inputs
from tae_fast.kernels.forward import forward_kernel, spread_pooling_kernel
from tae_fast.kernels.layout import CHECK_SPAN, prepare_kernel
from tae_fast.kernels.plan import Plan, Tiles
from tae_fast.kernels.scoring import row_scores_kernel
from tae_fast.kernels.topic_vectors import topic_vectors_kernel
from tae_fast.tokens import Tokens


def check(device: torch.device) -> None:
    runtime.hardware(device)


def _longest_in_one_program(tokens: Tokens, total: int, tiles: Tiles) -> int:
    """The longest document that one program may pool, or `total` if that holds for all.

    A `max_length` that is too small only costs time: `forward_kernel` then pools every document, however long.
    """
    longest = tiles.longest_of_few if tokens.documents < tiles.few_documents else tiles.longest_of_many
    return total if tokens.max_length is not None and tokens.max_length <= longest else min(longest, total)


def _score_rows(inputs: Inputs, keys: Tensor | None, scores: Tensor, plan: Plan, tiles: Tiles) -> None:
    """`keys` is what the kernel takes as such, or None for per-topic keys that torch must project, in chunks."""
    values, real = inputs.tokens.values, inputs.tokens.real
    rows = size = values.shape[0]
    projecting = keys is None
    if keys is None:
        size, key_weight = chunk_size(values, plan, tiles), inputs.key_weight.view(-1, plan.width).t()
        keys = values.new_empty(size, plan.key_dim)
    for start, stop in chunks(rows, size):
        if projecting:
            torch.mm(cut(values, start, stop), key_weight, out=cut(keys, 0, stop - start))
        runtime.launch(
            row_scores_kernel, ceil_div(stop - start, plan.tile) * ceil_div(plan.topics, plan.group), plan,
            plan.forward_warps, plan.stages, ALL_REGISTERS if plan.forward_warps < plan.warps else None,
            values_ptr=values, real_ptr=real, queries_ptr=inputs.queries, keys_ptr=keys,
            score_weight_ptr=inputs.score_weight, scores_ptr=scores, start=start, stop=stop,
        )  # fmt: skip


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    tokens = inputs.tokens
    values, offsets, index, documents = tokens.values, tokens.offsets, tokens.index, tokens.documents
    scoring_plan, tiles = plan_of(inputs)
    projected_apart = scoring_plan.per_topic and not scoring_plan.tensor_cores
    scored_apart = projected_apart or index is not None
    plan = plan_of(inputs, scored=True)[0] if scored_apart else scoring_plan
    total, rows = tokens.total, values.shape[0]
    longest = _longest_in_one_program(tokens, total, tiles)
    tile_slots, spread_slots = slots(tokens, total, plan.tile), slots(tokens, total, plan.span) * (longest < total)

    with runtime.device_guard(values.device):
        scores, partials, pooled, tickets = scratch(
            values, rows * plan.topics, tile_slots * 3 * plan.topics, spread_slots * plan.width, documents
        )
        if offsets is not None or not spread_slots:  # otherwise there is nothing to check, and no ticket is taken yet
            programs = ceil_div(documents if index is None else max(documents, total), CHECK_SPAN.value)
            runtime.launch(
                prepare_kernel, programs, None, 4, tickets_ptr=tickets, offsets_ptr=offsets, index_ptr=index,
                documents=documents, total=total, row_count=rows,
            )  # fmt: skip
        keys = inputs.key_weight if plan.per_topic else linear(values, inputs.key_weight)
        if scored_apart:
            _score_rows(inputs, None if projected_apart else keys, scores, scoring_plan, tiles)
        attention, summary = scores.new_empty(total, plan.topics), scores.new_empty(documents, plan.gated)
        output = values.new_empty(documents, plan.width)
        pooling = layout_of(tokens) | {
            "score_bias_ptr": inputs.score_bias,
            "gate_down_ptr": inputs.gate_down,
            "gate_up_ptr": inputs.gate_up,
            "scores_ptr": scores,
            "partials_ptr": partials,
            "tickets_ptr": tickets,
            "attention_ptr": attention,
            "summary_ptr": summary,
            "output_ptr": output,
            "longest": longest,
        }
        runtime.launch(
            forward_kernel, tile_slots * ceil_div(plan.topics, plan.group), plan,
            plan.forward_warps, plan.stages, ALL_REGISTERS if plan.forward_warps < plan.warps else None,
            **pooling, queries_ptr=inputs.queries, keys_ptr=None if scored_apart else keys,
            score_weight_ptr=inputs.score_weight,
        )  # fmt: skip
        if spread_slots:
            runtime.launch(spread_pooling_kernel, spread_slots, plan, plan.warps, **pooling, pooled_ptr=pooled)
    kept = keys if training and not plan.per_topic else values.new_empty(0, plan.key_dim)
    if inputs.with_vectors:
        output = topic_vectors(tokens, attention)
    return output, Saved(attention, summary, kept)


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    return two_pass.backward(output_backward, topic_vectors_backward, inputs, saved, upstream, needs)


def topic_vectors(tokens: Tokens, attention: Tensor) -> Tensor:
    values, total = tokens.values, tokens.total
    plan = plan_of_vectors(values, attention)
    blocks = ceil_div(plan.width, plan.vector_features) * ceil_div(plan.topics, plan.vector_topics)
    spans = total // plan.vector_span
    with runtime.device_guard(values.device):
        vectors = values.new_empty(tokens.documents, plan.topics, plan.width)
        runtime.launch(
            topic_vectors_kernel, slots(tokens, total, plan.vector_span) * blocks, plan, plan.vector_warps, plan.stages,
            **layout_of(tokens), attention_ptr=attention, vectors_ptr=vectors,
            partials_ptr=attention.new_empty(2 * spans, plan.topics, plan.width),
            tickets_ptr=values.new_zeros(spans, blocks, dtype=torch.int32),
        )  # fmt: skip
    return vectors
