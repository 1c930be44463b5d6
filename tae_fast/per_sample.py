"""Gives Opacus each document's gradient, under that document's mask and score bias. It imports nothing of Opacus.

For a layer that it does not know, Opacus pushes each call's positional arguments on `layer.activations`. In the
backward it pops them, and hands the first alone to `layer.ft_compute_sample_grad`, which would attend to padding.
It sees only calls of the layer itself, and its optimizer discards every gradient that it has not seen.
"""

from typing import Any

import torch
from torch import Tensor

from tae_fast import functional


class _PerSampleGradient:
    """Takes the place of `ft_compute_sample_grad`, and remembers each call's mask and score bias."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.calls: dict[int, dict[str, Tensor]] = {}  # The key is the call's position on Opacus's stack.

    def stack_depth(self) -> int:
        return len(getattr(self.layer, "activations", ()))

    def __call__(self, parameters: list[Tensor], hidden: Tensor, grad_output: Tensor) -> list[Tensor]:
        layer, by_token = self.layer, self.calls.pop(self.stack_depth())
        names = [name for name, _ in layer.named_parameters()]

        def product(weights: list[Tensor], inputs: dict[str, Tensor], grad: Tensor) -> Tensor:
            keywords: dict[str, Any] = dict(zip(names, weights, strict=True), gate=layer.gate, backend=layer.backend)
            keywords |= {name: value[None] for name, value in inputs.items()}
            return (functional.tae(**keywords) * grad).sum()

        if not len(hidden):  # Poisson sampling can draw an empty batch.
            return [weight.new_zeros(0, *weight.shape) for weight in parameters]
        each = torch.vmap(torch.func.grad(product), (None, 0, 0))
        inputs = {"hidden": hidden.to(parameters[0].dtype), **by_token}
        return each([weight.detach() for weight in parameters], inputs, grad_output)


def is_watching(layer: Any) -> bool:
    """Whether Opacus has prepared this layer, and records a call made now."""
    return "ft_compute_sample_grad" in layer.__dict__ and layer.training and torch.is_grad_enabled()


def record_call(layer: Any, supported: bool, **by_token: Tensor | None) -> None:
    """Keeps a forward's mask and score bias, `by_token`, for the backward. It raises for a call not `supported`."""
    if not supported:
        raise ValueError(
            "Opacus takes each row of a layer's first argument for one document, and follows only its first result. "
            "Give TAE padded input and a mask, without `return_attention`."
        )
    if not isinstance(hook := layer.ft_compute_sample_grad, _PerSampleGradient):
        hook = layer.ft_compute_sample_grad = _PerSampleGradient(layer)
    hook.calls[hook.stack_depth()] = {name: value.detach() for name, value in by_token.items() if value is not None}


def refuse_backward(*results: Tensor) -> None:
    """Makes a backward through these results raise, since Opacus does not see them. They may still be looked at."""

    def refuse(grad: Tensor | None) -> None:
        if grad is not None:
            raise ValueError(
                "Opacus follows only calls of the layer itself, so it would drop what a loss on `topic_vectors` or "
                "`attention` teaches TAE. Take the loss from the layer's output."
            )

    for result in results:
        if result.requires_grad:
            result.register_hook(refuse)
