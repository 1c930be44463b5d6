"""The encoder beside plain PyTorch and beside its own key projection, at the paper's sizes."""

import ctypes
import platform

import pytest

import peers
import timing
from workloads import AUTHORS

both_modes = pytest.mark.parametrize("mode", ["forward", "step"])
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def _compiled_peers():
    forms = {"torch.compile": peers.reduction, "torch.compile, sigmoid": peers.sigmoid_reduction}
    return {name: peers.compiled(form) for name, form in forms.items()}


def _shared(work):
    forms = {"broadcast": peers.broadcast, "loop": peers.loop} | _compiled_peers()
    return work.fused() | work.with_torchs_product() | work.agreeing(forms)


@both_modes
def test_shared(race, workload, mode):
    work = workload(mode)
    race(_shared(work) | work.floors(), rounds=7 if mode == "forward" else 5, memory=True)


@both_modes
def test_graph_replay(race, workload, device, mode):
    if device.type != "cuda":
        pytest.skip("CUDA graphs need a GPU")
    work = workload(mode)
    race(work.fused() | work.replayed(), rounds=30)


@pytest.fixture
def no_page_faults(device):
    """Much of a peer's time goes on faulting in its large tensors. Here glibc keeps whatever memory is freed."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        pytest.skip("tunes glibc's allocator, which serves CPU tensors on Linux")
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(M_MMAP_MAX, 0), libc.mallopt(M_TRIM_THRESHOLD, -1)
    yield
    # To where glibc's own tuning ends once it has seen large blocks.
    for option, value in {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}.items():
        libc.mallopt(option, value)
    libc.malloc_trim(0)


@both_modes
def test_without_page_faults(race, workload, no_page_faults, mode):
    race(_shared(workload(mode)), rounds=5 if mode == "forward" else 3)


@pytest.mark.parametrize("case", ["step", "step without page faults", "forward"])
def test_lead(race, workload, request, device, case):
    """The headline. The slow peers are left out, so that there is time for more rounds."""
    if device.type != "cpu":
        pytest.skip("compares the CPU backend's products")
    if "page faults" in case:
        request.getfixturevalue("no_page_faults")
    work = workload(case.split()[0])
    race(work.fused() | work.with_torchs_product() | work.agreeing(_compiled_peers()), rounds=13)


@both_modes
def test_per_topic(race, workload, device, pytestconfig, mode):
    work = workload(mode, documents=0.4 if device.type == "cpu" else 1, **AUTHORS)
    forms = {"loop": peers.loop, "torch.compile": peers.compiled(peers.reduction)}
    if pytestconfig.getoption("--full"):  # thirty unrolled topics take long to compile
        forms["compiled loop"] = peers.compiled(peers.loop)
    contenders = work.fused() | work.with_torchs_product() | work.agreeing(forms)
    race(contenders, rounds=7 if mode == "forward" else 3, memory=True)


@both_modes
def test_per_topic_products(race, workload, device, mode):
    work = workload(mode, documents=0.4 if device.type == "cpu" else 1, **AUTHORS)
    race({"bare products": work.floors()["bare products"]} | work.fused(), rounds=11)


@both_modes
@pytest.mark.parametrize("width", [128, 300, 512])
def test_floor(race, workload, width, mode):
    work = workload(mode, width=width)
    race(work.floors() | work.fused() | work.with_torchs_product(), rounds=41 if mode == "forward" else 21)


@both_modes
def test_padding(race, workload, mode):
    race({"all real": workload(mode).ours(), "a quarter real": workload(mode, real=0.25).ours()}, rounds=21)


def test_per_topic_padding(race, workload, device):
    work = workload("step", documents=0.4 if device.type == "cpu" else 1, real=0.25, **AUTHORS)
    race(work.fused() | work.with_torchs_product() | work.agreeing({"loop": peers.loop}), rounds=3)


@pytest.mark.parametrize("weights, batch", [("shared", 400), ("per_topic", 200)])
def test_memory(benchmark, workload, device, pytestconfig, weights, batch):
    documents = batch / pytestconfig.getoption("--batch")
    work = workload("step", documents, **(AUTHORS if weights == "per_topic" else {}))
    benchmark.extra_info["input_bytes"] = work.hidden.nbytes
    timing.weigh(benchmark, work.fused(), device)


def test_small_call(race, workload):
    """One document of 32 tokens, where Python's overhead is most of the time."""
    work = workload("forward", batch=1, length=32)
    race(work.fused() | work.agreeing({"broadcast": peers.broadcast}), rounds=2001)
