"""What only a GPU can show: large offsets, streams, graphs, syncs, TF32, a second device, races and asserts.

Each test is also rehearsed on the CPU at a small size. That shows that the test is sound, and nothing about a GPU.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import targets
from accuracy import misses
from emulated_cuda import workload
from problems import (
    EXTRAS,
    assert_accurate,
    assert_identical,
    both_weightings,
    every_layout,
    make_problem,
)
from tae_fast import functional

ON_GPU = [target for target in targets.GPU_CODE if target.device == "cuda"]
REHEARSAL = next(target for target in targets.GPU_CODE if target.name == "cuda-emulated")
PAPER = {"batch": 40, "length": 500, "width": 300, "topics": 30, "attention_dim": 256}


@pytest.fixture(params=[*ON_GPU, REHEARSAL], ids=str)
def gpu(request, monkeypatch):
    request.node.calls = targets.activate(request.param, monkeypatch)
    yield request.param
    torch.cuda.empty_cache()


def on_gpu(target):
    return target.device == "cuda"


def make_sized(target, architecture, batch=PAPER["batch"], **options):
    """At the paper's sizes, and unless the input is padded with a score bias and a gradient for every result."""
    sizes = {"batch": 2, "length": 40} if target.simulated else PAPER | {"batch": batch if on_gpu(target) else 2}
    extras = () if options.get("layout", "padded") == "padded" else EXTRAS
    return make_problem(target, architecture, extras=extras, biased=bool(extras), **sizes, **options)


class Step:
    """A training step on tensors that stay where they are. Unlike `Problem.run`, it has no sync of its own."""

    def __init__(self, target, architecture, layout, seed=0):
        problem = make_sized(target, architecture, 4, layout=layout, seed=seed)
        length = problem.mask.shape[1]  # every seed has as many tokens, in other documents
        lengths = torch.tensor([length, 3, length // 2, 0][: len(problem.mask)]).roll(seed)
        problem.mask = (torch.arange(length) < lengths[:, None]).long().to(target.device)  # as a tokenizer's
        self.problem, self.backend = problem, target.backend
        given = problem.tensors | problem.arguments(problem.tensors["hidden"], layout)
        if "score_bias" in given:
            given["score_bias"] = given["score_bias"][problem.real]
        self.tensors = {name: tensor.clone() for name, tensor in given.items() if tensor is not None}

    def __call__(self):
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in self.problem.tensors}
        keywords = self.tensors | leaves | {"gate": self.problem.gate, "backend": self.backend}
        results = {"output": functional.tae(**keywords)}
        if self.problem.extras:
            results |= functional.attention(**keywords)._asdict() | {"vectors": functional.topic_vectors(**keywords)}
        gradients = torch.autograd.grad(sum(result.square().sum() for result in results.values()), [*leaves.values()])
        return {name: result.detach() for name, result in results.items()} | dict(zip(leaves, gradients, strict=True))

    def take_data_of(self, other):
        for name, tensor in self.tensors.items():
            tensor.copy_(other.tensors[name])


def assert_alike(found, expected):
    """Not bit for bit: cuBLAS may pick another algorithm on another stream."""
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-4 * tensor.norm(), name


# By what passes 2^31 elements: the batch, one document's sizes, and the GiB of GPU memory that it may take.
LARGE = {
    "hidden": (1030, {"length": 512, "width": 4096}, 14),
    "keys": (4100, {"length": 512, "attention_dim": 1024}, 14),
    "attention": (32800, {"length": 512, "topics": 128}, 34),
    "documents": (70_000, {"length": 5}, 1),
    "packed hidden": (1030, {"length": 512, "width": 4096, "layout": "packed"}, 30),
    "packed documents": (70_000, {"length": 5, "layout": "packed"}, 1),
}


def need_memory(target, gibibytes):
    if on_gpu(target) and torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@both_weightings
@pytest.mark.parametrize("what", LARGE)
def test_the_last_of_a_large_batch_equals_that_document_alone(gpu, architecture, what):
    """Only the last document gets a gradient, so the weights' gradients are its own too."""
    batch, sizes, gibibytes = LARGE[what]
    need_memory(gpu, gibibytes)
    if not on_gpu(gpu):
        batch, sizes = (
            3,
            sizes | ({"length": 9, "width": 12, "topics": 3, "attention_dim": 10} if gpu.simulated else {}),
        )
    alone = make_problem(gpu, architecture, batch=1, dtype=torch.bfloat16, mask="holes", **sizes)
    alone.mask[0, -1] = True
    hidden = alone.tensors["hidden"].new_empty(batch, *alone.tensors["hidden"].shape[1:]).normal_()
    mask, grad_output = alone.mask.new_ones(hidden.shape[:2]), hidden.new_zeros(batch, hidden.shape[2])
    hidden[-1:], mask[-1:], grad_output[-1:] = alone.tensors["hidden"], alone.mask, alone.grad_output
    tensors = alone.tensors | {"hidden": hidden}
    found = replace(alone, tensors=tensors, mask=mask, grad_output=grad_output).run(gpu.backend)
    assert found["output"].isfinite().all() and not found["hidden"][:-1].any()
    assert not misses(found | {name: found[name][-1:] for name in ("output", "hidden")}, alone)


@both_weightings
def test_the_last_rows_of_a_large_batch_are_found_by_index(gpu, architecture):
    need_memory(gpu, 14)
    width, unused = 12 if gpu.simulated else 4096, 2**19 if on_gpu(gpu) else 40
    alone = make_problem(gpu, architecture, width=width, dtype=torch.bfloat16, layout="indexed")
    alone.positions, rows = torch.int32, alone.tensors["hidden"]
    hidden = torch.cat([rows.new_full((unused, width), torch.nan), rows])
    found = replace(alone, tensors=alone.tensors | {"hidden": hidden}, index=alone.index + unused).run(gpu.backend)
    assert not found["hidden"][:unused].any()
    assert not misses(found | {"hidden": found["hidden"][unused:]}, alone)


@contextmanager
def delayed_side_stream(target):
    """Work queued here starts late, so a kernel on any other stream runs before its inputs exist."""
    if not on_gpu(target):
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # clock cycles
        yield
    torch.cuda.synchronize()


@both_weightings
@every_layout
def test_a_side_stream(gpu, architecture, layout):
    step, other = (Step(gpu, architecture, layout, seed) for seed in (0, 1))
    expected = other()  # and compiling and loading would outlast the delay
    with delayed_side_stream(gpu):
        step.take_data_of(other)
        found = step()
    assert_alike(found, expected)


def capture(target, step):
    """The step's results, and a function that computes them again in place."""
    if not on_gpu(target):
        results = step()
        return results, lambda: [results[name].copy_(tensor) for name, tensor in step().items()]
    with delayed_side_stream(target):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return results, graph.replay


@both_weightings
@every_layout
def test_a_graph_replays_with_new_data(gpu, architecture, layout):
    """The offsets and the index are new too."""
    step, other = (Step(gpu, architecture, layout, seed) for seed in (0, 1))
    found, replay = capture(gpu, step)
    replay()
    step.take_data_of(other)
    replay()
    assert_alike(found, other())
    assert_accurate(other.problem, gpu)


@contextmanager
def no_sync(target):
    """torch raises at each of its calls that waits for the GPU."""
    if not on_gpu(target):
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones((), device="cuda").item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@both_weightings
@every_layout
def test_a_step_has_no_host_sync(gpu, architecture, layout):
    """A wait inside our own launches, which torch would not see, fails the capture of a graph."""
    step = Step(gpu, architecture, layout)
    expected = step()
    with no_sync(gpu):
        found = step()
    assert_identical(found, expected)


@both_weightings
@pytest.mark.parametrize("layout", ["padded", "indexed"])
def test_tf32(gpu, architecture, layout):
    """The accuracy rule holds beside plain PyTorch with TF32, and TF32 stays off until it is asked for."""
    problem, matmul = make_sized(gpu, architecture, 4, layout=layout), torch.backends.cuda.matmul
    exact, before = assert_accurate(problem, gpu), matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        found = assert_accurate(problem, gpu)
    finally:
        matmul.fp32_precision = before
    errors = {name: float((found[name] - exact[name]).norm() / exact[name].norm()) for name in found}
    print("TF32 beside float32, relative errors:", {name: f"{error:.1e}" for name, error in errors.items()})
    assert errors["output"] < 1e-2
    if on_gpu(gpu) and torch.cuda.get_device_capability() >= (8, 0):
        assert errors["key_weight"] > 1e-5


@both_weightings
def test_tensors_on_a_second_gpu(gpu, architecture):
    if on_gpu(gpu) and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    device = torch.device("cuda:1" if on_gpu(gpu) else "cpu")
    problem = make_problem(gpu, architecture, layout="indexed", extras=EXTRAS)
    problem.run(gpu.backend)  # whatever is cached now belongs to the first
    found = assert_accurate(problem.to(device), gpu)
    assert all(tensor.device == device for tensor in found.values())
    assert not on_gpu(gpu) or torch.cuda.current_device() == 0


@both_weightings
@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_race_in_100_steps(gpu, architecture, layout, dtype):
    """Two problems take turns, so that what one step leaves in recycled scratch is wrong for the next."""
    problems = [make_sized(gpu, architecture, layout=layout, dtype=dtype, seed=seed) for seed in (0, 1)]
    if layout == "indexed":
        for problem in problems:
            problem.index[:, ::2] = 1  # a frequent word
    first = [problem.run(gpu.backend) for problem in problems]
    assert all(tensor.isfinite().all() for results in first for tensor in results.values())
    for step in range(100 if on_gpu(gpu) else 1):
        found = problems[step % 2].run(gpu.backend)
        assert all(torch.equal(found[name], tensor) for name, tensor in first[step % 2].items()), step


@both_weightings
@pytest.mark.parametrize("layout", ["packed", "indexed"])
def test_no_race_in_a_long_document(gpu, architecture, layout):
    """Many programs share it, and with an index they share the sums of one row too."""
    problem = make_problem(gpu, architecture, length=100_000 if on_gpu(gpu) else 70, layout=layout, extras=EXTRAS)
    problem.mask[0] = True
    if layout == "indexed":
        problem.index[0, 9:] = 1
    first = problem.run(gpu.backend)
    for _ in range(20 if on_gpu(gpu) else 1):
        assert_identical(problem.run(gpu.backend), first)


@pytest.mark.parametrize("architecture", workload.BRIEF_ARCHITECTURES)
def test_the_sanitizers_workload(gpu, calls, architecture):
    """By this test gpu_kernels.py learns of its kernels, which would take long to compile under a sanitizer."""
    cases = workload.CASES[: 1 if gpu.simulated else workload.BRIEF]
    workload.run(gpu, cases, [architecture])
    assert calls["backward"] >= 2 * len(cases) and calls["topic_vectors_backward"]


CHILD = """
import sys, pytest, torch, targets, problems
target = next(target for target in targets.GPU_CODE if target.name == sys.argv[1])
targets.activate(target, pytest.MonkeyPatch())
name, at, value = sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
layer, _ = problems.make_layer(target, {"gate": "topic"})
hidden, layout = problems.make_packed(target, indexed=True)
if name == "mask":
    hidden, layout = hidden[None], {"mask": hidden.new_ones(1, len(hidden))}
layer(hidden, **layout).cpu()
print("the good input passed", flush=True)
layout[name].view(-1)[at] = value
layer(hidden, **layout).cpu()
"""
# What the assert must say, and the element that is spoilt. Those far outside would be illegal addresses.
BAD_INPUTS = {
    "additive mask": ("mask", 2, "-inf"),
    "must start at 0": ("offsets", 0, 1),
    "must never fall": ("offsets", 1, -(2**40)),
    "must end at the number of tokens": ("offsets", 3, 2**40),
    "index must lie in": ("index", 10, 2**40),
}


@pytest.mark.launches_nothing
@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_ends_in_an_assert(gpu, message):
    """In a child, since the assert ends its process's CUDA context."""
    if not on_gpu(gpu) and (not gpu.simulated or message not in ("additive mask", "index must lie in")):
        pytest.skip("needs a GPU")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", CHILD, gpu.name, *map(str, BAD_INPUTS[message])]
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    said = child.stdout + child.stderr
    assert child.returncode and "the good input passed" in said and message in said, said
    assert "illegal memory access" not in said, said
