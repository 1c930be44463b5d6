"""The derivatives of the ops, and one `autograd.Function` for each backend.

Each derivative is attached to the op, for compiled and exported graphs, and to Functions, for eager calls and
`torch.func`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tae_fast import internals, ops, reference
from tae_fast.backends.interface import Needs
from tae_fast.ops import DIFFERENTIABLE, Call, Results, Return

_UPSTREAM = {f"grad_{name}": name for name in reference.Encoding._fields}  # `Return`'s gradients, and their results
_WITH_VECTORS = Call._fields.index("with_vectors")


def _save(ctx: Any, arguments: Sequence[Any]) -> None:
    """Tensors go through autograd's own store, so that its hooks and its checks for in-place changes see them."""
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in arguments])
    ctx.settings = [None if isinstance(value, Tensor) else value for value in arguments]


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
    return [setting if tensor is None else tensor for tensor, setting in pairs]


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    pooled, attention, summary, vectors, kept = output
    _save(ctx, (*inputs, attention, summary, kept))
    ctx.unobserved = False
    ctx.mark_non_differentiable(kept, *((pooled, attention, summary) if inputs[_WITH_VECTORS] else (vectors,)))
    ctx.set_materialize_grads(False)


def _first_derivative(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    grad_output, grad_attention, grad_summary, grad_vectors, _ = upstream
    arrived = [gradient for gradient in upstream if gradient is not None]
    if not arrived:
        return (None,) * len(Call._fields)
    *arguments, attention, summary, kept = _saved(ctx)
    # The dispatcher leaves out the last arguments where they are None.
    call, needs = Call(*arguments), ops.pick_differentiable(ctx.needs_input_grad + (False,) * len(Call._field_defaults))
    returned = Return(attention, summary, kept, grad_output, grad_attention, grad_summary, grad_vectors, list(needs))
    recording = torch.is_grad_enabled()
    if ctx.unobserved and not recording and internals.unobserved(*arrived) and all(map(internals.in_memory, arrived)):
        gradients = ops.run_backward(call, returned)
    else:
        every = (_Backward.apply if recording else ops.encode_backward)(*call, *returned)
        gradients = [gradient if need else None for gradient, need in zip(every, needs, strict=True)]
    return ops.place_differentiable((*gradients, None))


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs)


def _second_derivative(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    """Through the plain formula, at its cost in time and memory. It uses nothing that the forward saved."""
    call, returned = ops.split(_saved(ctx))
    upstream = {name: getattr(returned, name) for name in _UPSTREAM if getattr(returned, name) is not None}
    upstream = {name: upstream[name] for name in upstream if (name == "grad_topic_vectors") == call.with_vectors}

    def encode(leaves: dict[str, Any]) -> dict[str, Tensor]:
        encoding = reference.encode(call._replace(**leaves).inputs())
        if call.real is not None:  # a gradient at padding is ignored
            encoding = encoding._replace(attention=encoding.attention.masked_fill(~call.real[:, :, None], 0))
        return {name: getattr(encoding, _UPSTREAM[name]).to(gradient.dtype) for name, gradient in upstream.items()}

    def gradients(leaves: dict[str, Tensor], upstream: dict[str, Tensor]) -> list[Tensor]:
        (every,) = torch.func.vjp(encode, leaves)[1](upstream)
        return [every[name] for name, need in zip(DIFFERENTIABLE, returned.needs, strict=True) if need]

    leaves = {name: getattr(call, name) for name in DIFFERENTIABLE if getattr(call, name) is not None}
    needed = [cotangent for cotangent, need in zip(cotangents, returned.needs, strict=True) if need]
    with ops.without_autocast(call.hidden.device):
        of_leaves, of_upstream = torch.func.vjp(gradients, leaves, upstream)[1](needed)
    return *map(of_leaves.get, Call._fields), *map(of_upstream.get, Return._fields)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save_backward)
    backward = staticmethod(_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return ops.encode_backward(*arguments)


class _Transformable(torch.autograd.Function):
    """`FusedTAE` in the form that `torch.func` needs, whose `apply` takes longer."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save_forward)
    backward = staticmethod(_first_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return ops.encode(*arguments)


class FusedTAE(torch.autograd.Function):
    """`tae_fast::encode` with its hand-written backward. It has no `jvp`, which would break `fullgraph=True`."""

    backward = staticmethod(_first_derivative)

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call = Call(*arguments)
        unobserved = _unobserved(call)
        results = ops.run(call) if unobserved else ops.encode(*call)
        _save_forward(ctx, arguments, results)
        ctx.unobserved = unobserved
        return results


class TritonTAE(FusedTAE):
    """The Triton kernels, under their own name in `grad_fn` and in profiles."""


class NativeTAE(FusedTAE):
    """The C++ and CUDA C++ kernels, likewise."""


_FUNCTIONS = {"auto": FusedTAE, "triton": TritonTAE, "native": NativeTAE}
torch.library.register_autograd(ops.encode, _first_derivative, setup_context=_save_forward, lib=ops.library)
torch.library.register_autograd(ops.encode_backward, _second_derivative, setup_context=_save_backward, lib=ops.library)


def _unobserved(call: Call) -> bool:
    return internals.unobserved(*call) and not call.hidden.is_meta


def encode(call: Call) -> Results:
    """The fused TAE, by the cheapest route that is differentiable here."""
    recorded = False
    if torch.is_grad_enabled() and not torch.jit.is_tracing():  # a trace must be the same in either grad mode
        wanted = [tensor is not None and tensor.requires_grad for tensor in call.differentiable]
        recorded, call = any(wanted), call._replace(training=Needs(*wanted).scoring)
    if internals.inside_transform():
        return Results(*_Transformable.apply(*call))
    if recorded and not torch.compiler.is_compiling():
        return Results(*_FUNCTIONS[call.backend].apply(*call))
    return Results(*(ops.run(call) if _unobserved(call) else ops.encode(*call)))
