"""The Triton backend's dealings with Triton itself: which GPU this is, launching, and what a failure means."""

import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.errors import TritonError

from tae_fast.backends.interface import SizesUnsupported
from tae_fast.extension import BackendUnavailable
from tae_fast.kernels import primitives
from tae_fast.kernels.layout import prepare_kernel
from tae_fast.kernels.plan import Hardware, Plan

INTERPRETED = bool(primitives.INTERPRETED)
OTHER_BACKEND = 'backend="native" needs no Triton.'
# `launch` has a shortcut that rests on Triton's internals. tests/tools/triton_host.py has checked it on these versions.
CHECKED_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")
# AMD's binder also goes by the size of a tensor's storage.
REMEMBERS = triton.__version__.startswith(CHECKED_VERSIONS) and not INTERPRETED and torch.version.hip is None


class _Compiled(NamedTuple):
    """What the binder's last step, the launch, takes of a compiled kernel."""

    run: Callable[..., None]
    function: int
    metadata: Any
    stream_of: Callable[[int], int]
    kernel: Any  # which unloads its function when it dies
    plan: Plan | None  # whose `id` is in the key, as its hash would take longer, and so must not pass to another


_compiled: dict[tuple[Any, ...], _Compiled] = {}  # see `launch`
_refused: dict[tuple[Any, ...], str] = {}  # the kernels that did not compile or fit, and why


# How Triton's compiler, its helper programs and its loader fail.
_FAILURES = (TritonError, RuntimeError, AssertionError, ImportError, OSError, subprocess.SubprocessError)
# The signs of a failure that every kernel would meet, and its cure.
_CURES = {
    "C compiler": "Install a C compiler and Python's headers, or set CC.",
    "CalledProcessError": "Install a C compiler and Python's headers, or set CC.",
    "Python.h": "Install Python's headers.",
    "find ptxas": "Reinstall Triton, or point TRITON_PTXAS_PATH at a ptxas.",
    "is not defined for option": "Point TRITON_PTXAS_PATH at a ptxas that knows this GPU.",
    "libcuda": "Put the driver's libcuda.so on the loader's path, or set TRITON_LIBCUDA_PATH.",
    "kernel image": "Update the GPU's driver.",
}


def _blames_triton(error: Exception) -> bool:
    """False for what another backend would meet too: a full GPU, or one that an earlier kernel has stopped."""
    message = str(error)
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "out of memory" in message:
        return False
    return "Triton Error [" not in message or "image" in message  # the driver's errors, but for a rejected binary


def _unavailable(error: Exception, of_one_kernel: bool) -> BackendUnavailable:
    """A failure of one kernel is put down to the sizes compiled into it, unless it shows a sign of `_CURES`."""
    cause = f"{type(error).__name__}: {error}"
    cure = next((cure for sign, cure in _CURES.items() if sign in cause), None)
    if cure is None and of_one_kernel:
        return SizesUnsupported(
            f"Triton cannot compile or fit a kernel for these sizes ({cause}). Others may work. {OTHER_BACKEND}"
        )
    cure = cure or "Try the Triton that torch ships with."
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
            raise _unavailable(error, of_one_kernel=False) from error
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


@cache
def _parameters(function: Callable[..., None]) -> tuple[Any, Any]:
    """From a kernel's arguments by name, these pick its pointers and its numbers, each in the kernel's order."""
    return tuple(itemgetter(*names) for names in primitives.pointers_and_numbers(function))  # type: ignore[return-value]


def launch(
    kernel: Any,
    programs: int,
    plan: Plan | None,
    warps: int,
    stages: int = 1,
    registers: int | None = None,
    /,
    **arguments: Any,
) -> None:
    """On the current stream. The `arguments` have the kernel's names, and its first is a tensor.

    Triton's binder, which picks the compiled kernel that suits the arguments, costs several times the launch itself. On
    NVIDIA's GPUs it goes by dtypes, Nones, alignment to 16 bytes and the numbers' widths. So its pick for aligned
    tensors and 32-bit numbers is remembered, and later launched with plain addresses.
    """
    pick_pointers, pick_numbers = _parameters(kernel.fn)
    pointers, numbers = pick_pointers(arguments), pick_numbers(arguments)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in pointers]
    dtypes = [None if tensor is None else tensor.dtype for tensor in pointers]
    device = pointers[0].get_device()
    key = kernel.fn, id(plan), warps, stages, registers, device, *dtypes
    usual = REMEMBERS and gcd(16, *addresses) == 16 and max(numbers) < 2**31 and not _is_profiled()
    if usual and (compiled := _compiled.get(key)) is not None:
        stream, rest = compiled.stream_of(device), numbers if plan is None else (*numbers, plan)
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.metadata, None, None, None, *addresses, *rest)
        return

    if (plan, key) in _refused:  # Triton would spend seconds to fail again
        raise SizesUnsupported(_refused[plan, key])
    if torch.version.hip and programs * warps * 64 >= 2**32:
        raise ValueError(
            f"this input needs {programs:,} programs, but an AMD GPU launches under {2**26 // warps:,}. "
            "Pass fewer documents at once, and with `index` only the rows that they use."
        )
    if plan is not None:
        arguments["plan"] = plan
    if registers and plan and plan.ptx:  # only NVIDIA's compiler has it
        arguments["maxnreg"] = registers
    try:
        compiled = kernel[(programs,)](  # one axis, since the others end at 65,535
            **arguments,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
            debug=kernel is prepare_kernel,  # keeps its asserts
            sanitize_overflow=False,  # `debug` would otherwise check every integer operation
        )
    except _FAILURES as error:
        if INTERPRETED or not _blames_triton(error):
            raise
        refusal = _unavailable(error, of_one_kernel=True)
        if isinstance(refusal, SizesUnsupported):
            _refused[plan, key] = str(refusal)
        raise refusal from error
    if usual:
        stream_of = triton.runtime.driver.active.get_current_stream
        _compiled[key] = _Compiled(compiled.run, compiled.function, compiled.packed_metadata, stream_of, compiled, plan)


def _is_profiled() -> bool:
    """Whether a profiler has set a hook, or a chain of them, which only the binder calls."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
