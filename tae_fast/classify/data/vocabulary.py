"""Words to rows of the embedding.

Stored models depend on these rules, so a change needs a new setting. csrc/cpu/scoring/words.h follows them too.
"""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from tae_fast.classify.data.words import locate_words, split_words

UNKNOWN = 1  # This row stands for every word that has none of its own. Row 0 is padding.
FIRST_WORD = 2
NGRAM_LENGTH = 4  # A character n-gram has this many characters.
LONGEST_WORD = 40  # Only this many characters from the start of a word give n-grams.
CACHED_WORDS = 1 << 18  # The cache of spellings is emptied when it reaches this size.


def _ngrams(word: str) -> list[str]:
    """A space marks each end of the word: "rain" has the n-grams " rai", "rain" and "ain "."""
    marked = f" {word[:LONGEST_WORD]} "
    return [marked[start : start + NGRAM_LENGTH] for start in range(len(marked) - NGRAM_LENGTH + 1)]


def count_ngrams(word_counts: Mapping[str, int]) -> Counter[str]:
    """Numbers are left out. Two that share some digits have nothing in common, and every number would seem known."""
    counts: dict[str, int] = {}
    for word, times in word_counts.items():
        for ngram in () if word.isdigit() else _ngrams(word):
            counts[ngram] = counts.get(ngram, 0) + times
    return Counter(counts)


class Spellings(NamedTuple):
    """Word r's vector is the sum of the embedding's `rows` times their `weights`, from starts[r] to starts[r + 1]."""

    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    known: np.ndarray  # for each word, whether the model knows anything of it, if only its n-grams
    listed: np.ndarray  # for each word, whether the vocabulary has the word itself
    own: np.ndarray  # for each word, its own row, or UNKNOWN

    @classmethod
    def of_rows(cls, rows: np.ndarray, known: np.ndarray) -> "Spellings":
        """For words whose vectors are one row each."""
        return cls(np.arange(len(rows) + 1), rows, np.ones(len(rows), np.float32), known, known, rows)


class Vocabulary:
    """How a model reads. The embedding's rows are padding, the unknown word, the words, and the character n-grams.

    A word's vector is its own row, if it has one, plus those of its n-grams. So "buttery" borrows from "butter".
    """

    unit = "words"  # Messages use this name for what `limit` counts.

    def __init__(
        self,
        words: Sequence[str],
        ngrams: Sequence[str] = (),
        rules: str = "standard",
        limit: int | None = None,
        idf: Sequence[float] = (),
    ) -> None:
        """`rules` says how a text is split into words, and `limit` how many of them are read at most.

        `idf` is empty, or has each word's inverse document frequency.
        """
        self.words, self.ngrams, self.idf = list(words), list(ngrams), list(idf)
        self.rules, self.limit = rules, limit
        self._cache: dict[str, bytes] = {}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words) + len(self.ngrams)

    @cached_property
    def tokens(self) -> dict[str, int]:
        """Each word's own row."""
        return dict(zip(self.words, count(FIRST_WORD)))

    @cached_property
    def _ngram_rows(self) -> dict[str, int]:
        return dict(zip(self.ngrams, count(FIRST_WORD + len(self.words))))

    @cached_property
    def log_idf(self) -> np.ndarray:
        """By a word's own row. A word without one counts as the rarest."""
        return np.log(np.array([max(self.idf, default=1)] * FIRST_WORD + self.idf, np.float32))

    def split(self, text: str) -> tuple[list[str], int]:
        """The words that the model reads, and how many the text has."""
        words = split_words(text, self.rules)
        return words if self.limit is None else words[: self.limit], len(words)

    def locate(self, text: str) -> list[tuple[int, int]]:
        """Where each word that the model reads begins and ends in `text`."""
        return list(islice(locate_words(text, self.rules), self.limit))

    def _spell(self, word: str) -> bytes:
        """Packs into 32-bit integers the word's own row or UNKNOWN, its count of n-grams, and the rows of those."""
        own, ngrams = self.tokens.get(word, UNKNOWN), _ngrams(word)
        rows = list(filter(None, map(self._ngram_rows.get, ngrams)))
        if own == UNKNOWN and 2 * len(rows) < len(ngrams):  # Any string of letters has a few known n-grams by chance.
            rows = []
        spelled = array("i", [own, len(ngrams), *rows]).tobytes()
        if len(self._cache) >= CACHED_WORDS:
            self._cache.clear()
        if len(word) <= LONGEST_WORD:
            self._cache[word] = spelled
        return spelled

    def spell(self, words: Sequence[str]) -> Spellings:
        """A word's own row has the weight 1, and each n-gram's the inverse square root of their count."""
        if not self.ngrams:
            own = np.array([self.tokens.get(word, UNKNOWN) for word in words], np.int64)
            return Spellings.of_rows(own, own != UNKNOWN)
        cached = self._cache.get
        packed = [cached(word) or self._spell(word) for word in words]
        numbers = np.frombuffer(b"".join(packed), np.int32)
        sizes = np.fromiter(map(len, packed), int, len(packed)) // numbers.itemsize
        firsts = sizes.cumsum() - sizes
        own, ngram_counts = numbers[firsts], numbers[firsts + 1]
        weights = (np.maximum(ngram_counts, 1) ** -0.5).astype(np.float32).repeat(sizes)
        weights[firsts], weights[firsts + 1] = own != UNKNOWN, 0  # A weight of 0 marks a number that is not a row.
        used, lengths = weights > 0, sizes - 1 - (own == UNKNOWN)
        starts = np.concatenate([[0], lengths.cumsum()])
        return Spellings(starts, numbers[used].astype(np.int64), weights[used], lengths > 0, own != UNKNOWN, own)
