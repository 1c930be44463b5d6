"""Picks the backend for a call, and for `auto` the next one when that cannot run."""

import importlib
import warnings
from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

import torch

from tae_fast.backends.interface import Backend, SizesUnsupported
from tae_fast.extension import BackendUnavailable

Result = TypeVar("Result")

# Interpreted Triton could take CPU tensors, but it is a debugging aid and runs only when named.
AUTO_ORDER = {"cuda": ("triton", "native"), "cpu": ("native",)}
NATIVE_MODULE = {"cuda": "cuda", "cpu": "cpu"}

_broken: set[tuple[str, torch.device]] = set()  # The backends that `auto` no longer tries, each with its device.
_warned: set[str] = set()  # The warnings that `auto` has given, so that none comes twice.


@cache
def load(name: str, device: torch.device) -> Backend:
    """The module behind a backend's name on this device. Raises `BackendUnavailable`."""
    if name == "native":
        if device.type not in NATIVE_MODULE:
            raise BackendUnavailable(f"the native backend takes CPU and CUDA tensors, but these are on {device}.")
        name = NATIVE_MODULE[device.type]
    elif name == "reference":  # The reference runs outside the op. Like the fallback, it can run anywhere.
        name = "fallback"
    elif name == "triton":
        try:
            importlib.import_module("triton")
        except ImportError as error:
            raise BackendUnavailable(
                f"Triton does not import ({error}). On Linux, torch's builds for GPUs bring their own: reinstall torch."
            ) from error
    backend = cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    backend.check(device)
    return backend


def run(name: str, device: torch.device, call: Callable[[Backend], Result]) -> Result:
    """Applies `call` to the named backend, or for `auto` to the first that can run."""
    if name != "auto":
        return call(load(name, device))
    for candidate in AUTO_ORDER.get(device.type, ()):
        if (candidate, device) in _broken:
            continue
        try:
            return call(load(candidate, device))
        except BackendUnavailable as error:
            if not isinstance(error, SizesUnsupported):
                _broken.add((candidate, device))
            warning = f"tae_fast cannot use its {candidate} backend on {device} and takes a slower one: {error}"
            if warning not in _warned:
                _warned.add(warning)
                warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return call(load("fallback", device))
