"""What TF32 and the half types save and cost, beside torch's own products in float32 and in bfloat16."""

from functools import partial

import pytest
import torch

import peers
import timing
from workloads import AUTHORS

CASES = {"shared": {}, "shared, D=768": {"width": 768}, "per-topic, B=8": {"batch": 8, **AUTHORS}}


def _checked_result(work):
    """The output of a forward, or from a training step the key weight's gradient, which passes two products."""
    output = work.layer(work.hidden)
    if not work.training:
        return output.detach().double()
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return torch.autograd.grad(output, work.layer.key_weight, grad_output)[0].double()


@pytest.mark.parametrize("mode", ["forward", "step"])
@pytest.mark.parametrize("case", CASES)
def test_precisions(race, benchmark, workload, case, mode):
    source = workload(mode, dtype=torch.float32, **CASES[case])
    works = {"float32": source, "TF32": source, "bfloat16": source.to(torch.bfloat16)}
    works["float16"] = source.to(torch.float16)
    exact, calls, errors = _checked_result(source.to(torch.float64)), {}, {}
    for name, work in works.items():
        calls[name] = timing.with_tf32(work.ours(), allowed=name == "TF32")
        found = timing.with_tf32(partial(_checked_result, work), allowed=name == "TF32")()
        errors[name] = ((found - exact).norm() / exact.norm()).item()
    benchmark.extra_info["error"] = errors
    calls["nn.Linear, float32"] = timing.with_tf32(source.call(peers.projection), allowed=False)
    if source.hidden.is_cuda or torch.cpu._is_avx512_bf16_supported():  # Without units for it, it would take minutes.
        calls["nn.Linear, bfloat16"] = works["bfloat16"].call(peers.projection)
    race(calls, rounds=9 if source.layer.per_topic else 15)
