from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from tae_fast.classify import fit
from tae_fast.classify.errors import InputError
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.curves import fit_curve, fit_temperature


def test_the_curve_that_made_the_labels_is_found():
    torch.manual_seed(0)
    logits = 4 * torch.randn(4000, 10)
    chances = logits.double().sigmoid()
    true = (0.7 * chances.log() - 0.3 * (-chances).log1p() - 0.5).sigmoid()  # beta calibration, as it is published
    curve = fit_curve(logits, torch.rand(logits.shape) < true)
    assert curve == pytest.approx((0.7, 0.3, -0.5), abs=0.06)
    np.testing.assert_allclose(Calibration(curve).scores(logits.numpy()), true.numpy(), atol=0.02, rtol=0)


def test_the_temperature_that_made_the_labels_is_found():
    torch.manual_seed(0)
    logits = 4 * torch.randn(4000, 6)
    hits = one_hot(torch.multinomial((0.4 * logits).softmax(1), 1)[:, 0], 6).bool()
    assert fit_temperature(logits, hits)[0] == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize("fitted", [fit_curve, fit_temperature])
@pytest.mark.parametrize("rows", [0, 1, 500])
def test_a_curve_rises_whatever_the_documents_say(fitted, rows):
    logits = torch.tensor([[30.0, 2, -30]]).repeat(rows, 1)
    for hits in logits > 9, logits < 0, logits > 99:
        scores = Calibration(fitted(logits, hits)).scores(np.linspace(-3, 3, 20))
        assert (np.diff(scores) > 0).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("error")
def test_extreme_logits_give_scores_from_0_to_1(dtype):
    logits, calibration = np.array([-1e30, -200, 0, 200, 1e30], dtype), Calibration((0.7, 0.3, 0.0))
    scores = calibration.scores(logits)
    assert scores.dtype == dtype and scores == pytest.approx([0, 0, 1 / (1 + 2**0.4), 1, 1])
    assert calibration.softmax(logits).tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("threshold", ["precision=", "precision=2", "precision=nan", "recall=0.5", 1.5, True])
def test_a_bad_threshold_is_named(threshold):
    with pytest.raises(InputError, match=r"for threshold$"):
        Calibration().resolve(threshold)


def noisy(draw, count, single):
    """A text's first word names a label that is right 7 times in 10. Its other words can only be learned by heart."""
    kinds = draw.integers(6, size=count)
    texts = [f"k{kind} " + " ".join(f"w{word}" for word in draw.integers(600, size=5)) for kind in kinds]
    labels = np.where(draw.random(count) < 0.64, kinds, draw.integers(6, size=count))
    return texts, [[f"l{label}", *[f"l{draw.integers(6, 9)}"] * (not single)] for label in labels]


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("single", [False, True])
def test_scores_mean_what_they_say_on_new_documents_and_keep_the_ranking(single, held_out):
    """By default the model goes on to learn the documents on which it was calibrated."""
    draw = np.random.default_rng(0)
    if held_out:
        model = fit(*noisy(draw, 1500, single), validation_size=300, epochs=4, progress=False)
    else:
        model = fit(*noisy(draw, 300, single), validation=noisy(draw, 600, single), epochs=8, progress=False)
    test = noisy(draw, 1500, single)
    calibrated, answers = model.evaluate(*test), model.predict(test[0], threshold="precision=0.6")
    hits = [label in truth for answer, truth in zip(answers, test[1], strict=True) for label in answer.labels]
    assert len(hits) > 300 and np.mean(hits) >= 0.6
    model = replace(model, description=model.description._replace(calibration=Calibration(threshold=model.threshold)))
    plain = model.evaluate(*test)
    assert calibrated["calibration error"] < min(0.09, plain["calibration error"])
    assert calibrated["nDCG@5"] == pytest.approx(plain["nDCG@5"], abs=1e-3)
