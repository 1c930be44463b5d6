"""Choosing where a classifier runs, and making its training repeat there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from tae_fast import backends
from tae_fast.classify.errors import SettingError


def choose(device: str | torch.device | None, backend: str) -> torch.device:
    """By default the GPU, if there is one. Tries it and a named backend now, so that neither fails after long work."""
    name = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device and torch's build
        raise SettingError(f"cannot use {{}} {name}: {str(error).splitlines()[0]}", "device") from error
    if backend not in ("auto", "reference"):
        backends.load(backend, probe.device)
    return probe.device


def seed(value: int, device: torch.device) -> None:
    """`torch.manual_seed` would also reseed every other GPU."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """For training, which seeds torch's generators: the caller gets their states back."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []), torch.enable_grad():
        if not on_gpu or torch.are_deterministic_algorithms_enabled():
            yield
            return
        # On a GPU, torch's convolutions, LSTM and attention repeat only when asked to. That mode would also fill every
        # new buffer with NaN, at a launch each.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        fill = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)
            torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
