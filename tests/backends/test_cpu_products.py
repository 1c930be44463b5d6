"""The CPU backend's key projection and its two gradients: each route, the choice among them, and TF32's switches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accuracy import misses_of_one_document
from problems import (
    ARCHITECTURES,
    EXTRAS,
    assert_accurate,
    assert_identical,
    both_weightings,
    every_layout,
    make_problem,
)
from tae_fast.backends import cpu, cpu_chunks, cpu_products
from tae_fast.backends.cpu_products import Processor, Route
from tae_fast.inputs import Inputs
from tae_fast.tokens import Tokens
from targets import CPU, CPU_INTEGERS, CPU_VARIANTS, set_cpu_precision

in_integers = pytest.mark.parametrize("kernels", CPU_INTEGERS, ids=str, indirect=True)
every_rounded_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHARED = ARCHITECTURES["shared-topic"]
SIZES = {"batch": 3, "length": 70, "width": 300, "attention_dim": 64}


@pytest.fixture
def integer_rows(monkeypatch):
    """For each projection by our tiles, how many of its rows were multiplied as integers."""
    counts, project = [], cpu_products.TileProducts.project
    monkeypatch.setattr(cpu_products.TileProducts, "project", lambda *arguments: counts.append(project(*arguments)))
    return counts


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def inputs_of(states, key_weight):
    """One document of these states, with zeros for the other weights."""
    queries = states.new_zeros(len(key_weight) if key_weight.dim() == 3 else 1, key_weight.shape[-2])
    gate = states.new_zeros(1, len(queries))
    tokens = Tokens.of(states[None], None, None, None, None)
    return Inputs(states, queries, key_weight, queries, gate, gate.T, tokens=tokens, feature_gate=False)


def three_products(states, weight, grad_keys):
    """The keys and both gradients by the backend's route, and the number of rows projected as integers."""
    products, rows = cpu_chunks.Chunks(inputs_of(states, weight), cpu.instruction_set()).products, len(states)
    keys, grad_states, grad_weight = torch.empty_like(grad_keys), torch.empty_like(states), torch.zeros_like(weight)
    rounded = products.project(0, rows, weight, keys)
    products.project_backward(0, rows, weight, grad_keys, grad_states, add=False)
    products.add_weight_gradient(0, rows, grad_keys, grad_weight)
    return keys, grad_states, grad_weight, rounded


def errors_of_products(states, weight, grad_keys):
    """For each product, the relative error of each of its rows; and the number of rows projected as integers."""
    *found, rounded = three_products(states, weight, grad_keys)
    states, weight, grad_keys = states.double(), weight.double(), grad_keys.double()
    pairs = zip(found, (states @ weight.T, grad_keys @ weight, grad_keys.T @ states), strict=True)
    return [(ours - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300) for ours, exact in pairs], rounded


@pytest.mark.parametrize("kernels", CPU_VARIANTS, ids=str, indirect=True)
@both_weightings
@pytest.mark.parametrize("route", [Route.FLOAT_TILES, Route.TORCH], ids=lambda route: route.name)
@pytest.mark.parametrize(
    "dtype, width, attention_dim, mask",
    [
        (torch.float32, 1, 1, "none"),
        (torch.float32, 530, 33, "holes"),
        (torch.float64, 65, 47, "none"),
        (torch.float16, 129, 80, "none"),
        (torch.bfloat16, 20, 530, "holes"),
    ],
    ids=str,
)
def test_the_float_routes(kernels, monkeypatch, threads, architecture, route, dtype, width, attention_dim, mask):
    monkeypatch.setattr(cpu_products, "choose_route", lambda *arguments: route)
    monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", 150)
    threads(2)
    options = {"length": 331, "mask": mask, "extras": ["topic_vectors"], "dtype": dtype}
    assert_accurate(make_problem(kernels, architecture, width=width, attention_dim=attention_dim, **options), kernels)


@pytest.mark.parametrize("kernels", CPU_VARIANTS, ids=str, indirect=True)
@pytest.mark.launches_nothing
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows, width, columns", [(1, 1, 2), (17, 530, 70), (32, 300, 256), (64, 21, 769)])
def test_a_few_rows_get_the_same_keys_as_among_many(kernels, monkeypatch, threads, dtype, rows, width, columns):
    monkeypatch.setattr(cpu_products, "choose_route", lambda *arguments: Route.FLOAT_TILES)
    threads(3)
    states, weight, grad_keys = (
        torch.randn(shape, dtype=dtype) for shape in ((99, width), (columns, width), (99, columns))
    )
    few, many = (three_products(states[:count], weight, grad_keys[:count])[0] for count in (rows, 99))
    torch.testing.assert_close(few, states[:rows] @ weight.T, rtol=1e-4, atol=1e-3)
    assert torch.equal(few, many[:rows])


@in_integers
@both_weightings
@every_layout
@every_rounded_dtype
def test_every_ordinary_row_is_multiplied_as_integers(kernels, integer_rows, architecture, layout, dtype):
    problem = make_problem(kernels, architecture, dtype=dtype, layout=layout, mask="holes", extras=EXTRAS, **SIZES)
    assert_accurate(problem, kernels)
    used = problem.mask.sum() if problem.index is None else len(problem.index[problem.mask].unique())
    assert integer_rows == [used, used]  # The topic vectors take a call of their own.


@in_integers
@pytest.mark.launches_nothing
@pytest.mark.parametrize("rows, width, columns", [(1, 33, 40), (49, 300, 256), (1100, 513, 65), (300, 47, 1030)])
def test_all_three_products_have_the_error_of_integers(kernels, threads, rows, width, columns):
    """It is below TF32's 3e-4, and far above float32's, which shows that each product was rounded."""
    torch.manual_seed(0), threads(3)
    factors = torch.randn(rows, width), torch.randn(columns, width) / width**0.5, torch.randn(rows, columns)
    errors, rounded = errors_of_products(*factors)
    assert rounded == rows
    for error in errors:
        assert 3e-4 > error.mean() > (1e-5 if rows > 1 else 0)


@in_integers
@pytest.mark.launches_nothing
@pytest.mark.parametrize("size", [2, 3, 255, 256, 511, 512, 513, 1024])
@pytest.mark.parametrize("sign", [1, -1])
def test_no_sum_overflows(kernels, size, sign):
    """Parallel lines of one sign make Cauchy-Schwarz an equality, and all their entries round the same way."""
    equal = torch.full((size, size), 0.9)
    errors, rounded = errors_of_products(equal, sign * equal / size, equal)
    assert rounded == size and max(error.max() for error in errors) < 1e-3


@in_integers
@pytest.mark.launches_nothing
def test_each_row_has_a_scale_of_its_own(kernels):
    torch.manual_seed(0)
    scales = torch.tensor([0, 1e-30, 1e-20, 1e-10, 1, 1e10, 1e20, 1e30]).repeat(8)[:, None]
    states, weight, grad_keys = torch.randn(64, 300), torch.randn(40, 300) / 17, torch.randn(64, 40)
    (of_keys, _, of_weight), rounded = errors_of_products(states * scales, weight, grad_keys / scales.clamp(min=1e-30))
    (_, of_states, _), _ = errors_of_products(states, weight, grad_keys * scales)
    assert rounded == 5 * 8  # The other rows' keys are too large for their error to be below an epsilon.
    assert max(of_keys.max(), of_states.max(), of_weight.max()) < 3e-4


def _large_feature(hidden, key_weight, size, weight_size):
    hidden[..., 5] = size * (1 + 0.1 * hidden[..., 5])
    key_weight[..., 5] *= weight_size


def _large_feature_in_one_key(hidden, key_weight):
    hidden[..., 5] *= 3000
    key_weight[..., 1:, 5] = 0


def _cancelling_terms(hidden, key_weight):
    hidden += 50
    key_weight.sub_(key_weight.mean(-1, keepdim=True)).mul_(0.02)


HARD_ROWS = {
    "zeros": lambda hidden, key_weight: (hidden[:, ::3].zero_(), key_weight[..., ::5].zero_()),
    "one sign": lambda hidden, key_weight: (hidden.abs_(), key_weight.abs_().mul_(0.1)),
    "sparse": lambda hidden, key_weight: hidden.mul_(torch.rand(hidden.shape) < 0.02),
    "a large feature with small weights": lambda *tensors: _large_feature(*tensors, 1000, 1e-3),
    "a feature of 30": lambda *tensors: _large_feature(*tensors, 30, 1),
    "a feature of 100": lambda *tensors: _large_feature(*tensors, 100, 1),
    "a feature of 1000": lambda *tensors: _large_feature(*tensors, 1000, 1),
    "a large feature in one key": _large_feature_in_one_key,
    "keys of 5": lambda hidden, key_weight: key_weight.mul_(3),
    "keys of 50": lambda hidden, key_weight: key_weight.mul_(30),
    "cancelling terms": _cancelling_terms,
}


@in_integers
@both_weightings
@every_rounded_dtype
@pytest.mark.parametrize("kind", HARD_ROWS)
def test_rows_that_are_hard_to_round(kernels, architecture, dtype, kind):
    problem = make_problem(kernels, architecture, dtype=dtype, **SIZES)
    HARD_ROWS[kind](problem.tensors["hidden"], problem.tensors["key_weight"])
    sizes = problem.tensors["hidden"].abs().amax((0, 1)).clamp(min=1)
    problem.grad_output /= sizes  # Otherwise one feature would be all of the loss, and float16 would overflow.
    problem.tensors["gate_down"] /= sizes if problem.gate == "feature" else sizes.max()
    assert_accurate(problem, kernels)


@in_integers
def test_a_large_feature_with_small_weights_is_balanced_away(kernels, integer_rows):
    problem = make_problem(kernels, SHARED, mask="none", **SIZES)
    _large_feature(problem.tensors["hidden"], problem.tensors["key_weight"], 1e4, 1e-4)
    problem.run("native", wanted=())
    assert integer_rows == [3 * 70]


@in_integers
def test_factors_that_tf32_holds_exactly_are_not_rounded(kernels, integer_rows):
    problem = make_problem(kernels, SHARED, **SIZES)
    problem.mask[:] = True
    for tensor in problem.tensors["hidden"][1:], problem.tensors["key_weight"]:
        tensor.copy_(tensor.bfloat16())
    assert not misses_of_one_document(problem, kernels, 2)
    assert integer_rows == [70]


@pytest.mark.parametrize("kernels", CPU_VARIANTS + CPU_INTEGERS, ids=str, indirect=True)
@both_weightings
@pytest.mark.parametrize("document", range(4))
def test_documents_of_extreme_sizes_in_one_batch(kernels, architecture, document):
    problem = make_problem(kernels, architecture, **SIZES | {"batch": 4})
    problem.tensors["hidden"] *= torch.tensor([1e-30, 1, 1e30, 0])[:, None, None]
    assert not misses_of_one_document(problem, kernels, document)


@in_integers
@both_weightings
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_token_that_is_not_finite_changes_no_bit_of_other_documents(kernels, integer_rows, architecture, value):
    problem = make_problem(kernels, architecture, mask="none", **SIZES)
    clean = problem.run("native")
    problem.tensors["hidden"][1, 30, 7] = value
    found = problem.run("native")
    assert integer_rows == [3 * 70, 3 * 70 - 1]
    assert not found["output"][1].isfinite().all() and not found["key_weight"].isfinite().all()
    for name in "output", "hidden":
        assert torch.equal(found[name][::2], clean[name][::2])


@in_integers
@both_weightings
@pytest.mark.parametrize("count", [2, 3])
def test_a_step_in_integers_repeats_bit_for_bit(kernels, threads, architecture, count):
    threads(count)
    problem = make_problem(kernels, architecture, batch=7, length=300, width=70, attention_dim=64, layout="indexed")
    first = problem.run("native")
    for _ in range(20):
        assert_identical(problem.run("native"), first)


@pytest.fixture
def rounds(integer_rows):
    """A function that says whether an ordinary float32 call is multiplied in integers at this moment."""
    if not cpu_products.processor(cpu.instruction_set()).integers_are_faster:
        pytest.skip("integers are not faster on this processor")
    problem = make_problem(CPU, SHARED, mask="none", **SIZES)

    def ask():
        integer_rows.clear()
        problem.run("native", wanted=())
        return sum(integer_rows) > 0

    yield ask
    torch.set_float32_matmul_precision("highest")
    for switch in torch.backends, torch.backends.mkldnn, torch.backends.mkldnn.matmul, torch.backends.cuda.matmul:
        switch.fp32_precision = "none"


@pytest.mark.parametrize("precision, expected", [("highest", False), ("high", True), ("medium", True)])
def test_torchs_old_switch(rounds, precision, expected):
    assert not rounds()
    torch.set_float32_matmul_precision(precision)
    assert rounds() == expected


@pytest.mark.parametrize(
    "switch, expected",
    [
        (torch.backends, True),
        (torch.backends.mkldnn, True),
        (torch.backends.mkldnn.matmul, True),
        (torch.backends.cuda.matmul, False),
    ],
    ids=["all", "mkldnn", "mkldnn.matmul", "cuda.matmul"],
)
def test_torchs_new_switches(rounds, switch, expected):
    switch.fp32_precision = "tf32"
    assert rounds() == expected
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    assert not rounds()


def test_allowing_tf32_holds_for_one_thread_and_one_block(rounds):
    with cpu_products.allowing_tf32(), ThreadPoolExecutor(1) as pool:
        assert rounds() and not pool.submit(rounds).result()
        assert torch.backends.mkldnn.matmul.fp32_precision == "none"
    assert not rounds()


def test_allowing_tf32_covers_the_backward(rounds):
    problem = make_problem(CPU, SHARED, **SIZES | {"mask": "none"})
    with cpu_products.allowing_tf32():
        found = problem.run("native")
    torch.set_float32_matmul_precision("high")
    assert_identical(found, problem.run("native"))


def test_autocast_takes_integers(rounds):
    with torch.autocast("cpu", torch.float16):
        assert rounds()


ZEN_3 = Processor(True, True, multiplies_bfloat16=False, has_amx=False, is_amd=True, is_zen5_or_later=False)
ZEN_5 = ZEN_3._replace(multiplies_bfloat16=True, is_zen5_or_later=True)
HASWELL = ZEN_3._replace(integers_are_faster=False, is_amd=False)
SAPPHIRE_RAPIDS = ZEN_3._replace(multiplies_bfloat16=True, has_amx=True, is_amd=False)


@pytest.mark.parametrize(
    "processor, dtype, tf32, per_topic, rows, expected",
    [
        (ZEN_3, torch.float32, False, False, 4000, Route.FLOAT_TILES),
        (ZEN_3, torch.float32, False, True, 4000, Route.TORCH),
        (ZEN_3, torch.float32, True, True, 4000, Route.INTEGER_TILES),
        (ZEN_3, torch.float32, True, False, 8, Route.FLOAT_TILES),
        (ZEN_3, torch.bfloat16, False, False, 4000, Route.INTEGER_TILES),
        (ZEN_5, torch.float32, False, True, 4000, Route.FLOAT_TILES),
        (ZEN_5, torch.bfloat16, False, True, 4000, Route.TORCH),
        (ZEN_5, torch.float64, True, False, 4000, Route.FLOAT_TILES),
        (HASWELL, torch.float32, True, False, 4000, Route.TORCH),
        (SAPPHIRE_RAPIDS, torch.bfloat16, False, False, 4000, Route.TORCH),
        (SAPPHIRE_RAPIDS, torch.float16, False, False, 4000, Route.INTEGER_TILES),
    ],
)
def test_the_choice_of_route(monkeypatch, processor, dtype, tf32, per_topic, rows, expected):
    set_cpu_precision(monkeypatch, "tf32" if tf32 else "ieee")
    weight = torch.empty((30, 256, 300) if per_topic else (256, 300), dtype=dtype)
    assert cpu_products.choose_route(inputs_of(weight.new_empty(rows, 300), weight), rows, processor) == expected
