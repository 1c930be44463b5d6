"""The tanh that forwards with per-topic weights leave for their backwards, under one budget for the whole process.

It spares a backward one product of four. How much fits depends on which other calls are alive, so it cannot be among a
call's saved tensors, whose shapes a compiled graph and a checkpoint rely on. A call saves an empty tensor instead, its
*ticket*, and its tanh lives for as long as that does. A backward computes again whatever it does not find, with
the same result.
"""

from collections.abc import Callable
from threading import Lock
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

BUDGET_BYTES = 1 << 30

_chunks: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()
_lock = Lock()


def held_bytes() -> int:
    return sum(tanh.nbytes for chunks in _chunks.values() for tanh in chunks.values())


def reserve(ticket: Tensor, slots: tuple[int, int], size: int, allocate: Callable[[], Tensor]) -> Tensor | None:
    """Room of `size` bytes for a chunk's tanh, if the budget has it."""
    with _lock:
        if held_bytes() + size > BUDGET_BYTES:
            return None
        return _chunks.setdefault(ticket.untyped_storage(), {}).setdefault(slots, allocate())


def find(ticket: Tensor, slots: tuple[int, int]) -> Tensor | None:
    return _chunks.get(ticket.untyped_storage(), {}).get(slots)
