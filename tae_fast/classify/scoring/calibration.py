"""From logits to scores that mean what they say, and the thresholds that the validation documents support."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tae_fast.classify.errors import SettingError
from tae_fast.classify.options import PROBABILITY

Curve = tuple[float, float, float]
PRIOR = 2.0  # how firmly a curve is held to the identity, which matters only where there are few documents
FLATTEST = 0.05  # a slope, so that a curve always rises


@dataclass
class Calibration:
    """The curve is beta calibration: a line with one slope for low logits and another for high ones, and a shift.

    Where a text has one label, the scores are a softmax, and only the first slope counts: its inverse temperature.
    """

    curve: Curve = (1.0, 1.0, 0.0)
    threshold: float | None = None  # the one with the best micro-F1
    precisions: list[tuple[float, float]] = field(default_factory=list)  # rising: each with the threshold that gives it

    def scores(self, logits: Tensor) -> Tensor:
        low, high, shift = self.curve
        return (low * logits + (high - low) * softplus(logits) + shift).sigmoid()

    def tune(self, scores: np.ndarray, hits: np.ndarray, true: int) -> None:
        """From the best scores of each validation document, which of them are right, and how many labels are true."""
        order = np.argsort(-scores, axis=None)
        scores, right = scores.ravel()[order].astype(float), hits.ravel()[order].cumsum()
        following = np.append(scores[1:], 0)
        last = np.flatnonzero(scores > following)  # equal scores pass or fail together
        self.threshold, self.precisions = 0.5, []
        if not right[last].any():
            return
        thresholds, right, given = (scores[last] + following[last]) / 2, right[last], last + 1
        self.threshold = float(thresholds[(right / (given + true)).argmax()])
        # The lowest threshold that passes is picked among many, so each precision is taken one standard error lower:
        # Wilson's bound. Then in whole percent, from the lowest threshold up.
        bounds = (right + 0.5 - np.sqrt(right * (1 - right / given) + 0.25)) / (given + 1)
        reached = np.maximum.accumulate((100 * bounds[::-1]).astype(int))
        percents, firsts = np.unique(reached, return_index=True)
        self.precisions = list(zip((percents / 100).tolist(), thresholds[::-1][firsts].tolist(), strict=True))

    def resolve(self, threshold: float | str) -> float:
        """A number, "auto" or "precision=P" as a number."""
        if (wanted := precision_of(threshold)) is None and threshold != "auto":
            return PROBABILITY.check("threshold", threshold)
        if self.threshold is None or (wanted is not None and not self.precisions):
            raise SettingError(
                f"this model has no tuned threshold{'' if wanted is None else ' for a precision'}, since its training "
                "is unfinished or was an older release's; give {} a number, or train it once more with {}",
                "threshold",
                "resume",
            )
        if wanted is None:
            return self.threshold
        if wanted > (highest := self.precisions[-1][0]):
            message = f"on its validation documents this model's precision is at most {highest}; give a lower {{}}"
            raise SettingError(message, "threshold")
        return next(least for precision, least in self.precisions if precision >= wanted)


def precision_of(threshold: object) -> float | None:
    """P, if `threshold` is "precision=P"."""
    if not isinstance(threshold, str) or not threshold.startswith("precision="):
        return None
    try:
        return PROBABILITY.check("threshold", float(threshold.removeprefix("precision=")))
    except ValueError:
        message = f"expected a precision from 0 to 1, such as precision=0.8, not {threshold!r}, for {{}}"
        raise SettingError(message, "threshold") from None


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
