"""The output and every gradient of each backend against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from problems import (
    ARCHITECTURES,
    DTYPES,
    EXTRAS,
    LAYOUTS,
    MASKS,
    assert_accurate,
    both_weightings,
    every_architecture,
    every_dtype,
    every_layout,
    make_problem,
)
from tae_fast.backends.cpu_products import MIN_PRODUCTS_PER_NUMBER


def _gradcheck(kernels, architecture, **options):
    sizes = {"length": 4, "width": 3, "topics": 2, "attention_dim": 3}
    problem = make_problem(kernels, architecture, dtype=torch.float64, **sizes, **options)

    def encode(*tensors):
        named = dict(zip(problem.tensors, tensors, strict=True))
        return tuple(problem.results(named, kernels.backend, problem.layout).values())

    tensors = [tensor.requires_grad_() for tensor in problem.tensors.values()]
    assert torch.autograd.gradcheck(encode, tensors, fast_mode=kernels.simulated or bool(options))


@every_architecture
def test_gradcheck(kernels, calls, architecture):
    _gradcheck(kernels, architecture)
    assert calls["backward"]


@both_weightings
@every_layout
def test_gradcheck_of_every_result(target, calls, architecture, layout):
    _gradcheck(target, architecture, layout=layout, extras=EXTRAS)
    assert calls["backward"] and (calls["topic_vectors_backward"] or target.module in ("cpu", "fallback"))


SIZES = {"length": 37, "width": 21, "topics": 5, "attention_dim": 35}


@every_architecture
@every_dtype
@every_layout
def test_parity(kernels, calls, architecture, dtype, layout):
    assert_accurate(make_problem(kernels, architecture, dtype=dtype, layout=layout, **SIZES), kernels)
    assert calls == {"forward": 1, "backward": 1}


@every_architecture
@pytest.mark.parametrize("layout, dtype", list(zip([*LAYOUTS, "jagged"], DTYPES, strict=True)), ids=str)
def test_parity_of_every_result(kernels, calls, architecture, dtype, layout):
    assert_accurate(make_problem(kernels, architecture, dtype=dtype, layout=layout, extras=EXTRAS, **SIZES), kernels)
    apart = {} if kernels.module in ("cpu", "fallback") else {"topic_vectors": 1, "topic_vectors_backward": 1}
    assert calls == {"forward": 2, "backward": 2, **apart}


@both_weightings
@every_dtype
def test_parity_at_the_papers_sizes(kernels, architecture, dtype):
    if kernels.simulated and dtype != torch.float32:
        pytest.skip("too slow in simulation; fp32 runs")
    batch, length = (40, 500) if kernels.device == "cuda" else (1, 20) if kernels.simulated else (3, 70)
    sizes = {"batch": batch, "length": length, "width": 300, "topics": 30, "attention_dim": 256}
    assert_accurate(make_problem(kernels, architecture, dtype=dtype, **sizes), kernels)


def _sizes(kernels):
    """Triton compiles for each width, number of topics and attention size, so on a GPU those are few."""
    if kernels.name == "triton-gpu":
        return st.sampled_from([{"width": 21, "topics": 5, "attention_dim": 35}])
    topics = st.integers(1, 9 if kernels.simulated else 40)
    if kernels.integers:  # A user gets the integer route only from about this size on.
        wide = st.integers(2 * MIN_PRODUCTS_PER_NUMBER, 90)
        return st.fixed_dictionaries({"width": wide, "topics": topics, "attention_dim": wide})
    return st.fixed_dictionaries({"width": st.integers(1, 40), "topics": topics, "attention_dim": st.integers(1, 70)})


def test_random_problems(kernels):
    @settings(max_examples=12 if kernels.simulated else 100)
    @given(
        architecture=st.sampled_from(list(ARCHITECTURES.values())),
        permuted=st.booleans(),
        query_scale=st.sampled_from([1, 4, 16, 64]),
        sizes=_sizes(kernels),
        options=st.fixed_dictionaries(
            {
                "batch": st.integers(1, 3),
                "length": st.integers(1, 70),
                "dtype": st.sampled_from(DTYPES),
                "mask": st.sampled_from(MASKS),
                "layout": st.sampled_from(LAYOUTS),
                "extras": st.sampled_from([(), EXTRAS]),
                "scale": st.sampled_from([1, 0.01, 10]),
                "seed": st.integers(0, 1000),
            }
        ),
    )
    def check(architecture, permuted, query_scale, sizes, options):
        problem = make_problem(kernels, architecture, **sizes, **options)
        problem.tensors["topics"] *= query_scale
        if permuted:
            problem.tensors["hidden"] = problem.tensors["hidden"].mT.contiguous().mT
        if problem.real.any():  # otherwise no kernel need run
            assert_accurate(problem, kernels, cancelling=True)

    check()
