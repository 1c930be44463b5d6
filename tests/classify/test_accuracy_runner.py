import json
from pathlib import Path
from runpy import run_path

import pytest

from classify.paths import TINY

BENCH = Path(__file__).parents[2] / "bench" / "classify"


@pytest.fixture
def runner(monkeypatch, tmp_path, capsys):
    """Runs bench/classify/accuracy.py, and gives its tables' rows. `import accuracy` would find the tests' own."""
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.chdir(tmp_path)
    main = run_path(str(BENCH / "accuracy.py"))["main"]

    def run(*arguments):
        main([str(TINY), "--record", "record", "--seeds", "1", *arguments])
        rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return {row[0][2:]: float(row[1].rstrip(" |")) for row in rows if row[0] not in ("| ", "| ---")}

    return run


def test_controls_and_the_paper_s_experiments_run_and_are_recorded(runner, tmp_path):
    experiments = "--experiment", "controls", "heads", "shortlist", "topics", "word-drop", "convergence"
    only = "--only", "mean", "one", "head, 32", "each", "list: all", "topics: 10", "drop: 0.3", "Vanilla"
    scores = runner(*experiments, *only, "--set", "epochs=5", "embedding-dim=32")
    assert len(scores) == 7
    assert min(scores.values()) > 50
    for name in "convergence", "heads":
        assert (tmp_path / f"{name}-tiny-corpus.png").read_bytes().startswith(b"\x89PNG")
    record = (tmp_path / "record").read_text()
    assert runner(*experiments, *only, "--set", "epochs=5", "embedding-dim=32") == scores
    assert (tmp_path / "record").read_text() == record


def test_names_are_measured_beside_their_controls(runner, tmp_path):
    small = "--set", "epochs=3", "embedding-dim=16"
    assert len(runner("--experiment", "names", "name-only", "--only", "ours", "kept", *small)) == 4
    results = [json.loads(line)[1] for line in (tmp_path / "record").read_text().splitlines()]
    assert results[0]["history"] == results[1]["history"]
    assert results[2]["found by name"] in (0, None)


@pytest.mark.slow
def test_the_comparison_runs(runner):
    pytest.importorskip("omikuji")
    scores = runner()
    assert len(scores) == 3
    assert min(scores.values()) > 50


def test_the_debian_corpus_has_one_document_for_each_tagged_and_translated_source(tmp_path):
    packages = [
        "Package: vim\nDescription-md5: 1\nTag: role::program,\n use::editing",
        "Package: vim-tiny\nSource: vim (2:9)\nDescription-md5: 2\nTag: role::program",
        "Package: untagged\nDescription-md5: 2",
        "Package: untranslated\nDescription-md5: 3\nTag: role::data",
    ]
    translations = [f"Package: x\nDescription-md5: {n}\nDescription-sk: editor {n}\n vylepšený vi" for n in (1, 2)]
    for name, stanzas in ("Packages", packages), ("Translation", translations):
        (tmp_path / name).write_text("\n\n".join(stanzas) + "\n\n", "utf-8")
    main = run_path(str(BENCH / "debian_corpus.py"))["main"]
    for out, options, text in ("whole", [], "editor 1 vylepšený vi\n"), ("titles", ["--titles"], "editor 1\n"):
        main([*(str(tmp_path / name) for name in ("Packages", "Translation", out)), *options])
        for kind, expected in ("raw_texts", text), ("labels", "role::program use::editing\n"):
            assert sorted(path.read_text("utf-8") for path in (tmp_path / out).glob(f"*_{kind}.txt")) == ["", expected]
