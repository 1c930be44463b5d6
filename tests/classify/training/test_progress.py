from itertools import count
from types import SimpleNamespace

import pytest

from tae_fast.classify.training import progress


@pytest.fixture
def clock(monkeypatch):
    """Each look at it finds ten seconds gone."""
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, 10).__next__))
    monkeypatch.setattr(progress, "INTERVAL", 30)


def test_a_log_gets_the_time_spent_and_left_at_a_modest_rate(clock):
    lines = []
    assert list(progress.shown(range(9), "epoch 1/2", 9, lines.append)) == list(range(9))
    assert lines == [
        "epoch 1/2: 3 of 9 batches, 0:00:30 spent, about 0:01:00 left",
        "epoch 1/2: 6 of 9 batches, 0:01:00 spent, about 0:00:30 left",
    ]


def test_training_writes_those_lines_to_standard_error(clock, train, tmp_path):
    outcome = train(tmp_path / "out", "--batch-size", 8)
    assert "epoch 2/2: 3 of 9 batches" in outcome.err and "\r" not in outcome.err and "batches" not in outcome.out
