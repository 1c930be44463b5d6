"""A batch of documents without padding, and the vectors of its words."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from tae_fast.classify.data.documents import Documents
from tae_fast.classify.data.lists import places_of
from tae_fast.classify.devices import to_device
from tae_fast.classify.networks.rows import RowGradient, RowGradients, hand_over, weighted_sums


class Batch(NamedTuple):
    """B documents with T tokens, among which are R distinct words. A word's vector is a weighted sum of embedding rows.

    A batch stays on the CPU, and a network copies what it needs to its device.
    """

    offsets: Tensor  # [B + 1]: document b has the tokens from offsets[b] up to offsets[b + 1].
    word_of_token: Tensor  # [T]: each is below R.
    starts: Tensor  # [R + 1]: word r has the `rows` and `weights` from starts[r] up to starts[r + 1].
    rows: Tensor
    weights: Tensor
    longest: int  # The longest document has this many tokens.
    # In a bag of words, one token stands for all of a word's occurrences in a document. Features such as their count
    # then decide how much the token weighs before any topic looks at it.
    token_features: Tensor | None = None  # [features, T]

    @classmethod
    def of(cls, documents: Documents, chosen: np.ndarray) -> "Batch":
        """The `chosen` documents, with their words numbered anew."""
        spellings, features = documents.spellings, documents.token_features
        places, offsets = places_of(documents.tokens.offsets, chosen)
        tokens, used = documents.tokens.values[places], np.zeros(len(spellings.known), bool)
        used[tokens] = True
        words, numbers = np.flatnonzero(used), np.empty(len(used), np.int64)
        numbers[words] = np.arange(len(words))
        terms, starts = places_of(spellings.starts, words)
        arrays = offsets, numbers[tokens], starts, spellings.rows[terms], spellings.weights[terms]
        longest = int(np.diff(offsets).max(initial=0))
        chosen_features = None if features is None else torch.from_numpy(features.take(places, 1))
        return cls._make([*map(torch.from_numpy, arrays), longest, chosen_features])

    def padded(self) -> tuple[Tensor, Tensor]:
        """Each place's word, and whether the place is real. Both are [B, L], with L at least 1. Padding has word 0."""
        real = torch.arange(max(1, self.longest)) < self.offsets.diff()[:, None]
        return self.word_of_token.new_zeros(real.shape).masked_scatter_(real, self.word_of_token), real


class _WordVectors(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, batch: Batch, row_gradients: RowGradients | None) -> Tensor:
        context.table, context.batch, context.row_gradients = table, batch, row_gradients
        return weighted_sums(table.detach(), batch.rows, batch.starts, batch.weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        batch = context.batch
        words = torch.repeat_interleave(batch.starts.diff(), output_size=len(batch.rows))
        gradient = RowGradient(batch.rows, words, batch.weights, grad.contiguous())
        return hand_over(context.table, gradient, context.row_gradients), None, None


def word_vectors(table: nn.Embedding, batch: Batch, row_gradients: RowGradients | None = None) -> Tensor:
    """The distinct words' vectors, [R, E]. The table's gradient goes to `row_gradients`, if those are given."""
    if not torch.is_grad_enabled():
        return weighted_sums(table.weight.detach(), batch.rows, batch.starts, batch.weights)
    return _WordVectors.apply(table.weight, batch, row_gradients)


def token_vectors(vectors: Tensor, words: Tensor) -> Tensor:
    """`vectors[words]`, with a gradient that is summed in a fixed order. A batch with no word gets zeros."""
    return embedding(
        to_device(words, vectors.device), vectors if len(vectors) else nn.functional.pad(vectors, (0, 0, 0, 1))
    )
