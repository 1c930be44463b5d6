"""Choosing the device on which a torch network runs, copying to it, and making training repeat there."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.utils.deterministic
from torch import Tensor

from tae_fast import backends
from tae_fast.classify.errors import SettingError

# These devices copy from pinned memory in the background, and keep that memory until they are done. MPS does not: in
# older torch it reads the source after that may have been freed.
COPY_IN_BACKGROUND = {"cuda"}
_gpu_training = threading.RLock()


def choose(device: str | torch.device | None, backend: str) -> torch.device:
    """The named device, or else a GPU if there is one.

    This tries the device and a named backend at once, so that neither fails after long work.
    """
    name = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # The class depends on the device and torch's build.
        raise SettingError(f"cannot use {{}} {name}: {str(error).splitlines()[0]}", "device") from error
    if backend not in ("auto", "reference"):
        backends.load(backend, probe.device)
    return probe.device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. Where that is safe, the CPU does not wait for the device to finish its earlier work."""
    if tensor.is_cpu and device.type in COPY_IN_BACKGROUND:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed(value: int, device: torch.device) -> torch.Generator:
    """A new generator for what is drawn on the CPU. On a GPU this also seeds that GPU's own, and no other's."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)
    return torch.Generator().manual_seed(value)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Wraps a training run. On a CPU it changes nothing that other threads could see.

    On a GPU, torch offers only one generator and one switch for repeatable kernels, for the whole process. So runs on
    GPUs take turns, and each restores both when it ends.
    """
    if device.type not in ("cuda", "mps"):
        with torch.enable_grad():
            yield
        return
    module = torch.get_device_module(device)
    with _gpu_training, torch.enable_grad(), _deterministic_kernels() if device.type == "cuda" else nullcontext():
        state = module.get_rng_state(device)
        try:
            yield
        finally:
            module.set_rng_state(state, device)


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """On a GPU, torch's convolutions, LSTM and attention repeat only when asked to."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    fill = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # By default that mode also fills every new buffer with NaN, at the cost of a kernel launch each.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
