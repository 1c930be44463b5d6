"""Every way in which the kernels can run, and how a test is put on one."""

import importlib
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from tae_fast import BackendUnavailable, backends


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # what a user passes
    module: str  # the file in tae_fast/backends that must run
    device: str = "cpu"
    simulated: bool = False  # GPU code on the CPU: thousands of times slower, so tests give it small sizes

    def __str__(self):
        return self.name


INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "neon")
CPU_VARIANTS = [Target(f"cpu-{name}", "native", "cpu") for name in INSTRUCTION_SETS]
CPU = Target("cpu", "native", "cpu")  # the variant that a user gets here
FALLBACK = Target("fallback", "auto", "fallback")  # where `auto` lands inside the op when no kernel can run
GPU_CODE = [
    Target("triton-interpreted", "triton", "triton", simulated=True),
    Target("cuda-emulated", "native", "cuda", simulated=True),
    Target("triton-gpu", "triton", "triton", device="cuda"),
    Target("cuda-gpu", "native", "cuda", device="cuda"),
]
KERNELS = [*CPU_VARIANTS, FALLBACK, *GPU_CODE]  # for tests of the arithmetic
BACKENDS = [CPU, FALLBACK, *GPU_CODE]  # for tests of how TAE fits into PyTorch


def activate(target, monkeypatch):
    """Routes `target.backend` to the target, or skips. Returns a live count of the calls of its functions."""
    if target.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if target.name == "triton-interpreted" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU in this process; CUDA_VISIBLE_DEVICES= selects its interpreter")
    if target.module == "triton":
        pytest.importorskip("triton")
    module = importlib.import_module(f"tae_fast.backends.{target.module}")
    if target.name == "cuda-emulated":
        importlib.import_module("emulated_cuda").activate(monkeypatch)
        monkeypatch.setitem(backends.NATIVE_MODULE, "cpu", "cuda")
    elif target.name == "triton-interpreted":
        importlib.import_module("triton_interpreter").patch_once_a_launch(monkeypatch)
    elif target == FALLBACK:
        monkeypatch.setitem(backends.AUTO_ORDER, "cpu", ())
    elif target in CPU_VARIANTS:
        wanted = target.name.removeprefix("cpu-")
        if wanted not in module.instruction_sets():
            pytest.skip(f"this processor cannot run {wanted}")
        monkeypatch.setattr(module, "instruction_set", lambda: wanted)
    elif target.name == "cuda-gpu":
        try:
            module.check(torch.device("cuda", 0))
        except BackendUnavailable as error:
            pytest.skip(str(error))
    monkeypatch.setattr(backends, "load", backends.load.__wrapped__)  # its cache would outlive the patches

    calls = Counter()

    def counted(name, function):
        def call(*arguments):
            calls[name] += 1
            return function(*arguments)

        return call

    for name in "forward", "backward", "topic_vectors", "topic_vectors_backward":
        if hasattr(module, name):  # Only the GPU backends pool the topic vectors in a second pass.
            monkeypatch.setattr(module, name, counted(name, getattr(module, name)))
    return calls
