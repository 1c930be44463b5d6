"""A document's results must not depend, beyond the accuracy rule, on what else is in the call or on how it is cut up.

Backends choose among forms of tanh by the sizes of numbers, so these batches mix sizes.
"""

import random

import pytest
import torch

from accuracy import misses_of_one_document
from problems import ARCHITECTURES, EXTRAS, LAYOUTS, assert_accurate, make_problem
from tae_fast.backends import cpu_chunks

SHARED = ARCHITECTURES["shared-topic"]
TOKEN_SCALES = 1e-5, 1e-3, 1e-2, 1, 1, 6, 100


def mixed_problem(target, seed):
    """Each half of each document has a scale of its own, and so have the queries and the score weights."""
    draw = random.Random(seed)
    architecture = ARCHITECTURES[draw.choice([*ARCHITECTURES, "shared-topic", "shared-feature"])]
    length = draw.choice([33, 65] if target.simulated else [33, 65, 129, 257])
    options = {"layout": draw.choice(LAYOUTS), "extras": draw.choice([(), (), EXTRAS]), "mask": "holes", "seed": seed}
    sizes = {"batch": 3, "length": length, "rows": 3 * length, "width": 21, "topics": 5, "attention_dim": 32}
    problem = make_problem(target, architecture, **options, **sizes)
    tensors, queries = problem.tensors, draw.choice([0, 1e-4, 1e-2, 0.1, 1, 1, 4])
    for part in tensors["hidden"].view(-1, 21).tensor_split(6):
        part *= draw.choice(TOKEN_SCALES)
    if problem.index is not None:  # a document repeats rows of its own
        problem.index = (problem.index % length + length * torch.arange(3).to(target.device)[:, None]).sort().values
    for name in {"query_weight", "query_bias"} & tensors.keys():
        tensors[name] *= queries
    tensors["score_weight"] *= draw.choice([1, 1, 8, 30, 300])
    if draw.random() < 0.3:
        tensors["score_weight"].abs_()
    tensors["gate_down"] /= tensors["hidden"].std().clamp(min=1)
    return problem


@pytest.fixture
def cut_up(monkeypatch):
    """Sets the CPU backend's threads and its chunks' size."""

    def choose(threads, rows):
        torch.set_num_threads(threads)
        monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", rows)

    before = torch.get_num_threads()
    yield choose
    torch.set_num_threads(before)


def test_each_document_of_a_mixed_batch_keeps_the_rule(kernels, cut_up):
    for seed in range(10 if kernels.simulated else 40):
        if kernels.module == "cpu":
            cut_up(1 + seed % 3, [16, 32, 64, 4096][seed % 4])
        assert not misses_of_one_document(mixed_problem(kernels, seed), kernels, seed % 3), f"seed {seed}"


@pytest.mark.parametrize("layout", ["padded", "indexed"])
def test_the_halves_of_a_long_document_agree_on_their_scores(kernels, cut_up, layout):
    """Score weights of one sign have a large sum, which no form of tanh may leave out alone."""
    length = 256 if kernels.simulated else 8192
    options = {"batch": 1, "length": length, "rows": length, "attention_dim": 32, "mask": "none", "layout": layout}
    problem = make_problem(kernels, SHARED, **options)
    problem.tensors["topics"].zero_(), problem.tensors["score_weight"].fill_(2.5)
    problem.tensors["hidden"].view(length, -1)[length // 2 :] *= 1e-3
    cut_up(1, 4096)
    assert_accurate(problem, kernels)


@pytest.mark.parametrize("queries", [0, 1e-4, 1e-2])
def test_a_document_of_small_keys_among_ordinary_ones(kernels, queries):
    problem = make_problem(kernels, SHARED, batch=4, length=37, width=21, topics=5, attention_dim=32)
    problem.tensors["query_weight"] *= queries
    problem.tensors["hidden"][1] *= 1e-5
    assert not misses_of_one_document(problem, kernels, 1)
