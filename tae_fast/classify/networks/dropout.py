"""Dropout whose mask is cheap on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from tae_fast import internals
from tae_fast.classify import native


class _Dropped(torch.autograd.Function):
    """The mask follows from the seed, so the backward draws it again."""

    @staticmethod
    def forward(context: Any, source: Tensor, rate: float, seed: int) -> Tensor:
        context.draw, source = (rate, seed), source.contiguous()
        target = torch.empty_like(source)
        native.dropout(source=source, target=target, count=source.numel(), rate=rate, seed=seed)
        return target

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if native.takes(grad):
            return _Dropped.apply(grad, *context.draw), None, None
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return grad * _Dropped.apply(ones, *context.draw), None, None


class Dropout(nn.Dropout):
    """`nn.Dropout` draws a double for each number, on one thread. This hashes each number's place, in one pass."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if self.p < 1 and internals.unobserved(input) and native.takes(input):
            return _Dropped.apply(input, self.p, int(torch.randint(1 << 62, ())))  # so torch's seed decides the mask
        return super().forward(input)
