"""Keeps tanh(query + key) from a forward with per-topic weights for its backward, under one budget for the process.

That spares the backward from projecting the keys again. How much fits depends on which other calls are alive, so it
cannot be among a call's saved tensors, whose shapes compiled graphs and checkpoints rely on. A call saves an empty
tensor instead, the *owner*, and its tanh lives for as long as that does. A backward computes again whatever it does not
find, with the same result.
"""

from collections.abc import Callable
from threading import Lock
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

BUDGET_BYTES = 1 << 30  # This holds a batch of 40 x 500 tokens at the paper's sizes, which takes 614 MB.

# For each owner, the tanh of each of its chunks, by the chunk's first slot and the slot after its last.
_chunks: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()
_lock = Lock()


def held_bytes() -> int:
    return sum(tanh.nbytes for chunks in _chunks.values() for tanh in chunks.values())


def reserve(owner: Tensor, slots: tuple[int, int], size: int, allocate: Callable[[], Tensor]) -> Tensor | None:
    """Stores and returns `allocate()`, a tensor of `size` bytes for these slots' tanh, unless the budget is spent."""
    with _lock:
        if held_bytes() + size > BUDGET_BYTES:
            return None
        return _chunks.setdefault(owner.untyped_storage(), {}).setdefault(slots, allocate())


def find(owner: Tensor, slots: tuple[int, int]) -> Tensor | None:
    """The tanh that `reserve` stored for these slots, if any."""
    return _chunks.get(owner.untyped_storage(), {}).get(slots)
