"""Each document's gradient under Opacus, with its mask and bias. The layer calls this; it imports nothing of Opacus.

For a layer that it does not know, Opacus pushes each call's positional arguments on `layer.activations`. In the
backward it pops them, and hands the first alone to `layer.ft_compute_sample_grad`, which would attend to padding.
It sees only calls of the layer itself, and its optimizer discards every gradient that it has not seen.
"""

from typing import Any

import torch
from torch import Tensor

from tae_fast import functional


class _Replay:
    """Takes the place of Opacus's function, and remembers each call's mask and bias."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.kept: dict[int, dict[str, Tensor]] = {}  # by the call's place on Opacus's stack

    def place(self) -> int:
        return len(getattr(self.layer, "activations", ()))

    def __call__(self, parameters: list[Tensor], hidden: Tensor, grad_output: Tensor) -> list[Tensor]:
        layer, kept = self.layer, self.kept.pop(self.place())
        names = [name for name, _ in layer.named_parameters()]

        def product(weights: list[Tensor], inputs: dict[str, Tensor], grad: Tensor) -> Tensor:
            keywords: dict[str, Any] = dict(zip(names, weights, strict=True), gate=layer.gate, backend=layer.backend)
            keywords |= {name: value[None] for name, value in inputs.items()}
            return (functional.tae(**keywords) * grad).sum()

        if not len(hidden):  # Poisson sampling can draw no document
            return [weight.new_zeros(0, *weight.shape) for weight in parameters]
        each = torch.vmap(torch.func.grad(product), (None, 0, 0))
        inputs = {"hidden": hidden.to(parameters[0].dtype), **kept}
        return each([weight.detach() for weight in parameters], inputs, grad_output)


def is_watching(layer: Any) -> bool:
    """Whether Opacus has prepared this layer, and records a call made now."""
    return "ft_compute_sample_grad" in layer.__dict__ and layer.training and torch.is_grad_enabled()


def keep(layer: Any, replayable: bool, **by_token: Tensor | None) -> None:
    """Call it in each forward that Opacus watches, with the arguments that have a row for each document."""
    if not replayable:
        raise ValueError(
            "Opacus takes each row of a layer's first argument for one document, and follows only its first result. "
            "Give TAE padded input and a mask, without `return_attention`."
        )
    if not isinstance(replay := layer.ft_compute_sample_grad, _Replay):
        replay = layer.ft_compute_sample_grad = _Replay(layer)
    replay.kept[replay.place()] = {name: value.detach() for name, value in by_token.items() if value is not None}


def refuse_loss(*results: Tensor) -> None:
    """For results that Opacus does not see. They may be looked at, so it is their backward that raises."""

    def refuse(grad: Tensor | None) -> None:
        if grad is not None:
            raise ValueError(
                "Opacus follows only calls of the layer itself, so it would drop what a loss on `topic_vectors` or "
                "`attention` teaches TAE. Take the loss from the layer's output."
            )

    for result in results:
        if result.requires_grad:
            result.register_hook(refuse)
