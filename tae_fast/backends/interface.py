"""What a backend takes and returns. docs/kernels.md explains the terms, and `tae_fast.tokens` the input's layout.

Shapes use B documents, T tokens, R rows of width D and N topics. C is the gate's width: N or D.

A backend is a module with the functions of `Backend`. Its caller has checked shapes, dtypes and devices, turned
autocast and autograd off, and dealt with B, T or R of 0. Every tensor is contiguous, though not aligned beyond its
element size. A backend changes no argument, writes every element that it returns unless this file says otherwise, and
shares no scratch between calls. "Wide" means the accumulation dtype: float64 for float64, and float32 for the others.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tae_fast.extension import BackendUnavailable
from tae_fast.inputs import Differentiable, Inputs


class SizesUnsupported(BackendUnavailable):
    """A backend cannot take this call's sizes, but may take others."""


class Saved(NamedTuple):
    """What the forward leaves for the backward. On a GPU, one backend's backward can follow another's forward."""

    attention: Tensor  # [T, N], wide, exactly 0 at padding and where the bias is minus infinity
    summary: Tensor  # [B, C], wide: the gate's input z
    # The keys, in the inputs' dtype and shaped by `Inputs.kept_shape`. A row that no real token uses may hold anything.
    # Per-topic keys are N times as many, so none is kept here.
    kept: Tensor


class Upstream(NamedTuple):
    """The loss's gradients in the forward's results. None stands for zeros."""

    output: Tensor  # shaped like the forward's, in the inputs' dtype
    # [T, N], wide. Where the attention is exactly 0 it has no effect, whatever it holds: padding may get NaN, and an
    # entropy's gradient is infinite where a weight has underflowed.
    attention: Tensor | None
    summary: Tensor | None  # [B, C], wide


class Needs(Differentiable[bool]):
    """Which gradients are wanted."""

    @property
    def scoring(self) -> bool:
        """Whether a wanted gradient flows through the scores' tanh."""
        return self.values or self.queries or self.key_weight or self.score_weight

    @property
    def softmax(self) -> bool:
        """Whether a wanted gradient flows through the softmax."""
        return self.scoring or bool(self.score_bias)


class Gradients(Differentiable[Tensor | None]):
    """Each is contiguous, shaped like its input, in its dtype or wide, and in a storage of its own.

    One that is not wanted may be None. Padding's bias, and a row of the values that no real token uses, get exactly 0.
    """


class Backend(Protocol):
    def check(self, device: torch.device) -> None:
        """Raises `BackendUnavailable` unless tensors on this device can be taken. Launches nothing."""

    def forward(self, inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
        """The output, [B, D] in the inputs' dtype.

        With `inputs.with_vectors` it is the topic vectors, [B, N, D], and zeros for a document without a real token.
        `Saved` keeps its shapes, but only a backward then reads it, and only the output gets a gradient.

        Bad offsets and indices are refused here before they become addresses: by `Tokens.check`, or by a cheaper test
        of the same conditions with the same messages. The other functions only get tokens that a forward has taken.
        """

    def backward(self, inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
        """The inputs' gradients. With shared weights and `needs.scoring`, the forward was given `training=True`."""
