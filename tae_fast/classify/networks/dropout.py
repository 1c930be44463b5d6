"""Dropout whose mask is cheap on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from tae_fast import internals
from tae_fast.classify import native
from tae_fast.classify.networks import randomness


class _HashedDropout(torch.autograd.Function):
    """The mask follows from the seed, so it is not stored: the backward computes it again."""

    @staticmethod
    def forward(context: Any, source: Tensor, rate: float, seed: int) -> Tensor:
        context.rate, context.seed, source = rate, seed, source.contiguous()
        target = torch.empty_like(source)
        native.dropout(source=source, target=target, count=source.numel(), rate=rate, seed=seed)
        return target

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if native.takes(grad):
            return _HashedDropout.apply(grad, context.rate, context.seed), None, None
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return grad * _HashedDropout.apply(ones, context.rate, context.seed), None, None


class Dropout(nn.Dropout):
    """`nn.Dropout` draws a double for each element, on one thread. This hashes each element's index, in one pass."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if self.p < 1 and internals.unobserved(input) and native.takes(input):
            return _HashedDropout.apply(input, self.p, int(torch.randint(1 << 62, (), generator=randomness.current())))
        with randomness.redirected(input.device):
            return super().forward(input)
