import pickle
import random
import warnings

import numpy as np
import pytest
import torch

from classify.paths import STORED, TINY, contents
from tae_fast.classify import fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.errors import InputError, TextsCut

SMALL = {"topics": 2, "embedding_dim": 8, "epochs": 2, "device": "cpu", "progress": False}
TRAIN, TEST = (read_corpus(TINY, split) for split in ("train", "test"))


@pytest.fixture(scope="module")
def model():
    return fit(TRAIN.texts, TRAIN.labels, **{**SMALL, "embedding_dim": 32, "epochs": 8, "batch_size": 8})


def test_fit_gives_the_command_line_s_model(train, tmp_path):
    pandas = pytest.importorskip("pandas")
    table = pandas.read_csv(TINY / "train.csv").set_index("id")
    train(tmp_path / "command", data=TINY / "train.csv")
    before = torch.get_rng_state()
    fit(table.text, table.labels, out=tmp_path / "python", **SMALL)
    assert torch.equal(torch.get_rng_state(), before)
    assert contents(tmp_path / "python") == contents(tmp_path / "command")
    in_memory, stored = fit(TRAIN.texts, TRAIN.labels, **SMALL), load(tmp_path / "command", "cpu")
    assert in_memory.predict(TEST.texts) == stored.predict(TEST.texts)
    assert in_memory.threshold == stored.threshold
    assert stored.predict(pandas.Series(["rain", None])) == stored.predict(["rain", ""])


def test_a_saved_model_loads_the_same_and_is_replaced_only_when_asked(model, tmp_path, no_plot):
    model.save(path := str(tmp_path / "model"))
    assert load(path, "cpu").evaluate(TEST.texts, TEST.labels) == model.evaluate(TEST.texts, TEST.labels)
    with pytest.raises(InputError, match="already holds a model; add overwrite"):
        model.save(path)
    with pytest.raises(InputError, match="has no optimizer's state"):
        fit(TRAIN.texts, TRAIN.labels, out=path, resume=True)
    load(STORED / "version-1").save(path, overwrite=True)
    assert load(path).threshold is None
    assert len({(tmp_path / "model" / name).stat().st_mode for name in contents(tmp_path / "model")}) == 1


@pytest.mark.parametrize("threshold", ["auto", 0, 0.3, 1])
def test_predict_proba_predict_and_evaluate_agree_with_scikit_learn(model, threshold):
    metrics = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the peer")
    given = model.predict_proba(TEST.texts) >= (model.threshold if threshold == "auto" else threshold)
    sets = [set(labels) for labels, _ in model.predict(TEST.texts, threshold=threshold)]
    assert sets == [set(np.array(model.labels)[row]) for row in given]
    true = np.array([[label in labels for label in model.labels] for labels in TEST.labels])
    scores = model.evaluate(TEST.texts, TEST.labels, threshold=threshold, per_label=True)
    for average in "micro", "macro":
        assert scores[f"{average}-F1"] == pytest.approx(metrics.f1_score(true, given, average=average))
    recall = metrics.recall_score(true, given, average=None)
    assert [scores["labels"][label]["recall"] for label in model.labels] == pytest.approx(recall)


def test_a_threshold_passes_any_number_of_labels_unless_top_k_limits_them():
    model = fit(["a b", "b c"] * 3, [range(200)] * 6, **SMALL)
    assert len(model.predict(["b"], threshold=0)[0].labels) == 200
    assert len(model.predict(["b"], top_k=7, threshold=0)[0].labels) == 7
    assert len(model.predict(["b"])[0].labels) == 5


def test_texts_that_are_already_split_stay_so():
    model = fit(["北京 大学", "北京 Node.js"] * 3, ["a", "b"] * 3, words="spaces", **SMALL)
    assert set(model.vocabulary.words) == {"北京", "大学", "node.js"}


@pytest.mark.parametrize(
    "texts, labels, keywords, error, message",
    [
        ("one text", ["a"], {}, TypeError, "texts must be a list"),
        (["a", 3], ["a", "b"], {}, TypeError, r"texts\[1\] must be a string"),
        (["a", "b"], ["a"], {}, InputError, "2 texts but labels for 1"),
        (["a", "b"], np.eye(2), {}, InputError, "matrix of 0 and 1"),
        (["a", "b"], ["x y", "x"], {}, InputError, r"labels\[0\]: cannot tell .*label_separator"),
        (["a", "b"], ["a", "b"], {"epoch": 3}, TypeError, "'epoch' is not an option"),
        (["a", "b"], ["a", "b"], {"batch_size": 0}, InputError, "1 or more, not 0, for batch_size$"),
        (["a", "b"], ["a", "b"], {"model": "xmlcnn"}, InputError, "^topics is for"),
        (["a", "b"], ["a", "b"], {"resume": True}, InputError, "resume needs out"),
        (["a", "b"], ["a", "b"], {"validation": "file.csv"}, TypeError, "a pair"),
    ],
)
def test_bad_arguments_are_named_without_flags(texts, labels, keywords, error, message):
    with pytest.raises(error, match=message):
        fit(texts, labels, **{**SMALL, **keywords})


@pytest.mark.parametrize(
    "options",
    [{"head": "summed"}, {"head": "topic"}, {"recipe": "paper"}, {"model": "xmlcnn", "topics": None}],
    ids=str,
)
def test_what_fit_returns_is_what_loads_and_what_a_pickle_holds(options, tmp_path, no_plot):
    model = fit(TRAIN.texts, TRAIN.labels, out=tmp_path, **SMALL | {"epochs": 1} | options)
    for other in load(tmp_path, "cpu"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(other.predict_proba(TEST.texts), model.predict_proba(TEST.texts))
        assert other.calibration == model.calibration
    [path] = tmp_path.glob("weights-*")
    stored = pytest.importorskip("safetensors.torch").load_file(path)
    assert stored["embedding.weight"].dtype == (torch.float32 if "recipe" in options else torch.float16)


def test_the_end_of_a_long_text_is_read():
    draw, ends = random.Random(0), ["rain fog", "goal final", "shares bank"] * 20
    texts = [" ".join(draw.choices(["of", "on", "to", "near"], k=600)) + " " + end for end in ends]
    model = fit(texts[:48], ends[:48], label_separator="none", embedding_dim=32, epochs=8, progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [labels[0] for labels, _ in model.predict(texts[48:])] == ends[48:]


def test_a_text_of_a_million_words_is_read_and_leaves_its_batch_alone(model):
    texts = [TEST.texts[0], "the goal " * 500_000 + "rain", TEST.texts[1]]
    scores = model.predict_proba(texts)
    np.testing.assert_allclose(scores[::2], model.predict_proba(texts[::2]), atol=1e-6)
    assert model.labels[scores[1].argmax()] == "sport"
    trained = fit([*TRAIN.texts, texts[1]], [*TRAIN.labels, ["sport"]], **SMALL | {"epochs": 1})
    assert trained.run.history[0]["loss"] < 1


def test_a_model_that_cuts_texts_warns_once_and_goes_on_counting(stored):
    model = load(stored, "cpu")
    with pytest.warns(TextsCut, match="first 500 words of a text: 1 of 2 texts are longer, and lose 50%") as caught:
        first = model.predict(["rain " * 500 + "goal " * 500, "rain " * 500])
        model.predict_proba(["goal " * 501])
    assert len(caught) == 1
    assert first[0].scores == pytest.approx(first[1].scores)
    assert (model.cuts.texts, model.cuts.cut, model.cuts.unread) == (3, 2, 501)


def test_pairs_of_characters_tell_chinese_words_apart():
    model = fit(["上海", "海上"] * 20, ["city", "sea"] * 20, words="pairs", **SMALL | {"epochs": 6})
    assert [labels for labels, _ in model.predict(["上海", "海上"])] == [["city"], ["sea"]]


def test_one_label_each_gives_scores_that_sum_to_1():
    texts, labels = ["rain", "sun", "snow"] * 20, ["wet", "dry", "cold"] * 20
    model, asked = fit(texts, labels, **SMALL | {"epochs": 6}), ["rain", "snow", "", "zzz", "zzz qqq www sun"]
    scores = model.predict_proba(asked)
    np.testing.assert_allclose(scores.sum(1), 1, rtol=1e-6)
    assert [answer.scores for answer in model.predict(asked)] == scores.max(1, keepdims=True).tolist()
    assert len(model.predict(["rain"], 2)[0].labels) == 2
    report = model.evaluate(["rain", "sun", "snow", "snow"], ["wet", "dry", "wet", "wet"])
    assert report["accuracy"] == report["micro-F1"] == 0.5
    assert report["confusions"] == [{"true": "wet", "predicted": "cold", "count": 2}]
    assert len(fit(texts, labels, single_label=False, **SMALL).predict(["rain"])[0].labels) == 3
    with pytest.raises(InputError, match="single_label needs exactly one"):
        fit(TRAIN.texts, TRAIN.labels, single_label=True, **SMALL)
