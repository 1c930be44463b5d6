"""From logits to scores that mean what they say, and the thresholds that the validation documents support."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tae_fast.classify.errors import SettingError
from tae_fast.classify.options import PROBABILITY

Curve = tuple[float, float, float]  # The slope for low logits, the slope for high logits, and a shift.
MAX_EXPONENT = 80.0  # A larger one would overflow float32.


@dataclass(frozen=True)
class Calibration:
    """How a model's logits become probabilities, and which thresholds "auto" and "precision=P" stand for.

    `curve` is that of beta calibration (Kull et al., 2017). `threshold` gave the best micro-F1 on the validation
    documents. `precisions` pairs each precision that they support with its threshold, in rising order.
    """

    curve: Curve = (1.0, 1.0, 0.0)
    threshold: float | None = None
    precisions: Sequence[tuple[float, float]] = ()

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The probability of each label on its own, with the shape and dtype of `logits`."""
        low, high, shift = self.curve
        softplus = np.maximum(logits, np.log1p(np.exp(np.minimum(logits, MAX_EXPONENT))))
        exponent = (low - high) * softplus - low * logits - shift
        return 1 / (1 + np.exp(np.minimum(exponent, MAX_EXPONENT)))

    def softmax(self, logits: np.ndarray) -> np.ndarray:
        """Where each text has one label: probabilities that sum to 1 over the last axis, which holds all labels."""
        inverse_temperature = self.curve[0]
        weights = np.exp(inverse_temperature * (logits - logits.max(-1, keepdims=True)))
        return weights / weights.sum(-1, keepdims=True)

    def resolve(self, threshold: float | str) -> float:
        """The score that a label must reach, for a `threshold` that is a number, "auto" or "precision=P"."""
        if (wanted := precision_of(threshold)) is not None:
            return self._for_precision(wanted)
        if threshold != "auto":
            return PROBABILITY.check("threshold", threshold)
        if self.threshold is None:
            raise SettingError(
                "this model has no tuned threshold, since its training is unfinished or was an older release's; "
                "give {} a number, or train it once more with {}",
                "threshold",
                "resume",
            )
        return self.threshold

    def _for_precision(self, wanted: float) -> float:
        if not self.precisions:
            raise SettingError(
                "this model promises no precision, since its training is unfinished or was an older release's, whose "
                "promises often fell short; give {} a number, or train it again",
                "threshold",
            )
        for precision, threshold in self.precisions:
            if precision >= wanted:
                return threshold
        raise SettingError(
            f"this model's validation documents support a precision of at most {self.precisions[-1][0]}, not {wanted}; "
            "give {} a lower one or auto, or train with more documents or a higher {}",
            "threshold",
            "validation_size",
        )


def precision_of(threshold: object) -> float | None:
    """P, if `threshold` is "precision=P"."""
    if not isinstance(threshold, str) or not threshold.startswith("precision="):
        return None
    try:
        return PROBABILITY.check("threshold", float(threshold.removeprefix("precision=")))
    except ValueError:
        message = f"expected a precision from 0 to 1, such as precision=0.8, not {threshold!r}, for {{}}"
        raise SettingError(message, "threshold") from None
