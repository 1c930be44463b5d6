"""Makes a classifier of a stored model, and chooses the code that it predicts with.

Vanilla-TAE on a CPU takes NumPy and our C++ module. Any other network or device takes torch, which is imported then.
"""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.options import one_of
from tae_fast.classify.scoring.native import vanilla_scorer
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage import reading
from tae_fast.classify.storage.format import Description
from tae_fast.switches import BACKENDS

if TYPE_CHECKING:
    import torch


def needs_torch(settings: Settings, device: "str | torch.device | None", backend: str) -> bool:
    on_cpu = not device or str(device) in ("cpu", "cpu:0")
    return settings.reads_order or not on_cpu or backend == "triton"


def restore(
    description: Description,
    weights: Mapping[str, np.ndarray],
    device: "str | torch.device | None" = None,
    backend: str = "auto",
) -> Classifier:
    """`weights` is the network's state dict as arrays. The classifier takes them over without copying."""
    if not needs_torch(description.settings, device, backend):
        return Classifier(description, vanilla_scorer(description, weights, backend))
    try:
        from tae_fast.classify.networks.scorer import NetworkScorer
    except ModuleNotFoundError as error:
        message = f"only Vanilla-TAE on a CPU predicts without {error.name}; install it for this model or device"
        raise ModuleNotFoundError(message, name=error.name) from error
    return Classifier(description, NetworkScorer.restore(description, weights, device, backend))


def load(path: str | PathLike[str], device: "str | torch.device | None" = None, backend: str = "auto") -> Classifier:
    """Opens a model folder. By default Vanilla-TAE takes the CPU, and other networks a GPU if there is one."""
    one_of(*BACKENDS).check("backend", backend)
    return reading.read(Path(path), partial(restore, device=device, backend=backend))
