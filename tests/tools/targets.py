"""Every way in which the kernels can run, and how a test is put on one."""

import importlib
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from tae_fast import BackendUnavailable, backends
from tae_fast.backends import cpu_products


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # what a user passes
    module: str  # the file in tae_fast/backends that must run
    device: str = "cpu"
    simulated: bool = False  # GPU code on the CPU: thousands of times slower, so tests give it small sizes
    integers: bool = False  # the CPU backend with TF32 allowed, and its integer products at every size

    def __str__(self):
        return self.name


INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "neon")
CPU_VARIANTS = [Target(f"cpu-{name}", "native", "cpu") for name in INSTRUCTION_SETS]
CPU = Target("cpu", "native", "cpu")  # the variant that a user gets here
CPU_INTEGERS = [Target(f"cpu-{name}-int16", "native", "cpu", integers=True) for name in ("avx2", "avx512")]
FALLBACK = Target("fallback", "auto", "fallback")  # where `auto` lands inside the op when no kernel can run
GPU_CODE = [
    Target("triton-interpreted", "triton", "triton", simulated=True),
    Target("cuda-emulated", "native", "cuda", simulated=True),
    Target("triton-gpu", "triton", "triton", device="cuda"),
    Target("cuda-gpu", "native", "cuda", device="cuda"),
]
KERNELS = [*CPU_VARIANTS, *CPU_INTEGERS, FALLBACK, *GPU_CODE]  # for tests of the arithmetic
BACKENDS = [CPU, FALLBACK, *GPU_CODE]  # for tests of how TAE fits into PyTorch


class _Switches(dict):
    """Sets torch's attribute along with each item. `monkeypatch.setattr` cannot restore that attribute."""

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        setattr(torch.backends.mkldnn.matmul, name, value)


def set_cpu_precision(monkeypatch, precision):
    """Sets torch's switch for float32 products on the CPU until the test ends."""
    switches = _Switches(fp32_precision=torch.backends.mkldnn.matmul.fp32_precision)
    monkeypatch.setitem(switches, "fp32_precision", precision)


def _use_integers(instruction_set, monkeypatch):
    """Allows TF32, and takes the integer route for every dtype but float64, also where another would be faster."""
    cpu = cpu_products.processor(instruction_set)
    if instruction_set == "avx512" and not cpu.integers_are_faster:
        pytest.skip("this processor has no VNNI")
    cpu = cpu._replace(integers_are_faster=True, multiplies_bfloat16=False, has_amx=False)
    monkeypatch.setattr(cpu_products, "processor", lambda name: cpu)
    monkeypatch.setattr(cpu_products, "MIN_INTEGER_ROWS", 0)
    monkeypatch.setattr(cpu_products, "MIN_PRODUCTS_PER_NUMBER", 0)
    set_cpu_precision(monkeypatch, "tf32")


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
    elif target in CPU_VARIANTS + CPU_INTEGERS:
        wanted = target.name.split("-")[1]
        if wanted not in module.instruction_sets():
            pytest.skip(f"this processor cannot run {wanted}")
        monkeypatch.setattr(module, "instruction_set", lambda: wanted)
        if target.integers:
            _use_integers(wanted, monkeypatch)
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
