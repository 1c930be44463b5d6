"""A document's results must not depend, beyond the accuracy rule, on what else is in the call or on how it is cut up.

Backends choose among forms of tanh by the sizes of numbers, so these batches mix sizes.
"""

import random
from dataclasses import replace

import pytest
import torch

from accuracy import misses
from problems import ARCHITECTURES, EXTRAS, LAYOUTS, assert_accurate, make_problem
from tae_fast.backends import cpu_chunks

SHARED = ARCHITECTURES["shared-topic"]
FLUSHED = 1e-36  # the CPU kernels count subnormal numbers as 0, and a softmax here can be that peaked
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


def _only(document, tensor):
    return tensor * (torch.arange(len(tensor), device=tensor.device) == document).view(-1, *[1] * (tensor.dim() - 1))


def misses_of_one_document(problem, target, document):
    """With a loss on this document only, its results in the batch are judged as if it had been alone."""
    own = slice(document, document + 1)
    extras = {name: _only(document, tensor) for name, tensor in problem.extras.items()}
    found = replace(problem, grad_output=_only(document, problem.grad_output), extras=extras).run(target.backend)
    by_document = {name for name in found if name == "output" or name.startswith("result")}
    by_document |= {"hidden"} if problem.index is None else set()
    alone = replace(
        problem,
        tensors={name: tensor[own] if name in by_document else tensor for name, tensor in problem.tensors.items()},
        extras={name: tensor[own] for name, tensor in problem.extras.items()},
        mask=problem.mask[own],
        index=None if problem.index is None else problem.index[own],
        grad_output=problem.grad_output[own],
    )
    found = {name: tensor[own] if name in by_document else tensor for name, tensor in found.items()}
    return misses(found, alone, cancelling=True, flushed=FLUSHED if target.module == "cpu" else 0.0)


@pytest.fixture
def cut_up(monkeypatch):
    """Sets the CPU backend's threads and its chunks' size."""

    def choose(threads, rows):
        torch.set_num_threads(threads)
        monkeypatch.setattr(cpu_chunks, "CHUNK_ROWS", rows)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # whose chunks have a size of their own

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
