"""The layer and the drop-in beside plain PyTorch, at the paper's sizes."""

import ctypes
import platform

import pytest
import torch

import peers
import timing
from tae_fast import released
from workloads import AUTHORS

both_modes = pytest.mark.parametrize("mode", ["forward", "step"])
# These are the numbers of glibc's options in malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


def _compiled_peers():
    forms = {"torch.compile": peers.reduction, "torch.compile, sigmoid": peers.sigmoid_reduction}
    return {name: peers.compiled(form) for name, form in forms.items()}


def _under_tf32(work, calls):
    """On a CPU in float32, these calls again with TF32 allowed."""
    if not (work.hidden.is_cpu and work.hidden.dtype == torch.float32):
        return {}
    return {f"{name}, TF32": timing.with_tf32(call) for name, call in calls.items()}


def _ours(work):
    return work.fused() | _under_tf32(work, work.fused()) | work.with_torchs_product()


@both_modes
def test_shared(race, workload, mode):
    work = workload(mode)
    forms = {"broadcast": peers.broadcast, "loop": peers.loop} | _compiled_peers()
    race(_ours(work) | work.agreeing(forms) | {"nn.Linear": work.call(peers.projection)}, rounds=5, memory=True)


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
    # glibc cannot go back to tuning itself, so it gets the values at which its tuning ends.
    for option, value in {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}.items():
        libc.mallopt(option, value)
    libc.malloc_trim(0)


@both_modes
def test_without_page_faults(race, workload, no_page_faults, mode):
    """The eager peers stay far behind the compiled ones, and are left out so that there is time for more rounds."""
    work = workload(mode)
    race(_ours(work) | work.agreeing(_compiled_peers()), rounds=11)


@both_modes
def test_per_topic(race, workload, device, pytestconfig, mode):
    """The authors' architecture, as a plain layer and as the drop-in for their code."""
    work = workload(mode, documents=0.2 if device.type == "cpu" else 1, **AUTHORS)
    layer, backend = work.layer, next(iter(work.fused()))
    sizes = layer.num_topics, layer.topic_dim, layer.hidden_size
    drop_in = released.TAE(*sizes, backend=backend, device=device, dtype=work.hidden.dtype)
    drop_in.load_state_dict(layer.state_dict())
    forms = {"loop": peers.loop, "torch.compile": peers.compiled(peers.reduction)}
    if pytestconfig.getoption("--full"):  # Thirty unrolled topics take long to compile.
        forms["compiled loop"] = peers.compiled(peers.loop)
    calls = {"released.TAE": work.call(released.TAE.__call__, drop_in)} | work.fused() | work.agreeing(forms)
    race(calls | _under_tf32(work, calls) | work.with_torchs_product(), rounds=7, memory=True)


@both_modes
def test_padding(race, workload, mode):
    race({"all real": workload(mode).ours(), "a quarter real": workload(mode, real=0.25).ours()}, rounds=21)


@pytest.mark.parametrize("weights, batch", [("shared", 400), ("per_topic", 200)])
def test_memory(benchmark, workload, device, pytestconfig, weights, batch):
    documents = batch / pytestconfig.getoption("--batch")
    work = workload("step", documents, **(AUTHORS if weights == "per_topic" else {}))
    benchmark.extra_info["input_bytes"] = work.hidden.nbytes
    timing.measure_memory(benchmark, work.fused(), device)
