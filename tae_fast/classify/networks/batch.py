"""A batch of documents without padding, and the vectors of its words."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag


class Batch(NamedTuple):
    """B documents with T tokens, which are R distinct words. A word's vector is a weighted sum of embedding rows."""

    offsets: Tensor  # [B + 1]: document b has tokens offsets[b] to offsets[b + 1]
    word_of_token: Tensor  # [T], in [0, R)
    starts: Tensor  # [R + 1]: word r has the rows and weights from starts[r] to starts[r + 1]
    rows: Tensor  # [P]
    weights: Tensor  # [P]
    longest: int  # the tokens of the longest document

    def to(self, device: torch.device) -> "Batch":
        offsets, word_of_token, starts, rows, weights = (tensor.to(device) for tensor in self[:-1])
        return Batch(offsets, word_of_token, starts, rows, weights, self.longest)

    def rectangle(self) -> tuple[Tensor, Tensor]:
        """Each place's word, and whether it is real: two of [B, L], where L is at least 1. Padding has word 0."""
        places = torch.arange(max(1, self.longest), device=self.offsets.device)
        real = places < self.offsets.diff()[:, None]
        return self.word_of_token.new_zeros(real.shape).masked_scatter_(real, self.word_of_token), real


def weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


def sums_by_row(rows: Tensor, sources: Tensor, weights: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values of `rows`, which must rise, and for each the sum of its `weights * table[sources]`."""
    distinct, counts = rows.unique_consecutive(return_counts=True)
    return distinct, weighted_sums(table, sources, nn.functional.pad(counts.cumsum(0), (1, 0)), weights)


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


class _SparseSums(torch.autograd.Function):
    """`embedding_bag`'s own sparse gradient has a row for each use of a row. This one has each row once."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(rows, starts, weights)
        context.shape = table.shape
        return weighted_sums(table.detach(), rows, starts, weights)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, starts, weights = context.saved_tensors
        words = torch.repeat_interleave(starts.diff(), output_size=len(rows))
        rows, order = rows.sort(stable=True)
        sums = sums_by_row(rows, words[order], weights[order], grad.contiguous())
        return sparse_rows(*sums, context.shape), None, None, None


def word_vectors(table: nn.Embedding, batch: Batch) -> Tensor:
    """[R, E]. The table's gradient is sparse if `table.sparse` is set."""
    sums = _SparseSums.apply if table.sparse else weighted_sums
    return sums(table.weight, batch.rows, batch.starts, batch.weights.to(table.weight.dtype))


def spread(vectors: Tensor, words: Tensor) -> Tensor:
    """`vectors[words]`, with a gradient that is summed in a fixed order. Zeros in a batch that has no word at all."""
    return embedding(words, vectors if len(vectors) else nn.functional.pad(vectors, (0, 0, 0, 1)))
