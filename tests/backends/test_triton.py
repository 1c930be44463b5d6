"""What is particular to the Triton backend: how it divides its work, and how it fails.

The interpreter usually takes long steps, which leave a small problem in one tile. Here it takes a GPU's.
"""

import itertools
import runpy
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import targets
from children import child_environment
from problems import EXTRAS, assert_accurate, assert_identical, both_weightings, make_layer, make_problem
from tae_fast import BackendUnavailable
from tae_fast.backends.interface import SizesUnsupported

triton = pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources, PTXASError  # noqa: E402

import triton_interpreter  # noqa: E402
from tae_fast.backends import triton_runtime as runtime  # noqa: E402
from tae_fast.backends import triton_sizes  # noqa: E402
from tae_fast.kernels import plan, scoring  # noqa: E402

SHARED, PER_TOPIC = {"gate": "topic"}, {"gate": "feature", "per_topic": True}


@pytest.fixture(params=[target for target in targets.GPU_CODE if target.module == "triton"], ids=str)
def tiled(request, monkeypatch, poison):
    """The Triton kernels with a GPU's tiles. AMD's plan has them without inline PTX."""
    request.node.calls = targets.activate(request.param, monkeypatch)
    if request.param.simulated:
        monkeypatch.setattr(runtime, "hardware", lambda device: "amd")
    return request.param


@pytest.fixture
def retile(monkeypatch):
    def change(**sizes):
        for hardware, tiles in plan.TILES.items():
            monkeypatch.setitem(plan.TILES, hardware, tiles._replace(**sizes))

    return change


@pytest.fixture(params=["torch multiplies", "kernels multiply"])
def dtype(request, tiled, monkeypatch, retile):
    """The interpreter takes the kernels' own products in float32 too, where the tolerance hides less."""
    retile(product_block=64)
    if request.param == "torch multiplies":
        return torch.float32
    if not tiled.simulated:
        return torch.float16
    monkeypatch.setattr(
        triton_sizes,
        "make_plan",
        lambda hardware, tiles, itemsize, *sizes: plan.make_plan(hardware, tiles, 2, *sizes),
    )
    return torch.float32


@pytest.fixture
def launches(monkeypatch):
    """The name and the number of programs of each launch."""
    record, launch = [], runtime.launch

    def recorded(kernel, programs, *options, **arguments):
        record.append((kernel.__name__.removesuffix("_kernel"), programs))
        launch(kernel, programs, *options, **arguments)

    monkeypatch.setattr(runtime, "launch", recorded)
    return record


def names(launches):
    return [name for name, _ in launches]


def with_gap(problem, start, stop):
    """Tokens `start` to `stop` of the first document become padding, and all padding becomes NaN."""
    problem.mask[0, start:stop] = False
    problem.tensors["hidden"][~problem.mask] = torch.nan
    return problem


def with_lengths(target, architecture, lengths, **options):
    problem = make_problem(target, architecture, batch=len(lengths), length=max(lengths), topics=2, **options)
    problem.mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(target.device)
    return problem


@both_weightings
def test_documents_of_several_tiles(tiled, launches, architecture, dtype):
    """The first tile is all padding, the last is ragged, and dK^T H is split over the rows."""
    problem = make_problem(tiled, architecture, length=135, topics=2, mask="holes", dtype=dtype)
    problem.mask[1, :100] = False
    found = assert_accurate(with_gap(problem, 0, 70), tiled)
    assert not found["hidden"][~problem.mask].any()
    assert dict(launches)["expectations"] == 6


@pytest.mark.parametrize("architecture, topics", [(SHARED, 35), (PER_TOPIC, 2)], ids=["shared", "per_topic"])
def test_sizes_of_several_blocks(tiled, architecture, topics, dtype):
    sizes = {"batch": 1, "length": 3, "topics": topics, "attention_dim": 70, "width": 67, "dtype": dtype}
    assert_accurate(make_problem(tiled, architecture, **sizes, mask="none"), tiled)


@pytest.mark.parametrize("queries, weight", [(100, 1), (1e-4, 1e4)], ids=["large query", "large weight"])
def test_a_last_block_of_columns_can_choose_the_plain_tanh(tiled, queries, weight):
    problem = make_problem(tiled, SHARED, batch=1, length=4, attention_dim=258, mask="none")
    for name in "query_weight", "key_weight":
        problem.tensors[name][257] *= queries
    problem.tensors["score_weight"][257] *= weight
    assert_accurate(problem, tiled, wanted=("score_weight",))


@pytest.mark.parametrize(
    "layout, hint, spread",
    [("padded", None, True), ("packed", None, True), ("packed", 2, False), ("indexed", 2**40, True)],
)
def test_a_long_document_is_pooled_by_several_programs(tiled, launches, retile, layout, hint, spread):
    """Its parts are longer than a slot, so some of its slots are left over."""
    retile(max_pooled_in_small_batch=40, most_parts=2)
    problem = with_lengths(tiled, PER_TOPIC if hint else SHARED, [33, 131], layout=layout, rows=5)
    assert_accurate(replace(problem, max_length=hint), tiled, wanted=("gate_down", "gate_up"))
    assert ("spread_pooling" in names(launches)) == spread


@pytest.mark.parametrize("documents, expected", [(1, ["forward", "spread_pooling"]), (2, ["prepare", "forward"])])
def test_pooling_is_spread_when_documents_are_few(tiled, launches, retile, documents, expected):
    retile(small_batch=2, max_pooled_in_small_batch=8)
    assert_accurate(make_problem(tiled, SHARED, batch=documents), tiled, wanted=())
    assert names(launches) == expected


def test_the_search_for_a_document_takes_several_steps(tiled):
    problem = with_lengths(tiled, {"gate": "feature"}, [0, 1, 2] * 11 + [33, 1], layout="packed")
    assert_accurate(problem, tiled, wanted=())


def test_the_softmax_merges_more_tiles_than_a_step_takes(tiled):
    problem = make_problem(tiled, SHARED, batch=1, length=70, topics=257, mask="holes")
    assert plan.make_plan("amd", plan.TILES["amd"], 4, False, 12, 257).softmax_step == 2  # against 3 tiles
    assert_accurate(problem, tiled, wanted=())


def test_a_program_takes_several_spans_of_rows(tiled, launches, retile, dtype):
    retile(max_backward_parts=2, key_gradient_warps=1)
    problem = make_problem(tiled, SHARED, batch=1, length=290, mask="holes", dtype=dtype)
    assert_accurate(with_gap(problem, 9, 250), tiled, wanted=("key_weight", "topics"))
    assert dict(launches)["shared_backward"] == 2 and dict(launches).get("projection_backward", 1) == 1


def test_chunks(tiled, launches, retile, dtype):
    """The first chunk is all padding, the second ends inside a document and the last is short."""
    retile(chunk_bytes=1, product_block=32)
    problem = make_problem(tiled, PER_TOPIC, length=41, topics=2, dtype=dtype, mask="holes")
    assert_accurate(with_gap(problem, 0, 32), tiled)
    assert names(launches).count("per_topic_backward") >= 3


def frequent_rows(target, retile):
    """Two rows in succession are divided among programs, one into parts longer than a slot."""
    retile(part_size=4, most_parts=3, max_pooled_in_small_batch=8)
    problem = with_lengths(target, SHARED, [7, 15], layout="indexed", rows=4, extras=EXTRAS)
    problem.index[problem.mask] = torch.tensor([0] * 3 + [1] * 5 + [3] * 14)[torch.randperm(22)].to(target.device)
    return problem


def test_frequent_rows_are_summed_by_several_programs(tiled, retile):
    assert not assert_accurate(frequent_rows(tiled, retile), tiled)["hidden"][2].any()


@pytest.mark.parametrize("layout", ["padded", "indexed"])
def test_the_order_of_arrival_changes_no_bit(tiled, monkeypatch, retile, layout):
    """The interpreter runs programs in order, so the last part would always be the one that adds up."""
    if not tiled.simulated:
        pytest.skip("a GPU chooses its own order")
    from triton.runtime.interpreter import interpreter_builder as builder

    if layout == "padded":
        problem = with_gap(make_problem(tiled, PER_TOPIC, batch=1, length=70, topics=2, mask="holes"), 5, 60)
    else:
        problem = replace(frequent_rows(tiled, retile), extras={})
    in_order = problem.run("triton")
    start = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: start(builder.grid_dim[0] - 1 - x, y, z))
    assert_identical(problem.run("triton"), in_order)


@pytest.mark.parametrize(
    "offsets, index",
    [([3, -(2**40), 2**40, 1], None), ([0, 9, 2, 2**30], [0, -1, 2**32, 5, 1, 2, 3, 4, 2**62]), ([7, 8], None)],
    ids=["wild", "indexed", "gaps"],
)
def test_bad_positions_become_no_address_even_unchecked(tiled, monkeypatch, retile, offsets, index):
    """With the asserts taken out, every load and store of a whole step lies within a tensor of its launch."""
    if not tiled.simulated:
        pytest.skip("it watches the interpreter's memory accesses")
    retile(part_size=4, tile_tokens=4, max_pooled_in_small_batch=4)
    launch = runtime.launch

    def unchecked(kernel, *options, **arguments):
        if kernel.__name__ == "prepare_kernel":
            arguments |= {"offsets_ptr": None, "index_ptr": None}
        with triton_interpreter.confined_to(filter(torch.is_tensor, arguments.values())) as accesses:
            launch(kernel, *options, **arguments)
        watched.extend(accesses)

    watched = []
    monkeypatch.setattr(runtime, "launch", unchecked)
    layer, _ = make_layer(tiled, SHARED)
    hidden = torch.randn(5 if index else 9, 12, requires_grad=True)
    layout = {"offsets": torch.tensor(offsets), "index": index and torch.tensor(index)}
    layer.topic_vectors(hidden, **layout, score_bias=torch.zeros(9, requires_grad=True)).sum().backward()
    assert watched


@pytest.fixture
def erring(tiled, monkeypatch):
    """Where the interpreter would compute exactly, it errs as far as an NVIDIA GPU may."""
    if not tiled.simulated:
        pytest.skip("a GPU runs the instructions themselves")
    monkeypatch.setattr(runtime, "hardware", lambda device: "ampere")
    monkeypatch.setitem(plan.TILES, "ampere", plan.TILES["interpreter"])
    used = triton_interpreter.approximate_as_ptx(monkeypatch)
    yield tiled
    assert used


HARD_SCALES = {
    "usual": {},
    "small arguments": {"query_weight": 1e-3, "query_bias": 1e-3, "key_weight": 1e-3, "score_weight": 1e3},
    "small keys": {"query_weight": 0.05, "query_bias": 0.05, "key_weight": 1e-3},
    "peaked softmax": {"score_weight": 100},
    "large inputs": {"hidden": 30},
}


@both_weightings
@pytest.mark.parametrize(
    "kind, case", [*itertools.product([torch.float32, torch.float16], HARD_SCALES), (torch.bfloat16, "usual")], ids=str
)
def test_the_approximate_instructions_are_accurate_enough(erring, architecture, kind, case):
    """In bfloat16 the rounding of the keys outweighs their errors, so one case covers its own instruction."""
    problem = make_problem(erring, architecture, length=37, width=21, topics=5, attention_dim=35, dtype=kind)
    for name, tensor in problem.tensors.items():
        tensor *= HARD_SCALES[case].get(name, 1)
    assert_accurate(problem, erring)


@both_weightings
@pytest.mark.parametrize("sign", [1, -1])
def test_a_saturated_tanh_keeps_its_slope(erring, architecture, sign):
    problem = make_problem(erring, architecture, length=37, width=10, mask="none")
    problem.tensors["key_weight"].copy_(torch.eye(10))
    problem.tensors["hidden"].uniform_(5, 8).mul_(sign)
    problem.tensors["query_weight"] /= 5
    problem.tensors["gate_down"] /= 20
    assert_accurate(problem, erring)


@pytest.mark.parametrize("attention_dim, signs", [(1, [1]), (8, [1]), (256, [1]), (256, [1, -1])], ids=str)
def test_the_largest_score_weights_that_are_factored(erring, attention_dim, signs):
    """With small arguments plain PyTorch errs least, and only the rule's floor is left."""
    problem = make_problem(erring, SHARED, length=37, attention_dim=attention_dim, mask="none", extras=["weights"])
    weights = torch.tensor(signs).repeat(attention_dim // len(signs))
    error = (4 * attention_dim + weights.sum() ** 2).sqrt()
    problem.tensors["score_weight"].copy_(0.99 * scoring.MAX_SCORE_ERROR.value / error * weights)
    for name in "query_weight", "key_weight":
        problem.tensors[name] /= 20
    assert_accurate(problem, erring)


@pytest.mark.parametrize(
    "wanted, behind_the_scores",
    [
        (("gate_up",), ["reduction"]),
        (("topics",), ["shared_backward", "reduction"]),
        (("hidden",), ["shared_backward", "projection_backward"]),
        (("key_weight",), ["shared_backward"]),
    ],
)
def test_only_what_is_wanted_is_launched(tiled, launches, wanted, behind_the_scores):
    make_problem(tiled, SHARED).run("triton", wanted)
    assert names(launches) == ["prepare", "forward", "expectations", "softmax_backward", *behind_the_scores]


def test_a_half_type_without_tensor_cores_is_multiplied_by_torch(tiled, monkeypatch):
    """As on sm_75."""
    make_plan = plan.make_plan
    monkeypatch.setattr(triton_sizes, "make_plan", lambda *sizes: make_plan(*sizes)._replace(tensor_cores=False))
    assert_accurate(with_gap(make_problem(tiled, PER_TOPIC, dtype=torch.float16), 0, 1), tiled)


class FailingKernel:
    def __init__(self, error):
        self.error, self.tries = error, 0
        self.fn = lambda first_ptr, second_ptr, start, stop: None

    def __getitem__(self, grid):
        self.tries += 1
        raise self.error

    def launch(self, programs=1):
        runtime.launch(self, programs, None, warps=8, first_ptr=torch.ones(1), second_ptr=None, start=0, stop=1)


def launch_failing_with(error, monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    FailingKernel(error).launch()


@pytest.mark.parametrize(
    "error, cure",
    [
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable"), "set CC"),
        (subprocess.CalledProcessError(1, ["gcc"]), "Python's headers"),
        (RuntimeError("Cannot find ptxas"), "TRITON_PTXAS_PATH"),
        (PTXASError("`ptxas` failed: Value 'sm_999' is not defined for option 'gpu-name'"), "knows this GPU"),
        (AssertionError("libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), "driver"),
    ],
)
def test_a_failure_of_the_machine_gives_its_cause_and_cure(monkeypatch, error, cure):
    with pytest.raises(BackendUnavailable, match=cure) as caught:
        launch_failing_with(error, monkeypatch)
    assert str(error) in str(caught.value) and not isinstance(caught.value, SizesUnsupported)


@pytest.mark.parametrize(
    "error",
    [
        OutOfResources(99_000, 65_536, "shared memory"),
        PTXASError("`ptxas` failed: Insufficient registers (128) to compile instruction"),
        RuntimeError("PassManager::run failed"),
    ],
)
def test_a_kernel_that_fails_for_its_sizes_is_compiled_once(monkeypatch, error):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    kernel = FailingKernel(error)
    for _ in range(2):
        with pytest.raises(SizesUnsupported, match="for these sizes") as caught:
            kernel.launch()
        assert str(error) in str(caught.value)
    assert kernel.tries == 1


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("Triton Error [CUDA]: device-side assert triggered"),
        ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"),
    ],
)
def test_other_failures_are_no_reason_to_fall_back(monkeypatch, error):
    with pytest.raises(type(error)) as caught:
        launch_failing_with(error, monkeypatch)
    assert caught.value is error


def test_a_launch_too_large_for_amd_says_so(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="under 8,388,608"):
        FailingKernel(None).launch(2**23)


def test_an_old_gpu_is_refused():
    with pytest.raises(BackendUnavailable, match="sm_75 or later, but this is cuda 70"):
        runtime.hardware_of(SimpleNamespace(backend="cuda", arch=70))


def test_cpu_tensors_need_the_interpreter():
    script = "import torch, tae_fast; tae_fast.TAE(4, backend='triton')(torch.ones(1, 2, 4))"
    child = subprocess.run([sys.executable, "-c", script], env=child_environment(), capture_output=True, text=True)
    assert "BackendUnavailable" in child.stderr and "TRITON_INTERPRET=1" in child.stderr


@pytest.mark.parametrize("version, caches", [("3.6.0", True), ("3.10.0", False), ("4.0.0", False)])
def test_only_a_checked_triton_has_its_launches_cached(monkeypatch, version, caches):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(runtime.primitives, "INTERPRETED", False)
    assert runpy.run_path(runtime.__file__)["CACHES_LAUNCHES"] == caches
