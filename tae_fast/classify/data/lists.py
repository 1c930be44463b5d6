"""A list of numbers for each document, packed end to end."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np

SORTED_AT_ONCE = 1 << 10  # `distinct` sorts this many documents at a time, so that its keys fit in 63 bits.
FARTHEST = (1 << 20) - 1  # `distinct` reports any later place in a list as this one.


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of some lists begins when they are laid end to end, followed by their total length."""
    return np.concatenate([[0], lengths.cumsum()])


def places_of(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the chosen lists' items lie, and their offsets once those are put together."""
    lengths = offsets[chosen + 1] - offsets[chosen]
    packed = offsets_of(lengths)
    return np.arange(packed[-1]) + (offsets[chosen] - packed[:-1]).repeat(lengths), packed


@dataclass(frozen=True)
class Lists:
    """Each document's words, or its labels. List i is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def number(cls, lists: Iterable[list[str]], names: Iterable[str] = ()) -> tuple["Lists", list[str]]:
        """Replaces each string by a number, and also returns each number's string.

        `names` get the first numbers, and other strings get theirs in the order in which they come.
        """
        counter = count()
        numbers = defaultdict(counter.__next__, zip(names, counter, strict=False))
        values, offsets = array("i"), [0]
        for strings in lists:
            values.fromlist(list(map(numbers.__getitem__, strings)))
            offsets.append(len(values))
        return cls(np.asarray(values), np.array(offsets)), list(numbers)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, chosen: np.ndarray) -> "Lists":
        places, offsets = places_of(self.offsets, chosen)
        return Lists(self.values[places], offsets)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> np.ndarray:
        """For each value, the number of the list that it is in."""
        return np.arange(len(self)).repeat(self.lengths)

    def where(self, keep: np.ndarray) -> "Lists":
        return Lists(self.values[keep], offsets_of(keep)[self.offsets])

    def distinct(self) -> tuple["Lists", np.ndarray, np.ndarray]:
        """Each list's distinct values, rising; how often each comes in its list; and where it comes first."""
        parts = []
        for first in range(0, max(1, len(self)), SORTED_AT_ONCE):
            edges = self.offsets[first : first + SORTED_AT_ONCE + 1]
            lengths = edges[1:] - edges[:-1]
            owners = np.arange(len(edges)) << 31
            # A key holds a list's number, a value and its place, from the high bits to the low. So one sort groups the
            # equal values of each list, with the earliest first.
            places = np.minimum(np.arange(edges[0], edges[-1]) - edges[:-1].repeat(lengths), FARTHEST)
            keys = (owners[:-1].repeat(lengths) | self.values[edges[0] : edges[-1]]) << 20 | places
            keys.sort()
            pairs = np.concatenate([[-1], keys >> 20, [-2]])
            bounds = np.flatnonzero(pairs[1:] != pairs[:-1])
            keys = keys[bounds[:-1]]
            ends = (keys >> 20).searchsorted(owners)
            found = keys >> 20 & (1 << 31) - 1, bounds[1:] - bounds[:-1], keys & FARTHEST, ends[1:] - ends[:-1]
            parts.append([each.astype(np.int32) for each in found])
        values, counts, firsts, lengths = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return Lists(values, offsets_of(lengths)), counts, firsts
