"""What the eight networks share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tae_fast.classify.networks.backbones import PADDING
from tae_fast.classify.networks.batch import Batch, spread, word_vectors
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead, Targets


class Normalize(nn.Module):
    """Scales each document's features to a root mean square of 1, and takes away what all documents share.

    Features well below `knee` stay small, so that little evidence does not pass for much. Without the second step, a
    rare label that learns from one document would rise for all of them. As in batch normalisation, training takes the
    batch's mean, and prediction a running one.
    """

    mean: Tensor
    inertia = 8  # the running mean counts as so many documents of the batch, so that even a batch of one learns
    whole_batch: Callable[[Tensor, int], tuple[Tensor, int]] | None = None  # where several ranks share a batch

    def __init__(self, width: int, knee: float = 0.1) -> None:
        super().__init__()
        self.knee = knee
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        features = features * (features.square().mean(-1, keepdim=True) + self.knee**2).rsqrt()
        if not self.training:
            return features - self.mean
        rows = features.flatten(0, -2)
        total, count = rows.sum(0), len(rows)
        if self.whole_batch:
            total, count = self.whole_batch(total, count)
        mean = (total + self.inertia * self.mean) / (count + self.inertia)
        self.mean.lerp_(total.detach().to(self.mean.dtype) / count, 0.1)
        return features - mean


class Network(nn.Module):
    """Documents to features, and a label head on those. Documents are a `Batch`, or tokens, [B, L], padded with 0."""

    output: nn.Module

    @property
    def head(self) -> LabelHead:
        head = self.output[-1] if isinstance(self.output, nn.Sequential) else self.output
        assert isinstance(head, LabelHead)
        return head

    def features(self, documents: Batch | Tensor) -> Tensor:
        """The head's input, [B, F]."""
        raise NotImplementedError

    def forward(self, documents: Batch | Tensor) -> Tensor:
        """The logits, [B, labels]."""
        return self.head(self.features(documents))

    def loss(self, documents: Batch | Tensor, targets: Targets, scale: float = 1.0, floor: float = 0.0) -> Tensor:
        return self.head.loss(self.features(documents), targets, scale, floor)

    @torch.no_grad()
    def top(self, documents: Batch | Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.head.top(self.features(documents), k)


class WordNetwork(Network):
    """One that begins with word vectors. `word_dropout` draws one mask for each distinct word of a `Batch`."""

    def __init__(self, embedding: nn.Embedding, word_dropout: float) -> None:
        super().__init__()
        self.embedding = embedding
        self.word_dropout = Dropout(word_dropout)

    def distinct_vectors(self, batch: Batch) -> Tensor:
        """[R, E]."""
        return self.word_dropout(word_vectors(self.embedding, batch))

    def padded_vectors(self, documents: Batch | Tensor) -> tuple[Tensor, Tensor]:
        """[B, L, E], and which places are real, [B, L]."""
        if isinstance(documents, Tensor):
            return self.word_dropout(self.embedding(documents)), documents != PADDING
        words, real = documents.rectangle()
        return spread(self.distinct_vectors(documents), words), real
