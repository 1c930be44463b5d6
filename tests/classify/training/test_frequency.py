"""Validation finds a network's lean toward frequent labels, and finds none where there is none."""

from types import SimpleNamespace

import numpy as np
import pytest

from classify.paths import TINY
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.training import calibrating, loop


@pytest.mark.parametrize("lean", [0, 0.3])
def test_the_slope_undoes_the_lean(lean, monkeypatch):
    draw, labels = np.random.default_rng(0), np.array([str(label) for label in range(32)], object)
    counts, log_odds = np.geomspace(1, 1000, 32).astype(int), draw.normal(-2, 2, (2000, 32))
    truth = [labels[row].tolist() for row in draw.logistic(size=log_odds.shape) < log_odds]
    answers = log_odds + lean * np.log(counts), np.tile(np.arange(32), (2000, 1)), None
    monkeypatch.setattr(calibrating, "top_logits", lambda *arguments: answers)
    classifier = SimpleNamespace(ranker=SimpleNamespace(labels=labels))
    slope = calibrating.frequency_slope(classifier, Corpus([""] * 2000, truth), counts)
    assert slope == pytest.approx(-lean, rel=0.1, abs=0)


def test_the_slope_goes_into_the_bias_once_however_often_a_run_is_resumed(monkeypatch, tmp_path, no_plot):
    train, test = read_corpus(TINY), read_corpus(TINY, "test")
    options = {"validation": (test.texts, test.labels), "embedding_dim": 8, "epochs": 1, "progress": False}
    plain = fit(train.texts, train.labels, **options)
    monkeypatch.setattr(loop, "frequency_slope", lambda *arguments: -0.5)
    expected = plain.scorer.bias - 0.5 * np.log(list(plain.label_counts.values()))
    for _ in "trained", "resumed":
        model = fit(train.texts, train.labels, out=tmp_path, resume=True, **options)
        np.testing.assert_allclose(model.scorer.bias, expected, atol=1e-6)
