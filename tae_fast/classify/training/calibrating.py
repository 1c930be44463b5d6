"""Calibrating a classifier on its validation documents, and keeping that valid while it goes on to learn them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.scoring.boosts import UNMATCHED
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.curves import MIN_SLOPE, fit_curve, fit_temperature
from tae_fast.classify.training.regression import logistic_regression
from tae_fast.classify.training.thresholds import NO_EVIDENCE, tune

MIN_DEPTH = 32  # Calibration looks at no fewer of each document's best labels.
CLEAR_EVIDENCE = 5.0  # This is the log of a Bayes factor of about 150, which is usually called very strong evidence.


def top_scores(classifier: Classifier, texts: list[str], depth: int) -> list[np.ndarray]:
    """The `depth` highest scores and their columns, both [texts, depth]."""
    found = (classifier.ranker.top_scores(chunk, depth) for chunk in classifier.ranker.chunks(texts))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def top_logits(classifier: Classifier, texts: list[str], depth: int) -> list[np.ndarray]:
    """The `depth` highest logits and their columns, both [texts, depth], and each text's trust."""
    found = (classifier.ranker.top_logits(chunk, depth) for chunk in classifier.ranker.chunks(texts))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def _hits(classifier: Classifier, columns: np.ndarray, truth: list[list[str]]) -> np.ndarray:
    """Which of each document's `columns` belong to its true labels."""
    rows = zip(truth, classifier.ranker.labels[columns].tolist(), strict=True)
    return np.array([[label in true for label in row] for true, row in rows], bool)


def frequency_slope(classifier: Classifier, unseen: Corpus, counts: np.ndarray) -> float:
    """What each label's logit should gain for each unit of ln(count), given its `counts` of training documents.

    With very many labels, a network ranks the frequent ones too high. The result is 0 unless the `unseen` documents
    clearly show such a lean.
    """
    if not unseen.texts:
        return 0.0
    logits, columns, _ = top_logits(classifier, unseen.texts, MIN_DEPTH)
    trained = counts[columns] > 0
    hits, prior = _hits(classifier, columns, unseen.labels)[trained], np.array([1.0, 0, 0])
    inputs = np.column_stack([logits[trained], np.ones(len(hits)), np.log(counts[columns][trained])])
    _, evidence_without = logistic_regression(inputs[:, :2], hits, prior[:2])
    (of_logit, _, of_count), evidence = logistic_regression(inputs, hits, prior)
    return float(of_count / of_logit) if evidence > evidence_without + CLEAR_EVIDENCE and of_logit > MIN_SLOPE else 0.0


def calibrate(classifier: Classifier, unseen: Corpus, groups: np.ndarray, lone_labels: set[str]) -> Calibration:
    """Fits the curve and the thresholds to `unseen` documents. `groups` has a number for each, shared by its copies.

    The model has each of `lone_labels` only because one of these documents has it. Its name may match that document,
    but no new document is so lucky as to bring its own labels. So those hits count neither as right nor as wrong.
    """
    texts, truth = unseen.texts, unseen.labels
    if not texts:
        return NO_EVIDENCE
    depth = max(MIN_DEPTH, 2 * max(map(len, truth)))  # No useful threshold gives a document more labels than this.
    is_lone = np.array([label in lone_labels for label in classifier.ranker.labels])

    def without_lone_hits(values: np.ndarray, columns: np.ndarray, nothing: float) -> tuple[np.ndarray, np.ndarray]:
        hits = _hits(classifier, columns, truth)
        lone_hits = hits & is_lone[columns]
        return np.where(lone_hits, nothing, values), hits & ~lone_hits

    curve = Calibration.curve  # The field's default is the plain sigmoid.
    if classifier.settings.calibrate:
        logits, columns, trust = top_logits(classifier, texts, depth)
        logits, hits = without_lone_hits(logits, columns, UNMATCHED)
        fit = fit_temperature if classifier.single_label else fit_curve
        curve = fit(torch.from_numpy(logits[trust == 1]), torch.from_numpy(hits[trust == 1]))
    calibrated = replace(classifier, description=classifier.description._replace(calibration=Calibration(curve)))
    scores, columns = top_scores(calibrated, texts, depth)
    unlisted = float(scores[:, -1].max()) if depth < len(classifier.ranker.labels) else 0.0
    return tune(curve, *without_lone_hits(scores, columns, 0), sum(map(len, truth)), groups, unlisted)


@contextmanager
def level_kept(classifier: Classifier, head: LabelHead, learned: Corpus) -> Iterator[None]:
    """Undoes the common shift of all logits that training in this block causes, which would outdate the calibration.

    No unseen text is left to measure that shift. But the best wrong label of a `learned` document moves much as a new
    text's labels do, while its true labels also sink as the document is forgotten. So the bias of `head`, which is the
    classifier's, is shifted until those wrong labels have their old mean.
    """

    def best_wrong_logits() -> np.ndarray:
        logits, columns, trust = top_logits(classifier, learned.texts, 1 + max(map(len, learned.labels)))
        best = np.where(_hits(classifier, columns, learned.labels), -np.inf, logits).max(1)
        return best[(trust > 0) & np.isfinite(best)]

    before = best_wrong_logits()
    yield
    if before.size:
        head.bias.data.add_(float(before.mean() - best_wrong_logits().mean()))
