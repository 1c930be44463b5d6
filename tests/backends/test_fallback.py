"""On a GPU, `auto` goes from Triton to CUDA C++ to the fallback. Without one, the simulated backends stand in."""

import subprocess
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import targets
from accuracy import misses
from problems import assert_accurate, both_weightings, every_architecture, make_problem
from tae_fast import BackendUnavailable, backends, functional
from tae_fast.backends import cuda

triton = pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
TRITON, NATIVE = (target for target in targets.GPU_CODE if target.simulated != ON_GPU)
SHARED = {"gate": "topic"}
COMPILE_ERRORS = {
    "no C compiler": RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
    "the C compiler fails": subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"]),
}
TOO_LARGE = triton.OutOfResources(100_000, 65_536, "shared memory")


@pytest.fixture
def ran(monkeypatch):
    """The calls of each backend, in a process that has given up on none."""
    monkeypatch.setattr(backends, "_broken", set())
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setitem(backends.AUTO_ORDER, "cpu", backends.AUTO_ORDER["cuda"])
    load, counts = backends.load, {}
    for target in TRITON, NATIVE, replace(targets.FALLBACK, name="last"):
        monkeypatch.setattr(backends, "load", load)  # `activate` unwraps it
        counts[target.module] = targets.activate(target, monkeypatch)
    return SimpleNamespace(**counts)


def break_triton(monkeypatch, error, width=None):
    """Triton imports and passes its check, and then each of our kernels raises where it would be compiled, or each
    that is for this `width`.

    Others still run: on a GPU, torch 2.13 computes some of the reference's products with Triton kernels of its own.
    """
    from triton.runtime.interpreter import InterpretedFunction

    from tae_fast.backends import triton_runtime

    def broken(run):
        def call(kernel, *arguments, **keywords):
            compiled_for = getattr(keywords.get("plan"), "width", None)
            if kernel.fn.__module__.startswith("tae_fast.") and width in (None, compiled_for):
                raise error
            return run(kernel, *arguments, **keywords)

        return call

    for kind in triton.JITFunction, InterpretedFunction:
        monkeypatch.setattr(kind, "run", broken(kind.run))
    monkeypatch.setattr(triton_runtime, "_cached_launches", {})  # kernels that have run would go past `run`
    monkeypatch.setattr(triton_runtime, "_failed_kernels", {})
    if not ON_GPU:
        monkeypatch.setattr(triton_runtime, "INTERPRETED", False)
        monkeypatch.setattr(triton_runtime, "hardware", lambda device: "interpreter")
        monkeypatch.setattr(triton_runtime, "device_guard", lambda device: nullcontext())


def break_native(monkeypatch):
    answer = "cudaErrorNoKernelImageForDevice", "no kernel image is available"
    monkeypatch.setattr(cuda, "load_extension", lambda name: SimpleNamespace(probe=lambda: answer))


def warnings_of_two_steps(architecture=SHARED, **sizes):
    problem = make_problem(NATIVE, architecture, **sizes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_accurate(problem, replace(NATIVE, backend="auto"))
    return [str(warning.message) for warning in caught if "tae_fast" in str(warning.message)]


TWO_STEPS = {"forward": 2, "backward": 2}


def test_triton_comes_first(ran):
    assert warnings_of_two_steps() == []
    assert ran.triton == TWO_STEPS and not ran.cuda and not ran.fallback


def test_without_triton_cuda_runs(ran, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    (warning,) = warnings_of_two_steps()
    assert "reinstall torch" in warning
    assert ran.cuda == TWO_STEPS and not ran.triton and not ran.fallback


@pytest.mark.parametrize("error", COMPILE_ERRORS)
def test_triton_that_cannot_compile_is_tried_once(ran, monkeypatch, error):
    break_triton(monkeypatch, COMPILE_ERRORS[error])
    (warning,) = warnings_of_two_steps()
    assert str(COMPILE_ERRORS[error]) in warning
    assert ran.triton == {"forward": 1} and ran.cuda == TWO_STEPS and not ran.fallback


def test_a_size_that_does_not_fit_leaves_triton_on_for_others(ran, monkeypatch):
    break_triton(monkeypatch, TOO_LARGE, width=20)
    (warning,) = warnings_of_two_steps(width=20)
    assert "shared memory" in warning and ran.cuda == TWO_STEPS
    ran.triton.clear()
    assert warnings_of_two_steps() == []
    assert ran.triton == ran.cuda == TWO_STEPS and not ran.fallback


@both_weightings
def test_the_fallback_comes_last(ran, monkeypatch, architecture):
    break_triton(monkeypatch, COMPILE_ERRORS["no C compiler"])
    break_native(monkeypatch)
    first, second = warnings_of_two_steps(architecture)
    assert "C compiler" in first and "TORCH_CUDA_ARCH_LIST" in second
    assert ran.fallback == TWO_STEPS and not ran.cuda


@every_architecture
def test_cuda_finishes_a_step_that_triton_began(ran, monkeypatch, architecture):
    problem = make_problem(NATIVE, architecture, length=40, mask="holes")
    problem.tensors["hidden"][~problem.mask] = torch.nan
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    output = functional.tae(**leaves, mask=problem.mask, gate=problem.gate)
    break_triton(monkeypatch, TOO_LARGE)
    with pytest.warns(RuntimeWarning, match="shared memory"):
        output.backward(problem.grad_output)
    assert ran.triton["forward"] == 1 and ran.cuda == {"backward": 1}
    found = {"output": output.detach()} | {name: leaf.grad for name, leaf in leaves.items()}
    assert not misses(found, problem)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=["in torch", "in the driver"],
)
def test_running_out_of_memory_is_raised(ran, monkeypatch, error):
    with monkeypatch.context() as for_a_while:
        break_triton(for_a_while, error)
        with pytest.raises(type(error), match="out of memory"):
            make_problem(NATIVE, SHARED).run("auto")
    assert warnings_of_two_steps() == []
    assert ran.triton["backward"] == 2 and not ran.cuda and not ran.fallback


def test_running_out_of_memory_in_cuda_is_raised(ran, monkeypatch):
    def full(*arguments, **keywords):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    problem = make_problem(NATIVE, SHARED)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.Tensor, "new_empty", full)
    with pytest.warns(RuntimeWarning, match="triton"), pytest.raises(torch.OutOfMemoryError):
        problem.run("auto")
    assert ran.cuda == {"forward": 1} and not ran.fallback


def test_a_bad_argument_is_raised(ran):
    problem = make_problem(NATIVE, SHARED)
    problem.mask = problem.mask[:, 1:]
    with pytest.raises(ValueError, match="mask"):
        problem.run("auto")
    assert not (ran.triton or ran.cuda or ran.fallback or backends._broken)


@pytest.mark.skipif(ON_GPU, reason="a device-side assert ends the process's CUDA context")
def test_a_bad_mask_value_is_raised(ran):
    problem = make_problem(NATIVE, SHARED)
    problem.mask = problem.mask.float() - 2
    with pytest.raises(Exception, match="additive mask"):
        problem.run("auto")
    assert not (ran.cuda or ran.fallback or backends._broken)


def test_named_triton_never_hands_over(ran, monkeypatch):
    break_triton(monkeypatch, COMPILE_ERRORS["no C compiler"])
    with pytest.raises(BackendUnavailable, match="C compiler"):
        make_problem(NATIVE, SHARED).run("triton")
    assert not ran.cuda and not ran.fallback


def test_named_native_never_hands_over(ran, monkeypatch):
    break_native(monkeypatch)
    with pytest.raises(BackendUnavailable, match="TORCH_CUDA_ARCH_LIST"):
        make_problem(NATIVE, SHARED).run("native")
    assert not ran.triton and not ran.fallback
