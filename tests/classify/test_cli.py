import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest
from matplotlib.image import imread

from classify.paths import ROOT, TINY
from tae_fast.classify import folder
from tae_fast.classify.networks.frozen import FrozenEncoder
from tae_fast.classify.data.vocabulary import pad_batch


def test_from_raw_text_to_labels(cli, tmp_path):
    out = tmp_path / "model"
    trained = cli("train", TINY, "--out", out, "--epochs", 20, "--topics", 4, "--learning-rate", 0.01)
    assert "epoch 20/20: loss" in trained.err
    assert imread(out / "convergence.png").std() > 0
    assert cli("evaluate", out, TINY).out == trained.out
    scores = json.loads(cli("evaluate", out, TINY, "--json").out)
    assert set(scores) == {f"{name}@{k}" for name in ("P", "nDCG", "PSP", "PSnDCG") for k in (1, 3, 5)}
    assert scores["P@1"] > 0.8
    other = json.loads(cli("evaluate", out, TINY, "--json", "--propensity", 0.9, 9).out)
    assert other["P@1"] == scores["P@1"]
    assert other["PSP@1"] != scores["PSP@1"]

    lines = cli("predict", out, "--top-k", 1, TINY / "test_raw_texts.txt").out.splitlines()
    truth = (TINY / "test_labels.txt").read_text().splitlines()
    hits = [json.loads(line)["labels"][0] in labels.split() for line, labels in zip(lines, truth, strict=True)]
    assert sum(hits) / len(hits) == pytest.approx(scores["P@1"])


def test_predict_answers_every_line_in_order_from_the_frozen_table(cli, stored, tmp_path, monkeypatch):
    texts = ["rain and snow and wind", "", "never seen", "the goal"]
    (tmp_path / "texts.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig") + b"\ncaf\xe9\n")
    batches, forward = [], FrozenEncoder.forward
    monkeypatch.setattr(FrozenEncoder, "forward", lambda self, tokens: batches.append(tokens) or forward(self, tokens))
    outcome = cli("predict", stored, tmp_path / "texts.txt", "--top-k", 99)
    assert len(batches) == 1
    assert outcome.refused("texts.txt, line 5: not UTF-8")
    for line, text in zip(outcome.out.splitlines(), texts, strict=True):
        [(labels, scores)] = folder.load(stored).predict([text], 99)
        assert json.loads(line) == {"labels": labels, "scores": pytest.approx(scores, rel=1e-4)}


def test_predict_answers_before_the_next_line_comes_and_survives_a_closed_pipe(stored):
    command = [sys.executable, "-m", "tae_fast", "predict", stored, "--device", "cpu"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            for piece in b"rain\nhalf a li", b"ne\n":
                os.write(process.stdin.fileno(), piece)
                assert json.loads(pool.submit(process.stdout.readline).result(timeout=300))["labels"]
            process.stdout.close()
            os.write(process.stdin.fileno(), b"nobody reads this\n")
            assert process.wait(timeout=300) == 0
            assert process.stderr.read() == b""
        finally:
            process.kill()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "span":
            self.figures.append(float(dict(attributes)["title"]))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("model", ["vanilla", "tae-xmlcnn"])
def test_explain_shows_the_attention_and_keeps_text_as_text(train, cli, corpus, tmp_path, model):
    text, label, out = "<script>rain</script> &amp; 雪", "<img/src=x>", tmp_path / "page.html"
    (corpus / "train_labels.txt").write_text(f"{label}\n" * 88)
    train(tmp_path / "model", "--model", model, "--epochs", 1)
    assert cli("explain", tmp_path / "model", text, "--out", out).status == 0
    page = Page(out)
    assert page.tags.isdisjoint({"script", "img"})
    assert text in page.text
    assert label in page.text
    classifier = folder.load(tmp_path / "model")
    attentions = classifier.network.attention(pad_batch([classifier.encode(text)]))
    rows = [row for attention in attentions for row in (attention.share[0], *attention.weights[0])]
    assert page.figures == pytest.approx([figure for row in rows for figure in row.tolist()], abs=6e-4)


def test_explain_replaces_a_file_only_when_asked(cli, stored, tmp_path):
    out = tmp_path / "page.html"
    out.write_text("mine")
    assert cli("explain", stored, "rain", "--out", out).refused(out, "--overwrite")
    assert cli("explain", stored, "...", "--out", out, "--overwrite").refused("no word")
    assert cli("explain", stored, "caf\udce9", "--out", out, "--overwrite").refused("not UTF-8")
    assert out.read_text() == "mine"
    assert cli("explain", stored, "rain", "--out", out, "--overwrite").status == 0
    assert "topic 2" in Page(out).text


def test_a_baseline_has_no_topics(cli, tmp_path):
    command = "train", TINY, "--model", "xmlcnn", "--epochs", 1, "--embedding-dim", 4, "--out", tmp_path / "model"
    assert cli(*command, "--topics", 3).refused("--topics", "XML-CNN")
    assert cli(*command).status == 0
    assert cli("explain", tmp_path / "model", "rain", "--out", tmp_path / "page.html").refused("no topics")


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--epochs", 0], "--epochs: expected a whole number of 1 or more, not '0'"),
        (["--word-drop", 1], "--word-drop"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--seed", -1], "--seed"),
        (["--model", "bert"], "invalid choice"),
        (["--resume", "--overwrite"], "not allowed with"),
        (["stray"], "unrecognized arguments: stray"),
        (["--device", "gpu"], "cannot use --device gpu"),
        (["--device", "cuda:99"], "cannot use --device cuda:99"),
        (["--vectors", "absent.txt"], "absent.txt: No such file"),
        (["--model", "tae-bertxml", "--embedding-dim", 7], "even width, not 7"),
    ],
)
def test_a_bad_option_gets_one_line(train, tmp_path, options, cause):
    assert train(tmp_path / "out", *options).refused(cause)


def test_missing_files_get_one_line_before_any_training(train, cli, corpus, stored, tmp_path):
    assert cli("evaluate", corpus, stored).refused(corpus, "not a model folder")
    assert cli("evaluate", stored, tmp_path / "absent").refused("absent is not a folder")
    assert cli("predict", stored, tmp_path / "absent").refused("absent: No such file")
    (corpus / "test_labels.txt").unlink()
    assert train(tmp_path / "out").refused("test_labels.txt: No such file")
    assert not (tmp_path / "out").exists()
    (corpus / "test_raw_texts.txt").unlink()
    assert train(tmp_path / "out")[:2] == (0, ""), "the test files are optional"


def test_a_missing_extra_is_named(cli, stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert cli("predict", stored).refused("`classify` extra", "pip install safetensors")
