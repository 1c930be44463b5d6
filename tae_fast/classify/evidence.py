"""The words behind a label: what each adds to its logit, and where it stands in the text."""

from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.backbones import Convolutions
from tae_fast.classify.networks.models import TAEXMLCNN, TAEClassifier
from tae_fast.classify.networks.rows import sent
from tae_fast.classify.settings import Settings

MOST_WORDS = 5  # for a label
WEAKEST = 0.1  # of the strongest word's weight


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
    known: np.ndarray  # [P]: whether the model knows the word
    units: np.ndarray  # [P]
    contributions: np.ndarray  # [labels, U]
    attention: np.ndarray  # [N, U]; where there are several encoders, their mean


def _over_window(values: Tensor, window: int) -> Tensor:
    """A convolution's state stands for the words of its window, which share its values evenly."""
    length = values.shape[1]
    shares = values / torch.arange(length, 0, -1).clamp(max=window)
    return torch.nn.functional.pad(shares, (window - 1, 0)).unfold(1, window, 1).sum(2)


def read(text: str, labels: list[int], network: TAEClassifier, vocabulary: Vocabulary, settings: Settings) -> Reading:
    texts = Texts.read([text], vocabulary)
    documents, words = Documents.of(texts, vocabulary, settings), texts.tokens.values
    spans = vocabulary.locate(text)[: len(words)]
    if settings.reads_order:  # the pieces of one word share its span, and an encoder's markers have none
        numbers: dict[tuple[int, int], int] = {}
        units = owners = np.array([numbers.setdefault(span, len(numbers)) for span in spans], np.int64)
    else:
        units, owners = words, documents.tokens.values
    totals = torch.zeros(len(labels) + settings.topics, units.max(initial=-1) + 1)
    if len(owners):
        asked = sent(torch.tensor(labels, dtype=torch.int64), network.head.weight.device)
        found = network.reasons(documents.batch(np.array([0])), asked)
        windows = Convolutions.windows if isinstance(network, TAEXMLCNN) else [1]
        for (contributions, attention), window in zip(found, windows, strict=True):
            values = torch.cat([contributions, attention / len(found)]).float().cpu()
            totals.index_add_(1, torch.from_numpy(owners), _over_window(values, window))
    return Reading(spans, documents.spellings.known[words], units, *np.split(totals.numpy(), [len(labels)]))


def strongest(text: str, reading: Reading) -> list[list[Span]]:
    """For each label, the words that add most, each at its first place."""
    firsts = np.unique(reading.units, return_index=True)[1]
    spans = [reading.spans[place] for place in firsts.tolist()]
    shown = reading.known[firsts] & np.array([start < end for start, end in spans], bool)
    evidence = []
    for weights in reading.contributions * shown:
        best = np.argsort(-weights, kind="stable")[:MOST_WORDS]
        best = best[weights[best] > WEAKEST * weights.max(initial=0)]
        found = zip(map(spans.__getitem__, best), weights[best].tolist(), strict=True)
        evidence.append([Span(text=text[a:b], start=a, end=b, weight=float(f"{w:.4g}")) for (a, b), w in found])
    return evidence
