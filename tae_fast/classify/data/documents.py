"""Texts as numbers, in the form in which a network reads them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Spellings, Vocabulary
from tae_fast.classify.settings import Settings

# The word prior is a weighted sum of these features of a token. csrc/cpu/scoring/words.h computes them too.
TOKEN_FEATURES = "count", "idf", "place", "title"
TITLE = 10  # A word that comes among this many first words is taken to be in the title.
OPENING = 32  # A word's first place is measured in units of this many words.


@dataclass
class Cuts:
    """Counts what a limit on the length has left unread."""

    texts: int = 0
    cut: int = 0  # how many of the texts were cut
    words: int = 0  # how many words those had
    unread: int = 0  # how many of those words were lost

    def count(self, read: list[str], whole: int) -> list[str]:
        """Counts a text of `whole` words, and passes on `read`, the words that were read of it."""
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
    """Texts that are split into words. A token is the place of its word in `words`, which has each word once."""

    tokens: Lists
    words: list[str]
    cuts: Cuts = field(default_factory=Cuts)

    @classmethod
    def of(cls, texts: Iterable[list[str]]) -> "Texts":
        """From the words of each text."""
        return cls(*Lists.number(texts))

    @classmethod
    def read(cls, texts: Iterable[str], vocabulary: Vocabulary) -> "Texts":
        cuts = Cuts()
        return cls(*Lists.number(cuts.count(*vocabulary.split(text)) for text in texts), cuts)

    @cached_property
    def bags(self) -> tuple[Lists, np.ndarray, np.ndarray]:
        """Each text's distinct tokens, how often each comes in its text, and where it comes first."""
        return self.tokens.distinct()

    def count_listed(self, spellings: Spellings) -> list[int]:
        """For each text, how many of its words the vocabulary has. `spellings` are those of `words`."""
        return self.tokens.where(spellings.listed[self.tokens.values]).lengths.tolist()


@dataclass(frozen=True)
class Documents:
    """A network's input. A token is the place of its word in `spellings`.

    In a *bag*, one token stands for all of a word's occurrences in a document, and only bags have the last two fields.
    """

    tokens: Lists
    spellings: Spellings
    token_features: np.ndarray | None = None  # [features, tokens]: what the token's score bias is made of
    first_places: np.ndarray | None = None  # [tokens]: where in its text the word comes first

    @classmethod
    def of(cls, texts: Texts, vocabulary: Vocabulary, settings: Settings) -> "Documents":
        """For training, which keeps every occurrence unless the settings damp repeats."""
        if settings.damp_repeats:
            return cls.bags(texts, vocabulary, settings)
        return cls(texts.tokens, vocabulary.spell(texts.words))

    @classmethod
    def bags(cls, texts: Texts, vocabulary: Vocabulary, settings: Settings) -> "Documents":
        """Without a word prior there is one feature, ln c, which as a score bias equals c copies of the token."""
        spellings = vocabulary.spell(texts.words)
        tokens, counts, places = texts.bags
        if not settings.word_prior:
            damped = np.rint(1 + np.log(counts)) + (places < settings.leading_words)
            copies = damped if settings.damp_repeats else counts
            return cls(tokens, spellings, np.log(copies, dtype=np.float32)[None], places)
        if not spellings.known.all():  # An unknown word's vector is zero, so it would only cost time.
            known = spellings.known[tokens.values]
            tokens, counts, places = tokens.where(known), counts[known], places[known]
        features = np.empty((len(TOKEN_FEATURES), len(counts)), np.float32)
        np.log1p(np.log(counts, dtype=np.float32), out=features[0])
        features[1] = vocabulary.log_idf[spellings.own][tokens.values]
        np.log1p(places.astype(np.float32) / OPENING, out=features[2])
        features[3] = places < TITLE
        return cls(tokens, spellings, features, places)

    def __len__(self) -> int:
        return len(self.tokens)
