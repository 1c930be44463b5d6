import json
import pickle
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from tae_fast.classify import fit, load
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.loading import restore
from tae_fast.classify.networks.scorer import NetworkScorer
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.scoring.name_index import NameIndex
from tae_fast.classify.scoring.names import Matcher, NativeMatcher
from tae_fast.classify.storage.format import tensor_name

SMALL = {"embedding_dim": 16, "head": "topic", "topics": 3, "epochs": 2, "progress": False}
NEW = {"volcano": ["Volcanic eruption", "lava"], "cafe": "Cafés", "tokyo": "東京都"}  # No document has these.


def made_up(count, documents, most=2, seed=0):
    """Labels "id0", "id1" and so on, their names, and texts that hold the names of their labels among other words."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghiklmnoprstuéж", k=rng.randint(3, 9))) for _ in range(2 * count + 100)]
    names = {f"id{n}": " ".join(words[n : 2 * count : count][: 1 + n % 2]) for n in range(count)}
    labels = [rng.sample(sorted(names), rng.randint(1, most)) for _ in range(documents)]
    texts = [" ".join([*rng.choices(words[-100:], k=3), *map(names.get, each), rng.choice(words)]) for each in labels]
    return texts, labels, names


TEXTS, LABELS, NAMES = made_up(150, 500)
TRAINING, TEST = (TEXTS[:300], LABELS[:300]), (TEXTS[300:], LABELS[300:])
ODD = ["", "!", "lava", "a volcanic eruption by the CAFE", "私は東京都に住む", "s ss sss ssss", "́", " ".join(TEXTS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("names") / "model"
    fit(*TRAINING, label_names=NAMES | NEW, out=path, **SMALL)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def one_label():
    texts, labels, names = made_up(40, 200, most=1)
    return fit(texts, labels, label_names=names | NEW, **SMALL), texts


def test_names_find_what_a_few_documents_cannot_teach(model):
    scores = model.evaluate(*TEST)
    assert scores["P@1"] > 0.85 > 0.5 > fit(*TRAINING, **SMALL).evaluate(*TEST)["P@1"]
    assert scores["micro-F1"] > 0.7
    assert scores["calibration error"] < 0.08


def test_a_label_is_its_own_name():
    labels = [[NAMES[label].replace(" ", "_") for label in each] for each in LABELS]
    model = fit(TEXTS[:300], labels[:300], **SMALL)
    assert not model.label_names
    assert model.evaluate(TEXTS[300:], labels[300:])["P@1"] > 0.8
    assert fit(TEXTS[:300], labels[:300], recipe="paper", **SMALL).description.name_index is None


def test_codes_that_share_a_check_digit_are_not_even_tried(monkeypatch):
    monkeypatch.setattr("tae_fast.classify.training.loop.fit_names", None)
    texts = [f"{text} {number % 10}" for number, text in enumerate(TEXTS)]
    labels = [[f"gnd:40{label[2:]}-{label[-1]}" for label in each] for each in LABELS]
    assert fit(texts, labels, **SMALL).description.name_index is None


def test_useless_names_change_nothing():
    trained = sorted({label for each in TRAINING[1] for label in each})
    rng, words = random.Random(1), [text.split()[0] for text in TEXTS]
    plain = fit(*TRAINING, **SMALL)
    misnamed = fit(*TRAINING, label_names={label: rng.choice(words) for label in trained}, **SMALL)
    assert plain.description.name_index is None
    assert (misnamed.scorer.logits([["a"]])[0] == plain.scorer.logits([["a"]])[0]).all()
    assert not misnamed.description.name_index.kinds[misnamed.description.name_index.postings].any()


@pytest.mark.parametrize(
    ("text", "label", "words"),
    [
        ("lava", "volcano", {"lava"}),
        (f"Eruptions, volcanic {TEXTS[0].split()[0]}", "volcano", {"Eruptions", "volcanic"}),
        ("CAFE", "cafe", {"CAFE"}),
        ("東京都", "tokyo", {"東", "東京", "京", "京都", "都"}),
    ],
)
def test_a_label_without_documents_is_given_with_its_words(model, one_label, text, label, words):
    for classifier in model, one_label[0]:
        [answer] = classifier.predict([text], 1, evidence=True)
        assert answer.labels == [label]
        assert answer.scores[0] > 0.2
        assert {span["text"] for span in answer.evidence[0]} == words
        assert classifier.label_counts[label] == 0
        assert classifier.predict_proba([TEXTS[0]])[0, classifier.columns[label]] == 0


def test_a_name_that_the_network_cannot_read_raises_no_other_label(model, one_label):
    for classifier in model, one_label[0]:
        named, unknown = classifier.predict_proba(["lava", "qqq"])
        assert np.flatnonzero(named > unknown + 1e-6).tolist() == [classifier.columns["volcano"]]


def test_one_name_does_not_make_a_foreign_text_familiar(model):
    assert model.predict(["lava " + "qqq zzzz jjj xxqx " * 10])[0].scores[0] < 0.05


@pytest.mark.parametrize("depth", [1, 5, 1000])
def test_every_way_of_scoring_agrees(folder, model, one_label, depth):
    plain = load(folder, backend="reference")
    assert (type(model.ranker.matcher), type(plain.ranker.matcher)) == (NativeMatcher, Matcher)
    in_torch = replace(model, scorer=NetworkScorer.restore(model.description, model.scorer.weights(), "cpu", "auto"))
    cases = [(each, plain, TEST[0][:40]) for each in (model, plain, in_torch, pickle.loads(pickle.dumps(model)))]
    for classifier, reference, texts in [*cases, (one_label[0], one_label[0], one_label[1][:20])]:
        expected = reference.predict_proba(texts + ODD)
        for row, (labels, scores) in zip(expected, classifier.predict(texts + ODD, depth), strict=True):
            assert len(set(labels)) == min(depth, len(row))
            assert scores == pytest.approx(np.sort(row)[::-1][:depth], rel=2e-3, abs=1e-6)
            assert scores == pytest.approx(row[[classifier.columns[each] for each in labels]], rel=2e-3, abs=1e-6)
    assert expected.sum(1) == pytest.approx(1, abs=1e-5)


def test_cpp_and_numpy_match_the_same_names(model):
    index, words = model.description.name_index, [model.vocabulary.split(text)[0] for text in TEXTS + ODD]
    index = index._replace(weights=np.random.default_rng(0).normal(size=index.weights.shape).astype(np.float32))
    native, plain = NativeMatcher(index), Matcher(index)
    native.threads = 2
    assert len(plain.boosts(words).names) > len(TEXTS)
    for found, expected in zip(native.boosts(words), plain.boosts(words), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    for each in words[-10:]:
        names = plain.boosts([each]).names.tolist()
        assert native.matched_words(each, names) == plain.matched_words(each, names)


def test_cpp_and_numpy_give_the_same_evidence(folder, model):
    texts, plain = TEST[0][:60] + ODD, load(folder, backend="reference")
    words = [model.vocabulary.split(text)[0] for text in texts]
    columns = [[model.columns[label] for label in [*each.labels, *NEW]] for each in model.predict(texts)]
    found, expected = (each.ranker.strongest(words, columns) for each in (model, plain))
    assert sum(len(row) for text in expected for row in text) > 300
    for ours, theirs in zip(found, expected, strict=True):
        for row, wanted in zip(ours, theirs, strict=True):
            assert dict(row) == pytest.approx(dict(wanted), rel=2e-3)


def test_the_postings_find_every_name_that_is_covered(model):
    index = model.description.name_index
    owners, order = np.arange(len(index.columns)).repeat(np.diff(index.offsets)), index.stems.argsort()
    offsets = index.stems[order].searchsorted(np.arange(len(index.idf) + 1))
    everywhere = Matcher(index._replace(postings=owners[order], posting_offsets=offsets))
    assert len(index.postings) < len(everywhere.index.postings)
    words = [model.vocabulary.split(text)[0][::2] for text in TEXTS]
    assert Matcher(index).boosts(words).names.tolist() == everywhere.boosts(words).names.tolist()


def test_evidence_adds_up_to_the_logit_less_the_bias(model):
    raw = restore(model.description._replace(calibration=Calibration()), model.scorer.weights())
    index, outputs, raised = model.description.name_index, len(model.scorer.bias), 0
    for text in [*TEST[0][:20], TEXTS[0] + " lava"]:
        words = model.vocabulary.split(text)[0]
        [logits], [columns], _ = raw.ranker.top_logits([words], 3)
        biases = np.append(model.scorer.bias, index.floor)[np.minimum(columns, outputs)]
        contributions = raw.reading(text, [raw.labels[column] for column in columns]).contributions
        assert contributions.sum(1) + biases == pytest.approx(logits, abs=1e-3)
        raised += logits[0] > model.scorer.top([words], 1).logits[0, 0]
    assert raised > 10


def test_a_network_that_reads_in_order_uses_names():
    settings = {"embedding_dim": 8, "topics": 2, "epochs": 1, "max_length": 8, "progress": False}
    model = fit(TEXTS[:100], LABELS[:100], label_names=NAMES | NEW, model="tae-xmlcnn", **settings)
    [answer] = model.predict([f"{TEXTS[0].split()[0]} lava"], 1, evidence=True)
    assert (answer.labels, answer.evidence[0][0]["text"]) == (["volcano"], "lava")


def test_four_documents_are_enough():
    texts, labels = ["rain today", "a late goal", "heavy rain", "the goal"], ["weather", "sport"] * 2
    model = fit(texts, labels, label_names={"sport": "Sports", "volcano": "lava"}, progress=False)
    assert "volcano" in model.predict(["lava"], threshold=0.05)[0].labels
    assert model.predict(["rain"])[0].labels == ["weather"]


def test_resuming_keeps_the_names_and_refuses_others(tmp_path, no_plot):
    whole = fit(*TRAINING, label_names=NAMES, **SMALL)
    fit(*TRAINING, label_names=NAMES, out=tmp_path, **SMALL | {"epochs": 1})
    with pytest.raises(SettingError, match="with other label_names"):
        fit(*TRAINING, label_names=NAMES | NEW, out=tmp_path, resume=True, **SMALL)
    resumed = fit(*TRAINING, out=tmp_path, resume=True, **SMALL)
    assert resumed.predict(TEST[0]) == whole.predict(TEST[0]) == load(tmp_path).predict(TEST[0])
    (deployed := tmp_path / "deployed").mkdir()
    for path in tmp_path / "model.json", *tmp_path.glob("weights-*"):
        shutil.copy(path, deployed)
    assert load(deployed).predict(TEST[0]) == whole.predict(TEST[0])


@pytest.mark.parametrize("field", NameIndex._fields)
def test_a_damaged_index_is_refused(model, tmp_path, no_plot, field):
    model.save(tmp_path, overwrite=True)
    manifest, field = json.loads((tmp_path / "model.json").read_text()), f"name_index.{field}"
    arrays = safetensors.numpy.load_file(tmp_path / manifest["weights"])
    good = arrays[field]
    beyond = np.full_like(good, {"u": 255, "i": 1 << 30, "f": np.nan}[good.dtype.kind])
    for damaged in beyond, good[: len(good) // 2], good.astype(np.float64):
        safetensors.numpy.save_file(arrays | {field: damaged}, path := tmp_path / "new")
        path = path.rename(tmp_path / tensor_name("weights", path))
        (tmp_path / "model.json").write_text(json.dumps(manifest | {"weights": path.name}))
        with pytest.raises(InputError, match="damaged"):
            load(tmp_path)


def test_an_index_that_repeats_a_term_is_refused(model):
    index = model.description.name_index
    repeated = np.frombuffer("\x1f".join(["a"] * len(index.idf)).encode(), np.uint8)
    with pytest.raises(ValueError, match="terms must differ"):
        NameIndex.of(index._asdict() | {"terms": repeated}, len(model.scorer.bias), len(model.labels))
