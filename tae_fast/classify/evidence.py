"""The words behind a label: what each adds to its logit, and where it stands in the text."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.backbones import Convolutions
from tae_fast.classify.networks.models import TAEXMLCNN, Reasons, TAEClassifier
from tae_fast.classify.settings import Settings

MOST_WORDS = 5  # for a label
WEAKEST = 0.1  # of the strongest word's weight
TEXTS_AT_ONCE = 64


class Span(TypedDict):
    text: str
    start: int
    end: int
    weight: float  # what it adds to the label's logit


class Reading(NamedTuple):
    """What a TAE model makes of a text with P places, each a word as it is written.

    The figures are for U *units*. In Vanilla-TAE a unit is a distinct word, with all its places. In a network that
    reads in order it is one place.
    """

    spans: list[tuple[int, int]]  # [P]: the characters of each place
    units: np.ndarray  # [P]
    firsts: np.ndarray  # [U]: the first place of each
    known: np.ndarray  # [U]: whether it is a word that the model knows
    contributions: np.ndarray  # [labels, U]
    attention: np.ndarray  # [N, U]; where there are several encoders, their mean
    cut: bool  # whether the model stopped reading at its limit


def _over_window(values: Tensor, window: int) -> Tensor:
    """A convolution's state stands for the words of its window, which share its values evenly."""
    if window == 1 or not values.numel():
        return values
    shares = values / torch.arange(values.shape[1], 0, -1, device=values.device).clamp(max=window)
    return torch.nn.functional.pad(shares, (window - 1, 0)).unfold(1, window, 1).sum(2)


def _by_unit(found: list[Reasons], windows: Sequence[int], owners: np.ndarray, units: int) -> list[np.ndarray]:
    """The contributions and the attention, summed over the encoders and over the tokens that each unit owns."""
    values = reduce(torch.add, map(_over_window, map(torch.cat, found), windows)).float().cpu()
    totals = values.new_zeros(units, len(values)).index_add_(0, torch.from_numpy(owners), values.T).numpy().T
    labels = len(found[0].contributions)
    return [totals[:labels], totals[labels:] / len(found)]


def read(
    texts: list[str], labels: list[list[int]], network: TAEClassifier, vocabulary: Vocabulary, settings: Settings
) -> Iterator[Reading]:
    """Each text, for its own labels."""
    windows = Convolutions.windows if isinstance(network, TAEXMLCNN) else [1]
    step = 1 if settings.reads_order else TEXTS_AT_ONCE  # a backbone would spend on padding what a batch saves
    for start in range(0, len(texts), step):
        chosen = texts[start : start + step]
        split = Texts.read(chosen, vocabulary)
        documents = Documents.of(split, vocabulary, settings)
        reasons = network.reasons(documents.batch(np.arange(len(chosen))), labels[start : start + step])
        for text, words, tokens, found in zip(
            chosen, _each(split.tokens), _each(documents.tokens), reasons, strict=True
        ):
            spans, known = vocabulary.locate(text)[: len(words)], documents.spellings.known[words]
            if settings.reads_order:  # the pieces of one word share its span, and an encoder's markers have none
                numbers: dict[tuple[int, int], int] = {}
                words = tokens = np.array([numbers.setdefault(span, len(numbers)) for span in spans], np.int64)
                known = known & np.array([first < last for first, last in spans], bool)
            names, firsts, units = np.unique(words, return_index=True, return_inverse=True)
            contributions, attention = _by_unit(found, windows, names.searchsorted(tokens), len(names))
            yield Reading(spans, units, firsts, known[firsts], contributions, attention, len(spans) == vocabulary.limit)


def _each(lists: Lists) -> list[np.ndarray]:
    return np.split(lists.values, lists.offsets[1:-1])


def strongest(text: str, reading: Reading, sign: int = 1) -> list[list[Span]]:
    """For each label, the words that add most to it, or with a `sign` of -1 take most away. Each at its first place."""
    weights = reading.contributions * reading.known
    best = np.argsort(-sign * weights, 1, kind="stable")[:, :MOST_WORDS]
    evidence = []
    for places, row in zip(reading.firsts[best].tolist(), np.take_along_axis(weights, best, 1).tolist(), strict=True):
        found = zip(map(reading.spans.__getitem__, places), row, strict=True)
        evidence.append(
            [
                Span(text=text[start:end], start=start, end=end, weight=float(f"{weight:.4g}"))
                for (start, end), weight in found
                if sign * weight > WEAKEST * abs(row[0])
            ]
        )
    return evidence
