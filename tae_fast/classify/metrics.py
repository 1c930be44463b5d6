"""Scores of rankings, as the extreme-classification field computes them, and of sets, as scikit-learn does."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

CUTOFFS = 1, 3, 5
NAMES = "P", "R", "nDCG", "PSP", "PSnDCG"


@dataclass(frozen=True)
class Propensity:
    """1 / p = 1 + C (n_l + B)^-A with C = (ln n - 1)(B + 1)^A, for a label on n_l of n training documents."""

    counts: Mapping[str, int]
    documents: int
    a: float = 0.55
    b: float = 1.5

    def inverse(self, label: str) -> float:
        return 1 + (math.log(self.documents) - 1) * ((self.b + 1) / (self.counts.get(label, 0) + self.b)) ** self.a


def measure(
    truth: Sequence[Collection[str]], rankings: Sequence[Sequence[str]], propensity: Propensity
) -> dict[str, float]:
    """Fractions under "P@1", "R@5", "nDCG@3", "PSP@5", "PSnDCG@5" and so on.

    A document without labels scores 0. A label that training never saw still counts towards the best possible score.
    """
    depth = max(CUTOFFS)
    gains, best = np.zeros((2, len(truth), depth))  # At each rank, these hold 1 / p for a true label, and otherwise 0.
    for row, (labels, ranking) in enumerate(zip(truth, rankings, strict=True)):
        worth = {label: propensity.inverse(label) for label in labels}
        gains[row, : min(depth, len(ranking))] = [worth.get(label, 0) for label in ranking[:depth]]
        best[row, : len(worth)] = sorted(worth.values(), reverse=True)[:depth]
    sizes = np.array([max(1, len(set(labels))) for labels in truth])

    def ratio(reached: np.ndarray, possible: np.ndarray) -> float:
        return float(reached.sum() / possible.sum()) if possible.any() else 0.0

    scores = {}
    for k in CUTOFFS:
        discount = 1 / np.log2(np.arange(2, k + 2))
        gained, possible = gains[:, :k], best[:, :k]
        ideal = np.maximum((possible != 0) @ discount, 1)  # The 1 matters only to documents without labels.
        scores["P", k] = float((gained != 0).mean())
        scores["R", k] = float(((gained != 0).sum(1) / sizes).mean())
        scores["nDCG", k] = float(((gained != 0) @ discount / ideal).mean())
        scores["PSP", k] = ratio(gained, possible)
        scores["PSnDCG", k] = ratio(gained @ discount / ideal, possible @ discount / ideal)
    return {f"{name}@{k}": scores[name, k] for name in NAMES for k in CUTOFFS}


class Tally:
    """Counts for each label the documents that have it, those that were given it, and those for which both hold."""

    def __init__(self) -> None:
        self.true: Counter[str] = Counter()
        self.given: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()

    def add(self, truth: Collection[str], given: Collection[str]) -> None:
        self.true.update(truth)
        self.given.update(given)
        self.hits.update(set(truth).intersection(given))

    def per_label(self) -> dict[str, dict[str, float]]:
        """The scores of each label that is true or given at least once, the commonest first. 0 / 0 counts as 0."""
        return {
            label: {
                "precision": self.hits[label] / max(1, self.given[label]),
                "recall": self.hits[label] / max(1, self.true[label]),
                "F1": 2 * self.hits[label] / (self.given[label] + self.true[label]),
                "support": self.true[label],
            }
            for label in sorted({*self.true, *self.given}, key=lambda label: (-self.true[label], label))
        }

    def averages(self) -> dict[str, float]:
        each = [scores["F1"] for scores in self.per_label().values()]
        return {
            "micro-F1": 2 * self.hits.total() / max(1, self.given.total() + self.true.total()),
            "macro-F1": sum(each) / max(1, len(each)),
        }


def calibration_error(
    truth: Sequence[Collection[str]], rankings: Sequence[Sequence[str]], scores: Sequence[Sequence[float]], depth: int
) -> float:
    """The expected calibration error of each document's first `depth` labels, in ten bins of equal width."""
    hits = [label in labels for labels, ranking in zip(truth, rankings, strict=True) for label in ranking[:depth]]
    chances = np.fromiter(chain.from_iterable(each[:depth] for each in scores), float)
    return float(np.abs(np.bincount((10 * chances).astype(int).clip(max=9), chances - hits)).sum() / len(hits))


def confusions(truth: Sequence[Collection[str]], rankings: Sequence[Sequence[str]]) -> list[dict[str, str | int]]:
    """The ten commonest pairs of a true label and a wrong first one."""
    wrong = ((labels, ranking[0]) for labels, ranking in zip(truth, rankings, strict=True) if ranking[0] not in labels)
    counts = Counter((label, given) for labels, given in wrong for label in labels)
    return [{"true": true, "predicted": given, "count": count} for (true, given), count in counts.most_common(10)]
