"""Vanilla-TAE for inference: a score depends on the word alone, so a table replaces the projection and the tanh."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from tae_fast import reference
from tae_fast.classify.networks.backbones import PADDING
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.models import VanillaTAE
from tae_fast.classify.networks.network import Network
from tae_fast.module import TAE

TERMS_AT_ONCE = 1 << 21  # The table is made in chunks whose [words, topics, attention] tensor has this size.


class FrozenEncoder(nn.Module):
    """`tae(vectors[tokens], tokens != 0)` from copies of the weights: [B, L] to [B, D].

    With `by_topic` it is `tae.topic_vectors`.
    """

    vectors: Tensor  # [V, D]
    scores: Tensor  # [V, N]
    means: Tensor  # [V, 1]: each vector's mean, for the topic gate.
    gate_down: Tensor
    gate_up: Tensor

    @torch.no_grad()
    def __init__(self, tae: TAE, vectors: Tensor, by_topic: bool = False) -> None:
        super().__init__()
        self.by_topic = by_topic
        queries = reference.project_topics(tae.topics, tae.query_weight, tae.query_bias)
        vectors, scores = vectors.clone(), vectors.new_empty(len(vectors), tae.num_topics)
        words = max(1, TERMS_AT_ONCE // queries.numel())
        for chunk, rows in zip(vectors.split(words), scores.split(words), strict=True):
            rows.copy_(reference.score(chunk[None], queries, tae.key_weight, tae.score_weight)[0].T)
        # No mask is needed: padding gets weight only in an empty document, where its vector makes the output zero.
        scores[PADDING], vectors[PADDING] = torch.finfo(scores.dtype).min, 0
        self.feature_gate = tae.gate == "feature"
        self.register_buffer("vectors", vectors)
        self.register_buffer("scores", scores)
        self.register_buffer("means", vectors.mean(1, keepdim=True))
        self.register_buffer("gate_down", tae.gate_down.clone())
        self.register_buffer("gate_up", tae.gate_up.clone())

    def forward(self, tokens: Tensor) -> Tensor:
        weights = embedding(tokens, self.scores).mT.softmax(2)  # [B, N, L]
        if self.by_topic:
            return (weights @ embedding(tokens, self.vectors)).squeeze(1)

        def pool(share: Tensor) -> Tensor:
            return embedding_bag(tokens, self.vectors, per_sample_weights=share, mode="sum")

        if self.feature_gate:
            pooled = pool(weights.sum(1))
            return pooled * reference.compute_gate(pooled / weights.shape[1], self.gate_down, self.gate_up)
        summary = (weights @ embedding(tokens, self.means)).squeeze(2)  # [B, N]
        gate = reference.compute_gate(summary, self.gate_down, self.gate_up)
        return pool((gate[:, None, :] @ weights).squeeze(1))


class FrozenVanillaTAE(Network):
    def __init__(self, model: VanillaTAE) -> None:
        super().__init__()
        self.encoder = FrozenEncoder(cast(TAE, model.encoders[0]), model.embedding.weight, model.reads_topics)
        self.normalize, self.output = copy.deepcopy(model.normalize), copy.deepcopy(model.output)

    def features(self, documents: Batch | Tensor) -> Tensor:
        if not isinstance(documents, Tensor):
            raise TypeError("a frozen network takes padded tokens, [B, L]")
        return self.normalize(self.encoder(documents))


def freeze(model: VanillaTAE) -> FrozenVanillaTAE:
    """A snapshot that gives the logits of `model.eval()`. It shares nothing with the model, which may train on."""
    if not isinstance(model, VanillaTAE):
        raise TypeError(f"only in VanillaTAE does a score depend on the word alone; this is a {type(model).__name__}")
    return FrozenVanillaTAE(model).requires_grad_(False).eval()
