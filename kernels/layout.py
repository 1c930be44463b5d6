"""The device's side of `tae_fast.tokens`: which tokens a program has, which are real, and which rows they use.

The host does not know a packed document's length. So with `size` tokens for a program it launches T // size + B of
them, and document b gets the *slots* from offsets[b] // size + b on: at least one, and enough for its tokens. A program
that is left over returns at once. Padded documents get ceil(L / size) slots each.

No offset or index is trusted. Whatever they hold, the documents, tokens, rows and slots given out here exist.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast import tokens as host
from tae_fast.kernels.primitives import holding, kernel

BAD_START = tl.constexpr(host.BAD_START)
BAD_ORDER = tl.constexpr(host.BAD_ORDER)
BAD_END = tl.constexpr(host.BAD_END)
BAD_INDEX = tl.constexpr(host.BAD_INDEX)
CHECK_SPAN = tl.constexpr(1024)
PROBES = tl.constexpr(32)  # of one step of the search: one for each thread of a warp


@kernel
def prepare_kernel(
    tickets_ptr: tl.tensor,  # [B] out, int32
    offsets_ptr: tl.tensor,  # [B + 1] or None
    index_ptr: tl.tensor,  # [T] or None
    documents: tl.tensor,
    total: tl.tensor,
    row_count: tl.tensor,
) -> None:
    """Zeroes the tickets and, with `debug=True`, refuses what `Tokens.check` refuses.

    The asserts stand here because in `forward_kernel` they would make ptxas wait for each matrix instruction of sm_90.
    """
    places = tl.program_id(0).to(tl.int64) * CHECK_SPAN + tl.arange(0, CHECK_SPAN)
    live = places < documents
    tl.store(holding(tickets_ptr, tl.int32) + places, 0, live)
    if offsets_ptr is not None:
        falls = tl.load(offsets_ptr + places, live, other=0) > tl.load(offsets_ptr + places + 1, live, other=0)
        if tl.program_id(0) == 0:
            assert tl.load(offsets_ptr) == 0, BAD_START
            assert tl.load(offsets_ptr + documents) == total, BAD_END
        assert tl.max(falls.to(tl.int32)) == 0, BAD_ORDER
    if index_ptr is not None:
        rows = tl.load(index_ptr + places, places < total, other=0)
        assert tl.max(((rows < 0) | (rows >= row_count)).to(tl.int32)) == 0, BAD_INDEX


@triton.jit
def locate(
    offsets_ptr: tl.tensor, slot: tl.tensor, documents: tl.tensor, total: tl.tensor, size: tl.constexpr
) -> tuple[Any, Any, Any, Any]:
    """A slot's document, that document's first token and its length, and the slot's place among the document's."""
    if offsets_ptr is None:
        length = total // documents
        slots = (length - 1) // size + 1
        document, place = (slot // slots).to(tl.int64), slot % slots
        start = document * length
    else:
        document = tl.full([], 0, tl.int32)  # a launch has under 2^31 programs, and more than there are documents
        candidates = documents.to(tl.int32)  # the answer is one of these many, from `document` on
        while candidates > 1:
            step = (candidates - 1) // PROBES + 1
            skips = tl.arange(0, PROBES) * step
            live = skips < candidates
            first_slots = tl.load(offsets_ptr + document + skips, live, other=0) // size + document + skips
            skip = tl.max(tl.where(live & (first_slots <= slot), skips, 0))
            document += skip
            candidates = tl.minimum(step, candidates - skip)
        document = document.to(tl.int64)
        start = tl.minimum(tl.maximum(tl.load(offsets_ptr + document).to(tl.int64), 0), total)
        length = (tl.minimum(tl.maximum(tl.load(offsets_ptr + document + 1), start), total) - start).to(total.dtype)
        place = slot - start // size - document
        place = tl.where(place < 0, total, place).to(total.dtype)  # negative only for bad offsets
    return document, start, length, place


@triton.jit
def count_parts(length: tl.tensor, span: tl.tensor) -> tl.tensor:
    """An empty document has one part too, which writes its zeros."""
    return tl.maximum(length - 1, 0) // span + 1


@triton.jit
def divide(length: tl.tensor, part: tl.tensor, size: tl.constexpr, plan: tl.constexpr) -> tuple[Any, Any, Any]:
    """The number of a document's parts, and the positions at which `part` starts and stops.

    A part has `size` tokens, or more where there would be over `most_parts`: something must add the parts up.
    """
    span = tl.maximum(count_parts(length, plan.most_parts), size)
    first = part * span
    return count_parts(length, span), first, first + tl.minimum(span, length - first)


@triton.jit
def real_tokens(real_ptr: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Which of `tokens` are `inside` and no padding."""
    real = inside
    if real_ptr is not None:
        real = tl.load(real_ptr + tokens, inside, other=0) != 0
    return real


@triton.jit
def rows_of(
    real_ptr: tl.tensor, index_ptr: tl.tensor, tokens: tl.tensor, inside: tl.tensor, row_count: tl.tensor
) -> tuple[Any, Any]:
    """The rows that `tokens` use, and which of them may be read."""
    if index_ptr is None:
        rows, real = tokens, real_tokens(real_ptr, tokens, inside)
    else:
        rows = tl.load(index_ptr + tokens, inside, other=0).to(tl.int64)
        real = inside & (rows >= 0) & (rows < row_count)
    return rows, real


@triton.jit
def documents_of(owners_ptr: tl.tensor, tokens: tl.tensor, live: tl.tensor, documents: tl.tensor) -> tl.tensor:
    """From the list that an earlier launch wrote. Bad offsets could have left gaps in it."""
    owners = tl.load(holding(owners_ptr, tl.int32) + tokens, live, other=0)
    return tl.minimum(tl.maximum(owners, 0), documents - 1).to(tl.int64)


@triton.jit
def real_extent(real_ptr: tl.tensor, start: tl.tensor, stop: tl.tensor, size: tl.constexpr) -> tuple[Any, Any]:
    """The least range of places from `start` that holds the real ones among `size` rows, none past `stop`."""
    places = tl.arange(0, size)
    real = real_tokens(real_ptr, start + places, start + places < stop)
    return tl.min(tl.where(real, places, size)), tl.max(tl.where(real, places + 1, 0))
