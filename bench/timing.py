"""Interleaved timing under pytest-benchmark, so that a noisy machine slows every contender alike."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from tae_fast import measure

RESULTS: dict[str, dict[str, Any]] = {}  # Each finished benchmark's `extra_info`, by its name.


def compare(
    benchmark: Any, contenders: dict[str, Callable[[], object]], device: torch.device, rounds: int, memory: bool = False
) -> dict[str, float]:
    """Runs each contender once to warm up, then once in every round. Returns their median seconds.

    pytest-benchmark's own table shows the first contender. `extra_info` holds for each its "seconds", its "ratio" to
    the first as the median over the rounds, and with `memory` its "peak_bytes".
    """
    first, *others = contenders
    times: dict[str, list[float]] = {name: [] for name in contenders}

    def run(*names: str) -> None:
        for name in names:
            times[name].append(measure.seconds(contenders[name], device))

    for call in contenders.values():
        call()
    benchmark.pedantic(run, args=(first,), setup=lambda: run(*others), rounds=rounds)

    info = benchmark.extra_info
    info["seconds"] = {name: statistics.median(times[name]) for name in times}
    info["ratio"] = {
        name: statistics.median(own / base for own, base in zip(times[name], times[first], strict=True))
        for name in times
    }
    if memory:
        info["peak_bytes"] = {name: measure.peak_bytes(call, device) for name, call in contenders.items()}
    RESULTS[benchmark.name] = info
    return info["seconds"]


def with_tf32(call: Callable[[], Any], allowed: bool = True) -> Callable[[], Any]:
    """The same call with torch's switch for TF32 products set, and afterwards put back."""

    def switched() -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        try:
            return call()
        finally:
            torch.set_float32_matmul_precision(before)

    return switched


def measure_memory(benchmark: Any, contenders: dict[str, Callable[[], object]], device: torch.device) -> None:
    """For calls too long to repeat: the "peak_bytes" of each one's first run, in `extra_info`."""
    peaks = benchmark.pedantic(lambda: {name: measure.peak_bytes(call, device) for name, call in contenders.items()})
    benchmark.extra_info["peak_bytes"] = peaks
    RESULTS[benchmark.name] = benchmark.extra_info


def describe(info: dict[str, Any]) -> str:
    """A line for each contender: its time, that over the first contender's, and any memory and error."""
    seconds, peaks, lines = info.get("seconds", {}), info.get("peak_bytes", {}), []
    errors = info.get("error", {})
    for name in seconds | peaks:
        time = f"{1e3 * seconds[name]:12.3f} ms{info['ratio'][name]:10.2f}x" if seconds else ""
        memory = "" if peaks.get(name) is None else f"{peaks[name] / 1e6:10.0f} MB"
        error = f"    relative error {errors[name]:.1e}" if name in errors else ""
        lines.append(f"    {name:40}{time:26}{memory}{error}")
    return "\n".join(lines)
