"""Counts of a training corpus, from which a recipe chooses its settings and the vocabulary is built."""

import zlib
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Texts
from tae_fast.classify.data.vocabulary import Vocabulary, count_ngrams
from tae_fast.classify.settings import Settings


class Frequencies:
    """How often each of some strings comes."""

    def __init__(self, strings: list[str], counts: np.ndarray) -> None:
        self.strings, self.counts = strings, counts

    def total(self) -> int:
        return int(self.counts.sum())

    def at_least(self, count: int) -> int:
        """How many of the strings come so often."""
        return int(np.count_nonzero(self.counts >= count))

    def commonest(self, size: int) -> list[int]:
        """The indices of the `size` commonest strings, in the strings' alphabetical order.

        The strings came in the order of the texts, and a stored vocabulary in that order would spell out their rare
        words. So it does not decide ties at the cut-off either. A checksum does, which favours no alphabet.
        """
        strings, kept = self.strings, list(range(len(self.strings)))
        if size < len(strings):
            cut_off = np.partition(self.counts, -size)[-size]
            kept, tied = (np.flatnonzero(where).tolist() for where in (self.counts > cut_off, self.counts == cut_off))
            tied.sort(key=lambda at: (zlib.crc32(strings[at].encode(errors="replace")), strings[at]))
            kept += tied[: size - len(kept)]
        return sorted(kept, key=strings.__getitem__)


class Counts:
    def __init__(self, corpus: Corpus, texts: Texts) -> None:
        """`texts` are those of `corpus`, split into words."""
        self.texts, self.documents, self.labels = texts, len(corpus.texts), len(corpus.label_set())
        self.labels_per_document = sum(map(len, corpus.labels)) / self.documents
        self.words = Frequencies(texts.words, np.bincount(texts.tokens.values, minlength=len(texts.words)))

    @cached_property
    def ngrams(self) -> Frequencies:
        """Of the words' character n-grams."""
        counts: Mapping[str, int] = count_ngrams(dict(zip(self.texts.words, self.words.counts.tolist(), strict=True)))
        return Frequencies(list(counts), np.array(list(counts.values()), np.int64))

    @property
    def distinct_words_per_document(self) -> float:
        return len(self.texts.bags[0].values) / self.documents

    def vocabulary(self, settings: Settings) -> Vocabulary:
        kept, ngrams, idf = self.words.commonest(settings.vocabulary_size), [], []
        if settings.letter_runs:
            ngrams = [self.ngrams.strings[at] for at in self.ngrams.commonest(settings.letter_runs)]
        if settings.word_prior:  # The inverse document frequency is smoothed as in scikit-learn.
            documents_with_word = np.bincount(self.texts.bags[0].values)[kept]
            idf = (np.log((1 + self.documents) / (1 + documents_with_word)) + 1).round(2).tolist()
        words = [self.words.strings[at] for at in kept]
        return Vocabulary(words, ngrams, settings.words, settings.max_length, idf)
