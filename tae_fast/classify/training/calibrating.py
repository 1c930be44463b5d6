"""Calibrating a classifier on its validation documents, and keeping that valid while it goes on to learn them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.parts import Part
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.curves import fit_curve, fit_temperature
from tae_fast.classify.training.thresholds import tune

DEPTH = 8  # A drift of the logits is measured on so many of each text's highest.


@torch.no_grad()
def _highest(classifier: Classifier, parts: list[Part], depth: int) -> list[tuple[Part, Tensor, Tensor]]:
    """Each part that has a known word, with its highest logits and their columns."""
    depth = min(depth, len(classifier.label_counts))
    found = ((part, *classifier.network.top(part.batch, depth)) for part in parts if part.batch)
    return [(part, logits.cpu(), columns.cpu()) for part, logits, columns in found]


def calibrate(classifier: Classifier, parts: list[Part], truth: list[list[str]]) -> Calibration:
    """No document is taken to pass more than twice as many labels as any has, or 32."""
    depth = max(32, 2 * max(map(len, truth)))

    def hits(places: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows = zip(places.tolist(), classifier.names[columns].tolist(), strict=True)
        return np.array([[label in truth[place] for label in row] for place, row in rows], bool)

    classifier.calibration = Calibration()
    if classifier.settings.calibrate and (found := _highest(classifier, parts, depth)):
        trusted = torch.cat([part.trust[:, 0] == 1 for part, _, _ in found])
        logits = torch.cat([logits for _, logits, _ in found])
        right = torch.from_numpy(np.concatenate([hits(part.places, columns.numpy()) for part, _, columns in found]))
        fit = fit_temperature if classifier.single_label else fit_curve
        classifier.calibration = Calibration(fit(logits[trusted], right[trusted]))
    scores, columns = classifier.rank(parts, len(truth), depth)
    curve = classifier.calibration.curve
    classifier.calibration = tune(curve, scores, hits(np.arange(len(truth)), columns), sum(map(len, truth)))
    return classifier.calibration


@contextmanager
def level_kept(classifier: Classifier, head: LabelHead, texts: list[str]) -> Iterator[None]:
    """More training moves the logits of all texts alike, which would outdate the calibration. No unseen text is left to
    fit it again, so `head`, the classifier's, is scaled and shifted until `texts` have their old mean and spread."""
    parts = list(classifier.parts(texts))
    before = [logits for _, logits, _ in _highest(classifier, parts, DEPTH)]
    yield
    if before:
        old, new = torch.cat(before), torch.cat([logits for _, logits, _ in _highest(classifier, parts, DEPTH)])
        scale = float(((old.std(correction=0) + 1e-3) / (new.std(correction=0) + 1e-3)).clamp(0.5, 2))
        head.weight.data.mul_(scale)
        head.bias.data.mul_(scale).add_(float(old.mean() - scale * new.mean()))
