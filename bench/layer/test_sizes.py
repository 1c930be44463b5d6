"""The layer beside its own key projection at small and large sizes, and beside a transformer that feeds it."""

import pytest
import torch

import peers
from workloads import AUTHORS

# For each case, the keywords of the workload and the number of rounds.
SIZES = {
    "the paper's sizes": ({}, 21),
    "D=128": ({"width": 128}, 21),
    "D=768": ({"width": 768}, 11),
    "per-topic weights, B=8": ({"batch": 8, **AUTHORS}, 5),
    "one document of 32 tokens": ({"batch": 1, "length": 32}, 2001),
    "4,096 documents of 8 tokens, D=64": ({"batch": 4096, "length": 8, "width": 64}, 21),
    "512 documents of 50 tokens, D=16, N=8, A=16": (
        {"batch": 512, "length": 50, "width": 16, "topics": 8, "attention_dim": 16},
        101,
    ),
}
ENCODERS = {
    "MiniLM-L6": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "BERT-base": {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072},
}


@pytest.mark.parametrize("mode", ["forward", "step"])
@pytest.mark.parametrize("case", SIZES)
def test_sizes(race, workload, case, mode):
    sizes, rounds = SIZES[case]
    work = workload(mode, **sizes)
    race(work.floors() | work.fused() | work.with_torchs_product(), rounds)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_behind_a_transformer(race, workload, device, encoder):
    """A training step of the Hugging Face classifier, with random weights, beside a step of its pooling alone."""
    transformers = pytest.importorskip("transformers")
    from tae_fast.integrations.transformers import TAEConfig, TAEForSequenceClassification

    work = workload("step", batch=4, length=128, width=ENCODERS[encoder]["hidden_size"], gate="feature")
    config = TAEConfig(transformers.BertConfig(**ENCODERS[encoder]))
    model = TAEForSequenceClassification(config).to(device, work.hidden.dtype).train()
    tokens = torch.randint(1000, work.hidden.shape[:2], device=device)
    labels, weights = torch.zeros_like(tokens[:, 0]), list(model.parameters())
    whole = {"the whole model": lambda: torch.autograd.grad(model(tokens, labels=labels).loss, weights)}
    race(whole | work.fused() | work.agreeing({"broadcast": peers.broadcast}), rounds=3)
