"""The `torch.library` ops `tae_fast::encode` and `tae_fast::encode_backward`, which stand for TAE in a traced graph.

The backend is picked inside the op, so one compiled or exported graph runs wherever it is loaded. An op's arguments and
results are the fields of the named tuples below, from which its schema is written. Its derivatives are in autograd.py.
Shapes use B documents, L padded tokens, T tokens in all, R rows of width D, N topics and the attention size A.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tae_fast import backends, internals
from tae_fast.backends.interface import Backend, Gradients, Needs, Saved, Upstream
from tae_fast.inputs import DIFFERENTIABLE_INPUTS, Inputs, accumulation_dtype
from tae_fast.tokens import Tokens

Result = TypeVar("Result")


class Call(NamedTuple):
    """The arguments of `encode`, which are also the first arguments of `encode_backward`.

    Exported programs store them by name, so a new one goes last and is None by default.
    """

    hidden: Tensor  # [B, L, D], or [R, D] with offsets
    real: Tensor | None  # [B, L], False at padding
    offsets: Tensor | None  # [B + 1]
    # `index` is [T], each token's row of `hidden`. Without it, token t has row t.
    index: Tensor | None  # type: ignore[assignment]
    queries: Tensor  # [N, A]. They may be float32 where `hidden` is float16 or bfloat16.
    key_weight: Tensor
    score_weight: Tensor
    gate_down: Tensor
    gate_up: Tensor
    max_length: int | None
    feature_gate: bool
    backend: str
    with_vectors: bool  # Whether the topic vectors are wanted in place of the output.
    training: bool  # Whether to keep the keys, which the backward would otherwise compute again.
    score_bias: Tensor | None = None

    def differentiable(self) -> list[Any]:
        """The arguments that `DIFFERENTIABLE` names."""
        return [getattr(self, name) for name in DIFFERENTIABLE]

    def inputs(self) -> Inputs:
        """The same call as a backend takes it."""
        hidden, real, offsets, index = self.hidden, self.real, self.offsets, self.index
        tokens = Tokens.of(
            hidden.contiguous(), _contiguous(real), _contiguous(offsets), _contiguous(index), self.max_length
        )
        queries = self.queries.contiguous()
        unrounded = queries.dtype != hidden.dtype
        return Inputs(
            tokens.values,
            queries.to(hidden.dtype) if unrounded else queries,
            self.key_weight.contiguous(),
            self.score_weight.contiguous(),
            self.gate_down.contiguous(),
            self.gate_up.contiguous(),
            _contiguous(self.score_bias),
            tokens=tokens,
            feature_gate=self.feature_gate,
            unrounded_queries=queries if unrounded else None,
            with_vectors=self.with_vectors,
        )


# The fields of `Call` that have a gradient. The first is `hidden` here, and `values` in a backend.
DIFFERENTIABLE = ("hidden", *DIFFERENTIABLE_INPUTS[1:])
_gradients_in_order = attrgetter(*DIFFERENTIABLE_INPUTS)

# Given a sequence with an entry for each field of `Call`, this returns the entries for `DIFFERENTIABLE`.
pick_differentiable = itemgetter(*map(Call._fields.index, DIFFERENTIABLE))
# Given the entries for `DIFFERENTIABLE` and then one filler, this returns an entry for each field of `Call`.
place_differentiable = itemgetter(*[(*DIFFERENTIABLE, name).index(name) for name in Call._fields])


class Results(NamedTuple):
    """The results of `encode`. The first four are those of `reference.Encoding`.

    With `Call.with_vectors` only the topic vectors are differentiable. Otherwise the three before them are.
    """

    output: Tensor  # Empty with `Call.with_vectors`.
    attention: Tensor
    summary: Tensor
    topic_vectors: Tensor  # Empty without `Call.with_vectors`.
    kept: Tensor  # The keys, where the backward will read them. See `Saved.kept`.


class BackwardCall(NamedTuple):
    """The arguments of `encode_backward` after those of `Call`: what the forward saved, and its results' gradients."""

    attention: Tensor
    summary: Tensor
    kept: Tensor
    grad_output: Tensor | None
    grad_attention: Tensor | None
    grad_summary: Tensor | None
    grad_topic_vectors: Tensor | None
    needs: Sequence[bool]  # Which of `DIFFERENTIABLE` need a gradient. The others get an empty tensor.


def split(arguments: Sequence[Any]) -> tuple[Call, BackwardCall]:
    """Gives names to the arguments of `encode_backward`."""
    return Call._make(arguments[: len(Call._fields)]), BackwardCall._make(arguments[len(Call._fields) :])


_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int | None: "SymInt?",
    bool: "bool",
    Sequence[bool]: "bool[]",
    str: "str",
}


def _schema(named_tuple: Any, with_defaults: bool = False) -> str:
    """A named tuple's fields as a list in torch's language for schemas."""
    optional = named_tuple._field_defaults if with_defaults else ()
    fields = named_tuple.__annotations__.items()
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}{'=None' if name in optional else ''}" for name, kind in fields)


library = torch.library.Library("tae_fast", "DEF")
library.define(f"encode({_schema(Call, with_defaults=True)}) -> ({_schema(Results)})", tags=torch.Tag.pt2_compliant_tag)
_gradients_schema = ", ".join(f"Tensor grad_{name}" for name in DIFFERENTIABLE)
library.define(
    f"encode_backward({_schema(Call)}, {_schema(BackwardCall)}) -> ({_gradients_schema})",
    tags=torch.Tag.pt2_compliant_tag,
)
encode = torch.ops.tae_fast.encode.default
encode_backward = torch.ops.tae_fast.encode_backward.default


def _contiguous(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off on this tensor's device."""
    if internals.autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def _on_backend(call: Call, work: Callable[[Backend], Result]) -> Result:
    """Applies `work` to the call's backend."""
    if internals.inside_forward_mode():  # torch would silently drop the tangents of an op that has no rule for them.
        raise NotImplementedError(
            'the fused TAE has no forward-mode derivative (jvp, jacfwd, hessian); backend="reference" has one'
        )
    hidden = call.hidden
    if internals.autocast_dtype(hidden) is None:
        return backends.run(call.backend, hidden.device, work)
    with without_autocast(hidden):  # Autocast would change the dtype of tensors whose addresses a kernel is given.
        return backends.run(call.backend, hidden.device, work)


def _is_empty(tokens: Tokens) -> bool:
    return not (tokens.documents and tokens.values.numel() and (tokens.index is None or tokens.index.numel()))


def _empty_results(call: Call) -> Results:
    """Uninitialised tensors with the shapes and dtypes of the results of `encode`."""
    inputs, hidden = call.inputs(), call.hidden
    documents, topics, width = inputs.tokens.documents, call.queries.shape[0], hidden.shape[-1]
    positions = hidden.shape[:2] if call.offsets is None else (inputs.tokens.total,)
    sum_dtype = accumulation_dtype(hidden.dtype)
    return Results(
        output=hidden.new_empty(0 if call.with_vectors else (documents, width)),
        attention=hidden.new_empty(*positions, topics, dtype=sum_dtype),
        summary=hidden.new_empty(documents, width if call.feature_gate else topics, dtype=sum_dtype),
        topic_vectors=hidden.new_empty((documents, topics, width) if call.with_vectors else 0),
        kept=hidden.new_empty(inputs.kept_shape(call.training)),
    )


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Uninitialised tensors with the shapes and dtypes of the results of `encode_backward`."""
    call, backward = split(arguments)
    pairs = zip(call.differentiable(), backward.needs, strict=True)
    return tuple(tensor.new_empty(tensor.shape) if need else call.hidden.new_empty(0) for tensor, need in pairs)


def run(call: Call) -> tuple[Tensor, ...]:
    """The body of `encode`, which eager calls reach without torch's dispatcher. It returns the fields of `Results`."""
    inputs = call.inputs()
    if _is_empty(inputs.tokens):
        # A backend that was named and cannot run raises even for an empty batch.
        _on_backend(call, lambda backend: inputs.tokens.check())
        return tuple(result.zero_() for result in _empty_results(call))
    result, (attention, summary, kept) = _on_backend(call, lambda backend: backend.forward(inputs, call.training))
    if call.offsets is None:
        attention = attention.view(inputs.tokens.documents, -1, attention.shape[1])
    if call.with_vectors:
        return result.new_empty(0), attention, summary, result, kept
    return result, attention, summary, result.new_empty(0), kept


def _row_per_token(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten(0, -2)


def _upstream(call: Call, backward: BackwardCall) -> Upstream:
    """The gradients of the forward's results, as a backend takes them."""
    if call.with_vectors:
        return Upstream(_contiguous(backward.grad_topic_vectors), None, None)
    grad_output, grad_attention = backward.grad_output, backward.grad_attention
    if grad_output is None:
        grad_output = call.hidden.new_zeros(backward.summary.shape[0], call.hidden.shape[-1])
    grad_attention = None if grad_attention is None else _row_per_token(grad_attention)
    return Upstream(grad_output.contiguous(), grad_attention, _contiguous(backward.grad_summary))


def run_backward(call: Call, backward: BackwardCall) -> Sequence[Tensor | None]:
    """The body of `encode_backward`: a gradient for each of `DIFFERENTIABLE`.

    A gradient may have a wider dtype than its input, and one that is not needed may be None. Autograd accepts both.
    """
    inputs, needs = call.inputs(), Needs(*backward.needs)
    if _is_empty(inputs.tokens):
        pairs = zip(call.differentiable(), backward.needs, strict=True)
        return [tensor.new_zeros(tensor.shape) if need else None for tensor, need in pairs]

    def work(backend: Backend) -> Gradients:
        if needs.scoring and not (inputs.per_topic or call.training):
            # The forward was traced or mapped as if no backward would follow, so it did not keep the keys.
            _, saved = backend.forward(inputs, True)
        else:
            saved = Saved(_row_per_token(backward.attention), backward.summary.contiguous(), backward.kept.contiguous())
        return backend.backward(inputs, saved, _upstream(call, backward), needs)

    grad_values, *others = _gradients_in_order(_on_backend(call, work))
    return grad_values.view_as(call.hidden) if needs.values and grad_values is not None else None, *others


def _encode_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """`run_backward` with the results that the op's schema promises."""
    call, backward = split(arguments)
    gradients: Sequence[Any] = run_backward(call, backward)
    each = zip(gradients, call.differentiable(), backward.needs, strict=True)
    return tuple(gradient.to(tensor.dtype) if need else call.hidden.new_empty(0) for gradient, tensor, need in each)


def _vmap_by_loop(op: Callable[..., Any], size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """A rule for `vmap` that calls `op` once for each of `size` samples. `dims` has each argument's mapped axis."""

    def sample(number: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [argument.select(dim, number) if isinstance(dim, int) else argument for argument, dim in pairs]

    by_sample = [op(*sample(number)) for number in range(size)]
    outputs = tuple(torch.stack(results) for results in zip(*by_sample, strict=True))
    return outputs, (0,) * len(outputs)


def _vmap_encode(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    """Where only padded inputs are mapped, all samples are joined into one batch. Other calls loop over the samples."""
    call, mapped_dims, size = Call(*arguments), Call(*dims), info.batch_size
    joinable = call.offsets is None and call.score_bias is None and not (call.training or call.with_vectors)
    maps_weights = any(dim is not None for dim in mapped_dims.differentiable()[1:])
    if maps_weights or not joinable:
        return _vmap_by_loop(encode, size, dims, arguments)

    def samples_first(tensor: Tensor, dim: Any) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    hidden = samples_first(call.hidden, mapped_dims.hidden)
    real = None if call.real is None else samples_first(call.real, mapped_dims.real).flatten(0, 1)
    joined = Results._make(encode(*call._replace(hidden=hidden.flatten(0, 1), real=real)))
    by_sample = [tensor.unflatten(0, hidden.shape[:2]) for tensor in (joined.output, joined.attention, joined.summary)]
    return (*by_sample, joined.topic_vectors, joined.kept), (0, 0, 0, None, None)


def _vmap_encode_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    return _vmap_by_loop(encode_backward, info.batch_size, dims, arguments)


library.impl("encode", lambda *arguments: run(Call(*arguments)), "CompositeExplicitAutograd")
library.impl("encode_backward", _encode_backward, "CompositeExplicitAutograd")
torch.library.register_fake(encode, lambda *arguments: tuple(_empty_results(Call(*arguments))), lib=library)
torch.library.register_fake(encode_backward, _empty_gradients, lib=library)
torch.library.register_vmap(encode, _vmap_encode, lib=library)
torch.library.register_vmap(encode_backward, _vmap_encode_backward, lib=library)
