"""The classifier trains and predicts on a GPU, through its documented calls alone.

Each test is also rehearsed on the CPU. That shows that the test is sound, and nothing about a GPU.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import targets
from children import child_environment
from tae_fast import classify

ROOT = Path(__file__).resolve().parents[2]
TINY = ROOT / "examples" / "tiny-corpus"
ON_GPU = [target for target in targets.GPU_CODE if target.device == "cuda"]

pytestmark = pytest.mark.launches_nothing  # `calls` is checked here, since a backend may fuse more than its `forward`


@pytest.fixture(params=[*ON_GPU, pytest.param(targets.CPU, marks=pytest.mark.slow)], ids=str)
def gpu(request, monkeypatch):
    request.node.calls = targets.activate(request.param, monkeypatch)
    return request.param


def read(name):
    with open(TINY / name, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["labels"].split("|") for row in rows]


def share_right(rankings, truths):
    return np.mean([ranking[0] in truth for ranking, truth in zip(rankings, truths, strict=True)])


def need(gpu, precision):
    if precision == "bfloat16" and gpu.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bfloat16 needs compute capability 8.0")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["vanilla", "tae-bilstm"])
def test_it_learns_and_the_cpu_gives_the_same_scores(gpu, calls, tmp_path, model, precision):
    need(gpu, precision)
    (texts, labels), where = read("train.csv"), {"device": gpu.device, "backend": gpu.backend}
    trained = classify.fit(texts, labels, model=model, precision=precision, progress=False, **where)
    assert any("backward" in name for name in calls), "the backend under test never trained"
    assert share_right([ranking for ranking, _ in trained.predict(texts)], labels) > 0.8

    trained.save(tmp_path / "model")
    unseen = [*read("test.csv")[0], "", " ".join(texts) * 3]
    expected = classify.load(tmp_path / "model", device="cpu", backend="reference").predict_proba(unseen)
    for classifier in trained, classify.load(tmp_path / "model", **where):
        np.testing.assert_allclose(classifier.predict_proba(unseen), expected, atol=0.01)  # cuDNN's LSTM takes TF32
        [(_, scores)] = classifier.predict(unseen[:1], top_k=2)
        np.testing.assert_allclose(scores, np.sort(expected[0])[:-3:-1], atol=0.01)


def test_the_command_line_trains_and_predicts(gpu, tmp_path):
    def command(*arguments):
        where = "--device", gpu.device, "--backend", gpu.backend
        child = subprocess.run(
            [sys.executable, "-m", "tae_fast", *arguments, *where],
            cwd=ROOT, env=child_environment(), capture_output=True, text=True,
        )  # fmt: skip
        assert child.returncode == 0, child.stderr
        return child.stdout

    command("train", TINY / "train.csv", "--out", tmp_path / "model")
    answers = map(json.loads, command("predict", tmp_path / "model", TINY / "train.csv").splitlines())
    assert share_right([answer["labels"] for answer in answers], read("train.csv")[1]) > 0.8
