"""Sparse gradients of tables, such as the word vectors and the label head, of which a step uses only some rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from tae_fast.classify import native
from tae_fast.classify.devices import to_device


def weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Row r of the result sums `weights[i] * table[rows[i]]` for i from starts[r] up to starts[r + 1].

    Only `table` may be on another device than the CPU.
    """
    rows, starts, weights = (to_device(each, table.device) for each in (rows, starts, weights.to(table.dtype)))
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


class RowGradient(NamedTuple):
    """A table's gradient as a sum of terms, of which the i-th adds `weights[i] * matrix[sources[i]]` to row `rows[i]`.

    Unlike a sparse tensor, it lets an optimizer add up a row's terms as it updates that row, so the sums are never
    written to memory. All but `matrix` stay on the CPU, where sorting them makes no device wait.
    """

    rows: Tensor
    sources: Tensor
    weights: Tensor
    matrix: Tensor

    @classmethod
    def of(cls, rows: Tensor, values: Tensor) -> "RowGradient":
        """The gradient that adds `values[i]` to row `rows[i]`."""
        return cls(rows, torch.arange(len(rows)), torch.ones(len(rows)), values)

    def summed(self) -> tuple[Tensor, Tensor]:
        """The distinct rows, on the CPU, and the sum for each."""
        rows, order = self.rows.sort(stable=True)
        distinct, counts = rows.unique_consecutive(return_counts=True)
        starts = pad(counts.cumsum(0), (1, 0))
        return distinct, weighted_sums(self.matrix, self.sources[order], starts, self.weights[order])

    def apply_natively(
        self, target: Tensor, squares: Tensor | None = None, rate: float = 0.0, epsilon: float = 0.0
    ) -> None:
        """Adds the gradient to `target` in C++. Given each row's sum of `squares`, it takes an Adagrad step instead."""
        native.update_rows(
            rows=self.rows.long().contiguous(),
            sources=self.sources.long().contiguous(),
            weights=self.weights.float().contiguous(),
            count=len(self.rows),
            width=target.shape[1],
            matrix=self.matrix.float().contiguous(),
            target=target,
            squares=0 if squares is None else squares,
            rate=rate,
            epsilon=epsilon,
        )

    def dense(self, count: int) -> Tensor:
        """The gradient of a table with `count` rows, as an ordinary tensor."""
        target = self.matrix.new_zeros(count, self.matrix.shape[1])
        if native.takes(self.matrix):
            self.apply_natively(target)
            return target
        rows, sums = self.summed()
        return target.index_copy_(0, to_device(rows, target.device), sums)


RowGradients = dict[Tensor, RowGradient]  # One backward's sparse gradients, by their table.


def hand_over(table: Tensor, gradient: RowGradient, row_gradients: RowGradients | None) -> Tensor | None:
    """What a backward returns for `table`: nothing if `row_gradients` can take the gradient, or else its dense form."""
    if row_gradients is None:
        return gradient.dense(len(table))
    assert table not in row_gradients, "a step reads each table once"
    row_gradients[table] = gradient
    return None
