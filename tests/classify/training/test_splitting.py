"""Copies of a text must not pass for unseen documents."""

import json

import numpy as np
import pytest

from tae_fast.classify import fit
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.splitting import number_copies, split

TOGETHER = Settings(copies_together=True, validation_size=20)
SMALL = {"embedding_dim": 32, "epochs": 8, "progress": False}


def numbered(numbers, label="a", form="Text {}"):
    return Corpus([form.format(number) for number in numbers], [[label]] * len(numbers))


def joined(*corpora):
    return Corpus([text for each in corpora for text in each.texts], [own for each in corpora for own in each.labels])


def noise(count, seed):
    """Nothing in a text tells its label, so a model can only learn these by heart."""
    draw = np.random.default_rng(seed)
    texts = [" ".join(f"w{word}" for word in draw.integers(2000, size=8)) for _ in range(count)]
    return texts, [f"l{label}" for label in draw.integers(4, size=count)]


@pytest.mark.parametrize(
    "texts",
    [
        ["Don't e-mail me.", "DONT EMAIL ME", " don\u2019t\u00a0e\u2013mail\r\nme\u2026", "don&#39;t e\u00admail me"],
        ["Café Straße", "cafe\u0301 STRASSE!", "\uff23af&eacute; strasse"],
        ["東京、晴れ。", "東京 晴れ"],
    ],
)
def test_spellings_of_one_text_are_copies(texts):
    assert not number_copies(texts).any()


def test_other_words_numbers_and_symbols_are_not():
    texts = ["rain 1", "rain 2", "snow 1", "雨", "雪", "😀", "😡", "дождь", "снег", "दिन", "दान", "かき", "かぎ"]
    assert number_copies(texts).tolist() == list(range(len(texts)))


def test_copies_stay_together_whatever_their_labels_and_count_once_for_each_set_of_labels():
    corpus = joined(numbered(range(200)), numbered(range(200), form="TEXT: {}."), numbered(range(200), "b"))
    parts = split(corpus, None, TOGETHER)
    assert sorted([*parts.training, *parts.held_out]) == list(range(600))
    assert set(parts.training % 200).isdisjoint(parts.held_out % 200) and len(parts.held_out) == 60
    assert parts.unseen == parts.validation and len(parts.unseen.texts) == 40
    assert np.unique(parts.groups, return_counts=True)[1].tolist() == [2] * 20


@pytest.mark.parametrize("seed", range(10))
def test_a_text_that_is_much_of_the_corpus_is_not_held_out(seed):
    parts = split(numbered([0] * 50 + [1, 2, 3]), None, Settings(copies_together=True, seed=seed))
    assert len(parts.held_out) == 1


def test_validation_documents_that_copy_training_texts_are_left_out():
    corpus = numbered(range(200))
    some = split(corpus, numbered(range(190, 230), "b", "text {}!"), TOGETHER)
    assert (some.validation, some.ignored, len(some.training)) == (numbered(range(200, 230), "b", "text {}!"), 10, 200)
    every = split(corpus, corpus, TOGETHER)
    assert (every.ignored, len(every.held_out), len(every.unseen.texts)) == (200, 20, 20)


def test_an_older_run_keeps_its_split_but_calibrates_only_on_texts_without_a_copy_in_training():
    distinct = split(numbered(range(300)), None, TOGETHER)
    corpus = numbered([*range(200), *range(100)])
    older = split(corpus, None, Settings(validation_size=20))
    np.testing.assert_array_equal([*older.held_out, *older.training], [*distinct.held_out, *distinct.training])
    assert 0 < len(older.unseen.texts) < len(older.validation.texts) == 20
    assert set(older.unseen.texts).isdisjoint(corpus.select(older.training).texts)


@pytest.mark.parametrize("copies_are_in", ["training", "validation"])
def test_texts_that_are_learned_by_heart_earn_no_promise(copies_are_in, capsys):
    texts, labels = noise(300, 0)
    shouted = [f"{text.upper()}!" for text in texts]
    if copies_are_in == "training":
        model = fit(texts + shouted, labels * 2, **SMALL)
    else:
        model = fit(texts, labels, validation=(shouted, labels), **SMALL | {"progress": True})
        assert "300 validation documents are copies" in capsys.readouterr().err
    assert model.evaluate(*noise(300, 1))["calibration error"] < 0.2
    with pytest.raises(InputError, match="precision"):
        model.predict(texts[:1], threshold="precision=0.6")


def test_a_model_folder_does_not_depend_on_the_order_of_words_or_labels(tmp_path, no_plot):
    """All words and n-grams tie, and the vocabulary has room for only some."""
    words, stored = [f"{first}{second}word" for first in "zyxab" for second in "qrst"], []
    for name, order in ("forward", 1), ("backward", -1):
        labels = [["y", "b", "k"][::order], ["c"]] * 3
        texts = [" ".join([*words[::order], str(number)]) for number in range(6)]
        fit(texts, labels, out=tmp_path / name, vocabulary_size=9, letter_runs=11, **SMALL)
        manifest = json.loads((tmp_path / name / "model.json").read_bytes())
        stored.append([manifest[key] for key in ("words", "runs", "labels")])
    assert stored[0] == stored[1] == list(map(sorted, stored[0]))
    assert list(map(len, stored[0])) == [9, 11, 4]
