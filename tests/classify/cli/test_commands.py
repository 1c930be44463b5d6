import csv
import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from classify.paths import ROOT, STORED, TINY, contents, python
from tae_fast.classify import Classifier, load
from tae_fast.classify.training.loop import Trainer


def test_from_raw_text_to_labels(cli, tmp_path):
    out = tmp_path / "model"
    trained = cli("train", TINY, "--out", out, "--epochs", 20, "--topics", 4, "--batch-size", 16)
    assert "epoch 20/20: loss" in trained.err
    assert Image.open(out / "convergence.png").entropy() > 0
    assert cli("evaluate", out, TINY).out == trained.out
    scores = json.loads(cli("evaluate", out, TINY, "--json").out)
    rankings = {f"{name}@{k}" for name in ("P", "R", "nDCG", "PSP", "PSnDCG") for k in (1, 3, 5)}
    assert set(scores) == rankings | {"micro-F1", "macro-F1", "threshold", "calibration error"}
    assert scores["micro-F1"] > 0.6
    assert cli("evaluate", out, TINY / "test.csv", "--per-label").out.count("  weather\n") == 1
    assert scores["P@1"] > 0.8
    other = json.loads(cli("evaluate", out, TINY, "--json", "--propensity", 0.9, 9).out)
    assert other["P@1"] == scores["P@1"]
    assert other["PSP@1"] != scores["PSP@1"]

    lines = cli("predict", out, "--top-k", 1, TINY / "test_raw_texts.txt").out.splitlines()
    truth = (TINY / "test_labels.txt").read_text().splitlines()
    hits = [json.loads(line)["labels"][0] in labels.split() for line, labels in zip(lines, truth, strict=True)]
    assert sum(hits) / len(hits) == pytest.approx(scores["P@1"])


def test_predict_answers_every_line_in_order_from_one_batch(cli, stored, tmp_path, monkeypatch):
    texts = ["rain and snow and wind", "", "never seen", "the goal"]
    (tmp_path / "texts.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig") + b"\ncaf\xe9\n")
    batches, predict = [], Classifier.predict
    monkeypatch.setattr(Classifier, "predict", lambda *call, **how: batches.append(call[1]) or predict(*call, **how))
    outcome = cli("predict", stored, tmp_path / "texts.txt", "--top-k", 99)
    assert list(filter(None, batches)) == [texts]
    assert outcome.refused("texts.txt, line 5: not UTF-8")
    for line, text in zip(outcome.out.splitlines(), texts, strict=True):
        [(labels, scores)] = load(stored).predict([text], 99)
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


def but_for_the_label_rule(folder):
    files = contents(folder)
    return files | {"model.json": json.loads(files["model.json"]) | {"label_rule": None}}


def test_the_same_documents_give_the_same_model_in_every_format(train, corpus, tmp_path):
    with (corpus / "train.csv").open() as table:
        rows = [(row["text"], row["labels"].split("|")) for row in csv.DictReader(table)]
    files = {
        "a.tsv": "".join(f"{';'.join(labels)}\t{text}\n" for text, labels in rows),
        "a.jsonl": "".join(json.dumps({"body": text, "labels": labels}) + "\n" for text, labels in rows),
        "a.txt": "".join("".join(f"__label__{label} " for label in labels) + text + "\n" for text, labels in rows),
    }
    for name, content in files.items():
        (corpus / name).write_text(content)
    for name in "train_raw_texts.txt", "train_labels.txt":
        (corpus / name).write_text("\n" + (corpus / name).read_text())
    expected = train(tmp_path / "folder")
    for name, *options in [
        ("train.csv",),
        ("a.tsv", "--text-column", 2, "--labels-column", 1),
        ("a.jsonl", "--text-column", "body"),
        ("a.txt", "--format", "fasttext"),
    ]:
        assert train(tmp_path / name, *options, "--test", corpus, data=corpus / name).out == expected.out != ""
        assert but_for_the_label_rule(tmp_path / name) == but_for_the_label_rule(tmp_path / "folder")
    assert train(tmp_path / "out", data=corpus / "a.jsonl").refused("line 1", "--text-column")


def test_a_validation_file_chooses_the_threshold_and_nothing_is_held_out(train, cli, corpus, tmp_path):
    out, validation = tmp_path / "out", corpus / "test.csv"
    assert "88 documents and 24 for validation" in train(out, "--validation", validation, "--batch-size", 8).err
    f1 = [
        json.loads(cli("evaluate", out, validation, "--json", "--threshold", threshold).out)["micro-F1"]
        for threshold in ("auto", 0.1, 0.15, 0.2, 0.25, 0.3, 0.5)
    ]
    assert f1[0] == max(f1) > 0
    assert train(out, "--resume").refused("trained with --validation")


def test_predict_gives_an_answer_to_each_record_with_its_id(cli, stored, corpus, tmp_path, monkeypatch):
    table = 'ID;Text\n0042;"rain\nand snow"\n;\n7;the goal\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table.encode())))
    answers = list(map(json.loads, cli("predict", stored, "--format", "csv", "--threshold", 0.46).out.splitlines()))
    expected = load(stored).predict(["rain and snow", "the goal"], threshold=0.46)
    assert [(answer["id"], answer["labels"]) for answer in answers] == [("0042", []), ("7", expected[1].labels)]
    assert cli("predict", stored, corpus).out == cli("predict", stored, corpus / "test_raw_texts.txt").out != ""


def test_predict_writes_a_table_that_holds_no_formula(train, cli, corpus, tmp_path):
    (corpus / "train_labels.txt").write_text("=1+1\n" * 87 + "\n")
    (corpus / "test_labels.txt").write_text("=1+1\n" * 24)
    train(model := tmp_path / "model", "--epochs", 1)
    records = [("0042", 'a "b"\n雪'), ("-7", "=SUM(A1)"), (" @x", "a;+b")]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.csv"
    source.write_text("".join(json.dumps({"id": key, "text": text}) + "\n" for key, text in records))
    assert cli("predict", model, source, "--out", out)[:2] == (0, "")
    with out.open(encoding="utf-8-sig", newline="") as table:
        assert [row[:3] for row in csv.reader(table)] == [
            ["id", "text", "labels"],
            ["0042", 'a "b"\n雪', "'=1+1"],
            ["-7", "'=SUM(A1)", "'=1+1"],
            ["' @x", "a;'+b", "'=1+1"],
        ]
    before = out.read_bytes()
    assert cli("predict", model, source, "--out", out).refused("--overwrite")
    assert cli("predict", model, out, "--out", out, "--overwrite").refused("is the input")
    source.write_text('{"text": "good"}\nbad\n')
    assert cli("predict", model, source, "--out", out, "--overwrite").refused("line 2")
    assert out.read_bytes() == before


def test_running_out_of_memory_gets_one_line(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "__init__", lambda *arguments, **keywords: torch.empty(2**58))
    assert train(tmp_path / "out").refused("out of memory", "--batch-size")


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_a_closed_stream_gets_one_line(cli, stored, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"rain")))
        patch.setattr(sys, stream, None)
        outcome = cli("predict", stored)
    assert outcome.refused("is closed")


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
        (["--encoding", "hex"], "not an encoding of text"),
        (["--delimiter", "::"], "one character"),
        (["--vectors", "any.txt", "--embedding-dim", 4], "--embedding-dim cannot go with --vectors"),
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
    assert cli("evaluate", stored, tmp_path / "absent").refused("absent: No such file")
    assert cli("predict", stored, tmp_path / "absent").refused("absent: No such file")
    (corpus / "test_labels.txt").unlink()
    assert train(tmp_path / "out").refused("test_labels.txt: No such file")
    assert not (tmp_path / "out").exists()
    (corpus / "test_raw_texts.txt").unlink()
    assert train(tmp_path / "out")[:2] == (0, ""), "the test files are optional"


def test_a_missing_extra_is_named(cli, stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert cli("predict", stored).refused("`classify` extra", "pip install safetensors")


def test_help_needs_no_extra():
    program = """import sys
sys.modules.update(dict.fromkeys(["filelock", "PIL", "regex", "safetensors", "tqdm"]))
from tae_fast.classify.cli.main import main
assert [main([*command, "--help"]) for command in ([], ["train"], ["predict"])] == [0, 0, 0]"""
    printed = python("-c", program)
    assert "--learning-rate" in printed and "--threshold" in printed


def test_every_command_says_once_how_much_was_cut(train, cli, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("rain\n" + "rain and fog again\n" * 2)
    assert "reads the first" not in train(tmp_path / "whole").err + cli("predict", tmp_path / "whole", texts).err
    messages = train(tmp_path / "cut", "--max-length", 3).err
    assert "88 of 88 texts are longer" in messages and "24 of 24 texts are longer" in messages
    assert cli("evaluate", tmp_path / "cut", TINY).err.count("24 of 24 texts are longer") == 1
    [line] = cli("predict", tmp_path / "cut", texts, "--threshold", 0).err.splitlines()
    assert line.endswith("first 3 words of a text: 2 of 3 texts are longer, and lose 25% of their 8")


def test_one_label_each_gets_one_answer_accuracy_and_confusions(train, cli, tmp_path):
    (data := tmp_path / "train.csv").write_text("text,labels\n" + "rain,wet\nsun,dry\nsnow,cold\n" * 20)
    (test := tmp_path / "test.csv").write_text("text,labels\nrain,wet\nsun,dry\nsnow,cold\nsnow,wet\n")
    outcome = train(tmp_path / "model", "--test", test, "--epochs", 6, data=data)
    assert "(one for each text)" in outcome.err
    assert "accuracy  75.00" in outcome.out and "1  wet taken for cold" in outcome.out and "@5" not in outcome.out
    answers = cli("predict", tmp_path / "model", test).out.splitlines()
    assert [json.loads(line)["labels"] for line in answers] == [["wet"], ["dry"], ["cold"], ["cold"]]


def test_later_files_are_split_by_the_training_file_s_rule(train, cli, tmp_path):
    (data := tmp_path / "train.csv").write_text("text,labels\n" + 'rain,"wet, cold/grey"\nsun,dry\n' * 20)
    (test := tmp_path / "test.csv").write_text('text,labels\nrain,"grey/new, odd"\nsun,dry\n')
    model = tmp_path / "model"
    assert train(model, "--label-separator", "/", data=data).status == 0
    scores = json.loads(cli("evaluate", model, test, "--json", "--per-label", "--threshold", 1).out)
    assert set(scores["labels"]) == {"grey", "new, odd", "dry"}
    assert load(model).evaluate(["rain", "sun"], ["grey/new, odd", "dry"], threshold=1, per_label=True) == scores
    assert train(model, "--resume", "--epochs", 3, data=data).status == 0
    test.write_text("text,labels\nrain,other\nsun,odd\n")
    assert cli("evaluate", model, test).refused("no label that the model knows")


def test_a_threshold_may_be_a_precision(train, cli, stored, tmp_path):
    train(model := tmp_path / "model")
    least = load(model).calibration.resolve("precision=0.1")
    asked, given = (cli("predict", model, TINY, "--threshold", each).out for each in ("precision=0.1", least))
    assert asked == given != ""
    assert cli("predict", model, TINY, "--threshold", "precision=80").refused("precision=P")
    assert cli("predict", stored, TINY, "--threshold", "precision=0.1").refused("older release", "train it again")


def test_several_files_give_the_model_of_their_concatenation(train, cli, corpus, tmp_path):
    with (corpus / "test.csv").open() as table:
        rows = list(csv.DictReader(table))
    (more := tmp_path / "more.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (whole := tmp_path / "whole.csv").write_text((corpus / "train.csv").read_text() + (corpus / "test.csv").read_text())
    options = "--topics", 2, "--epochs", 2, "--embedding-dim", 8
    parts = cli("train", corpus, more, "--out", tmp_path / "parts", *options)
    assert parts.out == train(tmp_path / "one", "--test", corpus, data=whole).out != ""
    assert contents(tmp_path / "parts") == contents(tmp_path / "one")
    assert train(tmp_path / "out", "--from", tmp_path / "one").refused("--from", "train old.csv new.csv")


def test_documents_without_labels_are_counted(train, cli, tmp_path):
    (data := tmp_path / "train.csv").write_text("text,labels\n" + "rain,wet\nsun,dry\nfog,\nmist,NA\n,\n" * 10)
    messages = train(tmp_path / "model", data=data).err
    assert "20 of 40 training documents have no label" in messages and "'NA' is read as a missing value" in messages
    assert load(tmp_path / "model").labels == ["dry", "wet"]
    assert "20 of 40 test documents have no label" in cli("evaluate", tmp_path / "model", data).err


def test_predict_reads_a_folder_of_parquet_s_parts(cli, stored, tmp_path):
    pytest.importorskip("pyarrow")
    table = pytest.importorskip("pandas").DataFrame({"text": ["rain", "goal"], "year": [1, 2]}, index=["a", "b"])
    table.to_parquet(tmp_path / "texts", partition_cols=["year"])
    assert [json.loads(line)["id"] for line in cli("predict", stored, tmp_path / "texts").out.splitlines()] == [
        "a",
        "b",
    ]


def test_explain_reads_a_text_a_file_or_standard_input(cli, stored, tmp_path, monkeypatch):
    text, page = "- rain and snow\nthe goal", tmp_path / "page.html"
    (plain := tmp_path / "a story").write_text(text + "\n")
    (table := tmp_path / "a.csv").write_text(f'id,body\n1,fog\n2,"{text}"\n')
    for arguments in [text], ["--", text], [plain], [], ["-"], [table, "--text-column", "body", "--record", 2]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert cli("explain", stored, "--out", page, *arguments).status == 0
        assert page.read_text() == load(stored).explain(text)
        page.unlink()
    for arguments, cause in [
        ([table, "--text-column", "body"], "several documents; choose one with --record"),
        ([plain, "--record", 3], "fewer than 3 documents"),
        (["reprot.txt"], "reprot.txt: No such file"),
        (["notes/a.csv"], "a.csv: No such file"),
        ([TINY], "several documents"),
    ]:
        assert cli("explain", stored, *arguments, "--out", page).refused(cause)
    assert cli("explain", stored, plain, "--out", plain, "--overwrite").refused("is the input")


def test_names_reach_the_answers_and_the_scores(train, cli, corpus, tmp_path):
    (names := tmp_path / "names.csv").write_text("id,name\nWEATHER,Météo\nweather,Climate\nmusic,Choirs\n", "utf-8")
    (test := tmp_path / "test.csv").write_text("text,labels\nrain,weather\nchoirs,Music\n")
    trained = train(model := tmp_path / "model", "--label-names", names, "--test", test)
    assert trained.out == cli("evaluate", model, test).out != ""
    answer = json.loads(cli("predict", model, test, "--top-k", 99).out.splitlines()[0])
    shown = dict(zip(answer["labels"], answer["names"], strict=True))
    assert (shown["weather"], shown["music"], shown["sport"]) == ("Météo", "Choirs", "sport")
    table = cli("evaluate", model, test, "--per-label").out
    assert f" 1{load(model).label_counts['weather']:9}  weather (Météo)\n" in table
    assert " 1        0  music (Choirs)\n" in table
    names.write_text("id,name\nfog,Fog\n")
    assert train(tmp_path / "out", "--label-names", names).refused(names, "names none of the corpus's labels")


def test_an_old_run_resumes_with_its_own_word_rules(cli, no_plot, tmp_path):
    folder = shutil.copytree(STORED / "version-2", tmp_path / "model")
    command = "train", STORED / "version-2-corpus.csv", "--out", folder, "--resume", "--words"
    assert cli(*command, "pairs").refused("--words")
    assert cli(*command, "standard").status == 0
    assert load(folder).settings.words == "version-3-standard"
