"""The labels' names in the form in which a model stores and matches them. docs/names.md describes the mechanism.

A word has two *terms*. Its *whole* is the word without accents or a final s, and its *stem* is the start of that. A
text has a name's word if it has the stem. Stored models depend on these rules, and csrc/cpu/scoring/names.h repeats
`terms_of`.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

STEM_LENGTH = 6  # This many characters tell most words apart, and drop most endings.
SHORTEST_PLURAL = 4  # A shorter word keeps its final s, as "gas" and "us" must.
SEPARATOR = "\x1f"  # Python counts this control character as white space, so no word holds it.

# What a match is judged by. Each word of a name has a share of it, and those from "idf" on are sums over the words that
# the text has, weighted by their shares.
FEATURES = (
    "constant",
    "cover",  # The share of the name that the text has.
    "squared cover",
    "whole cover",  # The share of the name that the text has as whole words.
    "closeness",  # How many of the name's neighbouring words first come close together in the text, as a fraction.
    "idf",
    "name idf",
    "log count",
    "density",  # BM25's saturating count, which allows for the text's length.
    "log place",
    "in title",
)
CLOSE = 3  # Two words are close if their places differ by at most this.
TITLE = 15  # A text's first words stand for its title.
LARGEST = 1e4  # No stored number but an index comes near this.

# Latin, Greek and Cyrillic accents, and the signs with which an encoder's tokenizer marks the start of a word.
_IGNORED = re.compile("[\u0300-\u036f\u2581]")
_BYTE_LEVEL_SPACE = "\u0120"


def plain_text(words: list[str]) -> str:
    """The words in lower case and without accents, joined by `SEPARATOR`."""
    joined = SEPARATOR.join(words)
    if not joined.isascii():
        joined = _IGNORED.sub("", unicodedata.normalize("NFD", joined.replace(_BYTE_LEVEL_SPACE, "")))
    return joined.lower()


def terms_of(words: list[str]) -> tuple[list[str], list[str]]:
    """Each word's stem, and each word's whole."""
    plain = plain_text(words).split(SEPARATOR)[: len(words)]
    wholes = [word.removesuffix("s") if len(word) >= SHORTEST_PLURAL else word for word in plain]
    return [whole[:STEM_LENGTH] for whole in wholes], wholes


class NameIndex(NamedTuple):
    """N names, with W words in all, over T terms. The names are in the order of their labels' columns.

    A name is of *kind* 1 if the network has learned its label from documents, and otherwise of kind 0.
    """

    terms: np.ndarray  # Their UTF-8 bytes, joined by `SEPARATOR`.
    idf: np.ndarray  # [T]: a stem's inverse document frequency in the training texts.
    name_idf: np.ndarray  # [T]: the same among the names.
    columns: np.ndarray  # [N]: the name's label.
    kinds: np.ndarray  # [N]
    offsets: np.ndarray  # [N + 1]: where each name's words begin.
    stems: np.ndarray  # [W]
    wholes: np.ndarray  # [W]
    shares: np.ndarray  # [W]: multiples of a power of two, so that they sum exactly in any order.
    posting_offsets: np.ndarray  # [T + 1]: where each stem's postings begin.
    postings: np.ndarray  # The names to try when a text has the stem.
    min_covers: np.ndarray  # [2], by kind: the cover from which a name matches.
    weights: np.ndarray  # [2, features], by kind.
    damping: np.ndarray  # [1]: in a match of kind 1, the network's logit is multiplied by 1 + damping * cover.
    floor: np.ndarray  # [1]: the logit to which a match of kind 0 adds.
    mean_length: np.ndarray  # [1]: the words in a training text.

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], outputs: int, labels: int) -> "NameIndex":
        """Raises ValueError unless the arrays fit together, and fit a model with so many `labels`, of which the first
        are the network's `outputs`. The C++ module relies on that."""
        index = cls(**arrays)
        spellings = index.terms.tobytes().decode().split(SEPARATOR)
        if (terms := len(spellings)) != len(set(spellings)):
            raise ValueError("the names' terms must differ from each other")
        names, words, postings = index.columns.size, index.stems.size, index.postings.size
        expected = {  # Each array's dtype, its shape, and its lowest and highest value.
            "terms": (np.uint8, (index.terms.size,), 0, 255),
            "idf": (np.float32, (terms,), 0, LARGEST),
            "name_idf": (np.float32, (terms,), 0, LARGEST),
            "columns": (np.int32, (names,), 0, labels - 1),
            "kinds": (np.int32, (names,), 0, 1),
            "offsets": (np.int32, (names + 1,), 0, words),
            "stems": (np.int32, (words,), 0, terms - 1),
            "wholes": (np.int32, (words,), 0, terms - 1),
            "shares": (np.float32, (words,), 0, 1),
            "posting_offsets": (np.int32, (terms + 1,), 0, postings),
            "postings": (np.int32, (postings,), 0, names - 1),
            "min_covers": (np.float32, (2,), 1 / LARGEST, LARGEST),
            "weights": (np.float32, (2, len(FEATURES)), -LARGEST, LARGEST),
            "damping": (np.float32, (1,), -1, LARGEST),
            "floor": (np.float32, (1,), -LARGEST, LARGEST),
            "mean_length": (np.float32, (1,), 1 / LARGEST, np.inf),
        }
        for name, (dtype, shape, lowest, highest) in expected.items():
            array = arrays[name]
            if array.dtype != dtype or array.shape != shape or not ((lowest <= array) & (array <= highest)).all():
                raise ValueError(f"the names' {name} must be {shape} of {np.dtype(dtype)} from {lowest} to {highest}")
        for name in "columns", "offsets", "posting_offsets":
            if (np.diff(arrays[name]) < 0).any():
                raise ValueError(f"the names' {name} must be in rising order")
        if index.kinds[index.columns >= outputs].any():
            raise ValueError("the names' kinds must be 0 for labels that the network lacks")
        return index
