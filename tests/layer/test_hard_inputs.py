"""Inputs that break kernels: empty, junk-filled, strided, oddly sized and saturated."""

from dataclasses import replace

import pytest
import torch

from problems import (
    EXTRAS,
    assert_accurate,
    assert_identical,
    both_weightings,
    every_architecture,
    every_dtype,
    every_layout,
    make_problem,
)


@every_architecture
def test_a_document_of_padding_gives_zeros(kernels, architecture):
    problem = make_problem(kernels, architecture, batch=3)
    problem.mask[1] = False
    found = assert_accurate(problem, kernels)
    assert not found["output"][1].any() and not found["hidden"][1].any()


@every_architecture
def test_a_batch_of_padding_gives_zeros(kernels, architecture):
    problem = make_problem(kernels, architecture)
    problem.mask[:] = False
    assert not any(tensor.any() for tensor in problem.run(kernels.backend).values())


@pytest.mark.launches_nothing
@both_weightings
@pytest.mark.parametrize("batch, length", [(0, 5), (2, 0)])
def test_no_tokens_give_zeros(target, architecture, batch, length):
    problem = make_problem(target, architecture, batch=batch, length=length)
    found = problem.run(target.backend)
    assert found["output"].shape == (batch, 12)
    assert all(found[name].shape == tensor.shape for name, tensor in problem.tensors.items())
    assert not any(tensor.any() for tensor in found.values())


@every_architecture
@pytest.mark.parametrize("mask", ["right", "left", "holes"])
def test_junk_in_padding_has_no_effect(kernels, architecture, mask):
    problem = make_problem(kernels, architecture, length=21, mask=mask)
    clean = assert_accurate(problem, kernels)
    problem.tensors["hidden"][~problem.mask] = torch.tensor([torch.nan, torch.inf, -torch.inf] * 4).to(kernels.device)
    assert_identical(problem.run(kernels.backend), clean)
    assert not clean["hidden"][~problem.mask].any()


@every_architecture
def test_a_nan_stays_in_its_document(kernels, architecture):
    problem = make_problem(kernels, architecture, batch=3)
    problem.mask[1, -1] = False
    clean = problem.run(kernels.backend)
    problem.tensors["hidden"][1, 0, 3] = torch.nan
    found = problem.run(kernels.backend)
    assert found["output"][1].isnan().all()
    for name in "output", "hidden":
        torch.testing.assert_close(found[name][::2], clean[name][::2])
    assert not found["hidden"][~problem.mask].any()


@both_weightings
@pytest.mark.parametrize("name", ["topics", "key_weight", "score_weight", "gate_down", "gate_up"])
def test_a_nan_in_a_weight_reaches_the_output(kernels, architecture, name):
    problem = make_problem(kernels, architecture)
    problem.tensors[name].view(-1)[1] = torch.nan
    found, plain = (problem.run(backend, wanted=())["output"] for backend in (kernels.backend, "reference"))
    assert plain.isnan().any() and torch.equal(found.isnan(), plain.isnan())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64], ids=str)
def test_mask_forms_agree(target, dtype):
    problem = make_problem(target, {"gate": "topic"}, mask="holes")
    weighted = problem.mask.to(dtype) * (1.25 if dtype.is_floating_point else 3)
    strided = weighted.T.contiguous().T
    assert_identical(replace(problem, mask=strided).run(target.backend), problem.run(target.backend))


@pytest.mark.launches_nothing
@pytest.mark.parametrize("value", [-torch.inf, -1, torch.nan, 0.1])
def test_an_additive_mask_or_a_fraction_is_refused(target, value):
    if target.device == "cuda":
        pytest.skip("a device-side assert ends the process's CUDA context; test_gpu.py tries it in a child")
    problem = make_problem(target, {"gate": "topic"})
    problem.mask = torch.zeros(2, 9, dtype=torch.int64 if value == -1 else torch.float32)
    problem.mask[1, 8] = value
    with pytest.raises(Exception, match="additive mask"):
        problem.run(target.backend)


def _offset_by_one(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


@both_weightings
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["permuted", "offset", "from sum", "from cat"])
def test_strides(kernels, architecture, dtype, layout):
    problem = make_problem(kernels, architecture, width=16, attention_dim=16, dtype=dtype)
    if layout == "permuted":
        problem.tensors = {name: t.mT.contiguous().mT if t.dim() > 1 else t for name, t in problem.tensors.items()}
    elif layout == "offset":
        problem.tensors = {name: _offset_by_one(tensor) for name, tensor in problem.tensors.items()}
        problem.mask, problem.grad_output = _offset_by_one(problem.mask), _offset_by_one(problem.grad_output)
    elif layout == "from sum":
        problem.grad_output = problem.grad_output.new_ones(()).expand(2, 16)
    else:
        problem.grad_output = problem.grad_output.repeat(1, 3)[:, 16:32]
    assert_accurate(problem, kernels)


ODD_SIZES = {
    "width": [1, 7, 300, 769, 4096],
    "length": [1, 17, 513, 100_000],
    "topics": [1, 33, 128],
    "attention_dim": [1, 100, 1024],
}


@both_weightings
@pytest.mark.parametrize("name, size", [(name, size) for name, sizes in ODD_SIZES.items() for size in sizes])
def test_odd_sizes(kernels, architecture, name, size):
    if kernels.simulated and size == 100_000:
        pytest.skip("too slow in simulation")
    assert_accurate(make_problem(kernels, architecture, mask="holes", **{name: size}), kernels, cancelling=size == 1)


@both_weightings
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [4, 9, 20, 40, 100, 1e4])
def test_saturation(kernels, architecture, dtype, size):
    """Queries of +-size meet keys that cancel them and keys that double them. Both are exact, so only tanh errs."""
    problem = make_problem(kernels, architecture, length=12, width=10, topics=5, dtype=dtype, mask="none")
    tensors = problem.tensors

    def near_size(*shape):
        return size * (2 * torch.randint(2, shape) - 1) + torch.randint(-16, 16, shape) / 8

    tensors["hidden"].copy_(near_size(2, 12, 10))
    tensors["key_weight"].copy_(torch.eye(10))
    tensors["topics"].copy_(torch.eye(5))
    tensors["query_weight"].copy_(near_size(10, 5))
    tensors["gate_down"] /= size
    if "query_bias" in tensors:
        tensors["query_bias"].zero_()
    assert all(tensor.isfinite().all() for tensor in assert_accurate(problem, kernels).values())


@both_weightings
@every_dtype
def test_huge_keys_beside_small_queries(kernels, architecture, dtype):
    problem = make_problem(kernels, architecture, dtype=dtype)
    problem.tensors["key_weight"] *= 3000
    assert all(tensor.isfinite().all() for tensor in assert_accurate(problem, kernels, cancelling=True).values())


@both_weightings
def test_fp16_sums_do_not_overflow(target, architecture):
    problem = make_problem(target, architecture, batch=1, length=4096, dtype=torch.float16, mask="none")
    problem.tensors["hidden"].fill_(100)
    problem.tensors["gate_down"] /= 100
    assert all(tensor.isfinite().all() for tensor in assert_accurate(problem, target, cancelling=True).values())


@every_architecture
@pytest.mark.parametrize(
    "wanted",
    [(), ("hidden",), ("topics",), ("key_weight",), ("score_weight",), ("gate_down",), ("topics", "gate_up")],
    ids=lambda wanted: "+".join(wanted) or "nothing",
)
def test_frozen_parts(kernels, architecture, wanted):
    assert_accurate(make_problem(kernels, architecture), kernels, wanted)


@both_weightings
@every_layout
def test_a_step_repeats_bit_for_bit(target, architecture, layout):
    sizes, repeats = ({}, 2) if target.simulated else ({"batch": 7, "length": 300, "attention_dim": 64}, 20)
    problem = make_problem(target, architecture, layout=layout, extras=() if target.simulated else EXTRAS, **sizes)
    first = problem.run(target.backend)
    for _ in range(repeats):
        assert_identical(problem.run(target.backend), first)
