"""The derivatives of the ops in ops.py, and the `autograd.Function`s that eager calls go through.

Each derivative is attached twice: to the op, for compiled and exported graphs, and to a Function, for eager calls and
`torch.func`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tae_fast import flops, internals, ops, reference
from tae_fast.backends.interface import Needs
from tae_fast.ops import DIFFERENTIABLE, BackwardCall, Call, Results

# For each gradient among the fields of `BackwardCall`, the result of the forward that it belongs to.
_RESULT_OF_GRADIENT = {f"grad_{name}": name for name in reference.Encoding._fields}
_WITH_VECTORS = Call._fields.index("with_vectors")
# The dispatcher leaves out last arguments that are None, so `needs_input_grad` can be too short by this much.
_OMITTED_ARGUMENTS = (False,) * len(Call._field_defaults)


def _save(ctx: Any, arguments: Sequence[Any]) -> None:
    """Keeps tensors and other values for the backward.

    Tensors go through autograd's own store, so that its hooks and its checks for in-place changes see them.
    """
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in arguments])
    ctx.other_values = [None if isinstance(value, Tensor) else value for value in arguments]


def _saved(ctx: Any) -> list[Any]:
    """What `_save` was given."""
    pairs = zip(ctx.saved_tensors, ctx.other_values, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    pooled, attention, summary, vectors, kept = output
    _save(ctx, (*inputs, attention, summary, kept))
    ctx.skipped_dispatcher = False
    if inputs[_WITH_VECTORS]:
        ctx.mark_non_differentiable(pooled, attention, summary, kept)
    else:
        ctx.mark_non_differentiable(vectors, kept)
    ctx.set_materialize_grads(False)


def _first_derivative(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    """From a gradient or None for each field of `Results`, the same for each field of `Call`."""
    grad_output, grad_attention, grad_summary, grad_vectors, _ = upstream
    arrived = [gradient for gradient in upstream if gradient is not None]
    if not arrived:
        return (None,) * len(Call._fields)
    *arguments, attention, summary, kept = _saved(ctx)
    call, needs = Call(*arguments), list(ops.pick_differentiable(ctx.needs_input_grad + _OMITTED_ARGUMENTS))
    backward = BackwardCall(attention, summary, kept, grad_output, grad_attention, grad_summary, grad_vectors, needs)
    differentiated_again = torch.is_grad_enabled()
    if (
        ctx.skipped_dispatcher
        and not differentiated_again
        and internals.unobserved(*arrived)
        and all(map(internals.in_memory, arrived))
    ):
        gradients = ops.run_backward(call, backward)
    else:
        every = (_Backward.apply if differentiated_again else ops.encode_backward)(*call, *backward)
        gradients = [gradient if need else None for gradient, need in zip(every, needs, strict=True)]
    return ops.place_differentiable((*gradients, None))


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs)


def _second_derivative(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    """The derivative of `encode_backward`. It differentiates the reference twice, at that cost in time and memory."""
    call, backward = ops.split(_saved(ctx))
    upstream = {
        name: getattr(backward, name)
        for name in _RESULT_OF_GRADIENT
        if getattr(backward, name) is not None and (name == "grad_topic_vectors") == call.with_vectors
    }

    def encode(leaves: dict[str, Any]) -> dict[str, Tensor]:
        """The results that have a gradient, each under that gradient's name."""
        encoding = reference.encode(call._replace(**leaves).inputs())
        if call.real is not None:  # The kernels ignore a gradient that arrives at padding, so this must too.
            encoding = encoding._replace(attention=encoding.attention.masked_fill(~call.real[:, :, None], 0))
        return {name: getattr(encoding, _RESULT_OF_GRADIENT[name]).to(upstream[name].dtype) for name in upstream}

    def gradients(leaves: dict[str, Tensor], upstream: dict[str, Tensor]) -> list[Tensor]:
        (every,) = torch.func.vjp(encode, leaves)[1](upstream)
        return [every[name] for name, need in zip(DIFFERENTIABLE, backward.needs, strict=True) if need]

    leaves = {name: getattr(call, name) for name in DIFFERENTIABLE if getattr(call, name) is not None}
    needed = [cotangent for cotangent, need in zip(cotangents, backward.needs, strict=True) if need]
    with ops.without_autocast(call.hidden):
        of_leaves, of_upstream = torch.func.vjp(gradients, leaves, upstream)[1](needed)
    return *map(of_leaves.get, Call._fields), *map(of_upstream.get, BackwardCall._fields)


class _Backward(torch.autograd.Function):
    """`tae_fast::encode_backward` as a step that can itself be differentiated."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save_backward)
    backward = staticmethod(_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return ops.encode_backward(*arguments)


class _Transformable(torch.autograd.Function):
    """`FusedTAE` in the form that `torch.func` needs. Its `apply` is slower, so other calls do not use it."""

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
        call = Call._make(arguments)
        skips_dispatcher = _may_skip_dispatcher(call)
        results = ops.run(call) if skips_dispatcher else ops.encode(*call)
        _save_forward(ctx, arguments, results)
        ctx.skipped_dispatcher = skips_dispatcher
        return results


class TritonTAE(FusedTAE):
    """`FusedTAE` under the name that `grad_fn` and profiles show for `backend="triton"`."""


class NativeTAE(FusedTAE):
    """`FusedTAE` under the name that `grad_fn` and profiles show for `backend="native"`."""


_FUNCTIONS = {"auto": FusedTAE, "triton": TritonTAE, "native": NativeTAE}
torch.library.register_autograd(ops.encode, _first_derivative, setup_context=_save_forward, lib=ops.library)
torch.library.register_autograd(ops.encode_backward, _second_derivative, setup_context=_save_backward, lib=ops.library)
flops.register_with_flop_counter()


def _may_skip_dispatcher(call: Call) -> bool:
    return internals.unobserved(*call) and not call.hidden.is_meta


def encode(call: Call) -> Results:
    """Runs the fused TAE by the cheapest route that is still differentiable. It sets `call.training` itself."""
    needs_gradient = False
    if torch.is_grad_enabled() and not torch.jit.is_tracing():  # A trace must be the same with and without gradients.
        needs = [tensor is not None and tensor.requires_grad for tensor in call.differentiable()]
        needs_gradient, call = any(needs), call._replace(training=Needs(*needs).scoring)
    if internals.inside_transform():
        return Results(*_Transformable.apply(*call))
    if needs_gradient and not torch.compiler.is_compiling():
        return Results(*_FUNCTIONS[call.backend].apply(*call))
    return Results(*(ops.run(call) if _may_skip_dispatcher(call) else ops.encode(*call)))
