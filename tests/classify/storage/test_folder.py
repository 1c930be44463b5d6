import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from classify.paths import STORED, contents
from tae_fast.classify import load
from tae_fast.classify.storage import format as storage
from tae_fast.classify.storage import reading, writing
from tae_fast.classify.training import fitting, loop
from tae_fast.classify.training.loop import Trainer


def history(path):
    return load(path).run.history


@pytest.mark.parametrize(
    "version, corpus, words",
    [(1, "version-1-corpus", ["c", "but", "ter"])]
    + [(n, "version-2-corpus.csv", ["c++", "butter"]) for n in (2, 3, 4)],
)
def test_each_version_opens_predicts_and_resumes(cli, no_plot, tmp_path, version, corpus, words):
    """The stored files are never to be written again: a new version of the format gets files of its own."""
    stored = shutil.copytree(STORED / f"version-{version}", tmp_path / "stored")
    model = load(stored, "cpu")
    assert model.threshold == json.loads((stored / "model.json").read_bytes()).get("threshold")
    for text, expected in json.loads((STORED / f"version-{version}-predictions.json").read_text("utf-8")).items():
        for predictor in model, load(stored, "cpu").frozen():
            [prediction] = predictor.predict([text], 3)
            assert prediction.labels == list(expected)
            assert prediction.scores == pytest.approx(list(expected.values()), abs=1e-4)
    before = history(stored)
    assert cli("train", STORED / corpus, "--out", stored, "--resume", "--epochs", 4).status == 0
    after = history(stored)
    assert after[:-1] == before
    assert after[-1]["loss"] < before[0]["loss"]
    assert load(stored).vocabulary.split("C++ but\u00adter")[0] == words, "it keeps its word rules"


def test_a_folder_that_was_made_from_another_model_predicts_but_does_not_resume(cli, tmp_path):
    stored = shutil.copytree(STORED / "version-3-from", tmp_path / "stored")
    for text, expected in json.loads((STORED / "version-3-from-predictions.json").read_text("utf-8")).items():
        [prediction] = load(stored, "cpu").predict([text], 3)
        assert dict(zip(*prediction, strict=True)) == pytest.approx(expected, abs=1e-4)
    assert cli("train", STORED / "version-2-corpus.csv", "--out", stored, "--resume").refused("made by --from")


def test_without_matplotlib_a_model_is_saved_without_its_plot(stored, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    load(stored).save(tmp_path / "copy")
    assert load(tmp_path / "copy").labels == load(stored).labels and not (tmp_path / "copy" / writing.PLOT).exists()


def test_version_1_gets_a_threshold_from_resuming_and_keeps_its_weights(stored, cli, no_plot, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("rain\nthe match\n")
    before = cli("predict", stored, texts).out
    assert cli("predict", stored, texts, "--threshold", "auto").refused("no tuned threshold", "--resume")
    assert cli("train", STORED / "version-1-corpus", "--out", stored, "--resume").status == 0
    assert cli("predict", stored, texts, "--threshold", "auto").status == 0
    assert cli("predict", stored, texts).out == before


def test_loading_leaves_the_random_state_alone(stored):
    before = torch.get_rng_state()
    load(stored)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_seed_repeats_and_a_resumed_run_equals_an_uninterrupted_one(train, cli, corpus, tmp_path):
    options = "--word-drop", 0.2, "--seed", 5
    train(tmp_path / "whole", *options, "--epochs", 3)
    train(tmp_path / "parts", *options, "--epochs", 1)
    assert cli("train", corpus, "--out", tmp_path / "parts", "--resume", "--epochs", 3).status == 0
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    train(tmp_path / "other", *options[:2], "--epochs", 3)
    assert contents(tmp_path / "other").keys() != contents(tmp_path / "whole").keys()


def test_the_best_epoch_is_kept_while_training_goes_on_from_the_last(train, corpus, tmp_path, monkeypatch):
    own = "--validation", corpus  # so that nothing is held out, to be learned after the best epoch
    validate, scores = Trainer.validate, iter([0.9, 0.9, 0.5, 0.4, 0.9, 0.5, 0.4])

    monkeypatch.setattr(Trainer, "validate", lambda self: {**validate(self), "nDCG@5": next(scores)})
    train(tmp_path / "first", *own, "--epochs", 1)
    assert "model of epoch 1" in train(tmp_path / "whole", *own, "--epochs", 3).err
    train(tmp_path / "parts", *own, "--epochs", 2)
    train(tmp_path / "parts", *own, "--epochs", 3, "--resume")
    [weights] = (tmp_path / "first").glob("weights-*")
    assert contents(tmp_path / "whole")[weights.name] == weights.read_bytes()
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_step_of_any_save_leaves_a_good_folder(train, stored, tmp_path, monkeypatch, replacing):
    """A copy of the folder before each step that touches the disk is what a kill there would leave."""
    out, snapshots = stored if replacing else tmp_path / "new", []

    def watched(function):
        def call(*arguments, **keywords):
            snapshots.append(shutil.copytree(out, tmp_path / f"killed-{len(snapshots)}"))
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(fitting, "SAVING_RATE", float("inf"))
    with monkeypatch.context() as patch:
        for owner, name in (os, "fsync"), (Path, "unlink"):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        assert train(out, "--overwrite", "--batch-size", 64).status == 0
    seen = []
    for snapshot in snapshots:
        if (snapshot / storage.MANIFEST).exists():
            seen.append(len(history(snapshot)))
        else:
            seen.append(0)
        if seen[-1] != 3 or (snapshot / storage.NEXT).exists():  # the stored model has had 3 epochs
            assert train(snapshot, "--resume", "--batch-size", 64).status == 0
            assert contents(snapshot) == contents(out)
    assert list(dict.fromkeys(seen)) == ([3, 2] if replacing else [0, 1, 2])


def interrupt(monkeypatch, epochs_done):
    epoch = Trainer.epoch

    def stopped(self, say):
        if len(self.run.history) == epochs_done:
            monkeypatch.setattr(Trainer, "epoch", epoch)
            raise KeyboardInterrupt
        return epoch(self, say)

    monkeypatch.setattr(Trainer, "epoch", stopped)


@pytest.mark.parametrize("epochs_done", [0, 1])
@pytest.mark.parametrize("replacing", [False, True])
def test_after_ctrl_c_a_bare_resume_finishes_the_same_run(
    train, cli, corpus, stored, tmp_path, monkeypatch, epochs_done, replacing
):
    (vectors := tmp_path / "vectors.txt").write_text("the 1 2\nrain 3 4\n")
    options = "--overwrite", "--seed", 3, "--vectors", vectors
    train(tmp_path / "whole", *options)
    out, before = stored if replacing else tmp_path / "new", contents(stored)
    interrupt(monkeypatch, epochs_done)
    status, _, messages = train(out, *options)
    assert status == 130
    assert "interrupted; --resume" in messages
    assert before.items() <= contents(stored).items(), "the finished model stays"
    assert cli("train", corpus, "--out", out, "--resume").status == 0
    assert contents(out) == contents(tmp_path / "whole")


def test_resuming_is_not_advised_before_the_run_is_on_record(train, tmp_path, monkeypatch):
    def stopped(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "__init__", stopped)
    assert train(tmp_path / "out").err == "tae-fast: error: interrupted\n"


@pytest.mark.parametrize("step", ["tensor_name", "load_file"])
def test_load_follows_a_save_that_removes_the_weights_it_was_about_to_read(train, stored, monkeypatch, step):
    owner = reading if step == "tensor_name" else reading.safetensors.numpy
    original = getattr(owner, step)

    def after_a_save(*arguments):
        monkeypatch.setattr(owner, step, original)
        assert train(stored, "--overwrite").status == 0
        return original(*arguments)

    monkeypatch.setattr(owner, step, after_a_save)
    assert len(history(stored)) == 2


def test_weights_without_a_manifest_are_never_deleted(train, stored):
    (stored / "model.json").unlink()
    before = contents(stored)
    assert train(stored, "--overwrite").refused("no model.json")
    assert contents(stored) == before


def test_a_model_is_replaced_only_when_asked_and_files_beside_it_never(train, stored):
    (stored / "notes.txt").write_text("mine")
    (stored / "weights-best.safetensors").write_text("mine too")
    before = contents(stored)
    assert train(stored).refused(stored, "--resume", "--overwrite")
    assert contents(stored) == before
    assert train(stored, "--overwrite").status == 0
    after = contents(stored)
    assert {name for name in before if after.get(name) == before[name]} == {"notes.txt", "weights-best.safetensors"}
    assert len(after) == 6


@pytest.mark.parametrize("option", [(), ("--resume",), ("--overwrite",)])
@pytest.mark.parametrize("name", ["notes.txt", "model.json", "next.json", "convergence.png"])
def test_a_folder_of_the_user_s_is_left_untouched(train, tmp_path, name, option):
    mine = tmp_path / "mine" / name
    mine.parent.mkdir()
    mine.write_text("{}")
    assert train(mine.parent, *option).refused(name)
    assert train(mine, *option).refused("is a file")
    assert os.listdir(mine.parent) == [name]
    assert mine.read_text() == "{}"


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with writing.claim(tmp_path / "out", False):
        assert train(tmp_path / "out").refused("another run")


def test_resume_refuses_another_run(train, corpus, tmp_path):
    out, vectors, other = tmp_path / "out", tmp_path / "vectors.txt", tmp_path / "other.txt"
    vectors.write_text("the 1 2\nrain 3 4\n")
    other.write_text("the 1 2\nrain 3 5\n")
    train(out, "--vectors", vectors)
    before = contents(out)
    resume = out, "--resume", "--vectors", vectors
    assert train(*resume, "--topics", 3).refused("--topics 2, not 3")
    assert train(*resume, "--seed", 1).refused("--seed 0, not 1")
    assert train(*resume, "--epochs", 1).refused("already had 2")
    assert train(*resume, "--vectors", other).refused("other vectors")
    assert train(*resume, "--validation", corpus).refused("without --validation")
    assert train(*resume).status == 0
    labels = corpus / "train_labels.txt"
    labels.write_text(labels.read_text().replace("weather", "sport", 1))
    assert train(*resume).refused("other documents or labels")
    assert contents(out) == before


@pytest.mark.parametrize("rate", [1e6, 1e30])
def test_divergence_is_not_saved(train, stored, rate):
    before = contents(stored)
    outcome = train(stored, "--learning-rate", rate, "--overwrite", "--batch-size", 8)
    assert outcome.status == 1
    assert "diverged in epoch 1" in outcome.err
    assert "--learning-rate" in outcome.err
    assert contents(stored) == before


@pytest.mark.parametrize(
    "pattern, damage, cause",
    [
        ("model.json", lambda content: content[:99], "not valid JSON"),
        ("model.json", lambda content: content.replace(b'"version": 1', b'"version": 99'), "upgrade"),
        ("model.json", lambda content: content.replace(b'"batch_size": 4', b'"batch_size": 0'), "batch_size"),
        ("model.json", lambda content: content.replace(b'"max_length": 500', b'"max_length": "9"'), "max_length"),
        ("model.json", lambda content: content.replace(b'"food"', b'"sport"'), "different strings"),
        ("model.json", lambda content: content.replace(b'"documents": 21', b'"documents": 0'), "documents"),
        ("model.json", lambda content: content.replace(b'"weights-', b'"../weights-'), "not the name of a tensor file"),
        ("model.json", lambda content: content.replace(b'"topics": 2', b'"topics": 3'), "does not fit"),
        ("model.json", lambda content: content.replace(b'"words"', b'"terms"'), "damaged"),
        ("weights-*", lambda content: content[:-1] + b"?", "checksum"),
    ],
)
def test_a_damaged_folder_is_named_with_the_cause(cli, stored, corpus, pattern, damage, cause):
    [path] = stored.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert cli("evaluate", stored, corpus).refused(path, cause)


def test_resume_after_a_failed_overwrite_does_not_pass_off_the_old_model(train, cli, corpus, tmp_path):
    train(out := tmp_path / "out")
    before = contents(out)
    assert train(out, "--overwrite", "--learning-rate", 1e6).status == 1
    assert cli("train", corpus, "--out", out, "--resume").refused("last run failed", "--overwrite", writing.FAILED)
    assert contents(out) == before
    assert train(out, "--overwrite", "--seed", 1).status == train(out, "--resume").status == 0
    assert load(out).settings.seed == 1


@pytest.mark.parametrize(
    "owner, step, saved", [(loop, "calibrate", 2), (Trainer, "_learn_held_out", 1), (writing.Writer, "finish", 2)]
)
def test_a_run_that_is_stopped_while_it_finishes_resumes_to_the_same_model(
    train, tmp_path, monkeypatch, owner, step, saved
):
    """After the first epoch, a run saves only once it has trained for long enough to be worth it."""
    monkeypatch.setattr(fitting, "SAVING_RATE", float("inf") if saved == 2 else 1e-9)
    options, original = ("--epochs", 3, "--batch-size", 32), getattr(owner, step)
    train(tmp_path / "whole", *options)

    def stopped(self, *arguments):
        if owner is Trainer:
            original(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, stopped)
        assert train(tmp_path / "parts", *options).status == 130
    assert len(history(tmp_path / "parts")) == saved
    for _ in "to finish", "once finished":
        assert train(tmp_path / "parts", *options, "--resume").status == 0
        assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_a_deployment_can_leave_the_resume_file_behind(train, cli, corpus, tmp_path):
    train(out := tmp_path / "out")
    before = cli("predict", out, corpus).out
    next(out.glob("resume-*")).unlink()
    assert cli("predict", out, corpus).out == before != ""
    assert train(out, "--resume").refused("optimizer's state, is missing")
