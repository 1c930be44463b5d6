"""`topic_vectors` on the indexed words of real text, as the classifier calls it, beside a product of the same size."""

from dataclasses import replace

import pytest
import torch

import peers
import real_text
from tae_fast import TAE, products
from tae_fast.internals import onednn_product

WIDTH, ATTENTION_DIM = 256, 32


def _dense(states, topics):
    """A step of a [T, D] x [D, N] product: the multiplications of pooling T tokens for N topics, and nothing else."""
    weight = states.new_empty(WIDTH, topics).normal_().requires_grad_()
    gradient = states.new_empty(len(states), topics).normal_()
    contenders = {"dense product": lambda: torch.autograd.grad(states @ weight, [states, weight], gradient)}

    @torch.no_grad()
    def by_onednn():
        for rows, grad in zip(states.split(4096), gradient.split(4096), strict=True):
            onednn_product(rows, weight), onednn_product(grad, weight.T), onednn_product(grad.T, rows)

    return contenders | (
        {"dense product, oneDNN": by_onednn} if states.is_cpu and products.takes_onednn(states.dtype) else {}
    )


@pytest.mark.parametrize("topics", [32, 128])
def test_topic_vectors(race, workload, texts, pytestconfig, topics):
    documents = real_text.documents(texts, *((2, 16) if pytestconfig.getoption("--quick") else (128, 500)))
    work = workload("step", batch=1, length=1, width=WIDTH, topics=topics, attention_dim=ATTENTION_DIM)
    work = replace(work, method=TAE.topic_vectors)
    lengths, index = [len(words) for words in documents], torch.cat(documents)
    indexed = work.packed(lengths, index)

    words, counts = zip(*(words.unique(return_counts=True) for words in documents), strict=True)
    counted = work.packed([len(each) for each in words], torch.cat(words))
    counted.layout["score_bias"] = torch.cat(counts).log().to(work.hidden.device).requires_grad_()

    ours = indexed.fused() | indexed.with_torchs_product() | {"distinct words and a bias": counted.ours()}
    plain = indexed.agreeing({"compiled, padded": peers.padded_topic_vectors})
    race(_dense(work.packed(lengths).hidden, topics) | ours | plain, rounds=21)
