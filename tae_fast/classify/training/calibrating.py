"""Calibrating a classifier on its validation documents, and keeping that valid while it goes on to learn them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.curves import fit_curve, fit_temperature
from tae_fast.classify.training.thresholds import tune

DEPTH = 8  # A drift of the logits is measured on so many of each text's highest.


def top_scores(classifier: Classifier, texts: list[str], depth: int) -> list[np.ndarray]:
    """The `depth` highest scores and their columns, both [texts, depth]."""
    found = (classifier.ranker.top_scores(chunk, depth) for chunk in classifier.ranker.chunks(texts))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def top_logits(classifier: Classifier, texts: list[str], depth: int) -> list[np.ndarray]:
    """The `depth` highest logits and their columns, both [texts, depth], and each text's trust."""
    found = (classifier.ranker.top_logits(chunk, depth) for chunk in classifier.ranker.chunks(texts))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def calibrate(classifier: Classifier, texts: list[str], truth: list[list[str]]) -> Calibration:
    """No document is taken to pass more than twice as many labels as any has, or 32."""
    depth = max(32, 2 * max(map(len, truth)))

    def hits(columns: np.ndarray) -> np.ndarray:
        rows = zip(truth, classifier.ranker.labels[columns].tolist(), strict=True)
        return np.array([[label in true for label in row] for true, row in rows], bool)

    curve = Calibration.curve
    if classifier.settings.calibrate:
        logits, columns, trust = top_logits(classifier, texts, depth)
        fit = fit_temperature if classifier.single_label else fit_curve
        curve = fit(torch.from_numpy(logits[trust == 1]), torch.from_numpy(hits(columns)[trust == 1]))
    calibrated = replace(classifier, description=classifier.description._replace(calibration=Calibration(curve)))
    scores, columns = top_scores(calibrated, texts, depth)
    return tune(curve, scores, hits(columns), sum(map(len, truth)))


@contextmanager
def level_kept(classifier: Classifier, head: LabelHead, texts: list[str]) -> Iterator[None]:
    """More training moves the logits of all texts alike, which would outdate the calibration. No unseen text is left to
    fit it again, so `head`, the classifier's, is scaled and shifted until `texts` have their old mean and spread."""

    def level() -> np.ndarray:
        logits, _, trust = top_logits(classifier, texts, DEPTH)
        return logits[trust > 0]

    old = level() if texts else np.empty(0)
    yield
    if old.size:
        new = level()
        scale = float(np.clip((old.std() + 1e-3) / (new.std() + 1e-3), 0.5, 2))
        head.weight.data.mul_(scale)
        head.bias.data.mul_(scale).add_(float(old.mean() - scale * new.mean()))
