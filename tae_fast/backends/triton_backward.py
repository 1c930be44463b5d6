"""The Triton backend's backward. The kernels' signatures give the buffers' layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends.gpu_products import add_outer
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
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
    shared_backward_registers,
    slots,
)
from tae_fast.inputs import Inputs, accumulation_dtype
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
    directions: Tensor | None  # these three as `projection_backward_kernel` takes them
    shares: Tensor | None = None
    owners: Tensor | None = None


def _divide(values: Tensor, needs: Needs, plan: Plan, tiles: Tiles) -> _Division:
    if not needs.scoring:
        return _Division(0, 0, 0, 0)
    chunk = chunk_size(values, plan, tiles)
    parts = ceil_div(chunk, plan.block) if plan.per_topic else min(ceil_div(chunk, plan.sweep_span), tiles.sweep_parts)
    if not (needs.key_weight and plan.tensor_cores):
        return _Division(chunk, parts, 0, 0)
    blocks = ceil_div(plan.width, plan.block) * ceil_div(plan.key_dim, plan.block)
    wanted = max(1, tiles.split_warps // (plan.product_warps * blocks))
    return _Division(chunk, parts, min(ceil_div(chunk, PRODUCT_SPAN.value), wanted), blocks)


def _pooling_backward(
    inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs, division: _Division, plan: Plan
) -> tuple[_Scratch, Tensor | None]:
    """The buffers that the later launches read, and the score bias's gradient."""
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
    common = {
        "attention_ptr": saved.attention,
        "real_ptr": tokens.real,
        "offsets_ptr": tokens.offsets,
        "gate_down_ptr": inputs.gate_down,
        "gate_up_ptr": inputs.gate_up,
        "summary_ptr": saved.summary,
        "grad_attention_ptr": upstream.attention,
        "grad_summary_ptr": upstream.summary,
        "alignments_ptr": buffers.alignments,
        "partials_ptr": buffers.expectations,
        "factors_ptr": buffers.factors,
        "documents": documents,
        "total": total,
    }
    runtime.launch(
        alignment_kernel, programs, plan, plan.warps, 1, ALL_REGISTERS,
        **common, values_ptr=tokens.values, index_ptr=tokens.index, grad_output_ptr=upstream.output,
        directions_ptr=buffers.directions, row_count=tokens.values.shape[0],
    )  # fmt: skip
    grad_score_bias = saved.attention.new_empty(total) if needs.score_bias else None
    if not plan.feature_gate or needs.softmax:
        runtime.launch(
            softmax_backward_kernel, programs, plan,
            plan.warps, 1, ALL_REGISTERS if tokens.values.dtype == torch.float64 else None,
            **common, grad_scores_ptr=buffers.grad_scores, grad_score_bias_ptr=grad_score_bias,
            shares_ptr=buffers.shares, owners_ptr=buffers.owners,
        )  # fmt: skip
    return buffers, grad_score_bias


def _sum_by_row(tokens: Tokens, plan: Plan, **pointers: Tensor | None) -> None:
    """`pointers` are those of `row_sums_kernel` from `directions_ptr` on."""
    values, total = tokens.values, tokens.total
    spans, rows, (order, starts) = total // plan.span, values.shape[0], tokens.uses()
    runtime.launch(
        row_sums_kernel, spans + rows, plan, plan.warps, order_ptr=order, starts_ptr=starts,
        partials_ptr=values.new_empty(2 * spans, plan.width + plan.topics, dtype=accumulation_dtype(values.dtype)),
        tickets_ptr=values.new_zeros(spans, dtype=torch.int32),
        **pointers, documents=tokens.documents, total=total, row_count=rows,
    )  # fmt: skip


def _by_row(tokens: Tokens, buffers: _Scratch, needs_values: bool, plan: Plan) -> _ByRow:
    if tokens.index is None:
        return _ByRow(tokens.real, buffers.grad_scores, buffers.directions, buffers.shares, buffers.owners)
    rows, new_wide = tokens.values.shape[0], buffers.factors.new_empty
    pooling = new_wide(rows, plan.width) if needs_values else None
    grad_scores, used = new_wide(rows, plan.topics), new_wide(rows, dtype=torch.bool)
    _sum_by_row(
        tokens, plan, directions_ptr=buffers.directions, grad_rows_ptr=pooling, owners_ptr=buffers.owners,
        shares_ptr=buffers.shares, grad_scores_ptr=buffers.grad_scores, grad_row_scores_ptr=grad_scores, used_ptr=used,
    )  # fmt: skip
    return _ByRow(used, grad_scores, pooling)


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
    scoring = {
        "queries_ptr": inputs.queries,
        "real_ptr": real,
        "keys_ptr": keys,
        "score_weight_ptr": inputs.score_weight,
        "grad_scores_ptr": by_row.grad_scores,
        "grad_keys_ptr": grad_keys,
        "query_partials_ptr": buffers.query_partials,
        "score_partials_ptr": buffers.score_partials,
    }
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
                per_topic_backward_kernel, blocks * plan.topics * ceil_div(plan.attention_dim, plan.block), plan,
                plan.product_warps, plan.stages, ALL_REGISTERS, **scoring, values_ptr=values, start=start, stop=stop,
            )  # fmt: skip
        else:
            runtime.launch(
                shared_backward_kernel, division.scoring_parts * ceil_div(plan.attention_dim, plan.sweep_columns), plan,
                plan.sweep_columns // 32, 1, shared_backward_registers(plan, values.dtype),
                **scoring, parts=division.scoring_parts, row_count=stop,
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
                projection_backward_kernel, programs, plan, plan.product_warps, plan.stages,
                grad_keys_ptr=grad_keys, real_ptr=real, values_ptr=values, key_weight_ptr=key_weight,
                directions_ptr=by_row.directions, shares_ptr=by_row.shares, owners_ptr=by_row.owners,
                grad_values_ptr=grad_values, partials_ptr=key_partials,
                start=start, stop=stop, documents=inputs.tokens.documents, split=split,
            )  # fmt: skip
    return grad_values, grad_key_weight


def output_backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    """The four small gradients are computed together or not at all, which saves compilations."""
    tokens, key_weight = inputs.tokens, inputs.key_weight
    plan, tiles = plan_of(inputs)
    division = _divide(tokens.values, needs, plan, tiles)
    with runtime.device_guard(tokens.values.device):
        buffers, grad_score_bias = _pooling_backward(inputs, saved, upstream, needs, division, plan)
        grad_values = grad_key_weight = None
        if needs.scoring:
            by_row = _by_row(tokens, buffers, needs.values, plan)
            grad_values, grad_key_weight = _scoring_backward(inputs, saved.kept, by_row, buffers, needs, division, plan)
        if grad_key_weight is not None and plan.per_topic:
            grad_key_weight = grad_key_weight.view_as(key_weight)
        if not (division.product_parts or needs.queries or needs.score_weight or needs.gate_down or needs.gate_up):
            return Gradients(grad_values, None, grad_key_weight, None, None, None, grad_score_bias)

        grad_queries, grad_score_weight = torch.empty_like(inputs.queries), torch.empty_like(inputs.score_weight)
        grad_down, grad_up = torch.empty_like(inputs.gate_down), torch.empty_like(inputs.gate_up)
        programs, summed = plan.sum_blocks, None
        if division.product_parts:
            summed = grad_key_weight = torch.empty_like(key_weight)
            programs += ceil_div(plan.key_dim * plan.width, plan.key_sum_columns)
        runtime.launch(
            reduction_kernel, programs, plan, plan.warps,
            query_partials_ptr=buffers.query_partials, score_partials_ptr=buffers.score_partials,
            key_partials_ptr=buffers.key_partials, summary_ptr=saved.summary, factors_ptr=buffers.factors,
            grad_queries_ptr=grad_queries, grad_score_weight_ptr=grad_score_weight, grad_gate_down_ptr=grad_down,
            grad_gate_up_ptr=grad_up, grad_key_weight_ptr=summed,
            documents=tokens.documents, scoring_parts=division.scoring_parts, product_parts=division.product_parts,
        )  # fmt: skip
    return Gradients(grad_values, grad_queries, grad_key_weight, grad_score_weight, grad_down, grad_up, grad_score_bias)


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    values, total = tokens.values, tokens.total
    plan = plan_of_vectors(values, attention)
    blocks = ceil_div(plan.topics, plan.vector_topics) + needs_values * ceil_div(plan.width, plan.vector_features)
    with runtime.device_guard(values.device):
        grad_attention = torch.empty_like(attention)
        grad_values = grad_tokens = values.new_empty(total, plan.width) if needs_values else None
        runtime.launch(
            topic_vectors_backward_kernel, slots(tokens, total, plan.vector_tokens) * blocks, plan,
            plan.vector_warps, plan.stages,
            **layout_of(tokens), attention_ptr=attention, grad_vectors_ptr=grad_vectors,
            grad_attention_ptr=grad_attention, grad_tokens_ptr=grad_tokens,
        )  # fmt: skip
        if needs_values and tokens.index is not None:
            grad_values = torch.empty_like(values)
            _sum_by_row(
                tokens, plan, directions_ptr=grad_tokens, grad_rows_ptr=grad_values,
                owners_ptr=None, shares_ptr=None, grad_scores_ptr=None, grad_row_scores_ptr=None, used_ptr=None,
            )  # fmt: skip
    return grad_attention, grad_values
