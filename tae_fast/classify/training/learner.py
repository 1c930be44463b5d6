"""How a training step reaches the network: in which precision, and on which documents of the batch."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.errors import SettingError
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.networks.network import Network
from tae_fast.classify.networks.rows import RowGradients


class Learner:
    """Takes the gradients in a process that trains alone. `distributed.Replica` does so in one of several."""

    is_first = True  # Only the first process validates and calibrates.

    def __init__(self, network: Network, precision: str) -> None:
        self.network, self.precision, self.device = network, precision, network.head.weight.device
        on_gpu = self.device.type == "cuda"
        if precision == "bfloat16" and on_gpu and torch.cuda.get_device_capability(self.device)[0] < 8:
            raise SettingError("{} bfloat16 needs a GPU of compute capability 8.0 or more", "precision")

    def own_generator(self, shared: torch.Generator) -> torch.Generator:
        """The generator for this process's dropout and sampling, given the one from which all drew the batches."""
        return shared

    def share(self, chosen: np.ndarray) -> np.ndarray:
        """Which of a batch's `chosen` documents this process is to pass to `backward`."""
        return chosen

    def loss(self, documents: Batch, targets: Targets, scale: float, floor: float) -> Tensor:
        """`Network.loss` in the run's precision. bfloat16 has float32's range, so the loss needs no rescaling."""
        with torch.autocast(self.device.type, torch.bfloat16) if self.precision == "bfloat16" else nullcontext():
            return self.network.loss(documents, targets, scale, floor)

    def backward(self, documents: Batch, targets: Targets, scale: float, floor: float) -> tuple[Tensor, RowGradients]:
        """Returns the loss and the sparse gradients, and leaves the dense ones in each weight's `grad`."""
        with self.network.sparse_gradients() as row_gradients:
            loss = self.loss(documents, targets, scale, floor)
        loss.backward()
        return loss.detach(), row_gradients

    def batch_losses(self, losses: Tensor) -> list[float]:
        """The losses of whole batches, from those of this process's shares."""
        return losses.tolist()

    def validate_once(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Calls `validate` in the first process, and returns its result in every process."""
        return validate()
