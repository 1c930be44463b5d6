"""Words to rows of the embedding. Stored models depend on these rules: a change needs a new setting."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

UNKNOWN = 1  # row 0 is padding
FIRST_WORD = 2
RUN = 4  # letters
LONGEST_WORD = 40  # letters that give runs


class _Runs:
    """All the runs of letters in some words. Spaces mark the ends: "rain" has " rai", "rain" and "ain "."""

    def __init__(self, words: Sequence[str]) -> None:
        marked = [f" {word[:LONGEST_WORD]} " for word in words]
        lengths = np.fromiter(map(len, marked), np.int64, len(marked))
        self.text = "".join(marked)
        self.counts = np.maximum(lengths - RUN + 1, 0)  # for each word
        self.words = np.repeat(np.arange(len(words)), self.counts)  # for each run, as are the next two
        rest = lengths - self.counts
        self.places = np.arange(len(self.words)) + (rest.cumsum() - rest)[self.words]
        self.keys = _keys(self.text, self.places)


def _keys(text: str, places: np.ndarray) -> np.ndarray:
    """A 64-bit hash of the run at each place, so that numpy can count and look up millions."""
    letters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    keys = np.zeros(len(places), np.uint64)
    for shift in range(RUN):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + letters[places + shift]
    return keys


def count_runs(word_counts: Mapping[str, int]) -> dict[str, int]:
    runs = _Runs(list(word_counts))
    _, first, numbers = np.unique(runs.keys, return_index=True, return_inverse=True)
    counts = np.bincount(numbers, np.array(list(word_counts.values()))[runs.words]).astype(np.int64)
    spelled = (runs.text[place : place + RUN] for place in runs.places[first].tolist())
    return dict(zip(spelled, counts.tolist(), strict=True))


class Spellings(NamedTuple):
    """Word r's vector is the sum of the embedding's `rows` times their `weights`, from starts[r] to starts[r + 1]."""

    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    known: np.ndarray  # for each word: whether the model knows anything of it


class Vocabulary:
    """The embedding's rows are padding, the unknown word, the words, and the runs of letters.

    With runs, a word is its own row, if it has one, plus those of its runs. So "buttery" borrows from "butter".
    """

    def __init__(self, words: Sequence[str], runs: Sequence[str] = ()) -> None:
        if any(len(run) != RUN for run in runs):
            raise ValueError(f"a run must have {RUN} letters")
        self.words, self.runs = list(words), list(runs)
        self.tokens = {word: row for row, word in enumerate(words, FIRST_WORD)}
        keys = _keys("".join(runs), RUN * np.arange(len(runs)))
        order = keys.argsort()
        self._run_keys, self._run_rows = keys[order], FIRST_WORD + len(words) + order

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words) + len(self.runs)

    def spell(self, words: Sequence[str]) -> Spellings:
        own = np.array([self.tokens.get(word, UNKNOWN) for word in words], np.int64)
        listed = own != UNKNOWN
        if not self.runs:
            return Spellings(np.arange(len(words) + 1), own, np.ones(len(words), np.float32), listed)
        runs = _Runs(words)
        nearest = self._run_keys[:-1].searchsorted(runs.keys)
        found = self._run_keys[nearest] == runs.keys
        hits = np.bincount(runs.words[found], minlength=len(words))
        known = listed | (2 * hits >= np.maximum(runs.counts, 1))  # any letters hit a few runs by chance
        found &= known[runs.words]
        hits *= known
        firsts = (hits.cumsum() - hits)[listed]  # where the words' own rows go
        return Spellings(
            np.concatenate([[0], (hits + listed).cumsum()]),
            np.insert(self._run_rows[nearest[found]], firsts, own[listed]),
            np.insert(runs.counts[runs.words[found]] ** -0.5, firsts, 1).astype(np.float32),
            known,
        )
