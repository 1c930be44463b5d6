"""Inputs on which a fast formula would lose digits that plain PyTorch keeps, and the rule that judges them."""

import pytest
import torch

from accuracy import misses
from problems import EXTRAS, assert_accurate, both_weightings, every_architecture, every_dtype, make_problem
from targets import FALLBACK

SHARED = {"per_topic": False, "gate": "topic"}
SIZES = {"length": 37, "width": 21, "topics": 5, "attention_dim": 35}


@every_dtype
@pytest.mark.parametrize("cancelling", [False, True])
def test_the_rule_rejects_a_gradient_of_zeros(dtype, cancelling):
    problem = make_problem(FALLBACK, SHARED, length=20, width=300, topics=30, attention_dim=256, dtype=dtype)
    plain = problem.run("reference")
    assert not misses(plain, problem, cancelling)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in plain.items()}
    assert misses(zeros, problem, cancelling).keys() == plain.keys()


def _scale(problem, columns=slice(None), *, queries=1, keys=1, scores=1):
    """Scales some columns of the attention space."""
    tensors = problem.tensors
    tensors["query_weight"][..., columns, :] *= queries
    tensors["key_weight"][..., columns, :] *= keys
    tensors["score_weight"][..., columns] *= scores
    if "query_bias" in tensors:
        tensors["query_bias"][..., columns] *= queries


@both_weightings
@pytest.mark.parametrize("size", [1e-1, 1e-2, 1e-3, 1e-5])
@pytest.mark.parametrize("large_scores", [False, True], ids=["", "large w1"])
def test_small_arguments_of_tanh(kernels, architecture, size, large_scores):
    problem = make_problem(kernels, architecture, **SIZES)
    _scale(problem, queries=size, keys=size, scores=1 / size if large_scores else 1)
    assert_accurate(problem, kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [slice(None), slice(20, 21)], ids=["all columns", "one column"])
def test_small_arguments_among_ordinary_ones(kernels, dtype, columns):
    problem = make_problem(kernels, SHARED, dtype=dtype, layout="packed", **SIZES)
    _scale(problem, columns, queries=1e-4, keys=1e-4, scores=1e4)
    assert_accurate(problem, kernels)


def test_small_arguments_beside_large_rows_that_are_not_used(kernels):
    problem = make_problem(kernels, SHARED, mask="holes", **SIZES)
    _scale(problem, queries=1e-4, keys=1e-4, scores=1e4)
    problem.tensors["hidden"][~problem.mask] = 1e4
    assert_accurate(problem, kernels)


@both_weightings
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cause", ["peaked softmax", "large inputs"])
def test_sharp_attention(kernels, architecture, cause, seed):
    problem = make_problem(kernels, architecture, scale=30 if cause == "large inputs" else 1, seed=seed, **SIZES)
    _scale(problem, scores=100 if cause == "peaked softmax" else 1)
    assert_accurate(problem, kernels)


@every_architecture
@pytest.mark.parametrize("extras", [(), EXTRAS], ids=["output", "every result"])
def test_tokens_with_a_large_common_component(kernels, architecture, extras):
    """The keys and the gate are kept from saturating, so that the gradients are not simply 0."""
    problem = make_problem(kernels, architecture, **SIZES | {"length": 150}, mask="none", extras=extras)
    problem.tensors["hidden"] += 300
    problem.tensors["key_weight"] -= problem.tensors["key_weight"].mean(-1, keepdim=True)
    problem.tensors["gate_down"] /= 300
    assert_accurate(problem, kernels)


@both_weightings
@pytest.mark.parametrize("layout", ["packed", "indexed"])
def test_the_reference_takes_every_layout(architecture, layout):
    problem = make_problem(FALLBACK, architecture, batch=4, dtype=torch.float64, layout=layout, extras=EXTRAS)
    problem.mask[1] = False
    torch.testing.assert_close(problem.run("reference", layout=layout), problem.run("reference"))


@pytest.mark.parametrize("large", ["keys", "queries"])
@pytest.mark.parametrize("signs", [(1, -1), (1,), (-1,)], ids=str)
def test_arguments_of_5_to_8(kernels, large, signs):
    """The gradients then come from slopes 1 - tanh^2 of 1e-4 and less."""
    problem = make_problem(kernels, SHARED, **SIZES | {"width": 35})
    tensors = problem.tensors
    tensors["key_weight"].copy_(torch.eye(35)), tensors["topics"].copy_(torch.eye(5))
    tensors["hidden"] *= 0.3
    tensors["query_weight"] *= 0.3
    chosen = tensors["hidden" if large == "keys" else "query_weight"]
    chosen.copy_(torch.tensor(signs)[torch.randint(len(signs), chosen.shape)] * (5 + 3 * torch.rand(chosen.shape)))
    tensors["gate_down"] /= 8
    assert_accurate(problem, kernels)


@pytest.mark.parametrize("size", [0.1, 0.45, 1.9])
def test_many_score_weights_of_one_sign(kernels, size):
    problem = make_problem(kernels, SHARED, **SIZES | {"attention_dim": 1024, "length": 20})
    problem.tensors["score_weight"].fill_(size)
    _scale(problem, queries=0.3, keys=0.1)
    assert_accurate(problem, kernels)


@pytest.mark.parametrize("biased", [False, True], ids=["by w1", "by the bias"])
def test_the_logarithm_of_tiny_attention(kernels, biased):
    """A loss of -log(attention) is finite, and has its gradient, down to float32's least normal numbers."""
    problem = make_problem(kernels, SHARED, length=60, mask="none", extras=["weights"], biased=biased)
    if biased:
        problem.tensors["score_bias"].uniform_(-70, 0)
    else:
        spread = problem.run("reference", wanted=())["result weights"].log().min()
        _scale(problem, scores=-80 / spread.item())
        while problem.run("reference", wanted=())["result weights"].min() < 1e-36:
            _scale(problem, scores=0.95)
    weights = problem.run("reference", wanted=())["result weights"]
    assert 1e-37 < weights.min() < 1e-27
    problem.extras["weights"] = -1 / weights
    tolerance = 1e-2 if kernels.integers and not biased else 1e-3  # TF32 is off by about 1e-4 of a score of 80.
    assert (assert_accurate(problem, kernels)["result weights"] / weights - 1).abs().max() < tolerance


def test_a_softmax_that_is_one_hot_beyond_float64(kernels):
    """The scores' gradient then no longer sums to 0, so w1's may leave out no constant of the tanh."""
    sizes = {"length": 48, "width": 32, "topics": 4, "attention_dim": 32}
    problem = make_problem(kernels, SHARED, **sizes, mask="none", extras=["weights"])
    problem.tensors["score_weight"] *= 1000
    assert problem.run("reference", wanted=())["result weights"].topk(2).values[..., 1].max() < 1e-17
    assert_accurate(problem, kernels)
