"""Time and peak memory of a call, for `python -m tae_fast` and the benchmarks."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """How far memory grows during the call: torch's allocations on a GPU, the whole process's pages on the CPU.

    On the CPU that takes Linux with glibc, and the result is None elsewhere.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Otherwise the call could reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak of resident memory.
        before = _resident_peak()
    except (OSError, IndexError):
        return None
    call()
    return max(0, _resident_peak() - before)
