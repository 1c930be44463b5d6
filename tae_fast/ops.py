"""The `torch.library` ops `tae_fast::encode` and `tae_fast::encode_backward`: what a graph holds of TAE.

The backend is picked inside the op, so one compiled or exported graph runs wherever it is loaded. An op's arguments and
results are the fields of the named tuples below, from which its schema is written. Its derivatives are in autograd.py.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tae_fast import backends, internals
from tae_fast.backends.interface import Backend, Needs, Saved, Upstream
from tae_fast.inputs import DIFFERENTIABLE as BACKEND_DIFFERENTIABLE
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.tokens import Tokens

Result = TypeVar("Result")


class Call(NamedTuple):
    """The arguments of `encode`, which also lead those of `encode_backward`.

    Exported programs store them, so a new one goes last and is None by default.
    """

    hidden: Tensor  # [B, L, D], or with offsets [R, D]
    real: Tensor | None  # [B, L], bool
    offsets: Tensor | None
    index: Tensor | None  # type: ignore[assignment]
    queries: Tensor
    key_weight: Tensor
    score_weight: Tensor
    gate_down: Tensor
    gate_up: Tensor
    max_length: int | None
    feature_gate: bool
    backend: str
    with_vectors: bool  # whether the topic vectors are wanted
    training: bool  # whether to keep what the backward of the scores would otherwise compute again
    score_bias: Tensor | None = None

    @property
    def differentiable(self) -> list[Any]:
        return [getattr(self, name) for name in DIFFERENTIABLE]

    def inputs(self) -> Inputs:
        hidden, *others = [_contiguous(tensor) for tensor in self.differentiable]
        layout = _contiguous(self.real), _contiguous(self.offsets), _contiguous(self.index)
        tokens = Tokens.of(hidden, *layout, self.max_length)
        return Inputs(
            tokens.values, *others, tokens=tokens, feature_gate=self.feature_gate, with_vectors=self.with_vectors
        )


DIFFERENTIABLE = ("hidden", *BACKEND_DIFFERENTIABLE[1:])  # `hidden` becomes a backend's values
_listed = attrgetter(*BACKEND_DIFFERENTIABLE)

# From anything with an entry for each field of `Call`, the entries of `DIFFERENTIABLE`.
pick_differentiable = itemgetter(*map(Call._fields.index, DIFFERENTIABLE))
# The reverse. It takes one more entry, for all other fields.
place_differentiable = itemgetter(*[(*DIFFERENTIABLE, name).index(name) for name in Call._fields])


class Results(NamedTuple):
    """The results of `encode`. The first four are those of `reference.Encoding`.

    Either the topic vectors or the three before them hold the answer and are differentiable, by `Call.with_vectors`.
    """

    output: Tensor  # empty where the topic vectors are wanted
    attention: Tensor
    summary: Tensor
    topic_vectors: Tensor  # empty unless wanted
    kept: Tensor


class Return(NamedTuple):
    """The arguments of `encode_backward` that follow the call's: what was saved, and the gradients that came back."""

    attention: Tensor
    summary: Tensor
    kept: Tensor
    grad_output: Tensor | None
    grad_attention: Tensor | None
    grad_summary: Tensor | None
    grad_topic_vectors: Tensor | None
    needs: Sequence[bool]  # for each of `DIFFERENTIABLE`. A gradient that is not needed is returned empty.


def split(arguments: Sequence[Any]) -> tuple[Call, Return]:
    """Names the arguments of `encode_backward`, or anything that has an entry for each."""
    return Call._make(arguments[: len(Call._fields)]), Return._make(arguments[len(Call._fields) :])


def _schema(*tuples: Any, defaults: bool = False) -> str:
    types: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", int | None: "SymInt?"}
    types |= {bool: "bool", Sequence[bool]: "bool[]", str: "str"}
    return ", ".join(
        f"{types[kind]} {name}{'=None' * (defaults and name in fields._field_defaults)}"
        for fields in tuples
        for name, kind in fields.__annotations__.items()
    )


library = torch.library.Library("tae_fast", "DEF")
library.define(f"encode({_schema(Call, defaults=True)}) -> ({_schema(Results)})", tags=torch.Tag.pt2_compliant_tag)
library.define(
    f"encode_backward({_schema(Call, Return)}) -> ({', '.join(f'Tensor grad_{name}' for name in DIFFERENTIABLE)})",
    tags=torch.Tag.pt2_compliant_tag,
)
encode = torch.ops.tae_fast.encode.default
encode_backward = torch.ops.tae_fast.encode_backward.default


def _contiguous(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if internals.autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


def _run(call: Call, work: Callable[[Backend], Result]) -> Result:
    if internals.inside_forward_mode():  # an op without a rule would drop the tangents silently
        raise NotImplementedError(
            'the fused TAE has no forward-mode derivative (jvp, jacfwd, hessian); backend="reference" has one'
        )
    device = call.hidden.device
    if internals.autocast_dtype(device) is None:
        return backends.run(call.backend, device, work)
    with torch.autocast(device.type, enabled=False):  # it would change the dtype behind a kernel's addresses
        return backends.run(call.backend, device, work)


def _is_empty(tokens: Tokens) -> bool:
    return not (tokens.documents and tokens.values.numel() and (tokens.index is None or tokens.index.numel()))


def _empty_results(*arguments: Any) -> Results:
    call = Call(*arguments)
    inputs, hidden = call.inputs(), call.hidden
    documents, topics, width = inputs.tokens.documents, call.queries.shape[0], hidden.shape[-1]
    positions = hidden.shape[:2] if call.offsets is None else (inputs.tokens.total,)
    wide = accumulation_dtype(hidden.dtype)
    return Results(
        output=hidden.new_empty(0 if call.with_vectors else (documents, width)),
        attention=hidden.new_empty(*positions, topics, dtype=wide),
        summary=hidden.new_empty(documents, width if call.feature_gate else topics, dtype=wide),
        topic_vectors=hidden.new_empty((documents, topics, width) if call.with_vectors else 0),
        kept=hidden.new_empty(inputs.kept_shape(call.training)),
    )


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    call, returned = split(arguments)
    pairs = zip(call.differentiable, returned.needs, strict=True)
    return tuple(tensor.new_empty(tensor.shape) if need else call.hidden.new_empty(0) for tensor, need in pairs)


def run(call: Call) -> tuple[Tensor, ...]:
    """What `encode` does, without torch's dispatcher."""
    inputs = call.inputs()
    if _is_empty(inputs.tokens):
        _run(call, lambda backend: inputs.tokens.check())  # a named backend that cannot run still raises
        return tuple(result.zero_() for result in _empty_results(*call))

    def work(backend: Backend) -> tuple[Tensor, ...]:
        result, (attention, summary, kept) = backend.forward(inputs, call.training)
        unwanted = result.new_empty(0)
        output, vectors = (unwanted, result) if call.with_vectors else (result, unwanted)
        if call.offsets is None:
            attention = attention.view(inputs.tokens.documents, -1, attention.shape[1])
        return output, attention, summary, vectors, kept

    return _run(call, work)


def run_backward(call: Call, returned: Return) -> Sequence[Tensor | None]:
    """The gradients for `encode_backward`. Autograd narrows those that are wide, and drops those not needed."""
    inputs, needs = call.inputs(), Needs(*returned.needs)
    if _is_empty(inputs.tokens):
        pairs = zip(call.differentiable, returned.needs, strict=True)
        return [tensor.new_zeros(tensor.shape) if need else None for tensor, need in pairs]

    def by_token(tensor: Tensor) -> Tensor:
        return tensor.contiguous().flatten(0, -2)

    def or_zeros(grad_output: Tensor | None) -> Tensor:
        shape = inputs.tokens.documents, call.hidden.shape[-1]
        return call.hidden.new_zeros(shape) if grad_output is None else grad_output.contiguous()

    def work(backend: Backend) -> Sequence[Tensor | None]:
        saved = Saved(by_token(returned.attention), returned.summary.contiguous(), returned.kept.contiguous())
        if needs.scoring and not (inputs.per_topic or call.training):  # traced or mapped as if no backward would follow
            _, saved = backend.forward(inputs, True)
        if call.with_vectors:
            upstream = Upstream(_contiguous(returned.grad_topic_vectors), None, None)
        else:
            grad_attention = None if returned.grad_attention is None else by_token(returned.grad_attention)
            upstream = Upstream(or_zeros(returned.grad_output), grad_attention, _contiguous(returned.grad_summary))
        values, *others = _listed(backend.backward(inputs, saved, upstream, needs))
        if not needs.values or values is None:
            return None, *others
        return values.view_as(call.hidden), *others

    return _run(call, work)


def _encode_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, returned = split(arguments)
    gradients: Sequence[Any] = run_backward(call, returned)
    each = zip(gradients, call.differentiable, returned.needs, strict=True)
    return tuple(gradient.to(tensor.dtype) if need else call.hidden.new_empty(0) for gradient, tensor, need in each)


def _map_by_loop(op: Callable[..., Any], size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    def sample(number: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [argument.select(dim, number) if isinstance(dim, int) else argument for argument, dim in pairs]

    outputs = tuple(map(torch.stack, zip(*(op(*sample(number)) for number in range(size)), strict=True)))
    return outputs, (0,) * len(outputs)


def _map_encode(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    """Mapped padded inputs join the batch, in one call. All else takes a call for each sample."""
    call, mapped, size = Call(*arguments), Call(*dims), info.batch_size
    plain = call.offsets is None and call.score_bias is None and not (call.training or call.with_vectors)
    if not plain or any(dim is not None for dim in mapped.differentiable[1:]):
        return _map_by_loop(encode, size, dims, arguments)

    def leading(tensor: Tensor, dim: Any) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    hidden = leading(call.hidden, mapped.hidden)
    real = None if call.real is None else leading(call.real, mapped.real).flatten(0, 1)
    joined = Results._make(encode(*call._replace(hidden=hidden.flatten(0, 1), real=real)))
    apart = [tensor.unflatten(0, hidden.shape[:2]) for tensor in (joined.output, joined.attention, joined.summary)]
    return (*apart, joined.topic_vectors, joined.kept), (0, 0, 0, None, None)


def _map_encode_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    return _map_by_loop(encode_backward, info.batch_size, dims, arguments)


library.impl("encode", lambda *arguments: run(Call(*arguments)), "CompositeExplicitAutograd")
library.impl("encode_backward", _encode_backward, "CompositeExplicitAutograd")
torch.library.register_fake(encode, lambda *arguments: tuple(_empty_results(*arguments)), lib=library)
torch.library.register_fake(encode_backward, _empty_gradients, lib=library)
torch.library.register_vmap(encode, _map_encode, lib=library)
torch.library.register_vmap(encode_backward, _map_encode_backward, lib=library)
