"""What the classifier asks of a GPU: topic vectors of indexed words with a score bias. It needs no corpus."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import embedding, linear

import peers
from tae_fast import TAE, reference
from workloads import Workload

WIDTH, ATTENTION_DIM, VOCABULARY = 256, 32, 40_000


@pytest.fixture(autouse=True)
def on_a_gpu(device, pytestconfig):
    if device.type != "cuda" and not pytestconfig.getoption("--quick"):
        pytest.skip("needs a GPU; --quick rehearses it")


class Vectors(TAE):
    forward = TAE.topic_vectors


def plain(layer, rows, offsets, index, score_bias):
    """Each word is scored once. The documents are equally long, so this peer spends nothing on padding."""
    queries, documents = reference.project_topics(layer.topics, layer.query_weight, None), len(offsets) - 1
    scores = ((linear(rows, layer.key_weight)[:, None, :] + queries).tanh() * layer.score_weight).sum(2)
    scores = (embedding(index, scores) + score_bias[:, None]).unflatten(0, (documents, -1))
    return scores.softmax(1).mT @ embedding(index, rows).unflatten(0, (documents, -1))


def dense_product(rows, tokens, topics):
    """A step of [T, D] x [D, N], which has as many operations as the topic vectors alone."""
    factors = [rows.new_empty(shape).normal_().requires_grad_() for shape in [(tokens, WIDTH), (WIDTH, topics)]]
    gradient = rows.new_empty(tokens, topics).normal_()
    return lambda: torch.autograd.grad(torch.mm(*factors), factors, gradient)


@pytest.mark.parametrize("documents, length, topics", [(128, 170, 32), (128, 170, 128), (8, 2000, 128)])
def test_head_vectors(race, device, pytestconfig, documents, length, topics):
    if pytestconfig.getoption("--quick"):
        documents, length = 2, 16
    torch.manual_seed(0)
    where = {"device": device, "dtype": getattr(torch, pytestconfig.getoption("--dtype"))}
    words = torch.multinomial(1 / torch.arange(1, VOCABULARY + 1), documents * length, replacement=True)  # Zipf's law
    layer = Vectors(WIDTH, topics, attention_dim=ATTENTION_DIM, **where)
    work = Workload(layer, torch.empty(0, WIDTH, **where), {}, training=True)
    work = work.packed([length] * documents, words.unique(return_inverse=True)[1])
    work.layout["score_bias"] = torch.rand(len(words), **where)
    floor = {"dense product": dense_product(work.hidden, len(words), topics)}
    race(floor | work.fused() | work.replayed() | work.agreeing({"plain": plain, "compiled": peers.compiled(plain)}), 9)


def test_head_score_bias(race, workload):
    """At the paper's sizes, with the bias's gradient. A replayed graph shows the kernels' time without the host's."""
    work = workload("step")
    bias = torch.rand(work.hidden.shape[:2], device=work.hidden.device, requires_grad=True)
    biased = replace(work, layout={"score_bias": bias})
    with_bias = {f"{name}, with a bias": call for name, call in (biased.fused() | biased.replayed()).items()}
    race(work.fused() | work.replayed() | with_bias, rounds=9)
