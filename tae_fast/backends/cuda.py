"""The CUDA C++ backend: it allocates, leaves the products with the key weight to torch, and launches csrc/cuda.

The kernels get their arguments through one object of the extension, a `Call`. csrc/cuda/call.h gives the shape of each
of its fields, and says which of them each method reads and writes. Every buffer comes from torch's allocator and is
used on the current stream only, so it may be freed as soon as its last kernel is queued.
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

CHUNK_ELEMENTS = 2**25  # Per-topic keys are computed in chunks of at most this many elements.

_OLD_DRIVER = (
    "the NVIDIA driver is missing, or older than the CUDA toolkit that built tae_fast. "
    "Update the driver, or reinstall tae_fast with the nvcc of an older toolkit."
)
_NO_IMAGE = (
    "tae_fast was built with no code for this GPU. "
    "Reinstall it with the GPU's compute capability in TORCH_CUDA_ARCH_LIST, as in TORCH_CUDA_ARCH_LIST=8.6."
)
# This maps the name of a CUDA error to what it means for a user, and what to do about it.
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
    if error == "cudaErrorMemoryAllocation":  # Memory may be freed later, so the backend is not given up.
        raise torch.OutOfMemoryError(f"CUDA is out of memory while loading tae_fast's kernels on {device}.")
    if error != "cudaSuccess":
        cause = _CAUSES.get(error, "the CUDA C++ kernels do not load. Check the GPU and its driver with nvidia-smi.")
        raise BackendUnavailable(f"{cause} CUDA said: {description} ({error}).")


def _set_pointers(call: Any, **arrays: Tensor | None) -> None:
    """Points the call's fields of these names at the tensors, which must live until their last kernel is queued."""
    for name, tensor in arrays.items():
        setattr(call, name, address(tensor))


def _call_for_tokens(tokens: Tokens, num_topics: int) -> Any:
    """A new `Call` with the fields that describe the tokens."""
    extension, values = load_extension("_cuda"), tokens.values
    call = extension.Call()
    call.dtype = dtype_codes(extension)[values.dtype]
    call.stream = current_stream(values.get_device())
    call.num_documents = tokens.documents
    call.num_tokens = tokens.total
    call.num_topics = num_topics
    call.num_rows, call.width = values.shape
    if tokens.offsets is None:
        call.padded_length = tokens.max_length
    else:
        call.offsets_are_int64 = tokens.offsets.dtype == torch.int64
        call.index_is_int64 = tokens.index is not None and tokens.index.dtype == torch.int64
    _set_pointers(call, values=values, offsets=tokens.offsets, real=tokens.real, index=tokens.index)
    return call


def _call_for_layer(inputs: Inputs) -> Any:
    """A new `Call` with the fields that describe the tokens and the weights."""
    num_topics, attention_dim = inputs.queries.shape
    call = _call_for_tokens(inputs.tokens, num_topics)
    call.attention_dim = attention_dim
    call.gate_dim = inputs.gate_down.shape[0]
    call.per_topic = inputs.per_topic
    call.feature_gate = inputs.feature_gate
    _set_pointers(
        call,
        queries=inputs.queries,
        score_weight=inputs.score_weight,
        score_bias=inputs.score_bias,
        gate_down=inputs.gate_down,
        gate_up=inputs.gate_up,
    )
    return call


def _inverse_index(tokens: Tokens) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The call's `order` and `starts`, by which a backward sums the gradients of all tokens that use one row."""
    return (None, None) if tokens.index is None else tokens.uses()


def _per_topic_keys(inputs: Inputs) -> Iterator[tuple[int, Tensor]]:
    """Yields each chunk's first row and its keys, [rows, N * A]. All share one buffer, and the first is the longest."""
    values, projection = inputs.tokens.values, inputs.key_weight.flatten(0, 1).T
    num_rows, num_columns = values.shape[0], projection.shape[1]
    chunk_rows = max(1, CHUNK_ELEMENTS // num_columns)
    if chunk_rows > 128:
        chunk_rows -= chunk_rows % 128  # The matrix product then gets whole tiles, and each chunk starts aligned.
    buffer = values.new_empty(min(chunk_rows, num_rows), num_columns)
    for begin in range(0, num_rows, chunk_rows):
        yield begin, torch.mm(values[begin : begin + chunk_rows], projection, out=buffer[: num_rows - begin])


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    tokens, values = inputs.tokens, inputs.tokens.values
    num_rows, width = values.shape
    num_topics = inputs.queries.shape[0]
    with torch.cuda.device(values.get_device()):
        # The product is queued first, so that it runs while Python goes on. A NaN in an unused row stays in that row's
        # keys and scores, which no real token reads.
        keys = None if inputs.per_topic else torch.nn.functional.linear(values, inputs.key_weight)
        call = _call_for_layer(inputs)
        if tokens.offsets is not None:
            call.check_layout()
        attention = values.new_empty(tokens.total, num_topics, dtype=accumulation_dtype(values.dtype))
        # Without an index each token has a row of its own, so its scores can turn into its attention in place.
        scores = attention if tokens.index is None else attention.new_empty(num_rows, num_topics)
        _set_pointers(call, scores=scores)
        for begin, chunk_keys in _per_topic_keys(inputs) if keys is None else [(0, keys)]:
            call.chunk_begin, call.chunk_rows = begin, chunk_keys.shape[0]
            _set_pointers(call, keys=chunk_keys)
            call.score()
        summary = attention.new_empty(tokens.documents, width if inputs.feature_gate else num_topics)
        output = values.new_empty(tokens.documents, width)
        scratch = values.new_empty(call.pool_scratch_bytes(), dtype=torch.uint8)
        _set_pointers(call, attention=attention, summary=summary, output=output, scratch=scratch)
        call.pool()
    saved_keys = keys if keys is not None and training else values.new_empty(inputs.kept_shape(training))
    if inputs.with_vectors:
        output = topic_vectors(tokens, attention)
    return output, Saved(attention, summary, saved_keys)


def _score_backward(
    call: Any, inputs: Inputs, saved_keys: Tensor, masked_values: Tensor, grad_values: Tensor | None, needs: Needs
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Goes back from the call's `grad_scores`. Returns the gradients of the queries, the key weight and w1.

    It also sets `grad_values` to the gradient that comes through the keys. That tensor may be `masked_values`, the
    values with zeros in their unused rows, because each chunk of those is read before it is overwritten.
    """
    key_weight, grad_key_weight = inputs.key_weight.flatten(0, -2), None
    for begin, keys in _per_topic_keys(inputs) if inputs.per_topic else [(0, saved_keys)]:
        end = begin + keys.shape[0]
        call.chunk_begin, call.chunk_rows = begin, end - begin
        if begin == 0:
            call.scoring_parts = num_parts = call.count_scoring_parts()
            partial_size = inputs.queries.numel() + inputs.score_weight.numel()
            partials = keys.new_empty(num_parts, partial_size, dtype=accumulation_dtype(keys.dtype))
        grad_keys = None
        if needs.values or needs.key_weight:
            # Per-topic keys were computed just now, and may be overwritten. Saved keys may serve another backward.
            grad_keys = keys if inputs.per_topic else torch.empty_like(keys)
        _set_pointers(call, keys=keys, grad_keys=grad_keys, partials=partials)
        call.score_backward()
        if grad_keys is not None and needs.key_weight:
            grad_key_weight = add_transposed_product(grad_key_weight, grad_keys, masked_values[begin:end])
        if grad_keys is not None and grad_values is not None:
            torch.mm(grad_keys, key_weight, out=grad_values[begin:end])
    grad_queries = torch.empty_like(inputs.queries) if needs.queries else None
    grad_score_weight = torch.empty_like(inputs.score_weight) if needs.score_weight else None
    if needs.queries or needs.score_weight:
        _set_pointers(call, grad_queries=grad_queries, grad_score_weight=grad_score_weight)
        call.sum_partials()
    if grad_key_weight is not None:
        grad_key_weight = grad_key_weight.view_as(inputs.key_weight)
    return grad_queries, grad_key_weight, grad_score_weight


def _output_backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    """The backward of the layer's usual output, [B, D]."""
    tokens, values = inputs.tokens, inputs.tokens.values
    with torch.cuda.device(values.get_device()):
        call = _call_for_layer(inputs)
        order, starts = _inverse_index(tokens) if needs.scoring else (None, None)
        scratch = values.new_empty(call.pool_backward_scratch_bytes(), dtype=torch.uint8)
        grad_values = values.new_empty(values.shape) if needs.values else None
        grad_scores = saved.attention.new_empty(values.shape[0], saved.attention.shape[1]) if needs.scoring else None
        grad_score_bias = saved.attention.new_empty(tokens.total) if needs.score_bias else None
        grad_gate_down = torch.empty_like(inputs.gate_down) if needs.gate_down else None
        grad_gate_up = torch.empty_like(inputs.gate_up) if needs.gate_up else None
        # The key weight's gradient sums over all rows of the values, and 0 * NaN is NaN. So it takes a copy with zeros
        # in the unused rows. To save memory, the copy borrows the buffer of the values' gradient.
        masked_values = None
        if needs.key_weight and (tokens.real is not None or tokens.index is not None):
            masked_values = values.new_empty(values.shape) if grad_values is None else grad_values
        _set_pointers(
            call,
            order=order,
            starts=starts,
            scratch=scratch,
            attention=saved.attention,
            summary=saved.summary,
            grad_output=upstream.output,
            grad_attention=upstream.attention,
            grad_summary=upstream.summary,
            grad_scores=grad_scores,
            grad_gate_down=grad_gate_down,
            grad_gate_up=grad_gate_up,
            grad_values=grad_values,
            masked_values=masked_values,
            grad_score_bias=grad_score_bias,
        )
        call.pool_backward()
        if not needs.scoring:
            return Gradients(None, None, None, None, grad_gate_down, grad_gate_up, grad_score_bias)
        grad_queries, grad_key_weight, grad_score_weight = _score_backward(
            call, inputs, saved.kept, values if masked_values is None else masked_values, grad_values, needs
        )
        if needs.values:
            call.add_pooling_gradient()
    return Gradients(
        grad_values, grad_queries, grad_key_weight, grad_score_weight, grad_gate_down, grad_gate_up, grad_score_bias
    )


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    return two_pass.backward(_output_backward, topic_vectors_backward, inputs, saved, upstream, needs)


def topic_vectors(tokens: Tokens, attention: Tensor) -> Tensor:
    """Pools the tokens once for each topic, by their `attention`, [T, N]. Returns [B, N, D]."""
    values, num_topics = tokens.values, attention.shape[1]
    with torch.cuda.device(values.get_device()):
        call = _call_for_tokens(tokens, num_topics)
        vectors = values.new_empty(tokens.documents, num_topics, values.shape[1])
        scratch = values.new_empty(call.topic_vectors_scratch_bytes(), dtype=torch.uint8)
        _set_pointers(call, attention=attention, vectors=vectors, scratch=scratch)
        call.topic_vectors()
    return vectors


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the attention's gradient, [T, N], and the values' gradient with the attention held fixed, [R, D]."""
    values = tokens.values
    with torch.cuda.device(values.get_device()):
        call = _call_for_tokens(tokens, attention.shape[1])
        order, starts = _inverse_index(tokens) if needs_values else (None, None)
        scratch = values.new_empty(call.topic_vectors_backward_scratch_bytes(), dtype=torch.uint8)
        grad_attention = attention.new_empty(attention.shape)
        grad_values = values.new_empty(values.shape) if needs_values else None
        # Without an index each token has a row of its own, so the tokens' gradient is already the values'.
        grad_tokens = grad_values if order is None else values.new_empty(tokens.total, values.shape[1])
        _set_pointers(
            call,
            order=order,
            starts=starts,
            scratch=scratch,
            attention=attention,
            grad_vectors=grad_vectors,
            grad_attention=grad_attention,
            grad_tokens=grad_tokens,
            grad_values=grad_values,
        )
        call.topic_vectors_backward()
    return grad_attention, grad_values
