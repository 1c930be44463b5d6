"""The Triton backend's backward. The kernels' signatures give the buffers' layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends.gpu_products import add_outer
from tae_fast.backends.interface import Gradients, Inputs, Needs, Saved, Upstream, accumulation_dtype
from tae_fast.backends.triton_sizes import (
    ALL_REGISTERS,
    ceil_div,
    chunk_size,
    chunks,
    cut,
    plan_of,
    plan_of_vectors,
    scratch,
    slots,
)
from tae_fast.kernels.plan import Plan, Tiles
from tae_fast.kernels.pooling_backward import alignment_kernel, softmax_backward_kernel
from tae_fast.kernels.projection_backward import PRODUCT_SPAN, projection_backward_kernel
from tae_fast.kernels.reduction import reduction_kernel
from tae_fast.kernels.row_sums import row_sums_kernel
from tae_fast.kernels.scoring_backward import per_topic_backward_kernel, shared_backward_kernel
from tae_fast.kernels.topic_vectors import topic_vectors_backward_kernel
from tae_fast.tokens import Tokens


class _Division(NamedTuple):
    """How the rows are divided behind the scores."""

    chunk: int  # rows
    scoring_parts: int  # partial sums of the gradients of the queries and w1
    product_parts: int  # partial sums of W3's gradient; 0 where torch multiplies, or it is not wanted
    product_blocks: int  # programs for each of those


class _Scratch(NamedTuple):
    alignments: Tensor
    expectations: Tensor
    factors: Tensor
    directions: Tensor
    grad_scores: Tensor
    shares: Tensor
    owners: Tensor
    query_partials: Tensor
    score_partials: Tensor
    key_partials: Tensor


class _ByRow(NamedTuple):
    """What the pooling's backward hands to the scoring's, in which there are rows but no tokens."""

    real: Tensor | None
    grad_scores: Tensor
    pooling: tuple[Tensor | None, ...]  # the `directions`, `shares` and `owners` of `projection_backward_kernel`


def _divide(values: Tensor, needs: Needs, plan: Plan, tiles: Tiles) -> _Division:
    if not needs.scoring:
        return _Division(0, 0, 0, 0)
    chunk = chunk_size(values, plan, tiles)
    parts = ceil_div(chunk, plan.block) if plan.per_topic else min(ceil_div(chunk, plan.span), tiles.sweep_parts)
    if not (needs.key_weight and plan.tensor_cores):
        return _Division(chunk, parts, 0, 0)
    blocks = ceil_div(plan.width, plan.block) * ceil_div(plan.key_dim, plan.block)
    wanted = max(1, tiles.split_warps // (plan.product_warps * blocks))
    return _Division(chunk, parts, min(ceil_div(chunk, PRODUCT_SPAN.value), wanted), blocks)


def _pooling_backward(
    inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs, division: _Division, plan: Plan
) -> _Scratch:
    tokens = inputs.tokens
    documents, total = tokens.documents, tokens.total
    programs = slots(tokens, total, plan.span)
    buffers = _Scratch._make(
        scratch(
            tokens.values,
            2 * total,
            programs * 4 * plan.topics * 8 // saved.attention.itemsize,  # in float64
            documents * (plan.gated + 2 * plan.gate_dim),
            documents * plan.width,
            total * plan.topics,
            2 * total,
            total,
            division.scoring_parts * plan.topics * plan.attention_dim,
            division.scoring_parts * plan.key_dim,
            division.product_parts * plan.key_dim * plan.width,
        )
    )
    common = (
        saved.attention, tokens.real, tokens.offsets, inputs.gate_down, inputs.gate_up, saved.summary,
        upstream.attention, upstream.summary, buffers.alignments, buffers.expectations, buffers.factors,
    )  # fmt: skip
    runtime.launch(
        alignment_kernel, programs,
        (*common, tokens.values, tokens.index, upstream.output, buffers.directions),
        (documents, total, tokens.values.shape[0]), plan, plan.warps, 1, ALL_REGISTERS,
    )  # fmt: skip
    if needs.scoring or not plan.feature_gate:
        runtime.launch(
            softmax_backward_kernel, programs,
            (*common, buffers.grad_scores, buffers.shares, buffers.owners), (documents, total), plan, plan.warps,
            1, ALL_REGISTERS if tokens.values.dtype == torch.float64 else None,
        )  # fmt: skip
    return buffers


def _sum_by_row(tokens: Tokens, plan: Plan, *pointers: Tensor | None) -> None:
    """`pointers` are those of `row_sums_kernel` from `owners_ptr` on."""
    values, total = tokens.values, tokens.total
    spans, rows = total // plan.span, values.shape[0]
    partials = values.new_empty(2 * spans, plan.width + plan.topics, dtype=accumulation_dtype(values.dtype))
    runtime.launch(
        row_sums_kernel, spans + rows,
        (*tokens.uses(), partials, values.new_zeros(spans, dtype=torch.int32), *pointers),
        (tokens.documents, total, rows), plan, plan.warps,
    )  # fmt: skip


def _by_row(tokens: Tokens, buffers: _Scratch, needs_values: bool, plan: Plan) -> _ByRow:
    if tokens.index is None:
        return _ByRow(tokens.real, buffers.grad_scores, (buffers.directions, buffers.shares, buffers.owners))
    rows, new_wide = tokens.values.shape[0], buffers.factors.new_empty
    pooling = new_wide(rows, plan.width) if needs_values else None
    grad_scores, used = new_wide(rows, plan.topics), new_wide(rows, dtype=torch.bool)
    _sum_by_row(
        tokens, plan, buffers.owners, buffers.shares, buffers.directions, pooling, buffers.grad_scores, grad_scores,
        used,
    )  # fmt: skip
    return _ByRow(used, grad_scores, (pooling, None, None))


def _scoring_backward(
    inputs: Inputs, keys: Tensor, by_row: _ByRow, buffers: _Scratch, needs: Needs, division: _Division, plan: Plan
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of the values, and that of W3, [K, D], where torch multiplies. The rest is left in partial sums."""
    values, real, key_weight = inputs.tokens.values, by_row.real, inputs.key_weight
    by_torch = not plan.tensor_cores
    if plan.per_topic:
        key_weight = key_weight.view(-1, plan.width)
        keys = values.new_empty(division.chunk, plan.key_dim) if by_torch else key_weight
    grad_keys: Any = values.new_empty(division.chunk, plan.key_dim) if needs.values or needs.key_weight else None
    grad_values = grad_key_weight = None
    pointers = (
        inputs.queries, real, keys, inputs.score_weight, by_row.grad_scores, grad_keys,
        buffers.query_partials, buffers.score_partials,
    )  # fmt: skip
    split = division.product_parts * division.product_blocks
    key_partials = buffers.key_partials if split else None
    junk_matters = by_torch and needs.key_weight and real is not None  # torch's dK^T H sums over every row

    for start, stop in chunks(values.shape[0], division.chunk):
        blocks = ceil_div(stop - start, plan.block)
        if junk_matters:
            grad_keys.zero_()
        if plan.per_topic:
            if by_torch:
                torch.mm(cut(values, start, stop), key_weight.t(), out=cut(keys, 0, stop - start))
            runtime.launch(
                per_topic_backward_kernel, blocks * plan.topics * ceil_div(plan.attention_dim, plan.block),
                (values, *pointers), (start, stop), plan,
                plan.product_warps, plan.stages, ALL_REGISTERS,
            )  # fmt: skip
        else:
            runtime.launch(
                shared_backward_kernel, division.scoring_parts * ceil_div(plan.attention_dim, plan.sweep_columns),
                pointers, (stop,), plan, plan.sweep_columns // 32,
                1, ALL_REGISTERS if values.dtype == torch.float64 else None,
            )  # fmt: skip
        if needs.key_weight and by_torch:
            rows = cut(values, start, stop)
            rows = rows if real is None else rows.where(cut(real, start, stop).unsqueeze(1), 0)
            grad_key_weight = add_outer(grad_key_weight, cut(grad_keys, 0, stop - start), rows)
            del rows  # before the values' gradient takes its place
        if needs.values:
            grad_values = torch.empty_like(values) if grad_values is None else grad_values
            if by_torch:
                torch.mm(cut(grad_keys, 0, stop - start), key_weight, out=cut(grad_values, start, stop))
        if programs := split + needs.values * blocks * ceil_div(plan.width, plan.block):
            runtime.launch(
                projection_backward_kernel, programs,
                (grad_keys, real, values, key_weight, *by_row.pooling, grad_values, key_partials),
                (start, stop, inputs.tokens.documents, split), plan, plan.product_warps, plan.stages,
            )  # fmt: skip
    return grad_values, grad_key_weight


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    """The four small gradients are computed together or not at all, which saves compilations."""
    tokens, queries, key_weight, score_weight = inputs.tokens, inputs.queries, inputs.key_weight, inputs.score_weight
    gate_down, gate_up = inputs.gate_down, inputs.gate_up
    plan, tiles = plan_of(inputs)
    division = _divide(tokens.values, needs, plan, tiles)
    with runtime.device_guard(tokens.values.device):
        buffers = _pooling_backward(inputs, saved, upstream, needs, division, plan)
        grad_values = grad_key_weight = None
        if needs.scoring:
            by_row = _by_row(tokens, buffers, needs.values, plan)
            grad_values, grad_key_weight = _scoring_backward(inputs, saved.kept, by_row, buffers, needs, division, plan)
        if grad_key_weight is not None and plan.per_topic:
            grad_key_weight = grad_key_weight.view_as(key_weight)
        if not (division.product_parts or needs.queries or needs.score_weight or needs.gate_down or needs.gate_up):
            return Gradients(grad_values, None, grad_key_weight, None, None, None)

        small = [torch.empty_like(weight) for weight in (queries, score_weight, gate_down, gate_up)]
        programs = sum([ceil_div(gradient.numel(), plan.sum_columns) for gradient in small])
        summed = None
        if division.product_parts:
            summed = grad_key_weight = torch.empty_like(key_weight)
            programs += ceil_div(summed.numel(), plan.key_sum_columns)
        runtime.launch(
            reduction_kernel, programs,
            (
                buffers.query_partials, buffers.score_partials, buffers.key_partials, saved.summary, buffers.factors,
                *small, summed,
            ),
            (tokens.documents, division.scoring_parts, division.product_parts), plan, plan.warps,
        )  # fmt: skip
    grad_queries, *others = small
    return Gradients(grad_values, grad_queries, grad_key_weight, *others)


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    values, total = tokens.values, tokens.total
    plan = plan_of_vectors(values, attention)
    by_row = needs_values and tokens.index is not None
    with runtime.device_guard(values.device):
        grad_attention, grad_values = torch.empty_like(attention), torch.empty_like(values) if needs_values else None
        owners = attention.new_empty(total) if by_row else None
        runtime.launch(
            topic_vectors_backward_kernel, slots(tokens, total, plan.alignment_rows),
            (
                values, tokens.real, tokens.offsets, tokens.index, attention, grad_vectors, grad_attention,
                None if by_row else grad_values, owners,
            ),
            (tokens.documents, total, values.shape[0]), plan, plan.warps, 1, ALL_REGISTERS,
        )  # fmt: skip
        if by_row:
            _sum_by_row(tokens, plan, owners, attention, grad_vectors, grad_values, None, None, None)
    return grad_attention, grad_values
