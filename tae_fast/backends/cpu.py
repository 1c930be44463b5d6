"""The CPU backend: the order in which a forward and a backward call the C++ kernels. docs/cpu.md has the design."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tae_fast import products
from tae_fast.backends import cpu_tanh_cache as tanh_cache
from tae_fast.backends.addresses import address
from tae_fast.backends.cpu_chunks import Chunks
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.extension import load_extension
from tae_fast.inputs import Inputs


def check(device: torch.device) -> None:
    load_extension("_cpu")


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, from the slowest to the fastest."""
    return load_extension("_cpu").instruction_sets()


@cache
def instruction_set() -> str:
    """The build of the kernels that runs here."""
    return instruction_sets()[-1]


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    chunks, tokens = Chunks(inputs, instruction_set()), inputs.tokens
    kernels, dtype, wide = chunks.kernels, chunks.dtype, chunks.wide
    attention = chunks.empty(chunks.total, chunks.topics, wide)
    scores = attention if tokens.index is None else chunks.empty(chunks.slots, chunks.topics, wide)
    summary = chunks.empty(tokens.documents, chunks.width if inputs.feature_gate else chunks.topics, wide)
    kept = chunks.empty(*inputs.kept_shape(training), dtype, sparse=8 * chunks.slots < chunks.rows)
    pooling = {"scores": scores.data_ptr(), "attention": attention.data_ptr()}

    if inputs.with_vectors:
        _for_each_chunk_of_keys(chunks, kept, training, kernels.score, {"scores": scores.data_ptr()})
        vectors = tokens.values.new_empty(tokens.documents, chunks.topics, chunks.width)
        products.prefer_huge_pages(vectors)
        kernels.topic_vectors(**pooling, vectors=vectors.data_ptr())
        return vectors, Saved(attention, summary.zero_(), kept)

    output = chunks.empty(tokens.documents, chunks.width, dtype)
    pooling.update(chunks.gate, score_bias=address(inputs.score_bias))
    pooling.update(summary=summary.data_ptr(), output=output.data_ptr())
    _for_each_chunk_of_keys(chunks, kept, training, kernels.encode, pooling)
    if chunks.slots == 0:  # There was no chunk, but every document still needs its zeros.
        kernels.encode(**chunks.chunk(kept, None, 0, 0, range(chunks.topics)), **pooling)
    if tokens.real is not None:
        chunks.clear_unused(attention)
    return output, Saved(attention, summary, kept)


def _for_each_chunk_of_keys(
    chunks: Chunks, kept: Tensor, training: bool, kernel: Callable[..., None], keywords: dict[str, int]
) -> None:
    """Projects each chunk, and calls `kernel` on its keys with these further keywords."""
    # Where `kept` has a row for each slot in the keys' dtype, they are projected straight into it. Otherwise the kernel
    # copies them there, or with per-topic weights stores their tanh.
    in_place = training and not chunks.per_topic and chunks.slots == chunks.rows and chunks.dtype == chunks.key_dtype
    for begin, end in chunks.slot_ranges():
        keep_in = None
        if training and not in_place:
            keep_in = chunks.room_for_tanh(kept, begin, end) if chunks.per_topic else kept
        for topics, weight in chunks.topic_ranges():
            keys = kept[begin:end] if in_place else chunks.key_buffer(end - begin, weight)
            chunks.products.project(begin, end, weight, keys)
            kernel(**chunks.chunk(keys, keep_in, begin, end, topics), **keywords)


def _gate_backward(chunks: Chunks, saved: Saved, upstream: Upstream, needs: Needs, gradients: Gradients) -> None:
    """Sets the gradients of the gate's two weights. The kernels hold on to what the pooling's backward needs."""
    summary = saved.summary
    grad_logits, bottleneck = torch.empty_like(summary), summary.new_empty(summary.shape[0], chunks.gate["gate_dim"])
    grad_bottleneck = torch.empty_like(bottleneck)
    chunks.kernels.gate_backward(
        **chunks.gate,
        summary=summary.data_ptr(),
        attention=saved.attention.data_ptr(),
        grad_output=upstream.output.data_ptr(),
        grad_summary=address(upstream.summary),
        grad_attention=address(upstream.attention),
        grad_score_bias=address(gradients.score_bias),
        grad_logits=grad_logits.data_ptr(),
        bottleneck=bottleneck.data_ptr(),
        grad_bottleneck=grad_bottleneck.data_ptr(),
    )
    gradients.gate_down = grad_bottleneck.t().mm(summary) if needs.gate_down else None
    gradients.gate_up = grad_logits.t().mm(bottleneck) if needs.gate_up else None


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    chunks = Chunks(inputs, instruction_set())
    kernels = chunks.kernels
    gradients = Gradients(
        values=chunks.empty(chunks.rows, chunks.width, chunks.dtype) if needs.values else None,
        queries=torch.zeros_like(chunks.queries),
        key_weight=torch.zeros_like(inputs.key_weight, dtype=chunks.wide) if needs.key_weight else None,
        score_weight=torch.zeros_like(chunks.score_weight),
        # The gate has no part in the topic vectors, so they give it a gradient of zeros.
        gate_down=torch.zeros_like(inputs.gate_down) if inputs.with_vectors else None,
        gate_up=torch.zeros_like(inputs.gate_up) if inputs.with_vectors else None,
        score_bias=saved.attention.new_zeros(chunks.total) if needs.score_bias else None,
    )
    if not inputs.with_vectors:
        _gate_backward(chunks, saved, upstream, needs, gradients)
    elif needs.softmax:
        by_token = chunks.empty(kernels.tokens, chunks.topics, chunks.wide)
        kernels.topic_vectors_backward(
            attention=saved.attention.data_ptr(),
            grad_vectors=upstream.output.data_ptr(),
            grad_scores=by_token.data_ptr(),
            grad_values=address(gradients.values),
            grad_score_bias=address(gradients.score_bias),
        )
    write_grad_scores = kernels.sum_by_slot if inputs.with_vectors else kernels.pool_backward
    for begin, end in chunks.slot_ranges() if needs.softmax else ():
        grad_scores = chunks.buffer("grad_scores", end - begin, chunks.topics, chunks.wide)
        write_grad_scores(**chunks.block(grad_scores, begin, end))
        if needs.scoring:
            kept = tanh_cache.find(saved.kept, (begin, end)) if chunks.per_topic else saved.kept
            _scoring_backward(chunks, begin, end, kept, grad_scores, gradients)
    if gradients.values is not None:
        chunks.clear_unused(gradients.values)
    return gradients


def _scoring_backward(
    chunks: Chunks, begin: int, end: int, kept: Tensor | None, grad_scores: Tensor, gradients: Gradients
) -> None:
    """Takes one chunk's gradient from its scores through the keys, to the weights and to its rows.

    `kept` holds the keys, or with per-topic weights this chunk's tanh. If it is None, the keys are projected again.
    """
    kernels, grad_values = chunks.kernels, gradients.values
    sums = {"grad_queries": address(gradients.queries), "grad_score_weight": address(gradients.score_weight)}
    # The states' gradient is summed in the rows of `grad_values` themselves if they are wide and every one has a slot.
    in_place = chunks.dtype == chunks.wide and chunks.slots == chunks.rows
    has_pooling_term = in_place and chunks.with_vectors  # The topic vectors' backward has written those rows already.
    if grad_values is not None:
        grad_states = (
            grad_values[begin:end] if in_place else chunks.buffer("grad_states", end - begin, chunks.width, chunks.wide)
        )

    for topics, weight in chunks.topic_ranges():
        grad_keys = chunks.key_buffer(end - begin, weight)
        if kept is None:  # `score_backward` then reads the keys from this buffer, and overwrites them.
            chunks.products.project(begin, end, weight, grad_keys)
        chunk = chunks.chunk(grad_keys, kept, begin, end, topics)
        kernels.score_backward(**chunk, **sums, grad_scores=grad_scores.data_ptr())
        if gradients.key_weight is not None:
            grad_weight = chunks.rows_of_topics(gradients.key_weight, topics)
            chunks.products.add_weight_gradient(begin, end, grad_keys, grad_weight)
        if grad_values is not None:
            add = topics.start > 0 or has_pooling_term
            chunks.products.project_backward(begin, end, weight, grad_keys, grad_states, add)

    if grad_values is not None and not has_pooling_term:
        add_pooling_term = kernels.add_rows if chunks.with_vectors else kernels.scatter
        add_pooling_term(**chunks.block(grad_states, begin, end), grad_values=grad_values.data_ptr())
