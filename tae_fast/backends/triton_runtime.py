"""The Triton backend's dealings with Triton itself: which GPU this is, how to launch, and what a failure means."""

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
# `launch` has a fast path that rests on Triton's internals. tests/tools/triton_host.py checks it on these versions.
CHECKED_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")
# On AMD's GPUs Triton also picks a kernel by the size of each tensor's storage, which the fast path does not look at.
CACHES_LAUNCHES = triton.__version__.startswith(CHECKED_VERSIONS) and not INTERPRETED and torch.version.hip is None


class _CachedLaunch(NamedTuple):
    """What is needed to launch a compiled kernel without going through Triton's Python code."""

    run: Callable[..., None]
    function: int
    metadata: Any
    current_stream: Callable[[int], int]
    kernel: Any  # It is held here because Triton unloads `function` when the kernel object is freed.
    plan: Plan | None  # It is held here because the cache's key has its `id`, which must not pass to another plan.


_cached_launches: dict[tuple[Any, ...], _CachedLaunch] = {}
_failed_kernels: dict[tuple[Any, ...], str] = {}  # This has the error message of each that did not compile or fit.

# Triton's compiler, its helper programs and its loader fail with these exceptions.
_FAILURES = (TritonError, RuntimeError, AssertionError, ImportError, OSError, subprocess.SubprocessError)
# An error that holds one of these phrases would stop every kernel on this machine. Each phrase maps to our advice.
_REMEDIES = {
    "C compiler": "Install a C compiler and Python's headers, or set CC.",
    "CalledProcessError": "Install a C compiler and Python's headers, or set CC.",
    "Python.h": "Install Python's headers.",
    "find ptxas": "Reinstall Triton, or point TRITON_PTXAS_PATH at a ptxas.",
    "is not defined for option": "Point TRITON_PTXAS_PATH at a ptxas that knows this GPU.",
    "libcuda": "Put the driver's libcuda.so on the loader's path, or set TRITON_LIBCUDA_PATH.",
    "kernel image": "Update the GPU's driver.",
}


def _is_tritons_fault(error: Exception) -> bool:
    """False for an error that another backend would meet too: a full GPU, or one that an earlier kernel has stopped."""
    message = str(error)
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "out of memory" in message:
        return False
    # Triton passes on the driver's errors under this prefix. Of those, only a rejected kernel image is Triton's fault.
    return "Triton Error [" not in message or "image" in message


def _as_unavailable(error: Exception, from_one_kernel: bool) -> BackendUnavailable:
    """Turns Triton's error into ours. One kernel's failure is put down to its sizes, unless `_REMEDIES` knows it."""
    cause = f"{type(error).__name__}: {error}"
    remedy = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in cause), None)
    if remedy is None and from_one_kernel:
        return SizesUnsupported(
            f"Triton cannot compile or fit a kernel for these sizes ({cause}). Others may work. {OTHER_BACKEND}"
        )
    remedy = remedy or "Try the Triton that torch ships with."
    return BackendUnavailable(f"Triton cannot compile or load its kernels ({cause}). {remedy} {OTHER_BACKEND}")


def device_guard(device: torch.device) -> AbstractContextManager[Any]:
    """The context in which to launch: it makes `device` current, or in the interpreter silences NumPy's warnings."""
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device.index)


@cache
def hardware(device: torch.device) -> Hardware:
    """The kind of GPU that `device` is. Raises `BackendUnavailable` if the kernels cannot run on it."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return "interpreter"
    if device.type != "cuda":
        raise BackendUnavailable(
            f"the Triton backend takes GPU tensors, but these are on {device}. Move them to a GPU, or set "
            "TRITON_INTERPRET=1 before Triton is imported to run CPU tensors in its slow interpreter."
        )
    try:
        with device_guard(device):
            target = triton.runtime.driver.active.get_current_target()  # The first call builds Triton's C helpers.
    except _FAILURES as error:
        if _is_tritons_fault(error):
            raise _as_unavailable(error, from_one_kernel=False) from error
        raise
    return hardware_of(target)


def hardware_of(target: Any) -> Hardware:
    """The kind of GPU that Triton's `GPUTarget` describes."""
    if target.backend == "hip":
        return "amd"
    if target.backend != "cuda" or target.arch < 75:
        raise BackendUnavailable(
            f"the Triton kernels need an AMD GPU or NVIDIA's sm_75 or later, but this is {target.backend} "
            f"{target.arch}. {OTHER_BACKEND}"
        )
    return "turing" if target.arch < 80 else "ampere"


@cache
def _argument_getters(function: Callable[..., None]) -> tuple[Any, Any]:
    """Two functions that take a dictionary of arguments, and return the kernel's pointers and its integers in order."""
    pointer_names, integer_names = primitives.pointer_and_integer_names(function)
    return itemgetter(*pointer_names), itemgetter(*integer_names)


def launch(
    kernel: Any,
    programs: int,
    plan: Plan | None,
    /,
    *,
    warps: int,
    stages: int = 1,
    max_registers: int | None = None,
    **arguments: Any,
) -> None:
    """Launches `programs` copies of a kernel on the current stream.

    Triton's own launch spends most of its time in picking the compiled kernel that suits the arguments. On NVIDIA's
    GPUs that choice depends only on dtypes, on which pointers are None or aligned to 16 bytes, and on the integers'
    widths. So the choice for aligned tensors and 32-bit integers is cached here, and launched with plain addresses.

    Args:
        plan: is compiled into the kernel. It is None for a kernel that takes no plan.
        warps: Triton's `num_warps`.
        stages: Triton's `num_stages`.
        max_registers: the limit for each thread on NVIDIA's GPUs. None leaves it to the compiler.
        arguments: the kernel's other arguments by name. Its first pointer must not be None.
    """
    get_pointers, get_integers = _argument_getters(kernel.fn)
    pointers, integers = get_pointers(arguments), get_integers(arguments)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in pointers]
    dtypes = [None if tensor is None else tensor.dtype for tensor in pointers]
    device = pointers[0].get_device()
    key = kernel.fn, id(plan), warps, stages, max_registers, device, *dtypes  # A plan's hash would take longer.
    is_aligned = gcd(16, *addresses) == 16
    is_cacheable = CACHES_LAUNCHES and is_aligned and max(integers) < 2**31 and not _is_profiled()
    if is_cacheable and (cached := _cached_launches.get(key)) is not None:
        stream = cached.current_stream(device)
        others = integers if plan is None else (*integers, plan)
        # After the grid come the stream and the kernel. The three Nones are a profiler's metadata and its two hooks.
        cached.run(programs, 1, 1, stream, cached.function, cached.metadata, None, None, None, *addresses, *others)
        return

    if (plan, key) in _failed_kernels:  # Triton would spend seconds to fail again.
        raise SizesUnsupported(_failed_kernels[plan, key])
    if torch.version.hip and programs * warps * 64 >= 2**32:  # AMD limits a launch's threads, and its warps have 64.
        raise ValueError(
            f"this input needs {programs:,} programs, but an AMD GPU launches under {2**26 // warps:,}. "
            "Pass fewer documents at once, and with `index` only the rows that they use."
        )
    if plan is not None:
        arguments["plan"] = plan
    if max_registers and plan and plan.inline_ptx:  # Only NVIDIA's compiler has this option.
        arguments["maxnreg"] = max_registers
    try:
        compiled = kernel[(programs,)](  # The grid has one axis, because the other two end at 65,535.
            **arguments,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
            debug=kernel is prepare_kernel,  # Triton drops a kernel's asserts without this.
            sanitize_overflow=False,  # `debug` would otherwise also check every integer operation.
        )
    except _FAILURES as error:
        if INTERPRETED or not _is_tritons_fault(error):
            raise
        unavailable = _as_unavailable(error, from_one_kernel=True)
        if isinstance(unavailable, SizesUnsupported):
            _failed_kernels[plan, key] = str(unavailable)
        raise unavailable from error
    if is_cacheable:
        current_stream = triton.runtime.driver.active.get_current_stream
        _cached_launches[key] = _CachedLaunch(
            compiled.run, compiled.function, compiled.packed_metadata, current_stream, compiled, plan
        )


def _is_profiled() -> bool:
    """Whether a profiler has set a launch hook, which only Triton's own launch calls."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))  # Triton has either one hook here or a chain, which may be empty.
