"""What the eight networks share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tae_fast.classify.networks.backbones import PADDING
from tae_fast.classify.networks.batch import Batch, spread, word_vectors
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead, Targets
from tae_fast.classify.networks.rows import sent


class Normalize(nn.Module):
    """Scales each document's features to a root mean square of 1, and takes away what all documents share.

    Features well below `knee` stay small, so that little evidence does not pass for much. Without the second step, a
    rare label that learns from one document would rise for all of them. As in batch normalisation, training takes the
    batch's mean, and prediction a running one.
    """

    mean: Tensor
    inertia = 8  # the running mean counts as so many documents of the batch, so that even a batch of one learns
    whole_batch: Callable[[Tensor, int], tuple[Tensor, int]] | None = None  # where several ranks share a batch

    def __init__(self, shape: int | tuple[int, ...], knee: float = 0.1) -> None:
        """`shape` is that of the mean. Its last dimension is the features."""
        super().__init__()
        self.knee = knee
        self.register_buffer("mean", torch.zeros(shape))

    def scale(self, features: Tensor) -> Tensor:
        return (features.square().mean(-1, keepdim=True) + self.knee**2).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.scale(features)
        if not self.training:
            return features - self.mean
        rows = features.reshape(-1, *self.mean.shape)
        total, count = rows.sum(0), len(rows)
        if self.whole_batch:
            total, count = self.whole_batch(total, count)
        mean = (total + self.inertia * self.mean) / (count + self.inertia)
        self.mean.lerp_(total.detach().to(self.mean.dtype) / count, 0.1)
        return features - mean


class Parts(NamedTuple):
    """A network's weights, by what they do. Each that is trained is in one part."""

    words: list[Tensor]  # the word vectors
    labels: list[Tensor]  # the label head's matrix
    transformer: list[Tensor]  # layers of that kind, pretrained or not
    prior: list[Tensor]  # how much a word counts before any topic looks at it
    rest: list[Tensor]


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

    def transformer_weights(self) -> list[nn.Parameter]:
        return []

    def parts(self) -> Parts:
        prior = getattr(self, "prior", None)
        named = (
            [self.embedding.weight],
            [self.head.weight],
            self.transformer_weights(),
            [] if prior is None else [prior],
        )
        taken = {id(weight) for part in named for weight in part}
        rest = [weight for weight in self.parameters() if id(weight) not in taken]
        return Parts(*([weight for weight in part if weight.requires_grad] for part in (*named, rest)))

    def distinct_vectors(self, batch: Batch) -> Tensor:
        """[R, E]."""
        return self.word_dropout(word_vectors(self.embedding, batch))

    def padded_vectors(self, documents: Batch | Tensor) -> tuple[Tensor, Tensor]:
        """[B, L, E], and which places are real, [B, L]."""
        if isinstance(documents, Tensor):
            return self.word_dropout(self.embedding(documents)), documents != PADDING
        words, real = documents.rectangle()
        return spread(self.distinct_vectors(documents), words), sent(real, self.embedding.weight.device)
