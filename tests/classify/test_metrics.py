import math
import random
from collections import Counter

import numpy as np
import pytest

from tae_fast.classify.metrics import CUTOFFS, Propensity, Tally, calibration_error, confusions, measure
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.thresholds import tune


def test_a_worked_example():
    """One hit at rank 2; a label that training never saw; a ranking shorter than k; a document without labels."""
    scores = measure([["a", "new"], []], [["b", "a"], ["a", "b"]], Propensity({"a": 9, "b": 1}, 100))
    c = (math.log(100) - 1) * 2.5**0.55
    a, new, second = 1 + c * 10.5**-0.55, 1 + c * 1.5**-0.55, 1 / math.log2(3)
    assert scores["P@1"] == scores["PSP@1"] == 0
    assert scores["P@5"] == pytest.approx(1 / 5 / 2)
    assert scores["nDCG@3"] == pytest.approx(second / (1 + second) / 2)
    assert scores["PSP@3"] == pytest.approx(a / (a + new))
    assert scores["PSnDCG@3"] == pytest.approx(a * second / (new + a * second))


def test_documents_without_labels_alone_score_zero():
    assert set(measure([[]], [["a"]], Propensity({"a": 1}, 10)).values()) == {0}


@pytest.mark.parametrize("a, b", [(0.55, 1.5), (0.6, 2.6)])
def test_against_napkinxc(a, b):
    napkin = pytest.importorskip("napkinxc.metrics", reason="napkinxc has no wheel for every platform")
    draw = random.Random(0)
    training = [[*draw.sample(range(draw.randint(5, 20)), draw.randint(0, 4)), 24] for _ in range(300)]
    truth = [draw.sample(range(25), draw.randint(0, 8)) for _ in range(200)]  # 20 to 23 are new
    rankings = [draw.sample(range(20), 5) for _ in truth]
    counts = Counter(label for labels in training for label in labels)
    inverse = napkin.Jain_et_al_inverse_propensity(training, a, b)
    expected = {
        "P": napkin.precision_at_k(truth, rankings),
        "R": napkin.recall_at_k(truth, rankings),
        "nDCG": napkin.ndcg_at_k(truth, rankings),
        "PSP": napkin.psprecision_at_k(truth, rankings, inverse),
        "PSnDCG": napkin.psndcg_at_k(truth, rankings, inverse),
    }
    scores = measure(truth, rankings, Propensity(counts, len(training), a, b))
    assert scores == pytest.approx({f"{name}@{k}": expected[name][k - 1] for name in expected for k in CUTOFFS})


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn.metrics", reason="scikit-learn is the peer")


def names(rows):
    return [[str(label) for label in np.flatnonzero(row)] for row in rows]


def test_sets_against_scikit_learn(sklearn):
    true, given = np.random.default_rng(0).random((2, 60, 12)) < 0.2
    true[:, 0] = given[:, 1] = False
    tally = Tally()
    for pair in zip(names(true), names(given), strict=True):
        tally.add(*pair)
    expected = {f"{kind}-F1": sklearn.f1_score(true, given, average=kind) for kind in ("micro", "macro")}
    assert tally.averages() == pytest.approx(expected)
    columns = sklearn.precision_recall_fscore_support(true, given, zero_division=0)
    report = tally.per_label()
    assert pytest.approx(np.array(columns)) == np.array([list(report[str(label)].values()) for label in range(12)]).T


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_beats_the_tuned_one(sklearn, seed):
    draw = np.random.default_rng(seed)
    scores = draw.random((30, 6)).round(1)  # with many ties
    true = draw.random(scores.shape) < scores**2
    calibration = tune(Calibration.curve, scores, true, true.sum())
    tuned = calibration.threshold
    f1 = [sklearn.f1_score(true, scores >= threshold, average="micro") for threshold in [tuned, *np.unique(scores)]]
    assert f1[0] == max(f1)


def test_calibration_error_weighs_each_bin_s_gap_by_its_size():
    truth, rankings = [["a"], ["b"], []], [["a", "b", "c"]] * 3
    scores = [[1.0, 0.12, 0.1], [0.9, 0.18, 0.1], [0.55, 0.0, 0.0]]
    gaps = abs(1.9 - 1) + abs(0.3 - 1) + 0.55  # in the bins from 0.9, from 0.1 and from 0.5
    assert calibration_error(truth, rankings, scores, 2) == pytest.approx(gaps / 6)


def test_the_commonest_confusion_comes_first():
    found = confusions([["a"], ["b"], ["b"], ["c"], []], [["c", "a"], ["a"], ["a"], ["c"], ["a"]])
    assert found == [{"true": "b", "predicted": "a", "count": 2}, {"true": "a", "predicted": "c", "count": 1}]
