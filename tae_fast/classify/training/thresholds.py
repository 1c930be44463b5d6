"""Fits a calibration to the validation documents: its curve, and its thresholds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tae_fast.classify.scoring.calibration import Calibration, Curve

PRIOR = 2.0  # how firmly a curve is held to the identity, which matters only where there are few documents
FLATTEST = 0.05  # a slope, so that a curve always rises


def tune(curve: Curve, scores: np.ndarray, hits: np.ndarray, true: int) -> Calibration:
    """From the best scores of each validation document, which of them are right, and how many labels are true."""
    order = np.argsort(-scores, axis=None)
    scores, right = scores.ravel()[order].astype(float), hits.ravel()[order].cumsum()
    following = np.append(scores[1:], 0)
    last = np.flatnonzero(scores > following)  # equal scores pass or fail together
    if not right[last].any():
        return Calibration(curve, 0.5)
    thresholds, right, given = (scores[last] + following[last]) / 2, right[last], last + 1
    threshold = float(thresholds[(right / (given + true)).argmax()])
    # The lowest threshold that passes is picked among many, so each precision is taken one standard error lower:
    # Wilson's bound. Then in whole percent, from the lowest threshold up.
    bounds = (right + 0.5 - np.sqrt(right * (1 - right / given) + 0.25)) / (given + 1)
    reached = np.maximum.accumulate((100 * bounds[::-1]).astype(int))
    percents, firsts = np.unique(reached, return_index=True)
    precisions = tuple(zip((percents / 100).tolist(), thresholds[::-1][firsts].tolist(), strict=True))
    return Calibration(curve, threshold, precisions)


def _newton(start: list[float], slopes: int, derivatives: Callable[[Tensor], tuple[Tensor, Tensor]]) -> list[float]:
    """The minimum of a convex loss plus the prior. Steps are kept short, since a sigmoid's curvature can vanish."""
    point = origin = torch.tensor(start, dtype=torch.float64)
    for _ in range(60):
        gradient, curvature = derivatives(point)
        step = torch.linalg.solve(curvature + PRIOR * torch.eye(len(start)), gradient + PRIOR * (point - origin))
        point = point - step / (4 * step.abs().max()).clamp(min=1)
        point[:slopes].clamp_(min=FLATTEST)
        if step.abs().max() < 1e-4:
            break
    return [round(value, 4) for value in point.tolist()]


def fit_curve(logits: Tensor, hits: Tensor) -> Curve:
    """By logistic regression, on each document's highest logits."""
    logits, hits = logits.flatten().double(), hits.flatten().double()
    basis = torch.stack([-softplus(-logits), softplus(logits), torch.ones_like(logits)])

    def derivatives(curve: Tensor) -> tuple[Tensor, Tensor]:
        chances = (curve @ basis).sigmoid()
        return basis @ (chances - hits), (basis * chances * (1 - chances)) @ basis.T

    low, high, shift = _newton([1.0, 1.0, 0.0], 2, derivatives)
    return low, high, shift


def fit_temperature(logits: Tensor, hits: Tensor) -> Curve:
    """For the likeliest softmax. Both are [documents, k], and a document whose label is not among the k is left out."""
    found = hits.any(1)
    logits, hits = logits[found].double(), hits[found]

    def derivatives(slope: Tensor) -> tuple[Tensor, Tensor]:
        chances = (slope * logits).softmax(1)
        centred = logits - (chances * logits).sum(1, keepdim=True)
        return -centred[hits].sum()[None], (chances * centred**2).sum().view(1, 1)

    [slope] = _newton([1.0], 1, derivatives)
    return slope, slope, 0.0
