"""The CPU backend's routes for the key projection, on each instruction set that has integer products."""

import pytest
import torch

import timing
from tae_fast.backends import cpu, cpu_products
from tae_fast.backends.cpu_products import Route
from workloads import AUTHORS

CASES = {"shared": {}, "per-topic, B=8": {"batch": 8, **AUTHORS}}
both_modes = pytest.mark.parametrize("mode", ["forward", "step"])


@pytest.fixture(params=["avx2", "avx512"])
def instruction_set(request, monkeypatch, device):
    """Holds our own kernels to this instruction set. torch's products still take the best that they know."""
    if device.type != "cpu" or request.param not in cpu.instruction_sets():
        pytest.skip(f"needs a CPU that runs {request.param}")
    if not cpu_products.processor(request.param).integers_are_faster:
        pytest.skip(f"this processor takes no integer products with {request.param}")
    monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)


def _by_route(route, call):
    """The same call with this route, whichever the backend would choose."""

    def forced():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu_products, "choose_route", lambda *arguments: route)
            call()

    return forced


@both_modes
@pytest.mark.parametrize("case", CASES)
def test_routes(race, workload, instruction_set, case, mode):
    work = workload(mode, dtype=torch.float32, **CASES[case])
    calls = {
        "float32 tiles": _by_route(Route.FLOAT_TILES, work.ours()),
        "integer tiles": _by_route(Route.INTEGER_TILES, work.ours()),
        "torch's product": _by_route(Route.TORCH, work.ours()),
        "float32 tiles, products alone": timing.with_tf32(work.floors, allowed=False)()["bare products"],
        "integer tiles, products alone": timing.with_tf32(work.floors)()["bare products"],
    }
    race(calls, rounds=3 if work.layer.per_topic else 7)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("instruction_set", ["avx512"], indirect=True)
def test_bfloat16_routes(race, workload, instruction_set, case):
    """A step in integers beside one with torch's product on the processor's own units for bfloat16."""
    if not cpu_products.processor("avx512").multiplies_bfloat16:
        pytest.skip("this processor has no units for bfloat16")
    step = workload("step", dtype=torch.bfloat16, **CASES[case]).ours()
    routes = {"integer tiles": Route.INTEGER_TILES, "torch's product": Route.TORCH}
    race({name: _by_route(route, step) for name, route in routes.items()}, rounds=7)
