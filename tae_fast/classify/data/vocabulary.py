"""Words to rows of the embedding.

Stored models depend on these rules, so a change needs a new setting. csrc/cpu/scoring/words.h follows them too.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, islice, repeat
from typing import NamedTuple

import numpy as np

from tae_fast.classify.data.lists import Lists, offsets_of
from tae_fast.classify.data.words import locate_words, split_words

UNKNOWN = 1  # This row stands for every word that has none of its own. Row 0 is padding.
FIRST_WORD = 2
NGRAM_LENGTH = 4  # A character n-gram has this many characters.
LONGEST_WORD = 40  # Only this many characters from the start of a word give n-grams.


def _number_ngrams(words: Sequence[str]) -> tuple[Lists, list[str]]:
    """Each word's n-grams as numbers, and each number's n-gram.

    A space marks each end of a word: "rain" has the n-grams " rai", "rain" and "ain ". A corpus has millions of
    n-grams but far fewer distinct ones, so only those become Python strings.
    """
    cut = [word[:LONGEST_WORD] for word in words]
    text, sizes = f" {'  '.join(cut)} ", np.fromiter(map(len, cut), int, len(cut)) + 2
    counts = np.maximum(sizes - NGRAM_LENGTH + 1, 0)
    offsets = offsets_of(counts)
    starts = np.arange(offsets[-1]) + (sizes.cumsum() - sizes - offsets[:-1]).repeat(counts)
    # An n-gram's key has its characters as digits, in the base of the text's own alphabet.
    characters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    digit_of = (np.bincount(characters) > 0).cumsum()
    digits, keys = digit_of[characters], np.zeros(len(starts), np.int64)
    for place in range(NGRAM_LENGTH):
        keys = keys * (digit_of[-1] + 1) + digits[starts + place]
    distinct, numbers = np.unique(keys, return_inverse=True)
    examples = np.empty(len(distinct), np.int64)
    examples[numbers] = starts
    return Lists(numbers, offsets), [text[start : start + NGRAM_LENGTH] for start in examples.tolist()]


def count_ngrams(word_counts: Mapping[str, int]) -> Counter[str]:
    """Numbers are left out. Two that share some digits have nothing in common, and every number would seem known."""
    words = [word for word in word_counts if not word.isdigit()]
    numbered, ngrams = _number_ngrams(words)
    times = np.repeat([word_counts[word] for word in words], numbered.lengths)
    return Counter(dict(zip(ngrams, np.bincount(numbered.values, times).astype(int).tolist(), strict=True)))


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

    def spell(self, words: Sequence[str]) -> Spellings:
        """A word's own row has the weight 1, and each n-gram's the inverse square root of their count."""
        own = np.fromiter(map(self.tokens.get, words, repeat(UNKNOWN)), np.int64, len(words))
        listed = own != UNKNOWN
        if not self.ngrams:
            return Spellings.of_rows(own, listed)
        numbered, ngrams = _number_ngrams(words)
        row_of_number = np.fromiter(map(self._ngram_rows.get, ngrams, repeat(UNKNOWN)), np.int64, len(ngrams))
        every = Lists(row_of_number[numbered.values], numbered.offsets)
        found = every.where(every.values != UNKNOWN)
        # Any string of letters has a few known n-grams by chance, so an unlisted word needs half of its own.
        found = found.where((listed | (2 * found.lengths >= every.lengths)).repeat(found.lengths))
        weights = (np.maximum(every.lengths, 1) ** -0.5).astype(np.float32).repeat(found.lengths)
        fronts, lengths = found.offsets[:-1][listed], found.lengths + listed
        rows, weights = np.insert(found.values, fronts, own[listed]), np.insert(weights, fronts, 1)
        return Spellings(offsets_of(lengths), rows, weights, lengths > 0, listed, own)
