"""The words behind a label: what each adds to its logit, and where it stands in the text."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.data.words import locate_first
from tae_fast.classify.scoring.scorer import Reasons, Words
from tae_fast.classify.scoring.strongest import Strongest, strongest_tokens


class Span(TypedDict):
    text: str
    start: int
    end: int
    weight: float  # what it adds to the label's logit


class Reading(NamedTuple):
    """What a TAE model makes of a text with P places, each a word as it is written.

    The figures are for U *units*. In Vanilla-TAE a unit is a distinct word, with all its places. In a network that
    reads words in order, a unit is one written word, which an encoder's tokenizer may have cut into several places.
    """

    spans: list[tuple[int, int]]  # [P]: the characters of each place
    units: np.ndarray  # [P]: the unit of each place
    firsts: np.ndarray  # [U]: the first place of each unit
    known: np.ndarray  # [U]: whether it is a word that the model knows
    contributions: np.ndarray  # [labels, U]
    attention: np.ndarray  # [topics, U]; where there are several encoders, their mean
    cut: bool  # whether the model stopped reading at its limit


def read(text: str, words: Words, reasons: Reasons, vocabulary: Vocabulary, in_order: bool) -> Reading:
    """Sums the figures of the text's tokens by unit. `in_order` says whether the network reads words in order."""
    spans = vocabulary.locate(text)[: len(words)]
    numbers: dict[Hashable, int] = {}
    units = np.array([numbers.setdefault(key, len(numbers)) for key in (spans if in_order else words)], np.int64)
    firsts, owners = np.unique(units, return_index=True)[1], units[reasons.places]

    def by_unit(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(numbers), len(values)), np.float32)
        np.add.at(sums, owners, values.T)
        return sums.T

    known = np.zeros(len(numbers), bool)
    known[owners[reasons.known]] = True
    known &= np.array([spans[place][0] < spans[place][1] for place in firsts], bool)  # [CLS] is not in the text.
    cut = len(spans) == vocabulary.limit
    return Reading(spans, units, firsts, known, by_unit(reasons.contributions), by_unit(reasons.attention), cut)


def strongest(text: str, reading: Reading, sign: int = 1) -> list[list[Span]]:
    """For each label, the words that add most to it, or with a `sign` of -1 take most away. Each at its first place."""
    chosen = strongest_tokens(reading.contributions * reading.known, reading.firsts, sign)
    return _spans(text, chosen, (reading.spans[place] for row in chosen for place, _ in row))


def located(text: str, words: Words, chosen: Strongest, vocabulary: Vocabulary) -> list[list[Span]]:
    """The evidence for words that were chosen at their first places, as Vanilla-TAE's are."""
    places = [place for row in chosen for place, _ in row]
    return _spans(text, chosen, iter(locate_first(text, words, places, vocabulary.rules)))


def _spans(text: str, chosen: Strongest, spans: Iterator[tuple[int, int]]) -> list[list[Span]]:
    """`spans` yields the characters of each chosen word, label by label."""
    return [
        [
            {"text": text[start:end], "start": start, "end": end, "weight": weight}
            for (_, weight), (start, end) in zip(row, spans, strict=False)
        ]
        for row in chosen
    ]
