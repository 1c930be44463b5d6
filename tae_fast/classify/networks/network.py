"""What all the networks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tae_fast.classify.devices import to_device
from tae_fast.classify.networks.backbones import PADDING
from tae_fast.classify.networks.batch import Batch, token_vectors, word_vectors
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.losses import Targets, binary_cross_entropy
from tae_fast.classify.networks.rows import RowGradients


class Normalize(nn.Module):
    """Scales each document's features to a root mean square of 1, and subtracts the mean over documents.

    Features well below `epsilon` stay small, so that little evidence does not pass for much. Without the subtraction, a
    rare label that learns from one document would rise for all of them. As in batch normalisation, training takes the
    batch's mean, and prediction a running one.
    """

    mean: Tensor
    momentum = 0.1  # Each batch moves the running mean this share of the way to its own.
    running_documents = 8  # The running mean joins a batch as this many documents, so that even a batch of one learns.
    # Where several processes share a batch, this turns one's sum of features and count of documents into the totals.
    whole_batch: Callable[[Tensor, int], tuple[Tensor, int]] | None = None

    def __init__(self, shape: int | tuple[int, ...], epsilon: float = 0.1) -> None:
        """`shape` is that of the mean. Its last dimension is the features."""
        super().__init__()
        self.epsilon = epsilon
        self.register_buffer("mean", torch.zeros(shape))

    def scale(self, features: Tensor) -> Tensor:
        return (features.square().mean(-1, keepdim=True) + self.epsilon**2).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.scale(features)
        if not self.training:
            return features - self.mean
        rows = features.reshape(-1, *self.mean.shape)
        total, count = rows.sum(0), len(rows)
        if self.whole_batch:
            total, count = self.whole_batch(total, count)
        mean = (total + self.running_documents * self.mean) / (count + self.running_documents)
        self.mean.lerp_(total.detach().to(self.mean.dtype) / count, self.momentum)
        return features - mean


class ParameterGroups(NamedTuple):
    """A network's trainable weights by what they do, so that a recipe can give each group an optimizer."""

    words: list[Tensor]  # The table of word vectors.
    labels: list[Tensor]  # The label head's matrix.
    transformer: list[Tensor]  # The weights of transformer layers, pretrained or not.
    prior: list[Tensor]  # The weights that say how much a word counts before any topic looks at it.
    rest: list[Tensor]


class Network(nn.Module):
    """Turns documents into features, and has a label head on those.

    Documents are a `Batch`, or tokens, [B, L], padded on the right with 0.
    """

    output: nn.Module  # This is the label head, or layers that end in it.
    _row_gradients: RowGradients | None = None

    @property
    def head(self) -> LabelHead:
        head = self.output[-1] if isinstance(self.output, nn.Sequential) else self.output
        assert isinstance(head, LabelHead)
        return head

    def features(self, documents: Batch | Tensor) -> Tensor:
        """The head's input, [B, F], or [B, G, F] for a head of G groups."""
        raise NotImplementedError

    def forward(self, documents: Batch | Tensor) -> Tensor:
        """The logits, [B, labels]."""
        return self.head(self.features(documents))

    def loss(self, documents: Batch | Tensor, targets: Targets, scale: float = 1.0, floor: float = 0.0) -> Tensor:
        """The summed binary cross-entropy. `losses.binary_cross_entropy` explains `scale` and `floor`."""
        return binary_cross_entropy(self.head, self.features(documents), targets, scale, floor, self._row_gradients)

    @contextmanager
    def sparse_gradients(self) -> Iterator[RowGradients]:
        """The backward of a loss that is taken in this block puts its sparse gradients in the yielded dictionary.

        Any other backward makes them dense and adds them to `grad`, as usual.
        """
        self._row_gradients = {}
        try:
            yield self._row_gradients
        finally:
            self._row_gradients = None

    @torch.no_grad()
    def top(self, documents: Batch | Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest logits and their labels. Both are [B, k]."""
        return self.head.top(self.features(documents), k)


class WordNetwork(Network):
    """A network that begins with word vectors. `word_dropout` draws one mask for each distinct word of a `Batch`."""

    wants_cache = False  # Whether training should offer it the documents through `cache_states` first.

    def __init__(self, embedding: nn.Embedding, word_dropout: float) -> None:
        super().__init__()
        self.embedding = embedding
        self.word_dropout = Dropout(word_dropout)

    def transformer_weights(self) -> list[nn.Parameter]:
        return []

    def prior_weights(self) -> list[nn.Parameter]:
        return []

    def parameter_groups(self) -> ParameterGroups:
        named = [self.embedding.weight], [self.head.weight], self.transformer_weights(), self.prior_weights()
        taken = {id(weight) for group in named for weight in group}
        rest = [weight for weight in self.parameters() if id(weight) not in taken]
        return ParameterGroups(*([weight for weight in group if weight.requires_grad] for group in (*named, rest)))

    def sharpen_attention(self, vector_std: float) -> None:
        """Changes the first weights so that the attention tells words apart from the first step.

        `vector_std` is the word vectors' standard deviation. Call it without gradients.
        """

    def cache_states(self, batch: Batch) -> bool:
        """Stores what frozen layers make of these documents, for every epoch to reuse. Returns False when full."""
        return False

    def clear_cache(self) -> None:
        """Frees what `cache_states` stored."""

    def distinct_vectors(self, batch: Batch) -> Tensor:
        """The vectors of the batch's R distinct words, [R, E]."""
        return self.word_dropout(word_vectors(self.embedding, batch, self._row_gradients))

    def padded_vectors(self, documents: Batch | Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' vectors, [B, L, E], and which places hold a real token and not padding, [B, L]."""
        if isinstance(documents, Tensor):
            return self.word_dropout(self.embedding(documents)), documents != PADDING
        words, real = documents.padded()
        return token_vectors(self.distinct_vectors(documents), words), to_device(real, self.embedding.weight.device)
