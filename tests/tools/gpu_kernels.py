"""Finds the Triton kernels that the GPU's tests will launch, and compiles each once, on all cores. It needs no GPU.

    python tests/tools/gpu_kernels.py sm_90 JOBS PYTEST_ARGUMENT...            fills Triton's cache
    python tests/tools/gpu_kernels.py --most 0 sm_90 JOBS PYTEST_ARGUMENT...   only counts them

A test that compiles for itself does so one kernel at a time. So the tests are first run on the CPU, in a child that has
this file as a pytest plugin. There the fallback gives the results, and the Triton backend's launches are only noted.
A kernel that this misses, such as one that only a longer document needs, is compiled by the test that meets it.
"""

import argparse
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import targets
import triton_compile
from tae_fast.backends import fallback
from tae_fast.backends import triton as backend
from tae_fast.backends import triton_runtime as runtime


class Kernel(NamedTuple):
    """All that Triton compiles into a launch."""

    module: str
    name: str
    arguments: tuple  # each name, with None, a number, or a tensor's dtype and whether it is aligned to 16 bytes
    options: tuple  # as `triton_compile.Launch.options`


files = {}  # in the child: each kernel, and the first test file that launches it


def kind_of(argument):
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return None if argument is None else 2


def example_of(kind):
    """On the meta device a tensor's address is its offset."""
    return torch.empty(2, dtype=kind[0], device="meta")[0 if kind[1] else 1 :] if isinstance(kind, tuple) else kind


def note(*first, **rest):
    launch = triton_compile.Launch.of(*first, **rest)
    kinds = tuple((name, kind_of(argument)) for name, argument in launch.arguments.items())
    found = Kernel(launch.kernel.fn.__module__, launch.kernel.fn.__name__, kinds, launch.options)
    files.setdefault(tuple(found), os.environ["PYTEST_CURRENT_TEST"].partition("::")[0])


def pytest_collection_finish():
    hardware = runtime.hardware_of(triton_compile.AbsentGPU(os.environ["TAE_KERNELS_FOR"]).get_current_target())
    runtime.hardware = lambda device: hardware
    for target in targets.GPU_CODE:
        object.__setattr__(target, "device", "cpu")

    def noted(plain, launching):
        def call(*arguments):
            result = plain(*arguments)
            with mock.patch.object(runtime, "launch", note):
                launching(*arguments)
            return result

        return call

    def topic_vectors(tokens, attention):
        return fallback._Batch(tokens).pool(attention).to(tokens.values.dtype)

    def topic_vectors_backward(tokens, attention, grad_vectors, needs_values):
        return fallback._Batch(tokens).pool_backward(attention, grad_vectors.to(attention.dtype))

    for plain in fallback.forward, fallback.backward, topic_vectors, topic_vectors_backward:
        setattr(backend, plain.__name__, noted(plain, getattr(backend, plain.__name__)))


def pytest_sessionfinish():
    (Path(os.environ["TAE_KERNELS_IN"]) / str(os.getpid())).write_bytes(pickle.dumps(files))


def find(target, jobs, pytest_arguments):
    """Each kernel, and a test file that needs it."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"TAE_KERNELS_FOR": target, "TAE_KERNELS_IN": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rN", "-pno:cacheprovider", "-pgpu_kernels"]
        subprocess.run([*command, *(["-n", str(jobs)] if jobs > 1 else []), *pytest_arguments], env=environment)
        parts = [pickle.loads(path.read_bytes()) for path in Path(folder).iterdir()]
    return {Kernel(*kernel): file for part in parts for kernel, file in part.items()}


def compile_one(target, kernel):
    """The CPU seconds that it takes, with ptxas's."""
    function = getattr(importlib.import_module(kernel.module), kernel.name)
    start = sum(os.times()[:4])
    arguments = {name: example_of(kind) for name, kind in kernel.arguments}
    launch = triton_compile.Launch(arguments, function, 1, *kernel.options)
    triton_compile.compile_launch(triton_compile.Case(target), launch)
    return sum(os.times()[:4]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--most", type=int, help="compile only so many, taken evenly from all")
    parser.add_argument("target")
    parser.add_argument("jobs", type=int)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    print("Noting the launches. Tests that watch launches themselves fail here, which does no harm.", flush=True)
    found = find(options.target, options.jobs, options.pytest_arguments)
    if not found:
        sys.exit("these tests launch no Triton kernel")
    for file, count in sorted(Counter(found.values()).items()):
        print(f"{count:6} kernels for {file}", flush=True)
    most = len(found) if options.most is None else min(options.most, len(found))
    chosen = [(options.target, kernel) for kernel in list(found)[:: len(found) // max(most, 1)][:most]]
    with multiprocessing.get_context("fork").Pool(options.jobs) as workers:
        seconds = workers.starmap(compile_one, chosen, chunksize=1)
    print(f"{len(chosen)} of {len(found)} kernels compiled, in {sum(seconds):.0f} CPU seconds")


if __name__ == "__main__":
    main()
