"""The Triton backend's dealings with Triton itself: which GPU this is, launching, and what a failure means."""

import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.errors import TritonError

from tae_fast.backends.interface import BackendUnavailable
from tae_fast.kernels import primitives
from tae_fast.kernels.layout import prepare_kernel
from tae_fast.kernels.plan import Hardware, Plan

INTERPRETED = bool(primitives.INTERPRETED)
OTHER_BACKEND = 'backend="native" needs no Triton.'
REMEMBERS = not INTERPRETED and torch.version.hip is None  # AMD's binder also goes by the size of a tensor's storage


class _Compiled(NamedTuple):
    """What the binder's last step, the launch, takes of a compiled kernel."""

    run: Callable[..., None]
    function: int
    metadata: Any
    stream_of: Callable[[int], int]
    kernel: Any  # which unloads its function when it dies


_compiled: dict[tuple[Any, ...], _Compiled] = {}  # see `launch`


# How Triton's compiler, its helper programs and its loader fail.
_FAILURES = (TritonError, RuntimeError, AssertionError, ImportError, OSError, subprocess.SubprocessError)
_CURES = {
    "compiler": "Install a C compiler and Python's headers, or set CC.",
    "Python.h": "Install Python's headers.",
    "ptxas": "Reinstall Triton, or point TRITON_PTXAS_PATH at a ptxas that knows this GPU.",
    "shared memory": "This GPU has too little shared memory for these sizes.",
    "libcuda": "Put the driver's libcuda.so on the loader's path, or set TRITON_LIBCUDA_PATH.",
    "image": "Update the GPU's driver.",
}


def _blames_triton(error: Exception) -> bool:
    """False for what another backend would meet too: a full GPU, or one that an earlier kernel has stopped."""
    message = str(error)
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "out of memory" in message:
        return False
    return "Triton Error [" not in message or "image" in message  # the driver's errors, but for a rejected binary


def _unavailable(error: Exception) -> BackendUnavailable:
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, subprocess.CalledProcessError):
        cure = _CURES["compiler"]
    else:
        cure = next((cure for sign, cure in _CURES.items() if sign in cause), "Try the Triton that torch ships with.")
    return BackendUnavailable(f"Triton cannot compile or load its kernels ({cause}). {cure} {OTHER_BACKEND}")


def device_guard(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device. The interpreter computes with numpy, which would warn of each inf."""
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device.index)


@cache
def hardware(device: torch.device) -> Hardware:
    """Raises `BackendUnavailable` for a device that the kernels cannot run on."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return "interpreter"
    if device.type != "cuda":
        raise BackendUnavailable(
            f"the Triton backend takes GPU tensors, but these are on {device}. Move them to a GPU, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run CPU tensors in its slow interpreter."
        )
    try:
        with device_guard(device):
            target = triton.runtime.driver.active.get_current_target()  # the first call builds Triton's C helpers
    except _FAILURES as error:
        if _blames_triton(error):
            raise _unavailable(error) from error
        raise
    return hardware_of(target)


def hardware_of(target: Any) -> Hardware:
    if target.backend == "hip":
        return "amd"
    if target.backend != "cuda" or target.arch < 75:
        raise BackendUnavailable(
            f"the Triton kernels need an AMD GPU or NVIDIA's sm_75 or later, but this is {target.backend} "
            f"{target.arch}. {OTHER_BACKEND}"
        )
    return "turing" if target.arch < 80 else "ampere"


def launch(
    kernel: Any,
    programs: int,
    pointers: tuple[Any, ...],
    numbers: tuple[int, ...],
    plan: Plan | None,
    warps: int,
    stages: int = 1,
    registers: int | None = None,
) -> None:
    """On the current stream. `pointers` holds tensors and Nones, and begins with a tensor.

    Triton's binder, which picks the compiled kernel that suits the arguments, costs several times the launch itself. On
    NVIDIA's GPUs it goes by dtypes, Nones, alignment to 16 bytes and the numbers' widths. So its pick for aligned
    tensors and 32-bit numbers is remembered, and later launched with plain addresses.
    """
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in pointers]
    dtypes = [None if tensor is None else tensor.dtype for tensor in pointers]
    hook = triton.knobs.runtime.launch_enter_hook  # a profiler's, or a chain of them, which only the binder calls
    usual = REMEMBERS and gcd(16, *addresses) == 16 and max(numbers) < 2**31 and not getattr(hook, "calls", hook)
    device = pointers[0].get_device()
    key = kernel.fn, plan, warps, stages, registers, device, *dtypes
    rest = numbers if plan is None else (*numbers, plan)
    try:
        if usual and (compiled := _compiled.get(key)) is not None:
            stream, function = compiled.stream_of(device), compiled.function
            compiled.run(programs, 1, 1, stream, function, compiled.metadata, None, None, None, *addresses, *rest)
            return
        if torch.version.hip and programs * warps * 64 >= 2**32:
            raise ValueError(
                f"this input needs {programs:,} programs, but an AMD GPU launches under {2**26 // warps:,}. "
                "Pass fewer documents at once, and with `index` only the rows that they use."
            )
        compiled = kernel.run(
            *pointers,
            *rest,
            grid=(programs,),  # one axis, since the others end at 65,535
            warmup=False,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
            debug=kernel is prepare_kernel,  # keeps its asserts
            sanitize_overflow=False,  # `debug` would otherwise check every integer operation
            **({"maxnreg": registers} if registers and plan and plan.ptx else {}),  # only NVIDIA's compiler has it
        )
    except _FAILURES as error:
        if not INTERPRETED and _blames_triton(error):
            raise _unavailable(error) from error
        raise
    if usual:
        stream_of = triton.runtime.driver.active.get_current_stream
        _compiled[key] = _Compiled(compiled.run, compiled.function, compiled.packed_metadata, stream_of, compiled)
