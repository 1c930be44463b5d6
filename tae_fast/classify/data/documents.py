"""Texts as a model reads them, and the batches that are cut from them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from tae_fast.classify.data.lists import Lists, places_of
from tae_fast.classify.data.vocabulary import Spellings, Vocabulary
from tae_fast.classify.networks.batch import TRAITS, Batch
from tae_fast.classify.settings import Settings

TITLE, OPENING = 10, 32  # words


@dataclass
class Cuts:
    """What a limit on the length has left unread."""

    texts: int = 0
    cut: int = 0
    words: int = 0  # in the texts that were cut
    unread: int = 0

    def count(self, read: list[str], whole: int) -> list[str]:
        self.texts += 1
        if whole > len(read):
            self.cut, self.words, self.unread = self.cut + 1, self.words + whole, self.unread + whole - len(read)
        return read

    def report(self, vocabulary: Vocabulary) -> str:
        return (
            f"this model reads the first {vocabulary.limit:,} {vocabulary.unit} of a text: {self.cut:,} of "
            f"{self.texts:,} texts are longer, and lose {self.unread / self.words:.0%} of their {self.words:,}"
        )


@dataclass
class Texts:
    """Texts that are split into words. Their numbers are places in `words`."""

    tokens: Lists
    words: list[str]
    cuts: Cuts = field(default_factory=Cuts)

    @classmethod
    def read(cls, texts: Iterable[str], vocabulary: Vocabulary, cuts: Cuts | None = None) -> "Texts":
        tally = cuts or Cuts()
        return cls(*Lists.number(tally.count(*vocabulary.split(text)) for text in texts), tally)

    @cached_property
    def bags(self) -> tuple[Lists, np.ndarray, np.ndarray]:
        return self.tokens.distinct()


@dataclass(frozen=True)
class Documents:
    """The tokens of a network's input, whose numbers are places in `spellings`."""

    tokens: Lists
    spellings: Spellings
    traits: np.ndarray | None = None  # as in `Batch`

    @classmethod
    def of(cls, texts: Texts, vocabulary: Vocabulary, settings: Settings) -> "Documents":
        spellings = vocabulary.spell(texts.words)
        if not settings.damp_repeats:
            return cls(texts.tokens, spellings)
        tokens, counts, places = texts.bags
        if not settings.word_prior:  # as if a word came a whole number of times
            copies = np.rint(1 + np.log(counts)) + (places < settings.leading_words)
            return cls(tokens, spellings, np.log(copies, dtype=np.float32)[None])
        if not spellings.known.all():  # their vectors are zero, so they would only cost time
            known = spellings.known[tokens.values]
            tokens, counts, places = tokens.where(known), counts[known], places[known]
        traits = np.empty((len(TRAITS), len(counts)), np.float32)
        np.log1p(np.log(counts, dtype=np.float32), out=traits[0])
        traits[1] = np.log(vocabulary.rarity_of_row[spellings.own])[tokens.values]
        np.log1p(places.astype(np.float32) / OPENING, out=traits[2])
        traits[3] = places < TITLE
        return cls(tokens, spellings, traits)

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, chosen: np.ndarray) -> Batch:
        places, offsets = places_of(self.tokens.offsets, chosen)
        tokens, numbers = self.tokens.values[places], np.zeros(len(self.spellings.known), bool)
        numbers[tokens] = True
        words, numbers = np.flatnonzero(numbers), np.empty(len(numbers), np.int64)
        numbers[words] = np.arange(len(words))
        parts, starts = places_of(self.spellings.starts, words)
        arrays = offsets, numbers[tokens], starts, self.spellings.rows[parts], self.spellings.weights[parts]
        longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
        traits = None if self.traits is None else torch.from_numpy(self.traits.take(places, 1))
        return Batch._make([*map(torch.from_numpy, arrays), longest, traits])
