"""Dropout whose mask is cheap on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """`nn.Dropout` draws a double for each number, on one thread. This draws 16 bits, from a faster generator."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        seed = int(torch.randint(1 << 62, ()))  # so torch's seed decides the mask
        draws = np.random.SFC64(seed).random_raw(-(-input.numel() // 4)).view(np.uint16)[: input.numel()]
        mask = torch.from_numpy((draws >= min(round(self.p * LEVELS), LEVELS - 1)).view(np.uint8))
        return input * mask.view(input.shape).to(input.dtype).mul_(1 / (1 - self.p))
