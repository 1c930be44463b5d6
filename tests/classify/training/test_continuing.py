import shutil

import numpy as np
import pytest

from classify.paths import STORED, TINY, contents
from tae_fast.classify import fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.errors import InputError
from tae_fast.classify.training import continuing
from tae_fast.classify.training.keywords import keyword_f1

SMALL = {"embedding_dim": 32, "epochs": 8, "progress": False}


@pytest.fixture(autouse=True)
def short_rehearsal(monkeypatch):
    monkeypatch.setattr(continuing, "FEWEST_REHEARSED", 150)


def documents(labels, count, seed):
    """Each label has five words of its own, among common ones."""
    draw, texts, truth = np.random.default_rng(seed), [], []
    for _ in range(count):
        truth.append(sorted(set(draw.choice(list(labels), 2).tolist())))
        words = [f"{label * 3}{number}" for label in truth[-1] for number in draw.choice(5, 2)]
        texts.append(" ".join(draw.permutation(words + [f"w{number}" for number in draw.choice(20, 8)])))
    return texts, truth


@pytest.mark.parametrize("head", ["summed", "topic"])
def test_new_labels_and_words_are_learned_and_the_old_are_kept(head):
    old, unseen_old, unseen_new = documents("abcdefg", 200, 0), documents("abcdefg", 200, 1), documents("xyz", 100, 2)
    origin = fit(*old, head=head, topics=3, **SMALL)
    before = origin.predict_proba(unseen_old[0])
    model = fit(*documents("xyz", 100, 3), start_from=origin, epochs=8, progress=False)
    assert (model.labels, model.documents) == ([*"abcdefgxyz"], 300)
    assert "xxx0" in model.vocabulary.words and "xxx0" not in origin.vocabulary.words
    assert model.evaluate(*unseen_old)["P@1"] >= origin.evaluate(*unseen_old)["P@1"] - 0.02 > 0.9
    assert model.evaluate(*unseen_new)["P@1"] > 0.9
    np.testing.assert_array_equal(origin.predict_proba(unseen_old[0]), before)
    third = fit(*documents("pq", 60, 4), start_from=model, epochs=8, progress=False)
    assert min(third.evaluate(*each)["P@1"] for each in (unseen_old, unseen_new, documents("pq", 50, 5))) > 0.9


def test_the_command_leaves_its_model_alone_and_resumes_exactly(train, cli, tmp_path):
    train(origin := tmp_path / "origin")
    before, new = contents(origin), tmp_path / "new.csv"
    new.write_text("text,labels\n" + "a sonata for piano,music\nthe choir sang,music\n" * 5)

    def add(out, *options):
        return cli("train", new, "--out", tmp_path / out, "--batch-size", 64, *options)

    assert add("whole", "--from", origin, "--epochs", 2).status == 0
    assert add("parts", "--from", origin, "--epochs", 1).status == 0
    assert add("parts", "--resume", "--epochs", 2).refused("trained with --from")
    assert add("parts", "--resume", "--from", origin, "--epochs", 2).status == 0
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    assert load(tmp_path / "whole").labels == [*load(origin).labels, "music"]
    assert add("origin", "--from", origin, "--overwrite").refused("--out must lie outside", "--from")
    assert add("other", "--from", origin, "--topics", 9).refused("--from keeps its --topics, 2")
    assert contents(origin) == before


def test_a_model_that_cannot_serve_names_the_cure(cli, no_plot, tmp_path):
    corpus = read_corpus(TINY)
    with pytest.raises(InputError, match=r"start_from needs a Vanilla-TAE .* train afresh"):
        fit(corpus.texts, corpus.labels, start_from=STORED / "version-1")
    older, add = shutil.copytree(STORED / "version-2", tmp_path / "older"), ("train", TINY, "--epochs", 1, "--from")
    assert cli(*add, older, "--out", tmp_path / "new").refused("older release", "--resume")
    assert cli("train", STORED / "version-2-corpus.csv", "--out", older, "--resume").status == 0
    assert cli(*add, older, "--out", tmp_path / "new").status == 0
    assert set(load(tmp_path / "new").labels) == {*load(older).labels, *corpus.label_set()}


def test_a_profile_keeps_no_word_that_one_document_alone_has():
    texts, labels = documents("abc", 60, 0)
    model = fit([f"{text} private{number} private{number}" for number, text in enumerate(texts)], labels, **SMALL)
    kept = {model.vocabulary.words[word] for profile in model.profiles for word in profile.words}
    assert "aaa0" in kept and "private7" in model.vocabulary.words
    assert not any(word.startswith("private") for word in kept)
    assert sum(profile.documents for profile in model.profiles) == 60


def test_the_head_follows_how_far_single_words_tell_the_labels():
    draw = np.random.default_rng(0)
    labels = [[f"l{number}" for number in draw.choice(8, 2, replace=False)] for _ in range(120)]
    noise = [[f"w{number}" for number in draw.choice(300, 70, replace=False)] for _ in labels]
    named = [words + own for words, own in zip(noise, labels, strict=True)]
    scores = [keyword_f1(Lists.number(words)[0], Lists.number(labels)[0]) for words in (named, noise)]
    assert scores == [1, pytest.approx(0.25, abs=0.07)]  # by chance, it is near a label's frequency
    for words, head in (named, "topic"), (noise, "summed"):
        assert fit([*map(" ".join, words)], labels, **SMALL | {"epochs": 1}).settings.head == head


def test_a_few_new_documents_make_a_short_run_in_which_their_label_is_learned(monkeypatch):
    monkeypatch.setattr(continuing, "FEWEST_REHEARSED", 1_000)
    origin = fit(*documents("abcdefg", 200, 0), progress=False)
    model = fit(*documents("x", 15, 1), start_from=origin, progress=False)
    assert model.run.history[-1]["steps"] * model.settings.batch_size < 1.1 * continuing.SHOWN
    assert min(model.evaluate(*each)["P@1"] for each in (documents("abcdefg", 100, 2), documents("x", 50, 3))) > 0.9
