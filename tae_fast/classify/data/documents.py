"""Documents as packed numbers, and the batches that are cut from them."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from tae_fast.classify.data.vocabulary import Spellings
from tae_fast.classify.networks.batch import Batch


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _places(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the chosen lists' items lie, and their offsets once those are put together."""
    lengths = offsets[chosen + 1] - offsets[chosen]
    packed = _offsets(lengths)
    return np.arange(packed[-1]) + np.repeat(offsets[chosen] - packed[:-1], lengths), packed


@dataclass(frozen=True)
class Lists:
    """A list of numbers for each document, end to end: its words, or its labels."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def number(cls, lists: Iterable[list[str]], names: Iterable[str] = ()) -> tuple["Lists", list[str]]:
        """Gives `names` the first numbers, and other strings theirs as they come. Also returns each number's string."""
        counter = count()
        numbers = defaultdict(counter.__next__, zip(names, counter, strict=False))
        values, offsets = array("i"), [0]
        for strings in lists:
            values.extend(map(numbers.__getitem__, strings))
            offsets.append(len(values))
        return cls(np.asarray(values), np.array(offsets)), list(numbers)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, chosen: np.ndarray) -> "Lists":
        places, offsets = _places(self.offsets, chosen)
        return Lists(self.values[places], offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """Each value's document."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def where(self, keep: np.ndarray) -> "Lists":
        return Lists(self.values[keep], _offsets(keep)[self.offsets])

    def damped(self, leading: int) -> "Lists":
        """A value that comes n times in a list comes about 1 + ln n times, as in TF-IDF, and those in the first
        `leading` places once more. Their order is lost."""
        owners = self.owners
        pairs = owners << 32 | self.values
        again = np.unique(pairs[np.arange(len(pairs)) < self.offsets[owners] + leading])
        pairs, counts = np.unique(pairs, return_counts=True)
        pairs = np.sort(np.concatenate([np.repeat(pairs, np.rint(1 + np.log(counts)).astype(np.int64)), again]))
        return Lists(pairs.astype(np.int32), pairs.searchsorted(np.arange(len(self) + 1) << 32))


def pack(documents: Lists, spellings: Spellings) -> Batch:
    """One batch of all `documents`, whose numbers are places in `spellings`."""
    words, word_of_token = np.unique(documents.values, return_inverse=True)
    places, starts = _places(spellings.starts, words)
    arrays = documents.offsets, word_of_token, starts, spellings.rows[places], spellings.weights[places]
    return Batch._make([*map(torch.from_numpy, arrays), int(documents.lengths.max(initial=0))])
