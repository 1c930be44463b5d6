"""Builds, tests and times both GPU backends, and writes one report. It needs no network and ends within 9 minutes.

    python tests/gpu_report.py [STAGE ...] [--out FOLDER] [--rehearse]

docs/gpu.md explains it. Only the standard library is imported here, so that a broken torch or driver is reported too.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("tools")))

from gpu_jobs import PROGRAMS, ROOT, Job, ask, last_line, run_job
from gpu_tables import DTYPES, render

SECONDS = 530
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
INSIDE_TORCH = [f"tests/layer/test_{name}.py" for name in ("graphs", "transforms", "module", "released")]
PARITY = sorted({f"tests/layer/{path.name}" for path in ROOT.glob("tests/layer/test_*.py")} - set(INSIDE_TORCH))
CUDA, TRITON, VECTORS, CONTEXT, FALLBACK = (
    f"tests/backends/test_{name}.py" for name in ("cuda", "triton", "gpu_vectors", "gpu", "fallback")
)
PARITY += [CUDA, TRITON, VECTORS]
# Each of these compiles its peers for some seconds.
LAYER = [
    "test_shared and step",
    "test_per_topic and step",
    "test_packed or test_indexed and step",
    "test_graph_replay or test_bags or test_entropy_loss",
    "test_head_vectors or test_head_score_bias",
]
FAMILIES = ["vectors", "cnn", "lstm", "transformer"]  # of Table 6
FOREIGN_KERNELS = ["2at6native", "2at4cuda", "at_cuda_detail", "cublas", "cutlass", "gemm", "nvjet"]  # in mangled names
DESCRIBE = """
import importlib.metadata, json, torch
found = {"torch": torch.__version__, "torch's CUDA": torch.version.cuda}
found["Triton"] = next((found.version for found in importlib.metadata.distributions(name="triton")), None)
if torch.cuda.is_available():
    card = torch.cuda.get_device_properties(0)
    found["GPU"] = f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB"
    found["compute capability"] = f"{card.major}.{card.minor}"
print(json.dumps(found))
"""
FIRST_STEP = """
import sys, time, torch, tae_fast
device, batch, length, width = ("cuda", 40, 500, 300) if torch.cuda.is_available() else ("cpu", 1, 2, 4)
hidden = torch.randn(batch, length, width, device=device, dtype=torch.bfloat16, requires_grad=True)
for backend in "reference", "triton":  # the first starts CUDA and cuBLAS
    layer, start = tae_fast.TAE(width, backend=backend).to(hidden), time.perf_counter()
    layer(hidden).sum().backward()
    hidden.grad.sum().item()
print(f"Triton's first step takes {time.perf_counter() - start:.2f} s {sys.argv[1]}")
"""


@dataclass
class Setting:
    out: Path
    rehearse: bool
    machine: dict
    cores: int
    corpus: Path | None = None

    @property
    def capability(self):
        return self.machine.get("compute capability", "9.0")

    @property
    def architecture(self):
        return "sm_" + self.capability.replace(".", "")

    @property
    def targets(self):
        return ["triton-interpreted", "cuda-emulated"] if self.rehearse else ["triton-gpu", "cuda-gpu"]

    def tests(self, name, files, selection, part_of_cores=0, briefly=""):
        """A job that has this part of the cores. A rehearsal takes only the tests that `briefly` selects."""
        workers = min(8, int(self.cores * part_of_cores))  # each holds a CUDA context
        selection = f"({selection}) and ({briefly})" if self.rehearse and briefly else selection
        command = [*PYTEST, *(["-n", str(workers)] if workers > 1 else []), *files, "-k", selection]
        return Job(name, [command], {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"})


def build(setting):
    """For this card alone. A rehearsal leaves the checkout's module as it is."""
    tree = setting.out / "cmake"
    configure = [
        *("cmake", "--fresh", "-S", ROOT, "-B", tree, "-G", "Ninja", "-DTAE_MODULE=_cuda"),
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tree if setting.rehearse else ROOT / 'tae_fast'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={ask(sys.executable, '-m', 'pybind11', '--cmakedir')}",
    ]
    commands = [configure, ["cmake", "--build", tree, "--clean-first", "-j", str(setting.cores)]]
    triton = [
        *(sys.executable, "tests/tools/gpu_kernels.py", *(["--most", "8"] if setting.rehearse else [])),
        *(setting.architecture, str(setting.cores), *PARITY, CONTEXT),
        *("-k", "triton-gpu" + " and test_gradcheck" * setting.rehearse),
    ]
    return [
        Job("CUDA C++", commands, {"TORCH_CUDA_ARCH_LIST": setting.capability}, evidence="Linking"),
        Job("Triton", [triton], evidence="kernels compiled"),
    ]


def parity(setting):
    """A fault ends its process's CUDA context, so the backends share no process."""
    parts = zip(setting.targets, (2 / 3, 1 / 3), strict=True)
    return [setting.tests(target, PARITY, target, part, briefly="mask_forms") for target, part in parts]


def context(setting):
    """The large tests take most of a GPU's memory, so they share one process."""
    both = "cuda-emulated" if setting.rehearse else "(triton-gpu or cuda-gpu)"
    products = "cpu" if setting.rehearse else "products-gpu"
    return [
        setting.tests("large", [CONTEXT], f"{both} and large_batch"),
        setting.tests("streams, graphs, races, asserts", [CONTEXT], f"{both} and not large_batch", 1 / 2),
        setting.tests("inside torch", INSIDE_TORCH, both, 3 / 8, briefly="test_module"),
        setting.tests("products", ["tests/backends/test_gpu_products.py"], products),
        Job("fallback", [[*PYTEST, FALLBACK, *(["-k", "compiler"] if setting.rehearse else [])]]),
    ]


def classifier(setting):
    """Triton compiles for each model and precision, so these tests share the cores."""
    file = "tests/backends/test_gpu_classifier.py"
    if setting.rehearse:
        return [setting.tests("cpu", ["--slow", file], "not triton-gpu and not cuda-gpu")]
    return [setting.tests(target, [file, "tests/classify"], target, 1 / 3) for target in setting.targets]


def sanitizer(setting):
    """Without torch's caching allocator, every tensor is an allocation whose bounds the tool knows.

    By default the tool counts an error code that a library expects and handles as a fault, and on a slow start it
    stops waiting for the first CUDA call. Our launches raise their own errors, and the stage has its own deadline.
    """
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--launch-timeout", "0"]
    missing = not setting.rehearse and not shutil.which("compute-sanitizer", path=PROGRAMS)
    tools = "memcheck", "racecheck", "synccheck"
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TRITON_INTERPRET": str(int(setting.rehearse))}
    skip = "compute-sanitizer is not on the PATH; the CUDA toolkit has it" if missing else ""

    def watched(name, tool, command, evidence):
        watcher = ["compute-sanitizer", "--tool", tool, *options]
        if tool != "memcheck":  # torch's and cuBLAS's own kernels would cost time, and are not ours to judge
            watcher += [word for name in FOREIGN_KERNELS for word in ("--kernel-name-exclude", f"kns={name}")]
        return Job(f"{name} {tool}", [command if setting.rehearse else watcher + command], environment, evidence, skip)

    merges = [*PYTEST, TRITON, VECTORS, "-k", "triton-gpu"]  # their small tiles reach every merge of programs
    jobs = [watched("Triton's own tests", tool, merges, "passed") for tool in tools[:2]]
    products = [*PYTEST, VECTORS, "-k", "cuda-gpu"]
    jobs += [watched("CUDA's topic vectors", tool, products, "passed") for tool in tools[:2]]
    for target, tool, architecture in product(setting.targets, tools, ["shared-topic", "per_topic-feature"]):
        workload = [sys.executable, "-m", "emulated_cuda.workload", target, "--brief", "--architectures", architecture]
        jobs.append(watched(f"{target} {architecture}", tool, workload, "steps done"))
    return jobs[-1:] if setting.rehearse else jobs


def benchmarks(setting, name, files, selection, *options, environment=None):
    options = "--benchmark-only", *options, *(["--quick"] if setting.rehearse else [])
    options += (f"--corpus={setting.corpus.resolve()}",) if setting.corpus else ()
    return Job(name, [[*PYTEST, *options, *files, "-k", selection]], environment or {})


def layer_benchmarks(setting, name, selection, *options, **keywords):
    files = "bench/layer/test_encoder.py", "bench/layer/test_layouts.py", "bench/layer/test_gpu_head.py"
    return benchmarks(setting, name, files, selection, *options, **keywords)


def table6_benchmarks(setting, name, selection, **keywords):
    return benchmarks(setting, name, ["bench/table6/test_table6.py"], f"CiteULike-t and {selection}", **keywords)


def warm_up(setting):
    """The benchmarks, all at once and with their times ignored, so that the timed ones find every kernel compiled."""
    sharing = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    jobs = [
        layer_benchmarks(setting, f"{dtype} {part.split()[0]}", part, "--dtype", dtype, environment=sharing)
        for part, dtype in product(reversed(LAYER), DTYPES)
    ]
    jobs += [table6_benchmarks(setting, f"Table 6 {family}", family, environment=sharing) for family in FAMILIES]
    cases = shlex.join([sys.executable, "bench/layer/triton_tiles.py", "cases", setting.architecture])
    action = ["count"] if setting.rehearse else ["warm", str(max(1, setting.cores // 4))]
    compiler = shlex.join([sys.executable, "tests/tools/triton_compile.py", *action])
    sweep = Job("tiles", [["sh", "-c", f"{cases} | {compiler}"]], evidence=r"[1-9]\d* kernels")
    return [sweep] if setting.rehearse else [sweep, *jobs]


def layer(dtype, setting):
    results = setting.out / f"{dtype}.json"
    results.unlink(missing_ok=True)
    selection = " or ".join(f"({part})" for part in (LAYER[::3] if setting.rehearse else LAYER))
    return [layer_benchmarks(setting, "the layer", selection, "--dtype", dtype, f"--benchmark-json={results}")]


def table6(setting):
    return [table6_benchmarks(setting, "float32", FAMILIES[0] if setting.rehearse else "test_table6")]


def tiles(setting):
    environment = {"TRITON_INTERPRET": str(int(setting.rehearse))}
    return [
        Job("Triton's sizes", [[sys.executable, "bench/layer/triton_tiles.py"]], environment, r"\| topic vectors \|")
    ]


def first_step(setting):
    shutil.rmtree(cache := setting.out / "first-step-cache", ignore_errors=True)
    environment = {"TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": str(int(setting.rehearse))}
    commands = [[sys.executable, "-c", FIRST_STEP, when] for when in ("with an empty cache", "in a second process")]
    return [Job("Triton", commands, environment, "second process")]


@dataclass
class Stage:
    make_jobs: Callable  # they run side by side, so a stage that is timed has only one
    share: int  # of the time that is left when it starts, against the later stages' shares


CHECKS = {
    "build": Stage(build, 160),
    "parity": Stage(parity, 50),
    "context": Stage(context, 70),
    "classifier": Stage(classifier, 40),
    "sanitizer": Stage(sanitizer, 50),
}
TIMINGS = {
    "warm-up": Stage(warm_up, 60),
    **{dtype: Stage(partial(layer, dtype), 35) for dtype in DTYPES},
    "table6": Stage(table6, 80),
    "tiles": Stage(tiles, 25),
    "first-step": Stage(first_step, 20),
}
STAGES = CHECKS | TIMINGS
GROUPS = {"checks": list(CHECKS), "timings": ["build", *TIMINGS]}


def describe_machine():
    answer = last_line(ask(sys.executable, "-c", DESCRIBE, seconds=90))
    return (json.loads(answer) if answer.startswith("{") else {"torch": answer}) | {
        "driver": last_line(ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")),
        "nvcc": last_line(ask("nvcc", "--version")),
        "Python": f"{platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores",
        "commit": ask("git", "describe", "--always", "--dirty"),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ", ".join([*STAGES, *GROUPS])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {names}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-report", help="for report.md and the logs")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all chosen stages together")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="how many processes may run at once")
    parser.add_argument("--corpus", type=Path, help="a folder with train_raw_texts.txt, for timing indexed input")
    parser.add_argument("--rehearse", action="store_true", help="take the simulated backends, on the CPU")
    options = parser.parse_args(arguments)
    chosen = [stage for name in options.stages or STAGES for stage in GROUPS.get(name, [name])]
    if unknown := [stage for stage in chosen if stage not in STAGES]:
        parser.error(f"no stage is called {unknown[0]}; choose from {names}")
    end = time.monotonic() + options.seconds
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    setting = Setting(options.out.resolve(), options.rehearse, describe_machine(), options.cores, options.corpus)
    if "GPU" not in setting.machine and not options.rehearse:
        parser.error(f"torch sees no GPU: {setting.machine}. --rehearse runs the same stages on the CPU.")
    setting.out.mkdir(parents=True, exist_ok=True)

    stages = [stage for stage in STAGES if stage in chosen]
    report, outcomes = setting.out / "report.md", []
    for number, stage in enumerate(stages):
        now, jobs = time.monotonic(), STAGES[stage].make_jobs(setting)
        deadline = now + (end - now) * STAGES[stage].share / sum(STAGES[later].share for later in stages[number:])
        with ThreadPoolExecutor(options.cores) as pool:
            for future in [pool.submit(run_job, stage, job, setting.out, deadline) for job in jobs]:
                outcomes.append(future.result())
                print(f"{outcomes[-1].status:10}{outcomes[-1].name}", flush=True)
        report.write_text(render(setting, stages[: number + 1], outcomes))  # kept if a later stage takes the machine
    print(f"\n{report.read_text()}\nThis is {report}.")
    return int(any(outcome.status in ("failed", "timed out") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
