"""Turns padded, packed, jagged and indexed input into one type, `Tokens`.

A *row* is one state vector in memory. A *token* is a position in a document, and uses one row. Tokens are numbered in
reading order through the whole batch, padding included.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast import internals

BAD_MASK = (
    "mask holds a negative or NaN value, as an additive mask does, or a fraction. TAE takes True or 1 at real tokens "
    "and 0 at padding. For an additive mask, pass `mask == 0`. To weigh tokens, pass `score_bias=weights.log()`."
)
BAD_START = "offsets must start at 0. They are the B + 1 boundaries of B documents, not their lengths or their ends."
BAD_ORDER = "offsets must never fall. They are the B + 1 boundaries of B documents, not their lengths."
BAD_END = (
    "offsets must end at the number of tokens. They are the B + 1 boundaries of B documents: "
    "to B offsets in EmbeddingBag's style, append that number."
)
BAD_INDEX = "index must lie in [0, R), where R is the number of rows, but holds a value outside."


class Tokens(NamedTuple):
    """B documents with T tokens in all, which use R rows. At most one of `real` and `index` is given."""

    values: Tensor  # [R, D]
    # [B + 1], int32 or int64: document b has tokens offsets[b] to offsets[b + 1]. Padded input has None, which stands
    # for the range 0, max_length, ..., T and saves a GPU the launch that would write it.
    offsets: Tensor | None
    real: Tensor | None  # [T] bool, False at padding, whose rows may hold NaN. Only where `offsets` is None.
    # [T], int32 or int64: each token's row. None means that token t uses row t, and R = T.
    index: Tensor | None  # type: ignore[assignment]
    documents: int  # B
    max_length: int | None  # For padded input this is L. Otherwise it is the user's hint, which may be wrong.

    @classmethod
    def of(
        cls, hidden: Tensor, real: Tensor | None, offsets: Tensor | None, index: Tensor | None, max_length: int | None
    ) -> "Tokens":
        """From `hidden`, [B, L, D], and `real`, [B, L]; or from `hidden`, [R, D], and offsets."""
        if offsets is not None:
            return cls(hidden, offsets, None, index, offsets.shape[0] - 1, max_length)
        documents, length, _ = hidden.shape
        return cls(hidden.flatten(0, 1), None, None if real is None else real.flatten(), None, documents, length)

    @property
    def total(self) -> int:
        """T, the number of tokens in the batch, padding included."""
        return (self.values if self.index is None else self.index).shape[0]

    def check(self) -> None:
        """Refuses bad offsets and indices. On a GPU that is a device-side assert, so no later kernel runs."""
        offsets, index = self.offsets, self.index
        if offsets is not None:
            internals.assert_on_device(offsets[0] == 0, BAD_START)
            internals.assert_on_device((offsets[1:] >= offsets[:-1]).all(), BAD_ORDER)
            internals.assert_on_device(offsets[-1] == self.total, BAD_END)
        if index is not None:
            internals.assert_on_device(((index >= 0) & (index < self.values.shape[0])).all(), BAD_INDEX)

    def document_of_each(self) -> Tensor:
        """[T], int64: each token's document. The offsets must have been checked."""
        if self.offsets is None:
            assert self.max_length is not None
            return torch.arange(self.total, device=self.values.device) // self.max_length
        ends = self.offsets[1:].long()
        return ends.new_zeros(self.total + 1).scatter_add(0, ends, torch.ones_like(ends))[:-1].cumsum(0)

    def uses(self) -> tuple[Tensor, Tensor]:
        """The tokens that use each row, as two int64 tensors: `order`, [T], and `starts`, [R + 1].

        Row r is used by the tokens order[starts[r] : starts[r + 1]]. They are in rising order, so a sum over them
        always adds in the same order. The host does not wait for a GPU here.
        """
        assert self.index is not None
        rows, order = self.index.sort(stable=True)
        every_row = torch.arange(self.values.shape[0] + 1, dtype=rows.dtype, device=rows.device)
        return order, torch.searchsorted(rows, every_row)

    def values_with_unused_zeroed(self) -> Tensor:
        """`values` with zeros in the rows that no real token uses, since 0 * NaN is NaN."""
        used = self.real
        if self.index is not None:
            used = self.index.new_zeros(self.values.shape[0]).scatter(0, self.index.long(), 1) != 0
        return self.values if used is None else self.values.masked_fill(~used[:, None], 0)


def unnest(nested: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows, offsets and index of a jagged tensor. It has an index only if there are gaps between its documents."""
    starts, lengths = nested.offsets(), nested.lengths()
    if lengths is None:
        return nested.values(), starts, None
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    # The host waits for a GPU here, because only `lengths` says how many tokens there are.
    shifts = (starts - offsets)[:-1].repeat_interleave(lengths)
    return nested.values(), offsets, shifts + torch.arange(shifts.shape[0], device=shifts.device)


def real_tokens(mask: Tensor, as_op: bool) -> Tensor:
    """The mask as booleans. Each value must be 0, or at least 1; on a GPU a device-side assert checks that.

    With `as_op` the check runs inside the op `tae_fast::real_tokens`. Outside an op a tracer would drop the assert, and
    `vmap` has no rule for it.
    """
    if not mask.dtype.is_signed:
        return mask != 0
    return _checked_op(mask) if as_op else _checked(mask)


def _checked(mask: Tensor) -> Tensor:
    real = mask >= 1
    internals.assert_on_device((mask == 0).logical_or_(real).all(), BAD_MASK)
    return real


_library = torch.library.Library("tae_fast", "FRAGMENT")
_library.define("real_tokens(Tensor mask) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("real_tokens", _checked, "CompositeExplicitAutograd")
_checked_op = torch.ops.tae_fast.real_tokens.default
torch.library.register_fake(_checked_op, lambda mask: torch.empty_like(mask, dtype=torch.bool), lib=_library)
torch.library.register_vmap(_checked_op, lambda info, dims, mask: (_checked_op(mask), dims[0]), lib=_library)
