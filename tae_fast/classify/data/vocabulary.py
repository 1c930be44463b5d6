"""Words to rows of the embedding. Stored models depend on these rules: a change needs a new setting."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from tae_fast.classify.data.words import locate_words, split_words

UNKNOWN = 1  # row 0 is padding
FIRST_WORD = 2
RUN = 4  # letters
LONGEST_WORD = 40  # letters that give runs
REMEMBERED_WORDS = 1 << 18


def _runs(word: str) -> list[str]:
    """Its character 4-grams. Spaces mark the ends: "rain" has " rai", "rain" and "ain "."""
    marked = f" {word[:LONGEST_WORD]} "
    return [marked[start : start + RUN] for start in range(len(marked) - RUN + 1)]


def count_runs(word_counts: Mapping[str, int]) -> Counter[str]:
    counts: dict[str, int] = {}
    for word, times in word_counts.items():
        for run in _runs(word):
            counts[run] = counts.get(run, 0) + times
    return Counter(counts)


class Spellings(NamedTuple):
    """Word r's vector is the sum of the embedding's `rows` times their `weights`, from starts[r] to starts[r + 1]."""

    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    known: np.ndarray  # for each word: whether the model knows anything of it
    own: np.ndarray  # for each word: its own row, or UNKNOWN


class Vocabulary:
    """How a model reads. The embedding's rows are padding, the unknown word, the words, and the runs of letters.

    With runs, a word is its own row, if it has one, plus those of its runs. So "buttery" borrows from "butter".
    """

    unit = "words"

    def __init__(
        self,
        words: Sequence[str],
        runs: Sequence[str] = (),
        rules: str = "standard",
        limit: int | None = None,
        rarities: Sequence[float] = (),
    ) -> None:
        """`limit` is the most words read of a text. `rarities`, if any, has each word's inverse document frequency."""
        if any(len(run) != RUN for run in runs):
            raise ValueError(f"a run must have {RUN} letters")
        if len(rarities) not in (0, len(words)) or min(rarities, default=1) <= 0:
            raise ValueError("each word must have a rarity above 0")
        self.words, self.runs, self.rarities = list(words), list(runs), list(rarities)
        self.rules, self.limit = rules, limit
        self.tokens = dict(zip(words, range(FIRST_WORD, FIRST_WORD + len(words)), strict=True))
        self.rarity_of_row = np.array([max(rarities, default=1)] * FIRST_WORD + self.rarities, np.float32)
        self._run_rows = dict(zip(runs, count(FIRST_WORD + len(words))))
        self._spelled: dict[str, bytes] = {}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words) + len(self.runs)

    def split(self, text: str) -> tuple[list[str], int]:
        """The words that the model reads, and how many the text has."""
        words = split_words(text, self.rules)
        return words if self.limit is None else words[: self.limit], len(words)

    def locate(self, text: str) -> list[tuple[int, int]]:
        """Where each word that the model reads begins and ends in `text`."""
        return list(islice(locate_words(text, self.rules), self.limit))

    def _spell(self, word: str) -> bytes:
        """As 32-bit numbers: the word's own row or UNKNOWN, its count of runs, and the rows of those that count."""
        own, runs = self.tokens.get(word, UNKNOWN), _runs(word)
        rows = list(filter(None, map(self._run_rows.get, runs)))
        if own == UNKNOWN and 2 * len(rows) < len(runs):  # any letters hit a few runs by chance
            rows = []
        spelled = array("i", [own, len(runs), *rows]).tobytes()
        if len(self._spelled) >= REMEMBERED_WORDS:
            self._spelled.clear()
        if len(word) <= LONGEST_WORD:
            self._spelled[word] = spelled
        return spelled

    def spell(self, words: Sequence[str]) -> Spellings:
        if not self.runs:
            own = np.array([self.tokens.get(word, UNKNOWN) for word in words], np.int64)
            return Spellings(np.arange(len(words) + 1), own, np.ones(len(words), np.float32), own != UNKNOWN, own)
        remembered = self._spelled.get
        parts = [remembered(word) or self._spell(word) for word in words]
        numbers, sizes = np.frombuffer(b"".join(parts), np.int32), np.fromiter(map(len, parts), int, len(parts)) >> 2
        firsts = sizes.cumsum() - sizes
        own, weights = numbers[firsts], (np.maximum(numbers[firsts + 1], 1) ** -0.5).astype(np.float32).repeat(sizes)
        weights[firsts], weights[firsts + 1] = own != UNKNOWN, 0
        used, lengths = weights > 0, sizes - 1 - (own == UNKNOWN)
        starts = np.concatenate([[0], lengths.cumsum()])
        return Spellings(starts, numbers[used].astype(np.int64), weights[used], lengths > 0, own)
