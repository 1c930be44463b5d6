"""What is particular to the CPU backend: chunks, threads, conversions, and the work that it leaves out."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from problems import (
    assert_accurate,
    assert_identical,
    assert_near,
    both_weightings,
    every_architecture,
    every_dtype,
    every_layout,
    make_batch,
    make_layer,
    make_problem,
    step,
)
from tae_fast import TAE
from tae_fast.backends import cpu, cpu_chunks, cpu_products, cpu_tanh_cache
from tae_fast.tokens import Tokens
from targets import CPU, CPU_INTEGERS, CPU_VARIANTS

every_variant = pytest.mark.parametrize("kernels", CPU_VARIANTS + CPU_INTEGERS, ids=str, indirect=True)


def small_inputs():
    """Large enough for our kernels to start threads, and too small for torch's product to."""
    shapes = (3, 2), (2, 2), (2,), (1, 3), (3, 1)
    tokens = Tokens.of(torch.randn(4, 20, 2), None, None, None, None)
    return cpu.Inputs(tokens.values, *map(torch.randn, shapes), tokens=tokens, feature_gate=False)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def products(monkeypatch):
    """The number of multiplications in each of the backend's large matrix products."""
    sizes = []

    def count(route, method):
        function = getattr(route, method)

        def call(self, begin, end, *arguments):
            weight = arguments[-1 if method == "add_weight_gradient" else 0]
            sizes.append((end - begin) * weight.numel())
            return function(self, begin, end, *arguments)

        monkeypatch.setattr(route, method, call)

    for route in cpu_products.TileProducts, cpu_products.TorchProducts:
        for method in "project", "project_backward", "add_weight_gradient":
            count(route, method)
    return sizes


@every_variant
@every_architecture
@every_dtype
@pytest.mark.parametrize(
    "threads, mask, layout", [(1, "holes", "padded"), (2, "none", "packed"), (3, "right", "indexed")]
)
def test_documents_across_chunks_and_threads(
    kernels, monkeypatch, set_threads, architecture, dtype, threads, mask, layout
):
    monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", 90)
    monkeypatch.setattr(cpu_chunks, "CHUNK_COLUMNS", 20)
    set_threads(threads)
    sizes = {"batch": 6, "length": 200, "topics": 5}
    problem = make_problem(kernels, architecture, dtype=dtype, mask=mask, layout=layout, **sizes)
    if problem.mask is not None:
        problem.mask[[0, 3, 5]] = False
    assert_accurate(problem, kernels)


PER_TOPIC = {"per_topic": True, "gate": "topic"}


@every_variant
@every_layout
@every_dtype
def test_the_budget_for_tanh_changes_the_work_and_no_result(kernels, products, monkeypatch, layout, dtype):
    monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", 8)
    monkeypatch.setattr(cpu_chunks, "CHUNK_COLUMNS", 20)
    problem = make_problem(kernels, PER_TOPIC, dtype=dtype, mask="holes", layout=layout, length=80, rows=120)
    expected, work = assert_accurate(problem, kernels), [sum(products)]
    for budget in 500 * dtype.itemsize + 1000, 0:
        products.clear()
        monkeypatch.setattr(cpu_tanh_cache, "BUDGET_BYTES", budget)
        assert_identical(problem.run("native"), expected)
        work.append(sum(products))
    assert work[0] < work[1] < work[2] == work[0] * 4 / 3


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_that_are_alive_share_one_budget(monkeypatch, compiled):
    layer, twin = make_layer(CPU, PER_TOPIC)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    hidden, one_call = torch.randn(2, 50, 12), 100 * 3 * 10 * 4
    gc.collect()
    before = cpu_tanh_cache.held_bytes()
    monkeypatch.setattr(cpu_tanh_cache, "BUDGET_BYTES", before + 3 * one_call)
    loss = sum(call(hidden).sum() for _ in range(12))
    assert cpu_tanh_cache.held_bytes() == before + 3 * one_call
    loss.backward()
    assert cpu_tanh_cache.held_bytes() == before
    assert_near(layer.key_weight.grad, *torch.autograd.grad(12 * twin(hidden).sum(), twin.key_weight))


@both_weightings
@pytest.mark.parametrize("trained", ["gate_up", "score_bias"])
def test_no_keys_are_kept_where_no_gradient_needs_them(architecture, trained):
    layer, hidden = TAE(4, 2, attention_dim=64, **architecture).requires_grad_(False), torch.randn(2, 50, 4)
    bias, sizes = torch.zeros(2, 50), []
    (bias if trained == "score_bias" else layer.gate_up).requires_grad_()
    gc.collect()
    before = cpu_tanh_cache.held_bytes()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        output = layer(hidden, score_bias=bias)
    assert output.requires_grad and max(sizes) < 100 * 64 and cpu_tanh_cache.held_bytes() == before


@every_variant
@pytest.mark.parametrize(
    "layout, dtype, threads, sizes",
    [
        ("padded", torch.float32, 2, {"length": 150, "width": 150, "topics": 35}),
        ("indexed", torch.float32, 3, {"length": 150, "width": 300, "topics": 47, "batch": 9, "rows": 200}),
        ("indexed", torch.bfloat16, 2, {"length": 1500, "width": 270, "topics": 7, "rows": 1200}),
        ("packed", torch.float64, 1, {"length": 1000, "width": 65, "topics": 9}),
    ],
    ids=str,
)
def test_topic_vectors_across_tiles_spans_and_chunks(kernels, monkeypatch, set_threads, layout, dtype, threads, sizes):
    monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", 40)
    set_threads(threads)
    options = {"layout": layout, "dtype": dtype, "mask": "holes", "extras": ["topic_vectors"], "biased": True}
    problem = make_problem(kernels, {"gate": "feature"}, **options, **sizes)
    problem.mask[1, 100:] = problem.mask[2:4] = False
    assert_accurate(problem, kernels)


def test_an_infinite_gradient_at_attention_of_zero_has_no_effect():
    """An entropy's slope is infinite there, where the least attention has underflowed."""
    layer, twin = make_layer(CPU, {"gate": "topic"})
    hidden = torch.randn(2, 50, 12)

    def gradient(layer, hidden):
        layer.score_weight.data *= 50
        attention = layer.attention(hidden).weights
        return attention, *torch.autograd.grad(torch.special.entr(attention).sum(), layer.key_weight)

    (attention, found), (_, expected) = gradient(layer, hidden), gradient(twin.double(), hidden.double())
    assert not attention.all()
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("wrong, message", [({}, "row_bytes is missing"), ({"row_bytes": 8, "rows": 1}, "unknown")])
def test_the_kernels_take_just_their_own_keywords(wrong, message):
    inputs = small_inputs()
    batch = cpu_chunks.Chunks(inputs, cpu.instruction_set())
    with pytest.raises(TypeError, match=message):
        batch.kernels.clear_unused(array=inputs.tokens.values.data_ptr(), **wrong)
    with pytest.raises(TypeError):
        batch.kernels.clear_unused(inputs.tokens.values.data_ptr(), 8)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("key_size", [1, 4, 30])
@pytest.mark.parametrize("query_size", [1, 3.9, 7.9, 10.6, 15.9, 31.9, 33])
def test_every_width_of_shared_division_at_its_limit(kernels, dtype, query_size, key_size):
    """Every column has queries at both ends of its range, and one topic has them all at the same end."""
    query_size, key_size = (size * (10 if dtype == torch.float64 else 1) for size in (query_size, key_size))
    problem = make_problem(kernels, {"gate": "topic"}, length=30, topics=5, attention_dim=256, dtype=dtype)
    tensors = problem.tensors
    tensors["topics"].copy_(torch.eye(5))
    tensors["query_weight"].uniform_(-query_size, query_size)[:, :2] = torch.tensor([-query_size, query_size])
    tensors["key_weight"] *= key_size
    tensors["key_weight"][:, 0], tensors["hidden"][:, :4, 0] = 1, torch.tensor([-2, -1, 1, 2]) * query_size
    assert_accurate(problem, kernels)


@every_variant
@pytest.mark.parametrize("seed", range(8))
def test_keys_that_saturate_nearly_every_term(kernels, seed):
    sizes = {"length": 37, "width": 21, "topics": 5, "attention_dim": 35}
    assert_accurate(make_problem(kernels, {"gate": "feature"}, scale=1000, seed=seed, **sizes), kernels)


@every_variant
@pytest.mark.parametrize("size, w1", [(1e-3, 8), (1e-3, 35), (0.1, 8), (0.1, 35), (0.2, 300)])
def test_score_weights_just_large_enough_to_show_the_factored_tanhs_error(kernels, size, w1):
    for seed in range(12):
        problem = make_problem(kernels, {"gate": "topic"}, length=37, width=21, topics=5, attention_dim=35, seed=seed)
        for name, factor in {"query_weight": size, "key_weight": size, "score_weight": w1}.items():
            problem.tensors[name] *= factor
        assert_accurate(problem, kernels)


@every_variant
@pytest.mark.parametrize("factor", [0, 1e-30, 1e-6])
def test_score_weights_of_very_different_sizes(kernels, factor):
    problem = make_problem(kernels, {"gate": "topic"}, topics=5, attention_dim=128)
    problem.tensors["score_weight"][::3] *= factor
    assert_accurate(problem, kernels)


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("topics", [1, 2, 3])
def test_every_half_value_is_read_and_rounded_as_torch_does(kernels, dtype, topics):
    """With one token and a gate that is half open, the output is the token times topics / 2."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite() & ((values == 0) | (values.abs() > 1e-37)) & (values.abs() < 1e38)]
    layer = TAE(1, topics, attention_dim=1, dtype=dtype, backend="native").requires_grad_(False)
    layer.gate_up.zero_()
    layer.key_weight.zero_()
    assert torch.equal(layer(values[:, None, None])[:, 0], (values.float() * topics / 2).to(dtype))


@both_weightings
@pytest.mark.parametrize(
    "wanted, count", [(None, 3), (("hidden",), 2), (("key_weight",), 2), (("topics",), 1), (("gate_up",), 1)]
)
def test_neither_padding_nor_unwanted_gradients_are_multiplied(products, architecture, wanted, count):
    problem = make_problem(CPU, architecture, mask="holes")
    problem.run("native", wanted)
    assert sum(products) == count * problem.mask.sum().item() * problem.tensors["key_weight"].numel()


def largest_allocation(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(event.self_cpu_memory_usage for event in profile.events())


@both_weightings
def test_no_allocation_grows_as_topics_times_tokens_times_attention(monkeypatch, set_threads, architecture):
    set_threads(1)
    layer, hidden = TAE(8, attention_dim=32, **architecture), torch.randn(30, 500, 8, requires_grad=True)
    monkeypatch.setattr(cpu_chunks, "CHUNK_COLUMNS", 96)
    monkeypatch.setattr(cpu_tanh_cache, "BUDGET_BYTES", 1 << 20)
    largest = largest_allocation(lambda: (step(layer, hidden, None), layer.attention(hidden).weights.sum().backward()))
    assert 0 < largest <= 30 * 500 * 32 * 4


@both_weightings
def test_an_indexed_call_allocates_nothing_of_tokens_times_width(architecture):
    layer, rows = TAE(200, 2, attention_dim=4, **architecture), torch.randn(10, 200, requires_grad=True)
    layout = {"offsets": torch.tensor([0, 5000]), "index": torch.randint(10, (5000,))}
    largest = largest_allocation(lambda: layer.topic_vectors(rows, **layout).sum().backward())
    assert 0 < largest <= 5000 * 2 * 4


def test_the_floating_point_mode_is_left_alone(set_threads):
    def subnormals_survive():  # on a new thread, so that it is our kernel that starts the thread's team
        set_threads(3)
        cpu.forward(inputs, False)
        return (torch.full((200_000,), 1e-40) * 2).view(torch.int32).all()  # enough for torch to use the team

    inputs = small_inputs()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(subnormals_survive).result()


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts threads through Linux's /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_torchs_thread_count_is_obeyed(set_threads, threads):
    def threads_started():  # OpenMP gives each calling thread a team of its own
        set_threads(threads)
        before = set(os.listdir("/proc/self/task"))
        cpu.forward(inputs, False)
        return len(set(os.listdir("/proc/self/task")) - before)

    inputs = small_inputs()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_started).result() == threads - 1


@both_weightings
def test_two_python_threads_share_a_layer(architecture):
    layer, _ = make_layer(CPU, architecture)
    batches, together = [make_batch(CPU, 5, 400), make_batch(CPU, 3, 900)], threading.Barrier(2)

    def work(batch):
        together.wait(60)
        return [dict(enumerate(step(layer, *batch))) for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        for batch, results in zip(batches, pool.map(work, batches), strict=True):
            for result in results:
                assert_identical(result, dict(enumerate(step(layer, *batch))))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs_after_the_parent_has(set_threads):
    set_threads(2)
    layer, hidden = TAE(12, backend="native").requires_grad_(False), torch.randn(8, 200, 12)
    expected = layer(hidden)
    options = {"batch_size": None, "num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
    (found,) = DataLoader([hidden], collate_fn=layer, **options)
    torch.testing.assert_close(found, expected)
