"""Batches for prediction, and how far each text's answer is to be trusted."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.settings import Settings

TEXTS_AT_ONCE, TOKENS_AT_ONCE = 256, 1 << 17  # for Vanilla-TAE. The more texts there are, the more words they share.
TRUSTED = 0.5  # the share of known words below which a text's scores are scaled down, by the shortfall squared


class Part(NamedTuple):
    places: np.ndarray  # of its texts, among all
    batch: Batch | None  # None for those with no known word, which get the labels' frequencies
    trust: Tensor  # [texts, 1]


def in_parts(texts: Texts, vocabulary: Vocabulary, settings: Settings, first: int = 0) -> Iterator[Part]:
    """Attention would pick the one known word out of a foreign text, and a network is as sure of that as of a page."""
    documents = Documents.of(texts, vocabulary, settings)
    lengths, trust = documents.tokens.lengths, np.ones((len(documents), 1), np.float32)
    order = lengths.argsort(kind="stable")  # like lengths need little padding
    if settings.prior_for_unknown:
        known = texts.tokens.where(documents.spellings.known[texts.tokens.values]).lengths
        trust[:, 0] = np.minimum(known / (TRUSTED * np.maximum(texts.tokens.lengths, 1)), 1) ** 2
        if not known.all():
            unknown, order = np.flatnonzero(known == 0), order[known[order] > 0]
            yield Part(first + unknown, None, torch.from_numpy(trust[unknown]))
    most = settings.batch_size if settings.reads_order else TEXTS_AT_ONCE
    while len(order):
        count = max(1, int(lengths[order[:most]].cumsum().searchsorted(TOKENS_AT_ONCE)))
        chosen, order = order[:count], order[count:]
        yield Part(first + chosen, documents.batch(chosen), torch.from_numpy(trust[chosen]))
