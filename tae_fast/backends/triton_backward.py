"""The Triton backend's backward. Each kernel's signature gives the shapes of its buffers.

It has four steps: back through the pooling to the scores, from tokens to rows if the input is indexed, back through
the scoring and the keys' projection, and last the sum of the partial sums that these steps leave of the weights'
gradients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends.gpu_products import add_transposed_product
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.backends.triton_sizes import (
    ALL_REGISTERS,
    allocate_scratch,
    chunk_bounds,
    count_slots,
    layer_plan,
    layout_arguments,
    rows_per_chunk,
    shared_backward_registers,
    slice_rows,
    topic_vectors_plan,
)
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.kernels.plan import Plan, Tiles, ceil_div
from tae_fast.kernels.pooling_backward import expectations_kernel, softmax_backward_kernel
from tae_fast.kernels.projection_backward import KEY_GRADIENT_SPAN, projection_backward_kernel
from tae_fast.kernels.reduction import reduction_kernel
from tae_fast.kernels.row_sums import row_sums_kernel
from tae_fast.kernels.scoring_backward import per_topic_backward_kernel, shared_backward_kernel
from tae_fast.kernels.topic_vectors import topic_vectors_backward_kernel
from tae_fast.tokens import Tokens


class _RowSplit(NamedTuple):
    """How the backward of the scoring and of the projection divides the rows among launches and programs."""

    chunk_rows: int  # One launch takes this many rows.
    scoring_parts: int  # The gradients of the queries and of w1 have this many partial sums.
    key_weight_parts: int  # W3's gradient has this many, or 0 where torch computes it or nobody wants it.
    key_weight_blocks: int  # Each partial sum of W3's gradient takes this many programs.


class _Scratch(NamedTuple):
    """The flat buffers through which one launch passes its results to the next."""

    token_terms: Tensor
    expectation_partials: Tensor
    gate_factors: Tensor
    grad_pooled: Tensor
    grad_scores: Tensor
    shares: Tensor
    document_ids: Tensor
    query_partials: Tensor
    score_weight_partials: Tensor
    key_weight_partials: Tensor


class _RowGradients(NamedTuple):
    """The results of the pooling's backward for each row, as `projection_backward_kernel` describes them."""

    real: Tensor | None  # [R]: whether a real token uses the row. None means that all rows are used.
    grad_scores: Tensor  # [R, N]
    grad_pooled: Tensor | None
    shares: Tensor | None = None
    document_ids: Tensor | None = None


def _split_rows(values: Tensor, needs: Needs, plan: Plan, tiles: Tiles) -> _RowSplit:
    if not needs.scoring:
        return _RowSplit(0, 0, 0, 0)
    chunk_rows = rows_per_chunk(values, plan, tiles)
    if plan.per_topic:
        scoring_parts = ceil_div(chunk_rows, plan.product_block)
    else:
        scoring_parts = min(ceil_div(chunk_rows, plan.backward_span), tiles.max_backward_parts)
    if not (needs.key_weight and plan.tensor_cores):
        return _RowSplit(chunk_rows, scoring_parts, 0, 0)
    blocks = ceil_div(plan.width, plan.product_block) * ceil_div(plan.key_dim, plan.product_block)
    parts_that_fill_the_gpu = max(1, tiles.key_gradient_warps // (plan.product_warps * blocks))
    key_weight_parts = min(ceil_div(chunk_rows, KEY_GRADIENT_SPAN.value), parts_that_fill_the_gpu)
    return _RowSplit(chunk_rows, scoring_parts, key_weight_parts, blocks)


def _pooling_backward(
    inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs, split: _RowSplit, plan: Plan
) -> tuple[_Scratch, Tensor | None]:
    """Goes back to each token's scores. Returns the scratch, which later launches read, and the bias's gradient."""
    tokens = inputs.tokens
    num_documents, num_tokens = tokens.documents, tokens.total
    slots = count_slots(tokens, num_tokens, plan.part_size)
    elements_per_float64 = 8 // saved.attention.itemsize
    sizes = (
        2 * num_tokens,  # token_terms
        slots * 4 * plan.num_topics * elements_per_float64,  # expectation_partials
        num_documents * (plan.gate_channels + 2 * plan.gate_dim),  # gate_factors
        num_documents * plan.width,  # grad_pooled
        num_tokens * plan.num_topics,  # grad_scores
        2 * num_tokens,  # shares
        num_tokens,  # document_ids
        split.scoring_parts * plan.num_topics * plan.attention_dim,  # query_partials
        split.scoring_parts * plan.key_dim,  # score_weight_partials
        split.key_weight_parts * plan.key_dim * plan.width,  # key_weight_partials
    )
    scratch = _Scratch._make(allocate_scratch(tokens.values, *sizes))
    common_arguments: dict[str, Any] = {
        "attention_ptr": saved.attention,
        "real_ptr": tokens.real,
        "offsets_ptr": tokens.offsets,
        "gate_down_ptr": inputs.gate_down,
        "gate_up_ptr": inputs.gate_up,
        "summary_ptr": saved.summary,
        "grad_attention_ptr": upstream.attention,
        "grad_summary_ptr": upstream.summary,
        "token_terms_ptr": scratch.token_terms,
        "partials_ptr": scratch.expectation_partials,
        "gate_factors_ptr": scratch.gate_factors,
        "num_documents": num_documents,
        "num_tokens": num_tokens,
    }
    runtime.launch(
        expectations_kernel,
        slots,
        plan,
        warps=plan.warps,
        max_registers=ALL_REGISTERS,
        **common_arguments,
        values_ptr=tokens.values,
        index_ptr=tokens.index,
        grad_output_ptr=upstream.output,
        grad_pooled_ptr=scratch.grad_pooled,
        num_rows=tokens.values.shape[0],
    )
    grad_score_bias = saved.attention.new_empty(num_tokens) if needs.score_bias else None
    if not plan.feature_gate or needs.softmax:  # The topic gate's weights need this kernel too.
        runtime.launch(
            softmax_backward_kernel,
            slots,
            plan,
            warps=plan.warps,
            max_registers=ALL_REGISTERS if tokens.values.dtype == torch.float64 else None,
            **common_arguments,
            grad_scores_ptr=scratch.grad_scores,
            grad_score_bias_ptr=grad_score_bias,
            shares_ptr=scratch.shares,
            document_ids_ptr=scratch.document_ids,
        )
    return scratch, grad_score_bias


def _sum_by_row(tokens: Tokens, plan: Plan, **pointers: Any) -> None:
    """Launches `row_sums_kernel`. `pointers` are its inputs and outputs, those from `grad_pooled_ptr` on."""
    values, num_tokens, num_rows = tokens.values, tokens.total, tokens.values.shape[0]
    order, starts = tokens.uses()
    num_tickets = num_tokens // plan.part_size
    partials = values.new_empty(2 * num_tickets, plan.width + plan.num_topics, dtype=accumulation_dtype(values.dtype))
    runtime.launch(
        row_sums_kernel,
        num_tickets + num_rows,  # The rows get slots as packed documents do.
        plan,
        warps=plan.warps,
        order_ptr=order,
        starts_ptr=starts,
        partials_ptr=partials,
        tickets_ptr=values.new_zeros(num_tickets, dtype=torch.int32),
        **pointers,
        num_documents=tokens.documents,
        num_tokens=num_tokens,
        num_rows=num_rows,
    )


def _row_gradients(tokens: Tokens, scratch: _Scratch, needs_values: bool, plan: Plan) -> _RowGradients:
    """Sums the tokens' gradients for each row. Without an index each token is a row, and nothing is launched."""
    if tokens.index is None:
        return _RowGradients(
            tokens.real, scratch.grad_scores, scratch.grad_pooled, scratch.shares, scratch.document_ids
        )
    num_rows = tokens.values.shape[0]
    grad_rows = scratch.grad_pooled.new_empty(num_rows, plan.width) if needs_values else None
    grad_row_scores = scratch.grad_scores.new_empty(num_rows, plan.num_topics)
    used = tokens.values.new_empty(num_rows, dtype=torch.bool)
    _sum_by_row(
        tokens,
        plan,
        grad_pooled_ptr=scratch.grad_pooled,
        grad_rows_ptr=grad_rows,
        document_ids_ptr=scratch.document_ids,
        shares_ptr=scratch.shares,
        grad_scores_ptr=scratch.grad_scores,
        grad_row_scores_ptr=grad_row_scores,
        used_ptr=used,
    )
    return _RowGradients(used, grad_row_scores, grad_rows)


def _scoring_backward(
    inputs: Inputs, keys: Tensor, by_row: _RowGradients, scratch: _Scratch, needs: Needs, split: _RowSplit, plan: Plan
) -> tuple[Tensor | None, Tensor | None]:
    """Goes back from the scores through tanh and the keys' projection. `keys` are those that the forward saved.

    Returns the values' gradient, and W3's as [K, D] where torch computes it. The other gradients are left in the
    scratch as partial sums.
    """
    values, real, key_weight = inputs.values, by_row.real, inputs.key_weight
    torch_multiplies = not plan.tensor_cores
    if plan.per_topic:  # No keys were saved. Torch computes them again, or else the kernel does so from W3.
        key_weight = key_weight.view(-1, plan.width)
        keys = values.new_empty(split.chunk_rows, plan.key_dim) if torch_multiplies else key_weight
    grad_keys: Any = values.new_empty(split.chunk_rows, plan.key_dim) if needs.values or needs.key_weight else None
    grad_values = grad_key_weight = None
    scoring_arguments = {
        "queries_ptr": inputs.queries,
        "real_ptr": real,
        "keys_ptr": keys,
        "score_weight_ptr": inputs.score_weight,
        "grad_scores_ptr": by_row.grad_scores,
        "grad_keys_ptr": grad_keys,
        "query_partials_ptr": scratch.query_partials,
        "score_weight_partials_ptr": scratch.score_weight_partials,
    }
    key_weight_programs = split.key_weight_parts * split.key_weight_blocks
    # Torch's dK^T H sums over all rows, and 0 * NaN is NaN. So both factors need zeros in the rows that are not real.
    zeroes_unused_rows = torch_multiplies and needs.key_weight and real is not None

    for begin, end in chunk_bounds(values.shape[0], split.chunk_rows):
        row_blocks = ceil_div(end - begin, plan.product_block)
        if zeroes_unused_rows:
            grad_keys.zero_()
        if plan.per_topic:
            if torch_multiplies:
                torch.mm(slice_rows(values, begin, end), key_weight.t(), out=slice_rows(keys, 0, end - begin))
            runtime.launch(
                per_topic_backward_kernel,
                row_blocks * plan.num_topics * ceil_div(plan.attention_dim, plan.product_block),
                plan,
                warps=plan.product_warps,
                stages=plan.stages,
                max_registers=ALL_REGISTERS,
                **scoring_arguments,
                values_ptr=values,
                chunk_begin=begin,
                chunk_end=end,
            )
        else:  # With shared weights all rows are one chunk.
            runtime.launch(
                shared_backward_kernel,
                split.scoring_parts * ceil_div(plan.attention_dim, plan.backward_columns),
                plan,
                warps=plan.backward_columns // 32,
                stages=1,
                max_registers=shared_backward_registers(plan, values.dtype),
                **scoring_arguments,
                num_parts=split.scoring_parts,
                num_rows=end,
            )

        if needs.key_weight and torch_multiplies:
            rows = slice_rows(values, begin, end)
            if real is not None:
                rows = rows.where(slice_rows(real, begin, end).unsqueeze(1), 0)
            grad_key_weight = add_transposed_product(grad_key_weight, slice_rows(grad_keys, 0, end - begin), rows)
            del rows  # The values' gradient can then reuse this copy's memory.
        values_programs = 0
        if needs.values:
            values_programs = row_blocks * ceil_div(plan.width, plan.product_block)
            if grad_values is None:
                grad_values = torch.empty_like(values)
            if torch_multiplies:
                torch.mm(slice_rows(grad_keys, 0, end - begin), key_weight, out=slice_rows(grad_values, begin, end))
        if key_weight_programs or values_programs:
            runtime.launch(
                projection_backward_kernel,
                key_weight_programs + values_programs,
                plan,
                warps=plan.product_warps,
                stages=plan.stages,
                grad_keys_ptr=grad_keys,
                real_ptr=real,
                values_ptr=values,
                key_weight_ptr=key_weight,
                grad_pooled_ptr=by_row.grad_pooled,
                shares_ptr=by_row.shares,
                document_ids_ptr=by_row.document_ids,
                grad_values_ptr=grad_values,
                partials_ptr=scratch.key_weight_partials if key_weight_programs else None,
                chunk_begin=begin,
                chunk_end=end,
                num_documents=inputs.tokens.documents,
                key_weight_programs=key_weight_programs,
            )
    return grad_values, grad_key_weight


def _sum_weight_gradients(
    inputs: Inputs, summary: Tensor, scratch: _Scratch, split: _RowSplit, plan: Plan, gradients: Gradients
) -> None:
    """Adds up the partial sums in the scratch, and sets the weights' fields of `gradients`.

    It always computes all four small gradients, since each other choice of them would be a kernel to compile.
    """
    gradients.queries = torch.empty_like(inputs.queries)
    gradients.score_weight = torch.empty_like(inputs.score_weight)
    gradients.gate_down = torch.empty_like(inputs.gate_down)
    gradients.gate_up = torch.empty_like(inputs.gate_up)
    programs = plan.reduction_programs
    if split.key_weight_parts:
        gradients.key_weight = torch.empty_like(inputs.key_weight)
        programs += ceil_div(plan.key_dim * plan.width, plan.key_reduction_block)
    runtime.launch(
        reduction_kernel,
        programs,
        plan,
        warps=plan.warps,
        query_partials_ptr=scratch.query_partials,
        score_weight_partials_ptr=scratch.score_weight_partials,
        key_weight_partials_ptr=scratch.key_weight_partials,
        summary_ptr=summary,
        gate_factors_ptr=scratch.gate_factors,
        grad_queries_ptr=gradients.queries,
        grad_score_weight_ptr=gradients.score_weight,
        grad_gate_down_ptr=gradients.gate_down,
        grad_gate_up_ptr=gradients.gate_up,
        grad_key_weight_ptr=gradients.key_weight if split.key_weight_parts else None,
        num_documents=inputs.tokens.documents,
        scoring_parts=split.scoring_parts,
        key_weight_parts=split.key_weight_parts,
    )


def output_backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    """The backward of the layer's usual output, [B, D]."""
    tokens = inputs.tokens
    plan, tiles = layer_plan(inputs)
    split = _split_rows(tokens.values, needs, plan, tiles)
    with runtime.device_guard(tokens.values.device):
        scratch, grad_score_bias = _pooling_backward(inputs, saved, upstream, needs, split, plan)
        grad_values = grad_key_weight = None
        if needs.scoring:
            by_row = _row_gradients(tokens, scratch, needs.values, plan)
            grad_values, grad_key_weight = _scoring_backward(inputs, saved.kept, by_row, scratch, needs, split, plan)
        if grad_key_weight is not None and plan.per_topic:
            grad_key_weight = grad_key_weight.view_as(inputs.key_weight)
        gradients = Gradients(grad_values, None, grad_key_weight, None, None, None, grad_score_bias)
        if split.key_weight_parts or needs.queries or needs.score_weight or needs.gate_down or needs.gate_up:
            _sum_weight_gradients(inputs, saved.summary, scratch, split, plan, gradients)
    return gradients


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the attention's gradient, [T, N], and the values' gradient with the attention held fixed, [R, D]."""
    values, num_tokens = tokens.values, tokens.total
    plan = topic_vectors_plan(values, attention)
    blocks = ceil_div(plan.num_topics, plan.vector_topics)
    if needs_values:
        blocks += ceil_div(plan.width, plan.vector_features)
    with runtime.device_guard(values.device):
        grad_attention = torch.empty_like(attention)
        grad_tokens = values.new_empty(num_tokens, plan.width) if needs_values else None
        runtime.launch(
            topic_vectors_backward_kernel,
            count_slots(tokens, num_tokens, plan.vector_tokens) * blocks,
            plan,
            warps=plan.vector_warps,
            stages=plan.stages,
            **layout_arguments(tokens),
            attention_ptr=attention,
            grad_vectors_ptr=grad_vectors,
            grad_attention_ptr=grad_attention,
            grad_tokens_ptr=grad_tokens,
        )
        if not needs_values or tokens.index is None:
            return grad_attention, grad_tokens
        grad_values = torch.empty_like(values)
        _sum_by_row(
            tokens,
            plan,
            grad_pooled_ptr=grad_tokens,
            grad_rows_ptr=grad_values,
            document_ids_ptr=None,
            shares_ptr=None,
            grad_scores_ptr=None,
            grad_row_scores_ptr=None,
            used_ptr=None,
        )
    return grad_attention, grad_values
