"""The benchmarks' options, their order, and what a run prints."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest
import torch

import real_text
import timing
from workloads import make_workload

ONLY_IN_FULL = "test_scaling.py", "test_shortcuts.py", "test_topic_vectors.py"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every benchmark, and Table 6 at every shape")
    parser.addoption("--quick", action="store_true", help="tiny sizes: a rehearsal, whose times mean nothing")
    parser.addoption("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    parser.addoption("--tf32", action="store_true", help="allow TF32 products throughout, by torch's own switch")
    parser.addoption("--batch", type=int, default=40, help="the number of documents in the encoder's benchmarks")
    parser.addoption("--corpus", type=Path, default=real_text.DEFAULT_CORPUS, help="a folder with train_raw_texts.txt")


def pytest_ignore_collect(collection_path, config):
    """Keeps the bare command within ten minutes. A file that the command line names is collected all the same."""
    return True if collection_path.name in ONLY_IN_FULL and not config.getoption("--full") else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_table6.py")


def pytest_configure(config):
    config.option.verbose = config.option.verbose or 1  # pytest then names each benchmark as it starts.
    config.option.benchmark_quiet = True
    if config.getoption("--tf32"):
        torch.set_float32_matmul_precision("high")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Prints each result as soon as it is there."""
    result = yield
    if item.name in timing.RESULTS:
        item.config.pluginmanager.get_plugin("terminalreporter").write_line(timing.describe(timing.RESULTS[item.name]))
    return result


@pytest.fixture
def texts(pytestconfig):
    """The file of real documents."""
    corpus = pytestconfig.getoption("--corpus")
    return real_text.texts_file(corpus) or pytest.skip("needs real text: name a corpus folder with --corpus")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["torch"] = torch.__version__
    machine_info["threads"] = torch.get_num_threads()
    machine_info["simd"] = torch.backends.cpu.get_cpu_capability()
    machine_info |= {name: config.getoption(f"--{name}") for name in ("dtype", "tf32", "batch", "quick")}
    machine_info["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    try:
        machine_info["triton"] = version("triton")
    except PackageNotFoundError:
        machine_info["triton"] = None


@pytest.fixture
def workload(pytestconfig, device):
    """`make_workload` with the command line's dtype. The batch is `batch`, or else `documents` times `--batch`."""

    def make(mode, documents=1.0, batch=None, length=500, dtype=None, **options):
        batch = batch or max(1, round(documents * pytestconfig.getoption("--batch")))
        if pytestconfig.getoption("--quick"):
            batch, length = min(batch, 2), min(length, 16)
        dtype = dtype or getattr(torch, pytestconfig.getoption("--dtype"))
        return make_workload(device, dtype, mode == "step", batch, length, **options)

    return make


@pytest.fixture
def race(benchmark, pytestconfig, device):
    """`timing.compare`. `rounds` is the number for a CPU, and a GPU takes at least 30."""

    def run(contenders, rounds, memory=False):
        rounds = 1 if pytestconfig.getoption("--quick") else max(rounds, 30) if device.type == "cuda" else rounds
        return timing.compare(benchmark, contenders, device, rounds, memory)

    return run
