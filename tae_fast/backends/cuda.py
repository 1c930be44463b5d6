"""The CUDA C++ backend: allocates, leaves the matrix products to torch, and launches the kernels of csrc/cuda.

Every buffer comes from torch's allocator and is used on the current stream only, so it may be dropped as soon as its
last kernel is queued. csrc/cuda/call.h says what each launch reads and writes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tae_fast.backends import two_pass
from tae_fast.backends.addresses import address, dtype_codes
from tae_fast.backends.gpu_products import add_transposed_product
from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.extension import BackendUnavailable, load_extension
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.internals import current_stream
from tae_fast.tokens import Tokens

CHUNK_ELEMENTS = 2**25  # the most per-topic keys that exist at once

_OLD_DRIVER = (
    "the NVIDIA driver is missing, or older than the CUDA toolkit that built tae_fast. "
    "Update the driver, or reinstall tae_fast with the nvcc of an older toolkit."
)
_NO_IMAGE = (
    "tae_fast was built with no code for this GPU. "
    "Reinstall it with the GPU's compute capability in TORCH_CUDA_ARCH_LIST, as in TORCH_CUDA_ARCH_LIST=8.6."
)
_CAUSES = {
    "cudaErrorInsufficientDriver": _OLD_DRIVER,
    "cudaErrorCallRequiresNewerDriver": _OLD_DRIVER,
    "cudaErrorUnsupportedPtxVersion": f"the driver is too old to compile this build's PTX, and {_NO_IMAGE}",
    "cudaErrorNoKernelImageForDevice": _NO_IMAGE,
    "cudaErrorInvalidDeviceFunction": _NO_IMAGE,
    "cudaErrorJitCompilerNotFound": _NO_IMAGE,
    "cudaErrorJitCompilationDisabled": _NO_IMAGE,
}


def check(device: torch.device) -> None:
    if torch.version.hip:
        raise BackendUnavailable("the CUDA C++ kernels need an NVIDIA GPU, and this torch is for ROCm. Use Triton.")
    extension = load_extension("_cuda")
    with torch.cuda.device(-1 if device.index is None else device.index):
        error, description = extension.probe()
    if error == "cudaErrorMemoryAllocation":  # it may pass, so it is no reason to give the backend up
        raise torch.OutOfMemoryError(f"CUDA is out of memory while loading tae_fast's kernels on {device}.")
    if error != "cudaSuccess":
        cause = _CAUSES.get(error, "the CUDA C++ kernels do not load. Check the GPU and its driver with nvidia-smi.")
        raise BackendUnavailable(f"{cause} CUDA said: {description} ({error}).")


def _point(call: Any, **arrays: Tensor | None) -> None:
    """Points the call's fields of these names at the tensors, which must live until their last kernel is queued."""
    for name, tensor in arrays.items():
        setattr(call, name, address(tensor))


def _describe_tokens(tokens: Tokens, topics: int) -> Any:
    """A `Call` of the extension that knows the tokens."""
    extension, values = load_extension("_cuda"), tokens.values
    call = extension.Call()
    call.dtype, call.stream = dtype_codes(extension)[values.dtype], current_stream(values.get_device())
    call.documents, call.tokens, call.topics = tokens.documents, tokens.total, topics
    call.rows, call.width = values.shape
    if tokens.offsets is None:
        call.length = tokens.max_length
    else:
        call.long_offsets = tokens.offsets.dtype == torch.int64
        call.long_index = tokens.index is not None and tokens.index.dtype == torch.int64
    _point(call, values=values, offsets=tokens.offsets, real=tokens.real, index=tokens.index)
    return call


def _describe(inputs: Inputs) -> Any:
    """A `Call` that knows the weights too."""
    topics, attention_dim = inputs.queries.shape
    call = _describe_tokens(inputs.tokens, topics)
    call.attention_dim, call.gate_dim = attention_dim, inputs.gate_down.shape[0]
    call.per_topic, call.feature_gate = inputs.per_topic, inputs.feature_gate
    _point(call, queries=inputs.queries, score_weight=inputs.score_weight, score_bias=inputs.score_bias)
    _point(call, gate_down=inputs.gate_down, gate_up=inputs.gate_up)
    return call


def _uses(tokens: Tokens) -> tuple[Tensor, Tensor] | tuple[None, None]:
    return (None, None) if tokens.index is None else tokens.uses()


def _per_topic_keys(inputs: Inputs) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first row and its keys, [count, N * A], in one buffer. No chunk is longer than the first."""
    values, projection = inputs.tokens.values, inputs.key_weight.flatten(0, 1).T
    rows, columns = values.shape[0], projection.shape[1]
    step = max(1, CHUNK_ELEMENTS // columns)
    if step > 128:
        step -= step % 128  # whole tiles for the matrix product, and aligned rows
    buffer = values.new_empty(min(step, rows), columns)
    for first in range(0, rows, step):
        yield first, torch.mm(values[first : first + step], projection, out=buffer[: rows - first])


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    tokens, topics = inputs.tokens, inputs.queries.shape[0]
    values, (rows, width) = tokens.values, tokens.values.shape
    with torch.cuda.device(values.get_device()):
        # Queued first, to run while Python goes on. Junk stays in its own rows, whose scores no real token reads.
        keys = None if inputs.per_topic else torch.nn.functional.linear(values, inputs.key_weight)
        call = _describe(inputs)
        if tokens.offsets is not None:
            call.check_layout()
        attention = values.new_empty(tokens.total, topics, dtype=accumulation_dtype(values.dtype))
        scores = attention if tokens.index is None else attention.new_empty(rows, topics)
        _point(call, scores=scores)
        for first, chunk in _per_topic_keys(inputs) if keys is None else [(0, keys)]:
            call.first_row, call.chunk_rows = first, chunk.shape[0]
            _point(call, keys=chunk)
            call.score()
        summary = attention.new_empty(tokens.documents, width if inputs.feature_gate else topics)
        output = values.new_empty(tokens.documents, width)
        scratch = values.new_empty(call.pool_scratch_bytes(), dtype=torch.uint8)
        _point(call, attention=attention, summary=summary, output=output, scratch=scratch)
        call.pool()
    kept = keys if keys is not None and training else values.new_empty(inputs.kept_shape(training))
    if inputs.with_vectors:
        output = topic_vectors(tokens, attention)
    return output, Saved(attention, summary, kept)


def _score_backward(
    call: Any, inputs: Inputs, keys: Tensor, clean_values: Tensor, grad_values: Tensor | None, needs: Needs
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the queries, the key weight and the score weight.

    `grad_values` gets what comes through the keys, a chunk at a time, after that chunk of `clean_values` has been read.
    """
    key_weight, grad_key_weight = inputs.key_weight.flatten(0, -2), None
    for first, chunk in _per_topic_keys(inputs) if inputs.per_topic else [(0, keys)]:
        count = chunk.shape[0]
        call.first_row, call.chunk_rows = first, count
        if first == 0:
            call.runs = runs = call.count_runs()
            columns = inputs.queries.numel() + inputs.score_weight.numel()
            partials = chunk.new_empty(runs, columns, dtype=accumulation_dtype(chunk.dtype))
        grad_keys = None
        if needs.values or needs.key_weight:  # saved keys must outlive this backward, and recomputed ones need not
            grad_keys = chunk if inputs.per_topic else torch.empty_like(chunk)
        _point(call, keys=chunk, grad_keys=grad_keys, partials=partials)
        call.score_backward()
        if grad_keys is not None and needs.key_weight:
            grad_key_weight = add_transposed_product(grad_key_weight, grad_keys, clean_values[first : first + count])
        if grad_keys is not None and grad_values is not None:
            torch.mm(grad_keys, key_weight, out=grad_values[first : first + count])
    grad_queries = torch.empty_like(inputs.queries) if needs.queries else None
    grad_score_weight = torch.empty_like(inputs.score_weight) if needs.score_weight else None
    if needs.queries or needs.score_weight:
        _point(call, grad_queries=grad_queries, grad_score_weight=grad_score_weight)
        call.sum_runs()
    if grad_key_weight is not None:
        grad_key_weight = grad_key_weight.view_as(inputs.key_weight)
    return grad_queries, grad_key_weight, grad_score_weight


def _output_backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    tokens, values = inputs.tokens, inputs.tokens.values
    with torch.cuda.device(values.get_device()):
        call = _describe(inputs)
        order, starts = _uses(tokens) if needs.scoring else (None, None)
        scratch = values.new_empty(call.pool_backward_scratch_bytes(), dtype=torch.uint8)
        grad_values = values.new_empty(values.shape) if needs.values else None
        grad_scores = saved.attention.new_empty(values.shape[0], saved.attention.shape[1]) if needs.scoring else None
        grad_score_bias = saved.attention.new_empty(tokens.total) if needs.score_bias else None
        grad_gate_down = torch.empty_like(inputs.gate_down) if needs.gate_down else None
        grad_gate_up = torch.empty_like(inputs.gate_up) if needs.gate_up else None
        # The key weight's gradient is dK^T H, and 0 * NaN is NaN: it takes a copy of H with zeros in the unused rows.
        # The copy lives where the gradient of H will be.
        copy = None
        if needs.key_weight and (tokens.real is not None or tokens.index is not None):
            copy = values.new_empty(values.shape) if grad_values is None else grad_values
        _point(call, order=order, starts=starts, scratch=scratch, attention=saved.attention, summary=saved.summary)
        _point(call, grad_output=upstream.output, grad_attention=upstream.attention, grad_summary=upstream.summary)
        _point(call, grad_scores=grad_scores, grad_gate_down=grad_gate_down, grad_gate_up=grad_gate_up)
        _point(call, grad_values=grad_values, clean_values=copy, grad_score_bias=grad_score_bias)
        call.pool_backward()
        if not needs.scoring:
            return Gradients(None, None, None, None, grad_gate_down, grad_gate_up, grad_score_bias)
        grad_scoring = _score_backward(call, inputs, saved.kept, values if copy is None else copy, grad_values, needs)
        if needs.values:
            call.add_pooling_gradient()
    return Gradients(grad_values, *grad_scoring, grad_gate_down, grad_gate_up, grad_score_bias)


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    return two_pass.backward(_output_backward, topic_vectors_backward, inputs, saved, upstream, needs)


def topic_vectors(tokens: Tokens, attention: Tensor) -> Tensor:
    values, topics = tokens.values, attention.shape[1]
    with torch.cuda.device(values.get_device()):
        call = _describe_tokens(tokens, topics)
        vectors = values.new_empty(tokens.documents, topics, values.shape[1])
        scratch = values.new_empty(call.topic_vectors_scratch_bytes(), dtype=torch.uint8)
        _point(call, attention=attention, vectors=vectors, scratch=scratch)
        call.topic_vectors()
    return vectors


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    values = tokens.values
    with torch.cuda.device(values.get_device()):
        call = _describe_tokens(tokens, attention.shape[1])
        order, starts = _uses(tokens) if needs_values else (None, None)
        scratch = values.new_empty(call.topic_vectors_backward_scratch_bytes(), dtype=torch.uint8)
        grad_attention = attention.new_empty(attention.shape)
        grad_values = values.new_empty(values.shape) if needs_values else None
        grad_tokens = grad_values if order is None else values.new_empty(tokens.total, values.shape[1])
        _point(call, order=order, starts=starts, scratch=scratch, attention=attention, grad_vectors=grad_vectors)
        _point(call, grad_attention=grad_attention, grad_tokens=grad_tokens, grad_values=grad_values)
        call.topic_vectors_backward()
    return grad_attention, grad_values
