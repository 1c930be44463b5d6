"""How the encoder's time moves with its sizes, its threads and its values."""

import pytest
import torch

import peers

both_modes = pytest.mark.parametrize("mode", ["forward", "step"])


@pytest.mark.parametrize("name, size", [("documents", 1), ("length", 500), ("topics", 30)], ids=["B", "L", "N"])
def test_growth(race, workload, name, size):
    race({f"{times}x": workload("step", **{name: times * size}).ours() for times in (1, 10)}, rounds=7)


@both_modes
def test_one_long_document(race, workload, device, mode):
    if device.type != "cpu":
        pytest.skip("compares numbers of CPU threads")
    call, threads = workload(mode, batch=1, length=100_000).ours(), torch.get_num_threads()

    def on_one_thread():
        torch.set_num_threads(1)
        call()
        torch.set_num_threads(threads)

    race({"every thread": call, "one thread": on_one_thread}, rounds=15)


@both_modes
def test_large_queries(race, workload, mode):
    """Queries of about +-100 are beyond any shared division, so each term takes a tanh. The two faster peers."""
    work = workload(mode)
    work.layer.topics.detach().mul_(30)
    forms = {"loop": peers.loop, "torch.compile, sigmoid": peers.compiled(peers.sigmoid_reduction)}
    race(work.fused() | work.agreeing(forms), rounds=3)


@both_modes
def test_subnormals(race, workload, mode):
    """`key_weight` keeps its size: it goes into torch's product, which is slow on subnormals whoever calls it."""
    usual, tiny, gaps = workload(mode), workload(mode), workload(mode)
    with torch.no_grad():
        for weight in tiny.layer.score_weight, tiny.layer.gate_down, tiny.layer.gate_up:
            weight.mul_(1e-39)
        gaps.layer.score_weight.mul_(100)
    race({"usual": usual.ours(), "weights near 1e-40": tiny.ours(), "score gaps near 100": gaps.ours()}, rounds=7)
