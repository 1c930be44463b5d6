"""`python -m tae_fast`: which backends work here, whether they are right, and how fast they are."""

import importlib
import os
import platform
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from tae_fast import TAE, BackendUnavailable, measure
from tae_fast.extension import load_extension
from tae_fast.switches import GATES, BackendName

TOLERANCE = 1e-4  # The relative error allowed to float32 against float64. A wrong kernel is off by far more.
# The sizes that are timed are the paper's.
BATCH = 40
LENGTH = 500
WIDTH = 300


def _step(layer: TAE, hidden: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    output = layer(hidden, mask)
    return output, *torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])


def _forward(layer: TAE, hidden: Tensor) -> Tensor:
    with torch.no_grad():
        return layer(hidden)


def largest_error(backend: BackendName, device: torch.device) -> float:
    """The largest relative error of an output or of the gradients, against float64, in the four architectures."""
    errors = []
    for per_topic, gate in product((False, True), GATES):
        torch.manual_seed(0)
        layer = TAE(24, 5, attention_dim=32, per_topic=per_topic, gate=gate, backend=backend, device=device)
        hidden = torch.randn(2, 21, 24, device=device, requires_grad=True)
        mask = torch.arange(21, device=device) < torch.tensor([[21], [8]], device=device)
        found = _step(layer, hidden, mask)
        layer.backend = "reference"
        truth = _step(layer.double(), hidden.double(), mask)
        for part in slice(1), slice(1, None):
            ours, exact = (torch.cat([tensor.flatten() for tensor in results[part]]) for results in (found, truth))
            errors.append((ours - exact).norm() / exact.norm())
    return torch.stack(errors).max().item()  # Unlike Python's max, torch's never drops a NaN.


def _print_costs(backends: list[BackendName], device: torch.device, batch: int) -> None:
    print(f"\nTAE({WIDTH}) on {batch} documents of {LENGTH} tokens, float32, {device.type}:")
    print(f"  {'':14}{'forward':>12}{'training step':>16}{'its peak memory':>18}")
    hidden = torch.randn(batch, LENGTH, WIDTH, device=device, requires_grad=True)
    calls: dict[str, list[Callable[[], object]]] = {}
    for backend in backends:
        layer = TAE(WIDTH, backend=backend, device=device)
        name: str = "plain PyTorch" if backend == "reference" else backend
        calls[name] = [partial(_forward, layer, hidden), partial(_step, layer, hidden, None)]
    # The contenders take turns, and the first round warms up.
    rounds = [{name: [measure.seconds(call, device) for call in calls[name]] for name in calls} for _ in range(4)][1:]
    for name in calls:
        forward, step = (1e3 * statistics.median(times[name][mode] for times in rounds) for mode in (0, 1))
        peak = measure.peak_bytes(calls[name][1], device)
        memory = "unknown" if peak is None else f"{peak / 1e6:.0f} MB"
        print(f"  {name:14}{forward:9.2f} ms{step:13.2f} ms{memory:>18}", flush=True)


def main() -> int:
    """Returns 1 if a backend that runs gives a wrong result."""
    gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if gpu else "no GPU"
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads, {hardware}\n")
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    candidates: list[tuple[BackendName, torch.device]] = [("native", cpu), ("triton", cuda), ("native", cuda)]
    if os.environ.get("TRITON_INTERPRET") == "1":
        candidates[1] = "triton", cpu

    status, working = 0, []
    for backend, device in candidates:
        print(f"{backend} on {device.type}: ", end="", flush=True)
        try:
            if device == cuda and not gpu:
                _explain_missing_gpu(backend)
            error = largest_error(backend, device)
        except BackendUnavailable as cause:
            print(f"unavailable. {cause}")
            continue
        if error <= TOLERANCE:
            print(f"works, within {error:.1e} of the float64 reference")
            working.append((backend, device))
        else:
            print(f"WRONG, off by {error:.1e} from the float64 reference")
            status = 1

    # On the CPU, plain PyTorch would take 2 GB and most of a minute for the whole batch. The interpreter is not timed.
    device = cuda if gpu else cpu
    timed = [backend for backend, where in working if where == device and (backend, where) != ("triton", cpu)]
    _print_costs([*timed, "reference"], device, BATCH if gpu else BATCH // 4)
    return status


def _explain_missing_gpu(backend: BackendName) -> None:
    """Raises `BackendUnavailable`, naming the missing GPU and anything else that this backend lacks."""
    cause = "torch sees no GPU." if torch.version.cuda or torch.version.hip else "This torch is built without CUDA."
    try:
        load_extension("_cuda") if backend == "native" else importlib.import_module("triton")
    except (BackendUnavailable, ImportError) as error:
        cause += f" Also: {error}"
    raise BackendUnavailable(cause)
