"""The host's side of the Triton backend, down to a stand-in for NVIDIA's driver that records launches and runs nothing.

Triton's own binder, loader and C launcher run as on a GPU, on CPU tensors. It needs a C compiler, and a process without
TRITON_INTERPRET.

    python tests/tools/triton_host.py check   compares what reaches the driver with the launcher's arguments
    python tests/tools/triton_host.py time    prints the host's time for a step. Add the path of another environment's
                                              Python to time the tae_fast installed there by turns with this one.
    python tests/tools/triton_host.py first   prints the time of a first step at the paper's sizes, and what it compiled
"""

import ctypes
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from tae_fast import TAE
from tae_fast.backends import triton_runtime as runtime

STUB = """
#include "cuda.h"
#include <string.h>
void (*observer)(unsigned programs, unsigned threads, CUstream stream, const char *name, void **parameters);
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = 232448; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)1; return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) { *value = 256; return 0; }
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    if (observer) observer(config->gridDimX, config->blockDimX, config->hStream, (const char *)function, parameters);
    return 0;
}
"""
Observer = ctypes.CFUNCTYPE(
    None, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def build_stub(folder: Path) -> ctypes.CDLL:
    """Every function of the driver's that `STUB` lacks succeeds and does nothing."""
    include = Path(nvidia.__file__).with_name("include")
    names = set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text()))
    (folder / "stub.c").write_text(STUB)
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    command = ["cc", "-shared", "-fPIC", f"-I{include}", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*command, "stub.c", "rest.c"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


@contextmanager
def pretend_h100() -> Iterator[tuple[ctypes.CDLL, Any]]:
    """Yields the stand-in, and Triton's driver on top of it."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder):
        stub, driver, hardware = build_stub(Path(folder)), nvidia.CudaDriver(), runtime.hardware
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        gpu = torch.device("cuda", 0)
        with (
            mock.patch.object(runtime, "hardware", lambda device: hardware(gpu)),
            mock.patch.object(runtime, "device_guard", lambda device: nullcontext()),
        ):
            yield stub, driver


def step(model: TAE, hidden: torch.Tensor, **layout: Any) -> None:
    output = model(hidden, **layout)
    torch.autograd.grad(output, [hidden, *model.parameters()], output)


def every_launch() -> None:
    """Between them these calls launch every kernel, with numbers of 1 and 16, and with a tensor out of alignment."""
    for per_topic, dtype in (False, torch.float16), (True, torch.float32):
        model = TAE(4, 2, attention_dim=4, per_topic=per_topic, backend="triton", dtype=dtype)
        memory = torch.zeros(4 * 600 + 1, dtype=dtype, requires_grad=True)
        for batch, length, shift in (1, 1, 0), (16, 32, 0), (2, 300, 0), (2, 3, 1):
            hidden = memory[shift : shift + 4 * batch * length].view(batch, length, 4)
            step(model, hidden, mask=torch.ones(batch, length, dtype=torch.bool))
    indexed = {"offsets": torch.tensor([0, 3]), "index": torch.tensor([0, 1, 0]), "score_bias": memory[:3]}
    model.topic_vectors(memory[:8].view(2, 4), **indexed).sum().backward()


def check(stub: ctypes.CDLL, driver: Any) -> None:
    """Each launch reaches the driver with its grid, threads, stream and arguments, and is of the kernel that Triton's
    binder picks. The second round takes the cached launches."""
    launch, seen, launched = runtime.launch, [], set()
    sizes: list[int] = []

    @Observer
    def observe(programs: int, threads: int, stream: int, function: int, parameters: Any) -> None:
        values = [int.from_bytes(ctypes.string_at(parameters[at], size), "little") for at, size in enumerate(sizes)]
        seen.append((function, ctypes.string_at(function).decode(), programs, threads, stream, values))

    def checked(kernel: Any, programs: int, plan: Any, *, warps: int, **arguments: Any) -> None:
        given = [arguments.get(name) for name in kernel.arg_names]
        addresses = [tensor.data_ptr() for tensor in given if isinstance(tensor, torch.Tensor)]
        numbers = [number for number in given if isinstance(number, int)]
        sizes[:] = [8] * len(addresses) + [4] * len(numbers)
        for caches in True, False:
            with mock.patch.object(runtime, "CACHES_LAUNCHES", caches):
                launch(kernel, programs, plan, warps=warps, **arguments)
        (picked, *by_binder), (function, *arrived) = seen.pop(), seen.pop()
        expected = [kernel.__name__, programs, 32 * warps, driver.get_current_stream(0), [*addresses, *numbers]]
        assert arrived == by_binder == expected and function == picked
        launched.add(kernel.__name__)

    ctypes.c_void_p.in_dll(stub, "observer").value = ctypes.cast(observe, ctypes.c_void_p).value
    with mock.patch.object(runtime, "launch", checked):
        driver.get_current_stream = lambda device: 2**40 + len(launched)  # one that changes
        every_launch()
        every_launch()
    assert runtime._cached_launches
    print(*sorted(launched))


def serve() -> None:
    """Times a few calls of each case that it is sent, at sizes where torch's CPU products take next to nothing."""
    torch.set_num_threads(1)
    for line in sys.stdin:
        weights, dtype, what = line.split()
        model = TAE(4, 2, attention_dim=4, per_topic=weights != "shared", backend="triton", dtype=getattr(torch, dtype))
        hidden, mask = model.topics.new_zeros(2, 8, 4).requires_grad_(), torch.ones(2, 8, dtype=torch.bool)
        with torch.set_grad_enabled(what == "step"):
            call = partial(step, model, hidden, mask=mask) if what == "step" else partial(model, hidden, mask)
            print(min(timeit.repeat(call, number=2, repeat=10)) / 2 * 1e6, flush=True)


def time(*other: str) -> None:
    """Each figure is the best of 30 turns. A ratio is the median of the turns' own, as the machine's speed drifts."""
    installed = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        servers = [
            stack.enter_context(subprocess.Popen([python, __file__, "serve"], env=environment, **pipes))
            for python, environment in [(sys.executable, os.environ), *[(python, installed) for python in other]]
        ]

        def ask(server: Any, case: tuple[str, ...]) -> float:
            print(*case, file=server.stdin, flush=True)
            return float(server.stdout.readline())

        print(f"Triton {triton.__version__}, torch {torch.__version__}")
        for case in itertools.product(("shared", "per-topic"), ("bfloat16", "float32"), ("forward", "step")):
            ours, *others = zip(*[[ask(server, case) for server in servers] for _ in range(30)], strict=True)
            against = [f"against {min(times):.0f}: {median(map(truediv, ours, times)):.2f}x" for times in others]
            print(*case, f"{min(ours):.0f} µs", *against)


def first() -> None:
    """In bfloat16, with shared weights. Set TRITON_CACHE_DIR to an empty folder to see a machine's first process."""
    found: list[bool] = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: found.append(cache_hit)
    model = TAE(300, backend="triton", dtype=torch.bfloat16)
    hidden, start = model.topics.new_zeros(2, 500, 300).requires_grad_(), perf_counter()
    step(model, hidden, mask=torch.ones(2, 500, dtype=torch.bool))
    print(
        json.dumps({"seconds": round(perf_counter() - start, 2), "compiled": found.count(False), "found": sum(found)})
    )


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "time":
        time(*arguments)
    else:
        with pretend_h100() as (stub, driver):
            {"check": partial(check, stub, driver), "serve": serve, "first": first}[command]()
