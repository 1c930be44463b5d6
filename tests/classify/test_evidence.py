"""The words behind a label stand where they are said to, and are the model's real reason."""

import json
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from classify.paths import STORED, TINY
from tae_fast.classify import evidence, fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.pieces import Pieces
from tae_fast.classify.data.words import RULES, locate_first, locate_words, normalize, split_words
from tae_fast.classify.errors import InputError

CORPUS = read_corpus(TINY)
UNSEEN = (TINY / "test_raw_texts.txt").read_text("utf-8").splitlines()
WIDE_RAIN = "".join(chr(ord(letter) + 0xFEE0) for letter in "Rain")
AWKWARD = f" \r\n\t👨\u200d🔧 \ufb01n\ud83d Cafe\u0301,{WIDE_RAIN}!\r\nC++ 東京で goal\u0301 the FLIGHT, the match\n"
SMALL = {"topics": 3, "attention_dim": 4, "epochs": 1, "batch_size": 32, "progress": False}
MODELS = {
    "feature gate": {},
    "topic gate": {"gate": "topic", "per_topic": True},
    "topic head": {"head": "topic"},
    "paper": {"recipe": "paper"},
    "one label": {"single_label": True},
    "xmlcnn": {"model": "tae-xmlcnn"},
    "xmlcnn, topic head": {"model": "tae-xmlcnn", "head": "topic"},
    "bilstm": {"model": "tae-bilstm", "gate": "topic"},
    "bertxml": {"model": "tae-bertxml", "head": "topic"},
    "encoder": None,
    "version-1": None,
    "version-2": None,
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    if request.param.startswith("version"):
        return load(STORED / request.param, "cpu")
    if request.param == "encoder":
        from classify.test_encoders import save_encoder

        options = {"encoder": save_encoder(tmp_path_factory.mktemp("encoder"))}
    else:
        options = {"embedding_dim": 8, **MODELS[request.param]}
    labels = [each[:1] for each in CORPUS.labels] if "single_label" in options else CORPUS.labels
    return fit(CORPUS.texts, labels, device="cpu", **SMALL, **options)


@pytest.fixture(scope="module", params=["summed", "topic"])
def learned(request):
    options = {**SMALL, "epochs": 10, "batch_size": 8, "topics": 4}
    return fit(CORPUS.texts, CORPUS.labels, device="cpu", embedding_dim=32, head=request.param, **options)


def bases(text):
    return "".join(each for each in unicodedata.normalize("NFD", text) if unicodedata.category(each)[0] != "M")


@pytest.mark.parametrize("rules", ["standard", "pairs", "spaces", "version-1"])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(st.sampled_from("aCß.+#_ \r\x1c\u00a0\u0301\u0345\u00ad\u200d\ud83d™½¨雪ｶﾞㄱㅏİำ😀🇩") | st.characters()))
@example(AWKWARD)
def test_each_word_is_found_where_it_is_written(rules, text):
    def read(part):
        return bases(normalize(part, rules)).replace("ς", "\N{GREEK SMALL LETTER SIGMA}")

    for word, (start, end) in zip(split_words(text, rules), locate_words(text, rules), strict=True):
        assert 0 <= start < end <= len(text)
        assert read(word) in read(text[start:end])
        assert len(read(text[start + 1 : end - 1])) < max(1, len(read(word)))  # and no letter more


@pytest.mark.parametrize("rules", RULES)
@given(st.lists(st.sampled_from([*"aAb+#&, \n\x1c\u00a0\u0301é雪😀™", "ab", " a ", "&amp;", "&eacute;"])).map("".join))
@example(AWKWARD)
@example("rainbow, Rain rain")
def test_searching_for_a_word_finds_its_first_place(rules, text):
    words, spans = split_words(text, rules), list(locate_words(text, rules))
    places = [words.index(word) for word in words]
    assert locate_first(text, words, places, rules) == [spans[place] for place in places]


@pytest.mark.parametrize(
    "rules, text, written",
    [
        ("standard", "\r\n Cafe\u0301,\ufb01n\ud83dC++ but\u00adter", ["Cafe\u0301", "\ufb01n", "C++", "but\u00adter"]),
        ("standard", f"Straße😀{WIDE_RAIN}…🇩🇪 Acme™", ["Straße", "😀", WIDE_RAIN, "🇩🇪", "Acme"]),
        ("pairs", "ㄱㅏ東京。ｶﾞ", ["ㄱㅏ", "東", "東京", "京", "ｶﾞ"]),
        ("spaces", " U.S.\u3000北京", ["U.S.", "北京"]),
    ],
)
def test_a_word_is_given_as_written(rules, text, written):
    assert [text[start:end] for start, end in locate_words(text, rules)] == written


def test_the_evidence_is_the_texts_own_characters(model):
    texts = [AWKWARD + " ".join(model.vocabulary.words[:20]), "", "?!", "zqzq", *UNSEEN[:3]]
    answers = model.predict(texts, 5, evidence=True)
    assert [each[:2] for each in answers] == model.predict(texts, 5)
    for text, (labels, _, found) in zip(texts, answers, strict=True):
        assert len(found) == len(labels)
        for words in found:
            assert all(word["text"] == text[word["start"] : word["end"]] == word["text"].strip() for word in words)
            weights = [word["weight"] for word in words]
            assert weights == sorted(weights, reverse=True)
            assert min(weights, default=1) > 0
    assert [any(each.evidence) for each in answers[:4]] == [True, False, False, False]
    assert model.predict(texts, threshold=1.0, evidence=True) == [([], [], [])] * len(texts)


def test_the_contributions_add_up_to_the_logit_less_the_bias(model):
    texts = [f"{text} {text[:20]} {' '.join(model.vocabulary.words[:3])}" for text in [AWKWARD, *UNSEEN[:4]]]
    for text in texts:
        reading, (logits, _) = model.reading(text, model.labels), model.scorer.logits([model.vocabulary.split(text)[0]])
        wanted = logits[0] - model.scorer.weights()["output.bias"]
        assert np.abs(wanted).max() > 1e-3
        np.testing.assert_allclose(reading.contributions.sum(1), wanted, atol=2e-5)
        np.testing.assert_allclose(reading.attention.sum(1), 1, atol=1e-5)


def test_removing_the_evidence_lowers_the_score_more_than_removing_other_words(learned):
    def without(text, word):
        return " ".join(each for each in split_words(text) if each != word)

    falls = []
    for text, ([label], [score], [words]) in zip(UNSEEN, learned.predict(UNSEEN, 1, evidence=True), strict=True):
        named = [word["text"].lower() for word in words]
        removed = [named[0], *set(split_words(text)).difference(named)]
        fall = score - learned.predict_proba([without(text, word) for word in removed])[:, learned.columns[label]]
        falls.append((fall[0], fall[1:].max()))
    strongest, others = np.transpose(falls)
    assert (strongest > others).mean() >= 0.9
    assert strongest.mean() > 3 * others.mean()


def test_a_text_has_the_same_evidence_in_any_batch(learned, monkeypatch):
    monkeypatch.setattr(learned.scorer, "texts_at_once", 5)
    texts = ["", *UNSEEN[:6], "zqzq", AWKWARD]
    for text, together in zip(texts, learned.predict(texts, evidence=True), strict=True):
        [alone] = learned.predict([text], evidence=True)
        for one, other in zip(together.evidence, alone.evidence, strict=True):
            assert one == [{**word, "weight": pytest.approx(word["weight"], rel=2e-3)} for word in other]


def test_a_word_is_found_far_into_a_text(learned):
    text = "the, é " * 50_000 + "RAIN"
    words = evidence.strongest(text, learned.reading(text, ["weather"]))[0]
    assert ("RAIN", 350_000) in [(word["text"], word["start"]) for word in words]


def test_pieces_stand_for_their_words_and_leading_space_is_not_read():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["rain fell"], vocab_size=260, min_frequency=1, show_progress=False)
    pieces, text = Pieces(tokenizers.Tokenizer.from_str(tokenizer.to_str()), 50), " \r\n rainy day 東京 \n"
    assert pieces.split(text) == pieces.split(text.strip())
    assert len(pieces.locate(text)) == len(pieces.split(text)[0]) > 4
    written = [text[start:end] for start, end in dict.fromkeys(pieces.locate(text)) if start < end]
    assert written == ["rainy", "day", "東", "京"]


def test_the_command_counts_characters_in_the_record_as_it_was_given(learned, cli, tmp_path):
    text = AWKWARD.replace("\ud83d", "")
    learned.save(tmp_path / "model")
    (tmp_path / "new.jsonl").write_text(json.dumps({"text": text}) + "\n")
    found = json.loads(cli("predict", tmp_path / "model", tmp_path / "new.jsonl", "--evidence").out)["evidence"]
    assert any(found)
    assert all(word["text"] == text[word["start"] : word["end"]] for words in found for word in words)


def test_a_baseline_says_that_it_has_none():
    model = fit(CORPUS.texts, CORPUS.labels, model="xmlcnn", embedding_dim=4, epochs=1, batch_size=32, progress=False)
    for ask in lambda: model.predict(["rain"], evidence=True), lambda: model.explain("rain"):
        with pytest.raises(InputError, match=r"no topics.*vanilla"):
            ask()
