"""Tells a program which tokens it has, which of them are real (not padding), and which rows of the values they use.

This is the device's side of `tae_fast.tokens`. Padded input has no offsets, and may have a mask, `real`. Packed input
has offsets, and indexed input has an index too.

Many kernels give each program a fixed number of one document's tokens. A program's number in such a launch is its
*slot*. With S tokens in a slot, a padded document of L tokens gets ceil(L / S) slots. The host does not know how long
packed documents are, so it launches T // S + B slots, and document b owns those from offsets[b] // S + b on. That is
at least one slot, and always enough for its tokens. A program whose slot is spare returns at once.

No offset or index is trusted. Whatever they hold, the documents, tokens and rows that these functions return exist.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast import tokens as host
from tae_fast.kernels.primitives import cast_pointer, kernel

# A kernel can read a global only if it is a `constexpr`. These are the messages of the asserts.
BAD_START = tl.constexpr(host.BAD_START)
BAD_ORDER = tl.constexpr(host.BAD_ORDER)
BAD_END = tl.constexpr(host.BAD_END)
BAD_INDEX = tl.constexpr(host.BAD_INDEX)

PREPARE_BLOCK = tl.constexpr(1024)  # A program of `prepare_kernel` takes this many documents and tokens.
SEARCH_WAYS = tl.constexpr(32)  # Each step of the search for a document reads one offset for each thread of a warp.


@kernel
def prepare_kernel(
    tickets_ptr: tl.tensor,  # [B] out, int32
    offsets_ptr: tl.tensor,  # [B + 1] or None
    index_ptr: tl.tensor,  # [T] or None
    num_documents: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    """Zeroes the tickets of `forward_kernel`, and asserts what `Tokens.check` does. The asserts need `debug=True`.

    They stand here because in `forward_kernel` they would make ptxas wait for each matrix instruction of sm_90.
    """
    items = tl.program_id(0).to(tl.int64) * PREPARE_BLOCK + tl.arange(0, PREPARE_BLOCK)
    is_document = items < num_documents
    tl.store(cast_pointer(tickets_ptr, tl.int32) + items, 0, is_document)
    if offsets_ptr is not None:
        starts = tl.load(offsets_ptr + items, is_document, other=0)
        falls = starts > tl.load(offsets_ptr + items + 1, is_document, other=0)
        if tl.program_id(0) == 0:
            assert tl.load(offsets_ptr) == 0, BAD_START
            assert tl.load(offsets_ptr + num_documents) == num_tokens, BAD_END
        assert tl.max(falls.to(tl.int32)) == 0, BAD_ORDER
    if index_ptr is not None:
        rows = tl.load(index_ptr + items, items < num_tokens, other=0)
        assert tl.max(((rows < 0) | (rows >= num_rows)).to(tl.int32)) == 0, BAD_INDEX


@triton.jit
def find_document(
    offsets_ptr: tl.tensor, slot: tl.tensor, num_documents: tl.tensor, num_tokens: tl.tensor, slot_size: tl.constexpr
) -> tuple[Any, Any, Any, Any]:
    """Finds the document that owns `slot`, in a launch with `slot_size` tokens in each slot.

    Returns the document, its first token, its length, and the slot's number among that document's slots.
    """
    if offsets_ptr is None:
        length = num_tokens // num_documents
        slots_each = (length - 1) // slot_size + 1
        document = (slot // slots_each).to(tl.int64)
        local_slot = slot % slots_each
        first_token = document * length
    else:
        # The owner is one of `num_candidates` documents from `document` on, and each step narrows that range. The
        # search fits 32 bits, because a launch has under 2^31 programs and at least one for each document.
        document = tl.full([], 0, tl.int32)
        num_candidates = num_documents.to(tl.int32)
        while num_candidates > 1:
            step = (num_candidates - 1) // SEARCH_WAYS + 1
            skips = tl.arange(0, SEARCH_WAYS) * step
            mask = skips < num_candidates
            first_slots = tl.load(offsets_ptr + document + skips, mask, other=0) // slot_size + document + skips
            skip = tl.max(tl.where(mask & (first_slots <= slot), skips, 0))
            document += skip
            num_candidates = tl.minimum(step, num_candidates - skip)
        document = document.to(tl.int64)
        # The clamps keep bad offsets from becoming addresses.
        first_token = tl.minimum(tl.maximum(tl.load(offsets_ptr + document).to(tl.int64), 0), num_tokens)
        end_token = tl.minimum(tl.maximum(tl.load(offsets_ptr + document + 1), first_token), num_tokens)
        length = (end_token - first_token).to(num_tokens.dtype)
        local_slot = slot - first_token // slot_size - document
        # Only bad offsets make the number negative. It then becomes so large that the slot counts as spare.
        local_slot = tl.where(local_slot < 0, num_tokens, local_slot).to(num_tokens.dtype)
    return document, first_token, length, local_slot


@triton.jit
def count_parts(length: tl.tensor, part_size: tl.tensor) -> tl.tensor:
    """ceil(length / part_size), but at least 1, because an empty document needs a program to write its zeros."""
    return tl.maximum(length - 1, 0) // part_size + 1


@triton.jit
def part_bounds(
    length: tl.tensor, part: tl.tensor, min_part_size: tl.constexpr, plan: tl.constexpr
) -> tuple[Any, Any, Any]:
    """Cuts a document into at most `plan.most_parts` parts, of `min_part_size` tokens or more.

    Returns the number of parts, and the positions in the document at which `part` begins and ends.
    """
    part_size = tl.maximum(count_parts(length, plan.most_parts), min_part_size)
    begin = part * part_size
    return count_parts(length, part_size), begin, begin + tl.minimum(part_size, length - begin)


@triton.jit
def load_real(real_ptr: tl.tensor, tokens: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """Which of `tokens` are `in_bounds` and are not padding. `real_ptr` is None where there is no padding."""
    real = in_bounds
    if real_ptr is not None:
        real = tl.load(real_ptr + tokens, in_bounds, other=0) != 0
    return real


@triton.jit
def find_rows(
    real_ptr: tl.tensor, index_ptr: tl.tensor, tokens: tl.tensor, in_bounds: tl.tensor, num_rows: tl.tensor
) -> tuple[Any, Any]:
    """The row of the values that each of `tokens` uses, and a mask of the real tokens, whose rows may be read."""
    if index_ptr is None:
        rows, real = tokens, load_real(real_ptr, tokens, in_bounds)
    else:
        rows = tl.load(index_ptr + tokens, in_bounds, other=0).to(tl.int64)
        real = in_bounds & (rows >= 0) & (rows < num_rows)
    return rows, real


@triton.jit
def load_document_ids(
    document_ids_ptr: tl.tensor, tokens: tl.tensor, mask: tl.tensor, num_documents: tl.tensor
) -> tl.tensor:
    """Each token's document, as `softmax_backward_kernel` wrote it. Bad offsets could leave gaps, hence the clamp."""
    documents = tl.load(cast_pointer(document_ids_ptr, tl.int32) + tokens, mask, other=0)
    return tl.minimum(tl.maximum(documents, 0), num_documents - 1).to(tl.int64)


@triton.jit
def trim_padding(real_ptr: tl.tensor, first_row: tl.tensor, end_row: tl.tensor, span: tl.constexpr) -> tuple[Any, Any]:
    """Trims the padding from both ends of the `span` rows from `first_row` on, which stop early at `end_row`.

    Returns where the remaining rows begin and end, counted from `first_row`. The range is empty if no row is real.
    """
    positions = tl.arange(0, span)
    real = load_real(real_ptr, first_row + positions, first_row + positions < end_row)
    return tl.min(tl.where(real, positions, span)), tl.max(tl.where(real, positions + 1, 0))
