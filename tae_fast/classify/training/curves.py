"""Fits the curve that turns a model's logits into probabilities.

`logits` holds the highest logits of each validation document, and `hits` whether each belongs to a true label. Both
are [documents, k].
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tae_fast.classify.scoring.calibration import Curve

PRIOR_PRECISION = 2.0  # A Gaussian prior holds the curve near the identity where there are few documents.
MIN_SLOPE = 0.05  # A curve must rise, or it would change the order of the labels.
MAX_STEP = 0.25  # A full Newton step can overshoot far, since a sigmoid's curvature can vanish.
MAX_ITERATIONS = 60


def _newton(start: list[float], slopes: int, derivatives: Callable[[Tensor], tuple[Tensor, Tensor]]) -> list[float]:
    """The parameters that minimize a convex loss plus a prior around `start`. The first `slopes` of them stay positive.

    `derivatives` gives the loss's gradient and Hessian at some parameters.
    """
    point = origin = torch.tensor(start, dtype=torch.float64)
    for _ in range(MAX_ITERATIONS):
        gradient, hessian = derivatives(point)
        gradient = gradient + PRIOR_PRECISION * (point - origin)
        step = torch.linalg.solve(hessian + PRIOR_PRECISION * torch.eye(len(start)), gradient)
        point = point - step / (step.abs().max() / MAX_STEP).clamp(min=1)
        point[:slopes].clamp_(min=MIN_SLOPE)
        if step.abs().max() < 1e-4:
            break
    return [round(value, 4) for value in point.tolist()]


def fit_curve(logits: Tensor, hits: Tensor) -> Curve:
    """Beta calibration, for labels that are judged one by one. It is a logistic regression on two features."""
    logits, hits = logits.flatten().double(), hits.flatten().double()
    features = torch.stack([-softplus(-logits), softplus(logits), torch.ones_like(logits)])

    def derivatives(curve: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = (curve @ features).sigmoid()
        return features @ (probabilities - hits), (features * probabilities * (1 - probabilities)) @ features.T

    low, high, shift = _newton([1.0, 1.0, 0.0], 2, derivatives)
    return low, high, shift


def fit_temperature(logits: Tensor, hits: Tensor) -> Curve:
    """Temperature scaling, for one label a text. A document whose label is not among its k logits is left out."""
    found = hits.any(1)
    logits, hits = logits[found].double(), hits[found]

    def derivatives(slope: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = (slope * logits).softmax(1)
        centred = logits - (probabilities * logits).sum(1, keepdim=True)
        return -centred[hits].sum()[None], (probabilities * centred**2).sum().view(1, 1)

    [slope] = _newton([1.0], 1, derivatives)
    return slope, slope, 0.0
