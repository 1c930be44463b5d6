"""Which documents the epochs learn from, and which judge the model.

A model knows a copy of a training text by heart. Among the validation documents, such copies would make it seem far
better than it is on new texts, and its scores and promised precisions would be too bold.
"""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from tae_fast.classify.data import references
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import Settings

TEXTS_PER_HELD_OUT = 5  # At most one text in this many is held out.
_LOWER_CASE = bytes(range(256)).lower()
_ASCII_PUNCTUATION = bytes(byte for byte in range(128) if not chr(byte).isalnum())  # This includes the spaces.
# These are accents, the vowel points of Hebrew and Arabic, and variation selectors. Other marks make another word.
_OPTIONAL_MARK = re.compile("[\u0300-\u08ff\ufe00-\ufe0f]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class Split(NamedTuple):
    training: np.ndarray  # The indices of the corpus's documents that the epochs learn from.
    held_out: np.ndarray  # The indices of all the others.
    validation: Corpus  # The documents by which the best epoch is chosen.
    unseen: Corpus  # The validation documents that have no copy in training. Only these calibrate the model.
    groups: np.ndarray  # A number for each unseen document, which copies of one text share.
    ignored: int  # How many of the user's validation documents are left out as copies of training texts.


@lru_cache(1 << 16)
def _plain_character(character: str) -> str:
    """The letters, digits, symbols and vowel signs that it stands for, without case or accents."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(filter(_tells_texts_apart, parts))


def _tells_texts_apart(character: str) -> bool:
    category = unicodedata.category(character)
    if category.startswith("M"):
        return not _OPTIONAL_MARK.match(character)
    return character.isalnum() or (category == "So" and not character.isascii())


def _fingerprint(text: str) -> int:
    """A hash that is equal for texts that differ only in case, spacing, punctuation, accents or encoding."""
    text = references.decode(text) if "&" in text else text
    text = text.encode(errors="ignore").translate(_LOWER_CASE, _ASCII_PUNCTUATION).decode()
    return hash(
        text if text.isascii() else _NOT_ASCII.sub(lambda found: "".join(map(_plain_character, found[0])), text)
    )


def number_copies(texts: list[str]) -> np.ndarray:
    """A number for each text, which its copies share. The numbers count up from 0 in the order of first appearance."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(_fingerprint(text), len(numbers)) for text in texts], np.int64)


def _hold_out(groups: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Shuffles the documents into those for training and those held out. Documents of one group stay together."""
    sizes = np.bincount(groups)
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(settings.seed)).numpy()
    # A text that makes up a large part of the corpus goes last, since the epochs cannot do without it.
    order = order[np.argsort(sizes[order] * TEXTS_PER_HELD_OUT > len(groups), kind="stable")]
    held = min(settings.validation_size, max(1, len(sizes) // TEXTS_PER_HELD_OUT))
    documents, boundary = np.argsort(order.argsort()[groups], kind="stable"), sizes[order[:held]].sum()
    return documents[boundary:], documents[:boundary]


def split(corpus: Corpus, validation: Corpus | None, settings: Settings) -> Split:
    """`validation` has the user's own validation documents. Without enough of those, some of `corpus` are held out."""
    count, given = len(corpus.texts), validation or Corpus([], [])
    every = Corpus(corpus.texts + given.texts, corpus.labels + given.labels)
    groups, own = number_copies(every.texts), np.arange(count, len(every.texts))
    if settings.copies_together:
        own = own[groups[own] > groups[:count].max()]

    if validation and 2 * len(own) >= len(given.texts):
        training = torch.randperm(count, generator=torch.Generator().manual_seed(settings.seed)).numpy()
        held_out = training[:0]
    elif count >= 2:
        has_other_texts = groups[:count].any()
        together = groups[:count] if settings.copies_together and has_other_texts else np.arange(count)
        training, held_out = _hold_out(together, settings)
    else:
        raise InputError("training needs at least 2 documents, since one is held out for validation")

    validating = [*own.tolist(), *held_out.tolist()]
    if settings.copies_together:  # A copy with the same labels would add weight but no evidence.
        validating = list({(groups[at], *every.labels[at]): at for at in validating}.values())
    is_trained = np.bincount(groups[training], minlength=len(every.texts)) > 0
    unseen = [at for at in validating if not is_trained[groups[at]]]

    ignored = len(given.texts) - len(own)
    return Split(training, held_out, every.select(validating), every.select(unseen), groups[unseen], ignored)


def lone_labels(corpus: Corpus, parts: Split) -> set[str]:
    """The labels that only one held-out text has, with its copies, and that no training document has."""
    trained = corpus.select(parts.training.tolist()).label_set()
    pairs = {
        (label, _fingerprint(corpus.texts[at]))
        for at in parts.held_out.tolist()
        for label in corpus.labels[at]
        if label not in trained
    }
    return {label for label, texts in Counter(label for label, _ in pairs).items() if texts == 1}
