"""A promised precision holds on new documents, or is refused."""

import numpy as np
import pytest
from scipy.stats import binom

from classify.paths import STORED
from tae_fast.classify import fit, load
from tae_fast.classify.errors import InputError
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.thresholds import precision_bounds, tune


def tuned(scores, hits, groups=None):
    return tune(Calibration.curve, scores, hits, hits.sum(), groups)


def highest(*documents):
    return tuned(*documents).precisions[-1][0]


@pytest.mark.parametrize("count", [5, 40, 300])
def test_the_bound_for_independent_labels_errs_at_most_one_time_in_forty(count):
    rights = np.arange(count + 1)
    bounds = np.array([precision_bounds(np.arange(count) < right, np.arange(count))[-1] for right in rights])
    risks = [binom.pmf(rights, count, true)[bounds > true].sum() for true in np.linspace(0.4, 0.99, 60)]
    assert 0.005 < max(risks) <= 0.026


def test_labels_that_stand_or_fall_together_count_as_one():
    hits = np.random.default_rng(0).random(80) < 0.9
    alone = precision_bounds(hits, np.arange(80))[-1]
    assert precision_bounds(np.tile(hits, 6), np.tile(np.arange(80), 6))[-1] == pytest.approx(alone)
    assert precision_bounds(np.tile(hits, 6), np.arange(480))[-1] > alone + 0.04


def test_copies_of_a_document_prove_no_more_than_the_document():
    scores, hits = np.linspace(0.9, 0.6, 20)[:, None], np.ones((20, 1), bool)
    copies = scores.repeat(10, 0), hits.repeat(10, 0)
    assert highest(*copies, np.arange(20).repeat(10)) == highest(scores, hits) < 0.8 < 0.95 < highest(*copies)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("documents", [40, 200])
def test_at_most_one_promise_in_ten_falls_short(documents, together):
    """A label is right with the chance 0.6 + 0.3 * score, so the precision is known, and is near 0.8 for many cuts."""
    draw, true = np.random.default_rng(0), []
    for _ in range(200):
        scores = draw.random((documents, 8))
        hits = draw.random((documents, 1 if together else 8)) < 0.6 + 0.3 * scores
        calibration = tuned(scores, hits)
        promised, threshold = calibration.precisions[-1]
        true.append((promised, 0.6 + 0.3 * (1 + threshold) / 2))
    promised, reached = np.array(true).T
    assert (reached < promised).mean() <= 0.1
    assert promised.mean() > 0.6


def test_a_lower_precision_gives_more_labels_and_comes_near_what_was_asked():
    draw = np.random.default_rng(0)
    scores = (draw.random((3000, 6)) ** 3).round(2)  # with many ties
    hits = draw.random(scores.shape) < scores
    calibration = tuned(scores, hits)
    for wanted in 0.4, 0.555, 0.7, 0.85:
        assert wanted < hits[scores >= calibration.resolve(f"precision={wanted}")].mean() < wanted + 0.04


@pytest.mark.parametrize("threshold", ["auto", "precision=0", "precision=0.3", "precision=0.9"])
@pytest.mark.parametrize("strays", [0, 2])
def test_no_threshold_gives_labels_that_gain_next_to_nothing(threshold, strays):
    """Each document's first label is right, and the others are hopeless but for a few strays."""
    scores = np.random.default_rng(0).uniform([0.9, 0, 0, 0], [1, 1e-9, 1e-9, 1e-9], (200, 4))
    hits = scores > 0.5
    hits[:strays, 1], scores[:strays, 1] = True, 5e-10
    assert 0.1 < tuned(scores, hits).resolve(threshold) < 0.9


def test_no_precision_reaches_below_the_labels_that_were_counted():
    scores = np.tile([0.9, 0.5, 0.2], (100, 1))
    documents = Calibration.curve, scores, np.ones(scores.shape, bool), 300
    assert tune(*documents).resolve("precision=0.8") < 0.2 < tune(*documents, unlisted=0.2).resolve("precision=0.8")


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_refusal_says_what_is_supported_and_what_to_do(right):
    calibration = tuned(np.full((12, 1), 0.99), np.full((12, 1), right))
    with pytest.raises(InputError, match=rf"at most {0.69 * right}, not 0.9; .*more documents .*validation_size"):
        calibration.resolve("precision=0.9")


def test_the_promises_of_version_3_are_withdrawn():
    model = load(STORED / "version-3", "cpu")
    assert model.predict(["rain and snow"], threshold="auto")[0].labels
    with pytest.raises(InputError, match="fell short"):
        model.predict(["rain and snow"], threshold="precision=0.1")


def test_labels_that_a_held_out_document_brings_along_promise_nothing():
    """Each text has a label of its own, whose name it holds. No new text could get a right label from this model."""
    names = ["".join(letters) for letters in np.random.default_rng(0).choice(list("bcdfghklmnprtvz"), (200, 8))]
    texts = [f"about the {name}" for name in names]
    model = fit(texts, names, single_label=False, embedding_dim=8, epochs=2, progress=False)
    with pytest.raises(InputError, match=r"at most 0\.0,"):
        model.predict(texts, threshold="precision=0.5")
