"""A batch of documents without padding, and the vectors of its words."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from tae_fast.classify.data.documents import Documents
from tae_fast.classify.data.lists import places_of
from tae_fast.classify.networks.rows import RowGradient, deliver, sent, weighted_sums


class Batch(NamedTuple):
    """B documents with T tokens, which are R distinct words. A word's vector is a weighted sum of embedding rows.

    A batch stays on the host, and a network sends its device what it needs.
    """

    offsets: Tensor  # [B + 1]: document b has tokens offsets[b] to offsets[b + 1]
    word_of_token: Tensor  # [T], in [0, R)
    starts: Tensor  # [R + 1]: word r has the rows and weights from starts[r] to starts[r + 1]
    rows: Tensor  # [P]
    weights: Tensor  # [P]
    longest: int  # the tokens of the longest document
    # Only in bags of words, where one token stands for all of a word's occurrences in a document: what decides the
    # token's weight before any topic looks at it, such as their count. [traits, T].
    traits: Tensor | None = None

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

    def rectangle(self) -> tuple[Tensor, Tensor]:
        """Each place's word, and whether it is real: two of [B, L], where L is at least 1. Padding has word 0."""
        real = torch.arange(max(1, self.longest)) < self.offsets.diff()[:, None]
        return self.word_of_token.new_zeros(real.shape).masked_scatter_(real, self.word_of_token), real


class _WordVectors(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, batch: Batch) -> Tensor:
        context.table, context.batch = table, batch
        return weighted_sums(table.detach(), batch.rows, batch.starts, batch.weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        batch = context.batch
        words = torch.repeat_interleave(batch.starts.diff(), output_size=len(batch.rows))
        return deliver(context.table, RowGradient(batch.rows, words, batch.weights, grad.contiguous())), None


def word_vectors(table: nn.Embedding, batch: Batch) -> Tensor:
    """[R, E]."""
    if not torch.is_grad_enabled():
        return weighted_sums(table.weight.detach(), batch.rows, batch.starts, batch.weights)
    return _WordVectors.apply(table.weight, batch)


def spread(vectors: Tensor, words: Tensor) -> Tensor:
    """`vectors[words]`, with a gradient that is summed in a fixed order. Zeros in a batch that has no word at all."""
    return embedding(sent(words, vectors.device), vectors if len(vectors) else nn.functional.pad(vectors, (0, 0, 0, 1)))
