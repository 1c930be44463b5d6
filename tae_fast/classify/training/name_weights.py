"""Learns on the validation documents what a matched name is worth, by two logistic regressions.

One is for the labels that the network has learned, and judges a match beside the network's logit. The other is for
labels without documents, and has only the match.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.scoring.name_index import FEATURES, NameIndex
from tae_fast.classify.scoring.names import COVER, Matcher
from tae_fast.classify.scoring.plain import highest
from tae_fast.classify.scoring.ranker import Ranker
from tae_fast.classify.scoring.scorer import Words
from tae_fast.classify.training.name_indexing import NEVER, with_min_covers
from tae_fast.classify.training.regression import logistic_regression

TEXTS_AT_ONCE = 256  # All their logits are held at once.
DEPTH = 100  # The network's best labels for each text, matched or not, show what its logit is worth alone.
MIN_SLOPE = 0.2  # Boosts are divided by the slope on the network's logit, which a few documents can put near 0.
MIN_DAMPING = -0.9  # A match multiplies the network's logit by 1 + damping * cover, which must stay above 0.
FLOOR = -9.0  # A label without documents scores 0 if its match has lower log-odds, about one in ten thousand.
# Until documents say otherwise, a label without documents is right a little over half the time that a text has its
# whole name, and one time in eight that it has only the stems.
NAME_ONLY_PRIOR = {"constant": -6.0, "squared cover": 4.0, "whole cover": 2.5}
BORROWED_HITS = 10  # In the fit for labels without documents, the learned labels' matches count as so many hits.


class Examples(NamedTuple):
    """Pairs of a validation document and a label."""

    features: np.ndarray  # [pairs, features]; zeros where the label's name does not match.
    logits: np.ndarray  # The network's logit for each pair. It means nothing for a label without documents.
    kinds: np.ndarray  # A kind is 1 if the network has learned the label, and 0 if the label has no documents.
    hits: np.ndarray  # Whether the document has the label.


def fit_names(index: NameIndex, classifier: Classifier, validation: Corpus, lone_labels: set[str]) -> NameIndex | None:
    """The index with its weights, or None if the names are of no use. `classifier` has the network and no index.

    The model has each of `lone_labels` only because one validation document has it, so that hit proves nothing.
    """
    examples = _examples(index, classifier.ranker, validation, lone_labels)
    learned = Examples(*(values[examples.kinds == 1] for values in examples))
    (slope, shift), weights, is_useful = _fit_learned(learned)
    name_only = _fit_name_only(examples, float(index.min_covers[0]))
    name_only[FEATURES.index("constant")] -= FLOOR  # The index stores these weights as a gain over its `floor`.
    # The regressions give log-odds, which are slope * logit + shift. The index works in the network's logits.
    index = index._replace(
        weights=(np.stack([name_only, weights[:-1]]) / slope).astype(np.float32),
        damping=np.array([max(weights[-1] / slope, MIN_DAMPING)], np.float32),
        floor=np.array([(FLOOR - shift) / slope], np.float32),
    )
    return index if is_useful else with_min_covers(index, (index.min_covers[0], NEVER))


def _examples(index: NameIndex, ranker: Ranker, validation: Corpus, lone_labels: set[str]) -> Examples:
    """Each document with the labels whose names it matches, and with the network's best labels."""
    matcher, kinds = Matcher(index), np.ones(len(ranker.labels), np.int32)
    kinds[index.columns] = index.kinds
    truth, _ = Lists.number(validation.labels, ranker.labels)
    is_lone = np.array([label in lone_labels for label in ranker.labels])
    found = [Examples(np.empty((0, len(FEATURES))), np.empty(0), np.empty(0), np.empty(0, bool))]
    for document, (words, logits, best) in enumerate(_network_answers(ranker, validation.texts)):
        names, features = matcher.matches(words)
        unmatched = np.setdiff1d(best[kinds[best] == 1], index.columns[names], assume_unique=True)
        columns = np.concatenate([index.columns[names], unmatched])
        features = np.concatenate([features, np.zeros((len(unmatched), len(FEATURES)))], dtype=np.float32)
        hits = (columns[:, None] == truth.values[truth.offsets[document] : truth.offsets[document + 1]]).any(1)
        pairs = features, logits.take(columns, mode="clip"), kinds[columns], hits
        found.append(Examples(*(values[~(hits & is_lone[columns])] for values in pairs)))
    return Examples(*map(np.concatenate, zip(*found, strict=True)))


def _network_answers(ranker: Ranker, texts: list[str]) -> Iterator[tuple[Words, np.ndarray, np.ndarray]]:
    """Each text's words, its logits, and the columns of the highest."""
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        for chunk in ranker.chunks(texts[start : start + TEXTS_AT_ONCE]):
            logits, _ = ranker.scorer.logits(chunk)
            yield from zip(chunk, logits, highest(logits, min(DEPTH, ranker.outputs))[1], strict=True)


def _fit_learned(examples: Examples) -> tuple[tuple[float, float], np.ndarray, bool]:
    """The slope and the shift of the network's logit; the features' weights, followed by that of the cover times the
    logit; and whether the documents are likelier with these weights than without, by their marginal likelihoods."""
    features, logits, _, hits = examples
    inputs = np.column_stack([logits, np.ones(len(logits)), features, features[:, COVER] * logits])
    prior = np.zeros(inputs.shape[1])
    prior[0] = 1
    alone, evidence_alone = logistic_regression(inputs[:, :2], hits, prior[:2])
    weights, evidence = logistic_regression(inputs, hits, prior)
    is_useful = evidence > evidence_alone
    slope, shift = (weights if is_useful else alone)[:2]
    return (max(slope, MIN_SLOPE), shift), weights[2:], is_useful


def _fit_name_only(examples: Examples, min_cover: float) -> np.ndarray:
    """The features' weights for labels without documents.

    A label that was added to a vocabulary after the documents were labelled is true in no validation document, so
    those alone would say that it never is. The learned labels' matches therefore join in as if the network knew nothing
    of them, but weighted down to a few hits, which a large vocabulary's own examples outweigh.
    """
    close = examples.features[:, COVER] >= min_cover
    features, _, kinds, hits = (values[close] for values in examples)
    borrowed = BORROWED_HITS / max(BORROWED_HITS, int(hits[kinds == 1].sum()))
    prior = np.array([NAME_ONLY_PRIOR.get(name, 0.0) for name in FEATURES])
    return logistic_regression(features.astype(float), hits, prior, np.where(kinds == 1, borrowed, 1))[0]
