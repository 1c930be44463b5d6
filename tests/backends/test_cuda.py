"""What is particular to the CUDA backend: how it divides the work, checks a layout, and says that it cannot run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import targets
from accuracy import misses
from problems import (
    EXTRAS,
    assert_accurate,
    both_weightings,
    every_architecture,
    every_dtype,
    every_layout,
    make_problem,
)
from tae_fast import BackendUnavailable, reference, tokens
from tae_fast.backends import cuda
from tae_fast.backends import fallback as plain_backend
from tae_fast.backends.interface import Needs, Upstream
from tae_fast.inputs import Inputs

SHARED = {"gate": "topic"}


@pytest.fixture(params=[target for target in targets.GPU_CODE if target.module == "cuda"], ids=str)
def native(request, monkeypatch, poison):
    request.node.calls = targets.activate(request.param, monkeypatch)
    return request.param


def as_inputs(problem):
    tensors = problem.tensors
    queries = reference.project_topics(tensors["topics"], tensors["query_weight"], tensors.get("query_bias"))
    weights = (tensors[name] for name in ("key_weight", "score_weight", "gate_down", "gate_up"))
    given = problem.arguments(tensors["hidden"], problem.layout)
    layout = tokens.Tokens.of(*map(given.get, ["hidden", "mask", "offsets", "index", "max_length"]))
    return Inputs(layout.values, queries, *weights, tokens=layout, feature_gate=problem.gate == "feature")


@every_architecture
def test_documents_of_many_tiles(native, architecture):
    """More tiles than a merging block has warps, with empty ones at the start, inside and at the end."""
    problem = make_problem(native, architecture, batch=3, length=330, mask="holes", dtype=torch.float64, extras=EXTRAS)
    problem.mask[0, :70] = problem.mask[1, 90:230] = problem.mask[2, 33:] = False
    problem.tensors["hidden"][~problem.mask] = torch.nan
    assert_accurate(problem, native)


@both_weightings
@pytest.mark.parametrize("lengths", [[32, 32, 64], [31, 33, 1, 31, 2, 30], [1] * 40 + [0] * 9 + [300]], ids=len)
def test_every_tile_finds_its_slot(native, architecture, lengths):
    """Documents that fill their slots and that leave one spare, and more documents than tiles."""
    sizes = {"batch": len(lengths), "length": max(lengths)}
    problem = make_problem(native, architecture, **sizes, dtype=torch.float64, layout="packed", extras=EXTRAS)
    problem.mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(native.device)
    assert_accurate(problem, native)


@both_weightings
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_rows_of_many_tokens(native, architecture, dtype):
    """Rows that are whole segments, that have a head or a tail too, that straddle two, and that end the last."""
    uses = torch.tensor([64, 0, 40, 24, 5, 59, 1, 62, 110, 0, 51])
    sizes = {"batch": 4, "length": 104, "rows": len(uses), "topics": 6, "width": 14}
    problem = make_problem(native, architecture, **sizes, dtype=dtype, mask="none", layout="indexed", extras=EXTRAS)
    problem.index = torch.repeat_interleave(uses)[torch.randperm(416)].view(4, 104).to(native.device)
    problem.tensors["hidden"][uses == 0] = torch.nan
    assert_accurate(replace(problem, positions=torch.int32), native)


@both_weightings
def test_parts_of_several_tiles(native, architecture):
    """Some parts of the rows start with a tile of padding, and some meet nothing else."""
    problem = make_problem(native, architecture, batch=2, length=800, topics=2, attention_dim=2000, mask="holes")
    problem.mask[0, :400] = problem.mask[1, 200:] = False
    call = cuda._call_for_layer(as_inputs(problem))
    call.chunk_rows = 1600
    assert 1 < call.count_scoring_parts() < 1600 // 32
    assert_accurate(problem, native)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@every_layout
@pytest.mark.parametrize("chunk_rows", [1, 45, 130])
def test_per_topic_keys_come_in_chunks(native, monkeypatch, dtype, layout, chunk_rows):
    length = 5 if chunk_rows == 1 else 100
    options = {"batch": 3, "length": length, "rows": 3 * length, "mask": "none" if layout == "packed" else "holes"}
    problem = make_problem(native, {"per_topic": True, "gate": "topic"}, dtype=dtype, layout=layout, **options)
    if layout != "packed":  # no real token uses the first chunk, which starts the sums
        problem.tensors["hidden"].view(3, length, -1)[0] = torch.nan
        problem.mask[0] = False
        problem.index = None if layout == "padded" else problem.index % (2 * length) + length
    sizes, chunks = [], cuda._per_topic_keys

    def recorded(*arguments):
        for first, keys in chunks(*arguments):
            sizes.append(keys.untyped_storage().nbytes() // keys.itemsize)
            yield first, keys

    monkeypatch.setattr(cuda, "CHUNK_ELEMENTS", chunk_rows * 3 * 10)
    monkeypatch.setattr(cuda, "_per_topic_keys", recorded)
    assert_accurate(problem, native)
    assert len(sizes) >= 6 and max(sizes) <= cuda.CHUNK_ELEMENTS


@every_dtype
def test_large_queries_in_some_columns(native, dtype):
    """Warps, their staged columns and groups of topics each choose their own form of tanh."""
    problem = make_problem(native, SHARED, length=40, topics=35, attention_dim=150, dtype=dtype)
    problem.tensors["topics"][33] *= 8
    problem.tensors["query_weight"][[3, 70, 149]] *= 12
    too_large = as_inputs(problem).queries.abs() > 16
    assert too_large[32:].any() and not too_large[:32, 96:128].any()
    assert_accurate(problem, native)


@pytest.mark.parametrize("query", [-15.9, 15.9])
@pytest.mark.parametrize("loss_scale", [2**-30, 2**24], ids=["tiny loss", "scaled loss"])
def test_the_edge_of_the_factored_form(native, query, loss_scale):
    """Every denominator is as small or as large as it gets, for keys from cancelling to far past underflow."""
    problem = make_problem(native, SHARED, length=10, width=10, topics=5, mask="none")
    problem.grad_output *= loss_scale
    keys = torch.tensor([-60, -44, -25, -16.5, -15, 15, 16.5, 25, 44, 60])[:, None]
    keys = keys + torch.randint(-8, 8, (2, 10, 10)) / 8
    problem.tensors["hidden"].copy_(keys)
    problem.tensors["key_weight"].copy_(torch.eye(10))
    problem.tensors["topics"].copy_(torch.eye(5))
    problem.tensors["query_weight"].fill_(query)
    problem.tensors["gate_down"] /= 50
    assert_accurate(problem, native)


@both_weightings
@every_dtype
@pytest.mark.parametrize("size", [1, 1 / 4, 1 / 16, 1 / 128])
def test_arguments_about_the_end_of_a_series(native, architecture, dtype, size):
    problem = make_problem(native, architecture, length=40, dtype=dtype)
    for name in problem.tensors.keys() & {"query_weight", "query_bias", "key_weight"}:
        problem.tensors[name] *= size
    problem.tensors["score_weight"] /= size
    assert_accurate(problem, native)


def test_a_small_column_beside_a_query_that_takes_the_plain_tanh(native):
    problem = make_problem(native, SHARED, length=40)
    tensors = problem.tensors
    tensors["query_weight"][0] *= 100
    tensors["query_weight"][1] *= 1e-5
    tensors["key_weight"][1] *= 1e-5
    tensors["score_weight"][1] *= 1e5
    assert as_inputs(problem).queries[:, 0].abs().max() > 16
    assert_accurate(problem, native)


@both_weightings
def test_more_documents_than_warps(native, architecture):
    assert_accurate(make_problem(native, architecture, batch=19, length=3), native)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"width": 4096, "attention_dim": 1}, {"width": 1, "attention_dim": 4096}], ids=str)
def test_offsets_past_2_to_the_31(native, sizes):
    """In the tokens, and in the keys. All but the last document is padding, which emulation gets through quickly."""
    alone = make_problem(native, SHARED, batch=1, length=512, dtype=torch.bfloat16, mask="holes", **sizes)

    def as_last(tensor):
        batch = tensor.new_zeros(1026, *tensor.shape[1:])
        batch[-1:] = tensor
        return batch

    tensors = alone.tensors | {"hidden": as_last(alone.tensors["hidden"])}
    large = replace(alone, tensors=tensors, mask=as_last(alone.mask), grad_output=as_last(alone.grad_output))
    found = large.run(native.backend)
    found |= {name: found[name][-1:] for name in ("output", "hidden")}
    assert not misses(found, alone)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name, at, value", [("offsets", 199, 0), ("offsets", 200, 401), ("index", 399, 7)])
def test_the_check_reaches_the_end_of_a_long_layout(native, dtype, name, at, value):
    if native.device == "cuda":
        pytest.skip("a device-side assert ends the process's CUDA context; test_gpu.py tries it in a child")
    problem = make_problem(native, SHARED, batch=200, length=2, rows=7, mask="none", layout="indexed")
    inputs = as_inputs(replace(problem, positions=dtype))
    getattr(inputs.tokens, name)[at] = value
    with pytest.raises(RuntimeError, match=f"device-side assert: {name} must"):
        cuda.forward(inputs, False)


@pytest.mark.launches_nothing
def test_a_call_takes_only_its_own_fields(native):
    call = cuda._call_for_layer(as_inputs(make_problem(native, SHARED)))
    with pytest.raises(AttributeError, match="weights"):
        cuda._set_pointers(call, weights=None)
    with pytest.raises(ValueError, match="2\\^31"):
        call.width = 2**31


@both_weightings
@every_layout
def test_saved_tensors_can_be_exchanged(native, architecture, layout):
    """With the reference backend, whose layout is the documented one. The keys of padding are never read."""
    problem = make_problem(native, architecture, length=40, mask="holes", dtype=torch.float64, layout=layout)
    inputs, needs, upstream = as_inputs(problem), Needs(*[True] * 6), Upstream(problem.grad_output, None, None)
    ours, theirs = (backend.forward(inputs, True)[1] for backend in (cuda, plain_backend))
    torch.testing.assert_close((ours.attention, ours.summary), (theirs.attention, theirs.summary), rtol=1e-10, atol=0)
    assert ours.kept.shape == theirs.kept.shape
    if not inputs.per_topic:
        used = inputs.tokens.values_with_unused_zeroed().any(1)
        torch.testing.assert_close(ours.kept[used], theirs.kept[used])
        theirs.kept[~used] = torch.nan
    before = [tensor.clone() for tensor in theirs]
    found, expected = (backend.backward(inputs, theirs, upstream, needs) for backend in (cuda, plain_backend))
    torch.testing.assert_close(vars(found), vars(expected), rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(list(theirs), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("wanted, products", [(None, 2), (("key_weight",), 1), (("hidden",), 1), (("gate_up",), 0)])
def test_unwanted_products_are_skipped(native, monkeypatch, wanted, products):
    problem, made, multiply = make_problem(native, SHARED), [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda *factors, **keywords: made.append(1) or multiply(*factors, **keywords))
    problem.run(native.backend, wanted)
    assert len(made) == products


def _probing(monkeypatch, error):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(cuda, "load_extension", lambda name: SimpleNamespace(probe=lambda: (error, "its own words")))


@pytest.mark.parametrize(
    "error, cure",
    [
        ("cudaErrorInsufficientDriver", "Update the driver"),
        ("cudaErrorNoKernelImageForDevice", "TORCH_CUDA_ARCH_LIST"),
        ("cudaErrorUnsupportedPtxVersion", "too old.*TORCH_CUDA_ARCH_LIST"),
        ("cudaErrorUnknown", "nvidia-smi"),
    ],
)
def test_check_gives_cause_and_cure(monkeypatch, error, cure):
    _probing(monkeypatch, error)
    with pytest.raises(BackendUnavailable, match=f"{cure}.*its own words.*{error}"):
        cuda.check(torch.device("cuda"))


def test_check_does_not_take_a_full_gpu_for_a_broken_one(monkeypatch):
    _probing(monkeypatch, "cudaErrorMemoryAllocation")
    with pytest.raises(torch.OutOfMemoryError):
        cuda.check(torch.device("cuda"))


def test_check_refuses_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(BackendUnavailable, match=r"ROCm.*Triton"):
        cuda.check(torch.device("cuda"))
