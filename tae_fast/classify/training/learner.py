"""How a training step reaches the network: in which precision, and on which documents of the batch."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.errors import SettingError
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.head import Targets
from tae_fast.classify.networks.network import Network


class Learner:
    """A process that trains alone. `distributed.Replica` is one of several."""

    first = True  # whether it validates and shows progress

    def __init__(self, network: Network, precision: str) -> None:
        self.network, self.precision = network, precision
        device = network.head.weight.device
        if precision == "bfloat16" and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
            raise SettingError("{} bfloat16 needs a GPU of compute capability 8.0 or more", "precision")

    def reseed(self) -> None:
        """Called in each epoch once the batches are drawn."""

    def share(self, chosen: np.ndarray) -> np.ndarray:
        """The documents of a batch that the next `learn` is to be given."""
        return chosen

    def loss(self, documents: Batch | Tensor, targets: Targets, scale: float, floor: float) -> Tensor:
        """bfloat16 has float32's range, so the loss needs no scaling. The weights and the head stay in float32."""
        mixed = self.precision == "bfloat16"
        with torch.autocast(self.network.head.weight.device.type, torch.bfloat16) if mixed else nullcontext():
            return self.network.loss(documents, targets, scale, floor)

    def learn(self, documents: Batch | Tensor, targets: Targets, scale: float, floor: float) -> Tensor:
        """Leaves the batch's gradients for the optimizers, and returns the loss."""
        loss = self.loss(documents, targets, scale, floor)
        loss.backward()
        return loss.detach()

    def whole(self, losses: Tensor) -> list[float]:
        """Whole batches' losses, from those of the shares."""
        return losses.tolist()

    def agree(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        return validate()
