"""Finds the labels whose names a text holds, and how much each match is worth.

name_index.py defines a word's *stem*, *whole* and *share*, and a name's *cover* and *kind*.
"""

from functools import cached_property
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np

from tae_fast.classify.data.lists import offsets_of, places_of
from tae_fast.classify.scoring import name_index
from tae_fast.classify.scoring.boosts import UNMATCHED, Boosts
from tae_fast.classify.scoring.name_index import CLOSE, FEATURES, SEPARATOR, TITLE, NameIndex, plain_text, terms_of
from tae_fast.classify.scoring.native import thread_count
from tae_fast.classify.scoring.scorer import Reasons, Words
from tae_fast.extension import BackendUnavailable, load_extension

COVER = FEATURES.index("cover")


class Matches(NamedTuple):
    """One text's matched names: the best for each label."""

    names: np.ndarray
    features: np.ndarray  # [names, features]


class _NameWords(NamedTuple):
    """The words of some names, and which of them a text has."""

    places: np.ndarray  # Each word's place in the index.
    owners: np.ndarray  # Its name, counted among these names.
    slots: np.ndarray  # The place of its stem among the text's, if it is present.
    present: np.ndarray
    shares: np.ndarray  # Its share of the name, or 0 if it is absent.
    names: int

    @classmethod
    def of(cls, index: NameIndex, names: np.ndarray, stems: np.ndarray) -> "_NameWords":
        """`stems` are the text's, in rising order."""
        places, offsets = places_of(index.offsets, names)
        slots, present = _look_up(stems, index.stems[places])
        owners = np.arange(len(names)).repeat(np.diff(offsets))
        return cls(places, owners, slots, present, index.shares[places] * present, len(names))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each name, the sum of its words' `values`."""
        return np.bincount(self.owners, values, self.names)


class Matcher:
    """Matches in NumPy. Training fits weights to its features, and it predicts where the C++ module is not built."""

    def __init__(self, index: NameIndex) -> None:
        self.index = index
        for array in index:
            array.flags.writeable = False  # The C++ module relies on their checked values.

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self.index.terms.tobytes().decode().split(SEPARATOR), count()))

    def _numbered(self, terms: list[str]) -> np.ndarray:
        """A term that no name has is -1."""
        return np.fromiter(map(self._numbers.get, terms, repeat(-1)), np.int64, len(terms))

    def matches(self, words: Words) -> Matches:
        index, (stems, wholes) = self.index, map(self._numbered, terms_of(words))
        # The -1 that is appended keeps the arrays from being empty, and stays first.
        found, firsts, counts = np.unique(np.append(stems, -1), return_index=True, return_counts=True)
        wholes = np.sort(np.append(wholes, -1))

        # Only the names that are listed under one of the text's stems can reach their cover.
        listed = np.sort(index.postings[places_of(index.posting_offsets, found[1:])[0]])
        names = listed[np.diff(listed, prepend=-1) > 0]
        tried = _NameWords.of(index, names, found)
        names = names[tried.sums(tried.shares) >= index.min_covers[index.kinds[names]]]

        matched = _NameWords.of(index, names, found)
        places, owners, slots, present, shares, _ = matched
        cover, whole_cover = matched.sums(shares), matched.sums(shares * _look_up(wholes, index.wholes[places])[1])
        close = present[1:] & present[:-1] & (owners[1:] == owners[:-1]) & (abs(np.diff(firsts[slots])) <= CLOSE)
        neighbours = np.maximum(index.offsets[names + 1] - index.offsets[names] - 1, 1)
        closeness = np.bincount(owners[1:], close, len(names)) / neighbours
        density = counts / (counts + 0.5 + 1.5 * len(words) / index.mean_length)
        of_terms = index.idf[found], index.name_idf[found], np.log(counts), density, np.log1p(firsts), firsts < TITLE
        of_names = np.ones(len(names)), cover, cover**2, whole_cover, closeness
        features = np.stack([*of_names, *(matched.sums(shares * values[slots]) for values in of_terms)], 1)

        columns = index.columns[names]
        best = np.lexsort((-(cover + whole_cover), columns))[np.diff(columns, prepend=-1) > 0]
        return Matches(names[best], features[best])

    def boosts(self, texts: list[Words]) -> Boosts:
        index, each_text = self.index, []
        for names, features in map(self.matches, texts):
            learned, worth = index.kinds[names] == 1, (features * index.weights[index.kinds[names]]).sum(1)
            slopes = np.maximum(1 + index.damping * features[:, COVER], 0) * learned
            shifts, kept = np.where(learned, worth, index.floor + worth), learned | (worth > 0)
            each_text.append((names[kept], slopes[kept].astype(np.float32), shifts[kept].astype(np.float32)))
        names, slopes, shifts = map(np.concatenate, zip(*each_text, strict=True))
        offsets = offsets_of(np.array([len(each[0]) for each in each_text]))
        return Boosts(offsets, index.columns[names], slopes, shifts, names)

    def _numbered_words(self, words: Words) -> tuple[list[int], list[int]]:
        stems, wholes = terms_of(words)
        return self._numbered(stems).tolist(), self._numbered(wholes).tolist()

    def matched_words(self, words: Words, names: list[int]) -> list[list[tuple[int, float]]]:
        """For each name, the place and the share of each of its words that the text has. A whole word is preferred."""
        index, (stems, wholes) = self.index, self._numbered_words(words)
        found: list[list[tuple[int, float]]] = []
        for name in names:
            span = slice(*index.offsets[name : name + 2].tolist())
            parts = index.stems[span].tolist(), index.wholes[span].tolist(), index.shares[span].tolist()
            found.append(
                [
                    (wholes.index(whole) if whole in wholes else stems.index(stem), share)
                    for stem, whole, share in zip(*parts, strict=True)
                    if share and stem in stems
                ]
            )
        return found

    def with_matches(self, reasons: Reasons, words: Words, columns: list[int], biases: list[float]) -> Reasons:
        """Adds each label's boost to the words that matched its name, by their shares.

        `reasons` are the network's for these `columns`, and `biases` its biases. A label that the network lacks has no
        contributions and the bias `UNMATCHED`, and its boost is what the match adds to the index's floor.
        """
        boosts = self.boosts([words])
        entries = dict(zip(boosts.columns.tolist(), count()))
        rows = [row for row, column in enumerate(columns) if column in entries]
        if not rows:
            return reasons
        chosen = [entries[columns[row]] for row in rows]
        logits, floor = reasons.contributions.sum(1).tolist(), float(self.index.floor[0])
        tokens = dict(zip(reasons.places.tolist(), count()))
        additions = []
        each_match = boosts.slopes[chosen].tolist(), boosts.shifts[chosen].tolist()
        each_name = self.matched_words(words, boosts.names[chosen].tolist())
        for row, slope, shift, matched in zip(rows, *each_match, each_name, strict=True):
            logit = floor if biases[row] == UNMATCHED else logits[row] + biases[row]
            boost, cover = slope * logit + shift - logit, sum(share for _, share in matched)
            if boost > 0:
                additions += [
                    (row, tokens.setdefault(place, len(tokens)), boost * share / cover) for place, share in matched
                ]

        def widened(values: np.ndarray) -> np.ndarray:  # The network leaves out the words that it does not know.
            return np.concatenate(
                [values, np.zeros((*values.shape[:-1], len(tokens) - len(reasons.places)), values.dtype)], -1
            )

        known, contributions = widened(reasons.known), widened(reasons.contributions)
        for row, token, addition in additions:
            contributions[row, token] += addition
            known[token] = True
        return Reasons(np.fromiter(tokens, np.int64), known, contributions, widened(reasons.attention))


def _look_up(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where in the rising `keys` each of `wanted` is, and whether it is there at all."""
    slots = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return slots, keys[slots] == wanted


class NativeMatcher(Matcher):
    """Matches through the C++ module, which keeps the addresses of the index's arrays."""

    def __init__(self, index: NameIndex) -> None:
        super().__init__(index)
        self.threads = thread_count()
        self.compiled = load_extension("_scoring").Names(
            **{name: array.ctypes.data for name, array in index._asdict().items()},
            term_bytes=index.terms.size,
            names=index.columns.size,
            stem_length=name_index.STEM_LENGTH,
            shortest_plural=name_index.SHORTEST_PLURAL,
            close=CLOSE,
            title=TITLE,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return fastest_matcher, (self.index,)

    def boosts(self, texts: list[Words]) -> Boosts:
        return Boosts(*self.compiled.boosts(list(map(plain_bytes, texts)), self.threads))

    def _numbered_words(self, words: Words) -> Any:
        return self.compiled.terms(plain_bytes(words))


def plain_bytes(words: Words) -> bytes:
    return plain_text(words).encode(errors="replace")


def fastest_matcher(index: NameIndex) -> Matcher:
    try:
        return NativeMatcher(index)
    except BackendUnavailable:
        return Matcher(index)
