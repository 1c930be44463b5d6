"""Compiles the Triton kernels for a GPU that need not be there, from the launcher's own arguments.

Triton's driver is replaced by one that only names a target, and each launch becomes a warm-up: the same binding,
specialisation and options as on a GPU, and so the same entry in Triton's cache. It needs a process without
TRITON_INTERPRET. As a script it reads a line of JSON for each `Case`:

    python tests/tools/triton_compile.py describe    answers each with a line: facts of each launch, or the error
    python tests/tools/triton_compile.py count       prints how many kernels they need together, and compiles none
    python tests/tools/triton_compile.py warm JOBS   compiles those into Triton's cache, each once, in JOBS processes
"""

import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from operator import truediv
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tae_fast.backends import triton as backend
from tae_fast.backends import triton_runtime as runtime
from tae_fast.backends.interface import Needs, Upstream
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.kernels.plan import TILES
from tae_fast.tokens import Tokens


@dataclass(frozen=True)
class Case:
    """One call and its backward. The sizes default to the paper's."""

    target: str = "sm_90"
    dtype: str = "float32"  # or "tf32": float32 where torch allows TF32
    per_topic: bool = False
    feature_gate: bool = False
    layout: str = "padded"  # or "packed" or "indexed"
    masked: bool = True  # for padded input
    positions: str = "int64"  # of the offsets and the index
    biased: bool = False
    needs: tuple[bool, ...] = (True,) * 6  # a bias always has its gradient
    upstream: tuple[str, ...] = ()  # what gets a gradient beside the output: "attention", "summary", "topic_vectors"
    batch: int = 40
    length: int = 500
    width: int = 300
    topics: int = 30
    attention_dim: int = 256
    gate_dim: int | None = None
    tiles: dict[str, int] = field(default_factory=dict)  # changes to `plan.Tiles`
    only: str | None = None  # the name of the one kernel that `describe` is to compile

    def inputs(self):
        """On the meta device, where every address is 0 and so aligned, as a GPU's allocations are."""
        dtype = torch.float32 if self.dtype == "tf32" else getattr(torch, self.dtype)
        total, positions = self.batch * self.length, getattr(torch, self.positions)
        values = torch.empty(
            total // 5 + 1 if self.layout == "indexed" else total, self.width, dtype=dtype, device="meta"
        )
        if self.layout == "padded":
            real = values.new_empty(total, dtype=torch.bool) if self.masked else None
            tokens = Tokens(values, None, real, None, self.batch, self.length)
        else:
            index = values.new_empty(total, dtype=positions) if self.layout == "indexed" else None
            tokens = Tokens(values, values.new_empty(self.batch + 1, dtype=positions), None, index, self.batch, None)
        rows = (self.topics, self.attention_dim) if self.per_topic else (self.attention_dim,)
        gated, gate_dim = (self.width, self.topics) if self.feature_gate else (self.topics, max(1, self.topics // 2))
        gate_dim = self.gate_dim or gate_dim
        shapes = (self.topics, self.attention_dim), (*rows, self.width), rows, (gate_dim, gated), (gated, gate_dim)
        bias = values.new_empty(total, dtype=accumulation_dtype(dtype)) if self.biased else None
        return Inputs(values, *map(values.new_empty, shapes), bias, tokens=tokens, feature_gate=self.feature_gate)


class Launch(NamedTuple):
    """One call of `runtime.launch`."""

    arguments: dict  # the kernel's own
    kernel: Any
    programs: int
    plan: Any
    warps: int
    stages: int
    max_registers: int | None

    @classmethod
    def of(cls, kernel, programs, plan, /, *, warps, stages=1, max_registers=None, **arguments):
        """Takes what `runtime.launch` takes."""
        return cls(arguments, kernel, programs, plan, warps, stages, max_registers)

    @property
    def options(self):
        return self.plan, self.warps, self.stages, self.max_registers


class AbsentGPU:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return GPUTarget("cuda", int(self.name[3:]), 32) if self.name[:3] == "sm_" else GPUTarget("hip", self.name, 64)

    def get_current_device(self):
        return self.name  # Triton keeps a cache of kernels for each device

    def get_current_stream(self, device):
        return 0


@contextmanager
def pretend(case):
    driver, run = AbsentGPU(case.target), JITFunction.run
    hardware = runtime.hardware_of(driver.get_current_target())
    triton.runtime.driver.set_active(driver)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.dtype == "tf32" else "ieee"
    compiled = []

    def warm_up(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(JITFunction, "run", warm_up),
        mock.patch.dict(TILES, {hardware: TILES[hardware]._replace(**case.tiles)}),
        mock.patch.object(runtime, "CACHES_LAUNCHES", False),
        mock.patch.object(runtime, "hardware", lambda device: hardware),
        mock.patch.object(runtime, "device_guard", lambda device: nullcontext()),
    ):
        yield compiled


def launches_of(case):
    """Each `Launch` of the forward, and each of the backward."""
    inputs, launches = case.inputs(), []
    with (
        pretend(case),
        mock.patch.object(runtime, "launch", lambda *first, **rest: launches.append(Launch.of(*first, **rest))),
    ):
        output, saved = backend.forward(inputs, any(case.needs))
        vectors = backend.topic_vectors(inputs.tokens, saved.attention) if "topic_vectors" in case.upstream else None
        forward = len(launches)
        if any(case.needs):
            if vectors is not None:
                backend.topic_vectors_backward(inputs.tokens, saved.attention, vectors, case.needs[0])
            attention = saved.attention if {"attention", "topic_vectors"} & set(case.upstream) else None
            upstream = Upstream(output, attention, saved.summary if "summary" in case.upstream else None)
            backend.backward(inputs, saved, upstream, Needs(*case.needs, case.biased))
    assert all(0 < launch.programs < 2**31 for launch in launches)
    return launches[:forward], launches[forward:]


def compile_launch(case, launch):
    options = {"warps": launch.warps, "stages": launch.stages, "max_registers": launch.max_registers}
    with pretend(case) as compiled:
        runtime.launch(launch.kernel, launch.programs, launch.plan, **options, **launch.arguments)
    return compiled[0]


def distinct_launches(cases):
    """A case and a launch for each kernel that these cases need."""
    found = {}
    for case in cases:
        forward, backward = launches_of(case)
        for launch in forward + backward:
            values = launch.arguments.values()
            kinds = [value < 2**31 if isinstance(value, int) else getattr(value, "dtype", None) for value in values]
            found[(case.target, launch.kernel.fn, *kinds, *launch.options)] = case, launch
    return list(found.values())


@cache
def dump(kernel, option):
    """What cuobjdump, which Triton ships, says of a kernel for an NVIDIA GPU."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


@cache
def innermost_loops(kernel):
    """The instructions, by opcode, between each backward branch and its target, unless another lies between them.

    ptxas puts rare paths behind the last EXIT. Their branches back into the main code are no loops.
    """
    sass = dump(kernel, "--dump-sass")
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(.*?);", sass)]
    branches = [(int(found[1], 16), at) for at, text in lines if (found := re.match(r"BRA.*0x([0-9a-f]+)", text))]
    end = max(at for at, text in lines if text.startswith("EXIT"))
    loops = [(start, stop) for start, stop in branches if start < stop < end]
    return [
        Counter(text.split()[0] for at, text in lines if start <= at <= stop)
        for start, stop in loops
        if not any(start <= other[0] and other[1] < stop for other in loops)
    ]


@cache
def describe(kernel):
    """`stack` is each thread's local memory in bytes, which is where registers spill to. `spills_in_a_loop` is the
    largest share of an innermost loop's instructions that go there."""
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    facts = {
        "name": kernel.name,
        "hash": kernel.hash,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)[\w.]*", assembly))),
        "asserts": "__assertfail" in assembly,
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.[\w.]+", assembly))),
    }
    if "ptx" in kernel.asm:
        usage = dict(re.findall(r"(\w+):(\d+)", dump(kernel, "--dump-resource-usage")))
        facts |= {"registers": int(usage["REG"]), "stack": int(usage["STACK"])}
        loops = innermost_loops(kernel) if facts["stack"] else []
        spills = [sum(loop[opcode] for opcode in loop if opcode.startswith(("LDL", "STL"))) for loop in loops]
        facts["spills_in_a_loop"] = max(map(truediv, spills, map(Counter.total, loops)), default=0)
    return facts


def tanh_costs(kernel, plan):
    """Instructions for each term, and the special-function ones among them, in the two loops of a shared scoring.

    The loops are recognised by their special-function instructions. ptxas may unroll, and then a loop is not found.
    """
    is_backward = kernel.name == "shared_backward_kernel"
    keys = plan.backward_step // 2 * plan.backward_columns if is_backward else plan.tile_tokens * plan.column_pairs
    # A thread has this many terms in a step of the plain loop, and twice as many in one of the factored loop.
    terms = plan.group_topics * keys // (32 * kernel.metadata.num_warps)
    costs = {}
    for loop in innermost_loops(kernel):
        special = sum(number for opcode, number in loop.items() if opcode.startswith("MUFU"))
        if terms in (loop["MUFU.TANH"], loop["MUFU.EX2"]):
            costs["plain"] = loop.total() / terms, special / terms
        elif loop["MUFU.RCP"] == (2 * terms if is_backward else terms):  # The forward divides once for two terms.
            costs["factored"] = loop.total() / (2 * terms), special / (2 * terms)
    return costs


def describe_launch(case, launch):
    kernel = compile_launch(case, launch)
    scoring = "row_scores_kernel" if case.layout == "indexed" else "forward_kernel"
    if "ptx" in kernel.asm and not case.per_topic and kernel.name in (scoring, "shared_backward_kernel"):
        return describe(kernel) | {"tanh": tanh_costs(kernel, launch.plan)}
    return describe(kernel)


def answer_each(lines):
    answers, sys.stdout = sys.stdout, sys.stderr  # Triton prints what ptxas rejects
    for line in lines:
        try:
            case = Case(**json.loads(line))
            forward, backward = launches_of(case)
            launches = [launch for launch in forward + backward if case.only in (None, launch.kernel.__name__)]
            answer = [describe_launch(case, launch) for launch in launches]
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), file=answers, flush=True)


def _compile_one(place):
    compile_launch(*needed[place])


if __name__ == "__main__":
    command, *jobs = sys.argv[1:]
    if command == "describe":
        answer_each(sys.stdin)
    else:
        needed = distinct_launches(Case(**json.loads(line)) for line in sys.stdin)
        if command == "warm":
            with multiprocessing.get_context("fork").Pool(int(*jobs)) as workers:  # so that they inherit `needed`
                workers.map(_compile_one, range(len(needed)), chunksize=1)
        print(len(needed), "kernels:", json.dumps(Counter(launch.kernel.__name__ for _, launch in needed)))
