from pathlib import Path

import pytest

from classify.paths import TINY


@pytest.fixture
def runner(monkeypatch, tmp_path, capsys):
    """Runs bench/accuracy.py, and gives the rows of its tables. tests/ has an `accuracy` too, hence `run_path`."""
    from runpy import run_path

    bench = Path(__file__).parents[2] / "bench"
    monkeypatch.syspath_prepend(bench)
    monkeypatch.chdir(tmp_path)
    main = run_path(str(bench / "accuracy.py"))["main"]

    def run(*arguments):
        main([str(TINY), "--record", "record", "--seeds", "1", *arguments])
        rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return {row[0][2:]: float(row[1]) for row in rows if row[0] not in ("| ", "| ---")}

    return run


def test_controls_and_the_paper_s_experiments_run_and_are_recorded(runner, tmp_path):
    experiments = "--experiment", "controls", "start", "gradient", "topics", "word-drop", "convergence"
    only = "--only", "mean", "one", "authors", "alike", "exact", "topics: 10", "drop: 0.3", "Vanilla"
    scores = runner(*experiments, *only, "--set", "epochs=5", "embedding-dim=32")
    assert len(scores) == 7
    assert min(scores.values()) > 50
    assert (tmp_path / "convergence-tiny-corpus.png").read_bytes().startswith(b"\x89PNG")
    record = (tmp_path / "record").read_text()
    assert runner(*experiments, *only, "--set", "epochs=5", "embedding-dim=32") == scores
    assert (tmp_path / "record").read_text() == record


@pytest.mark.slow
def test_the_comparison_runs(runner):
    pytest.importorskip("omikuji")
    scores = runner()
    assert len(scores) == 3
    assert min(scores.values()) > 50
