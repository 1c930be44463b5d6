"""Chooses, on the validation documents, the thresholds that "auto" and "precision=P" stand for.

All labels of all documents are put in one ranking by their scores. A threshold is then a *cut* in that ranking: it
gives the labels above it.
"""

from dataclasses import replace

import numpy as np

from tae_fast.classify.scoring.calibration import Calibration, Curve

# Each test starts at the cut that gives this share of the true labels' count, and walks down. A high precision holds
# only near the top of the ranking, but a cut near the top has too few labels to prove a low one.
STARTS = 0.03, 0.1, 0.3, 0.8
Z = 1.96  # Each of the four starts errs at most 2.5% of the time, so together they err at most one time in ten.
MAX_LABELS_PER_HIT = 50  # The cut for "precision=P" goes no lower once under one added label in so many is right.
NO_EVIDENCE = Calibration(threshold=0.5, precisions=((0.0, 0.5),))  # It promises no precision above 0.


def _earlier_in_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each place, the sum of the `values` before it that have the same group."""
    order = np.argsort(groups, kind="stable")
    before = values[order].cumsum() - values[order]
    sums = np.empty_like(before)
    sums[order] = before - before[groups[order].searchsorted(groups[order])]
    return sums


def precision_bounds(hits: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """For a cut after each label of a ranking, a lower confidence bound on the precision that new documents will have.

    `hits` says which labels are right, and `documents` to which document each belongs. The labels of one document
    tend to be right or wrong together, so they tell less than as many independent ones. As in a survey of clusters,
    their number is divided by the *design effect*: the precision's variance between documents, over the variance that
    independent labels would have. The bound is Wilson's, with a continuity correction, for that effective number.
    """
    hits = hits.astype(float)
    given, right = np.arange(1.0, len(hits) + 1), hits.cumsum()
    # With g labels given to a document and r of them right, these are the sums of g * g, g * r and r * r at each cut.
    own_given, own_right = _earlier_in_group(np.ones_like(hits), documents), _earlier_in_group(hits, documents)
    gg = np.cumsum(2 * own_given + 1)
    gr = np.cumsum(own_right + hits * (own_given + 1))
    rr = np.cumsum(hits * (2 * own_right + 1))

    # A few errors cannot show how errors cluster. So the variance counts one more document, wrong in all its labels.
    extra = gg / given
    share = right / (given + extra)
    between_documents = rr - 2 * share * gr + share**2 * (gg + extra**2)
    independent = (given + extra) * share * (1 - share)
    effective = given / np.maximum(between_documents / np.maximum(independent, 1e-9), 1)

    precision = np.maximum(right / given - 0.5 / effective, 0)
    spread = Z * np.sqrt(effective * precision * (1 - precision) + Z**2 / 4)
    return np.maximum((effective * precision + Z**2 / 2 - spread) / (effective + Z**2), 0)


def _supported_precisions(bounds: np.ndarray, given: np.ndarray, true: int) -> np.ndarray:
    """The precision that may be promised at each cut, from its own bound and the number of labels that it gives.

    Among thousands of cuts, some bound is too high by luck. So a cut counts only if every cut from one of the `STARTS`
    down to it has passed as well. This is fixed-sequence testing, which errs no more often than a single test does.
    """
    supported = np.zeros_like(bounds)
    for start in given.searchsorted(true * np.array(STARTS)):
        supported[start:] = np.maximum(supported[start:], np.minimum.accumulate(bounds[start:]))
    return supported


def tune(
    curve: Curve,
    scores: np.ndarray,
    hits: np.ndarray,
    true: int,
    groups: np.ndarray | None = None,
    unlisted: float = 0.0,
) -> Calibration:
    """The calibration with this `curve`, and the thresholds that the validation documents support.

    `scores` are each document's highest, and `hits` says which belong to true labels. Both are [documents, k]. `true`
    counts the true labels of all documents. `groups` has a number for each document, which copies of a text share.
    No label beyond a document's k scores more than `unlisted`.
    """
    order = np.argsort(-scores, axis=None, kind="stable")
    documents = order // scores.shape[1]
    if groups is not None:
        documents = groups[documents]
    scores, hits = scores.ravel()[order].astype(float), hits.ravel()[order]
    following = np.append(scores[1:], 0)
    cuts = np.flatnonzero(scores > following)  # No threshold can part equal scores.
    given, right = cuts + 1, hits.cumsum()[cuts]
    if not right.any():
        return replace(NO_EVIDENCE, curve=curve)
    thresholds = (scores[cuts] + following[cuts]) / 2
    f1 = 2 * right / (given + true)

    supported = _supported_precisions(precision_bounds(hits, documents)[cuts], given, true)
    supported[thresholds < unlisted] = -1  # These cuts would also give labels that nobody has counted.
    # Of the cuts down to the lowest that passes, the best is the last that is worth the wrong labels that it adds.
    worth = np.where(right > 0, right - given / MAX_LABELS_PER_HIT, -np.inf)
    precisions: dict[float, float] = {}  # For each threshold, the highest precision that chooses it.
    for percent in range(101):
        if len(passing := np.flatnonzero(supported >= percent / 100)):
            precisions[float(thresholds[worth[: passing[-1] + 1].argmax()])] = percent / 100
    pairs = tuple((precision, threshold) for threshold, precision in precisions.items())
    return Calibration(curve, float(thresholds[f1.argmax()]), pairs or NO_EVIDENCE.precisions)
