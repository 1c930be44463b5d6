"""The C++ kernels of csrc/cpu around torch's matrix product. docs/cpu.md has the design."""

from collections.abc import Callable
from functools import cache
from typing import Any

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
    if chunks.slots == 0:
        kernels.encode(**chunks.chunk(kept, None, 0, 0, range(chunks.topics)), **pooling)
    if tokens.real is not None:
        chunks.clear_unused(attention)
    return output, Saved(attention, summary, kept)


def _for_each_chunk_of_keys(
    chunks: Chunks, kept: Tensor, training: bool, kernel: Callable[..., None], keywords: dict[str, int]
) -> None:
    in_place = training and not chunks.per_topic and chunks.slots == chunks.rows and chunks.dtype == chunks.product
    for begin, end in chunks.slot_ranges():
        keep = None if not training else chunks.room_for_tanh(kept, begin, end) if chunks.per_topic else kept
        states, place = chunks.states(begin, end), kept[begin:end] if in_place else None
        for topics, key_weight in chunks.topic_ranges():
            keys = chunks.keys(states, key_weight, place)
            kernel(**chunks.chunk(keys, None if keys is place else keep, begin, end, topics), **keywords)
            del keys  # so that the next product can have their memory


def _gate_backward(chunks: Chunks, saved: Saved, upstream: Upstream, needs: Needs, gradients: Gradients) -> None:
    """The gradients of the gate's two weights. The kernels hold on to what the pooling's backward needs."""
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
        gate_down=torch.zeros_like(inputs.gate_down) if inputs.with_vectors else None,  # which has no part in them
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
    by_slot = kernels.sum_by_slot if inputs.with_vectors else kernels.pool_backward
    for begin, end in chunks.slot_ranges() if needs.softmax else ():
        grad_scores = chunks.buffer("grad_scores", end - begin, chunks.topics, chunks.wide)
        by_slot(**chunks.block(grad_scores, begin, end))
        if needs.scoring:
            kept = tanh_cache.find(saved.kept, (begin, end)) if chunks.per_topic else saved.kept
            _scoring_backward(chunks, begin, end, kept, grad_scores, gradients)
    if gradients.values is not None:
        chunks.clear_unused(gradients.values)
    return gradients


def _scoring_backward(
    chunks: Chunks, begin: int, end: int, kept: Tensor | None, grad_scores: Tensor, gradients: Gradients
) -> None:
    """Takes one chunk's gradient from its scores through the keys, to the weights and to its rows."""
    kernels, grad_values = chunks.kernels, gradients.values
    sums = {"grad_queries": address(gradients.queries), "grad_score_weight": address(gradients.score_weight)}
    if gradients.key_weight is not None or kept is None:
        states = chunks.states(begin, end)
    copies: dict[int, Tensor] = {}  # of the states, in the form that a product needs
    in_place = chunks.dtype == chunks.wide and chunks.slots == chunks.rows
    through_keys: Any = grad_values[begin:end] if grad_values is not None and in_place else None
    holds_pooling = in_place and chunks.with_vectors  # the rows already have what comes through the topic vectors

    for topics, key_weight in chunks.topic_ranges():
        if kept is not None:
            grad_keys = chunks.buffer("keys", end - begin, key_weight.shape[0], chunks.product)
        else:  # the keys, until their gradient takes their place
            grad_keys = chunks.keys(states, key_weight, None)
        chunk = chunks.chunk(grad_keys, kept, begin, end, topics)
        kernels.score_backward(**chunk, **sums, grad_scores=grad_scores.data_ptr())
        if gradients.key_weight is not None:
            chunks.add_outer(grad_keys, states, chunks.of_topics(gradients.key_weight, topics), copies)
        if grad_values is None:
            continue
        if topics.start == 0 and not holds_pooling:
            through_keys = chunks.project(grad_keys, key_weight, "through_keys", chunks.wide, through_keys)
        else:
            chunks.multiply(grad_keys, key_weight, through_keys, add=True)

    if grad_values is not None and not holds_pooling:
        add_pooling = kernels.add_rows if chunks.with_vectors else kernels.scatter
        add_pooling(**chunks.block(through_keys, begin, end), grad_values=grad_values.data_ptr())
