"""Gradients of tables, such as the word vectors and the label head, of which a step uses only some rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from tae_fast.classify import native


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, which need not wait for the device to finish its earlier work."""
    return tensor.to(device, non_blocking=True)


def weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Row r is the sum of `weights * table[rows]` from starts[r] to starts[r + 1]. Those three are on the host."""
    rows, starts, weights = (sent(each, table.device) for each in (rows, starts, weights.to(table.dtype)))
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


class RowGradient(NamedTuple):
    """A sum of terms, of which the i-th adds `weights[i] * matrix[sources[i]]` to row `rows[i]`.

    An optimizer can add up a row's terms as it updates that row, so the sums need never be written. All but `matrix`
    stay on the host, where sorting them makes no device wait.
    """

    rows: Tensor
    sources: Tensor
    weights: Tensor
    matrix: Tensor

    @classmethod
    def of(cls, rows: Tensor, values: Tensor) -> "RowGradient":
        return cls(rows, torch.arange(len(rows)), torch.ones(len(rows)), values)

    def summed(self) -> tuple[Tensor, Tensor]:
        """The distinct rows, on the host, and the sum for each."""
        rows, order = self.rows.sort(stable=True)
        distinct, counts = rows.unique_consecutive(return_counts=True)
        return distinct, weighted_sums(
            self.matrix, self.sources[order], pad(counts.cumsum(0), (1, 0)), self.weights[order]
        )

    def natively(self, target: Tensor, squares: Tensor | None = None, rate: float = 0.0, epsilon: float = 0.0) -> None:
        """Adds the sums to `target`, or with `squares` takes a step of Adagrad along them."""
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
        """All `count` rows."""
        target = self.matrix.new_zeros(count, self.matrix.shape[1])
        if native.takes(self.matrix):
            self.natively(target)
            return target
        rows, sums = self.summed()
        return target.index_copy_(0, sent(rows, target.device), sums)


def open_inbox(table: Tensor) -> None:
    """From now on, a backward leaves this table's `RowGradient` in its inbox, and nothing in `grad`."""
    table.inbox = []  # type: ignore[attr-defined]


def inbox(table: Any) -> list[RowGradient] | None:
    return getattr(table, "inbox", None)


def deliver(table: Tensor, gradient: RowGradient) -> Tensor | None:
    """What a backward returns for `table`."""
    if (box := inbox(table)) is None:
        return gradient.dense(len(table))
    box.append(gradient)
    return None
