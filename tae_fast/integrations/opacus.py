"""Each document's gradient under Opacus, with the mask. The layer calls this by itself; it imports nothing of Opacus.

For a layer that it does not know, Opacus pushes each call's positional arguments on `layer.activations`. In the
backward it pops them, and hands the first alone to `layer.ft_compute_sample_grad`, which would attend to padding.
"""

from typing import Any

import torch
from torch import Tensor

from tae_fast import functional


class _Replay:
    """Takes the place of Opacus's function, and remembers the masks."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.masks: dict[int, Tensor | None] = {}  # by the place on Opacus's stack of the call that each belongs to

    def place(self) -> int:
        return len(getattr(self.layer, "activations", ()))

    def __call__(self, parameters: list[Tensor], hidden: Tensor, grad_output: Tensor) -> list[Tensor]:
        layer, mask = self.layer, self.masks.pop(self.place())
        names = [name for name, _ in layer.named_parameters()]

        def product(weights: list[Tensor], states: Tensor, real: Tensor | None, grad: Tensor) -> Tensor:
            keywords: dict[str, Any] = dict(zip(names, weights, strict=True), gate=layer.gate, backend=layer.backend)
            return (functional.tae(states[None], None if real is None else real[None], **keywords) * grad).sum()

        if not len(hidden):  # Poisson sampling can draw no document
            return [weight.new_zeros(0, *weight.shape) for weight in parameters]
        each = torch.vmap(torch.func.grad(product), (None, 0, None if mask is None else 0, 0))
        return each([weight.detach() for weight in parameters], hidden.to(parameters[0].dtype), mask, grad_output)


def keep_mask(layer: Any, mask: Tensor | None, replayable: bool) -> None:
    """Call it in each forward of a layer that Opacus has prepared."""
    if not (layer.training and torch.is_grad_enabled()):
        return
    if not replayable:
        raise ValueError(
            "Opacus takes each row of a layer's first argument for one document, and follows only its first result. "
            "Give TAE padded input and a mask, without `return_attention`."
        )
    if not isinstance(replay := layer.ft_compute_sample_grad, _Replay):
        replay = layer.ft_compute_sample_grad = _Replay(layer)
    replay.masks[replay.place()] = mask
