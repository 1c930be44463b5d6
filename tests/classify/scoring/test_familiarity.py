"""What is attached to a familiar text takes none of its labels away, and a foreign text gets no confident label."""

import random
import string

import numpy as np
import pytest

from classify.paths import TINY
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import read_corpus

CORPUS = read_corpus(TINY)
SHORT = "Heavy rain and strong wind"
LONG = " ".join(text for text, labels in zip(CORPUS.texts, CORPUS.labels, strict=True) if labels == ["weather"])
DRAW = random.Random(0)


def made_of(characters, count=1000):
    return ["".join(DRAW.choices(characters, k=9)) for _ in range(count)]


@pytest.fixture(scope="module")
def model():
    return fit(CORPUS.texts, CORPUS.labels, embedding_dim=32, epochs=10, progress=False)


@pytest.mark.parametrize(
    "text, appendix",
    [
        (SHORT, made_of(string.digits)),
        (SHORT, made_of("٠١٢٣٤٥٦٧٨٩")),
        (SHORT, [f"{word[:4]}.{word[4:]}%" for word in made_of(string.digits)]),
        (SHORT, [f"7{word}" for word in made_of(string.hexdigits)]),
        (SHORT, made_of("😀🎉🚀", 100)),
        (LONG, made_of("acgt")),
        (LONG, made_of("бвгдежз", 5000)),
    ],
    ids=["numbers", "Arabic digits", "percents", "checksums", "emoji", "a genome", "a translation"],
)
def test_an_appendix_changes_no_score(model, text, appendix):
    alone, longer = model.predict([text, " ".join([text, *appendix])], threshold=0.5)
    assert alone.labels == longer.labels == ["weather"]
    assert longer.scores == pytest.approx(alone.scores)


@pytest.mark.parametrize("letters", ["бвгдежз", "qxzjv", "किखी"])
@pytest.mark.parametrize("length", [10, 5000])
def test_a_foreign_text_gets_no_confident_label_from_scattered_known_words(model, letters, length):
    words = made_of(letters, length) + made_of(string.digits, length) + ["rain"] * (length // 10)
    DRAW.shuffle(words)
    text = " ".join(words)
    assert model.predict(["rain"], threshold=0.5)[0].labels == ["weather"]
    assert model.predict([text])[0].scores[0] == pytest.approx(model.predict_proba([text]).max())
    assert model.predict_proba([text]).max() < 0.05


def test_n_grams_carry_a_short_text_but_not_a_page_in_a_kindred_language(model):
    kindred = [f"{word}ez" for word in LONG.lower().split() if len(word) > 5 and word.isalpha()] * 3
    spellings = model.vocabulary.spell(kindred)
    assert len(kindred) > 40 and spellings.known.all() and not spellings.listed.any()
    assert model.predict(["forecastez thunderez"], threshold=0.5)[0].labels == ["weather"]
    assert model.predict_proba([" ".join(kindred)]).max() < 0.1


def test_a_text_with_no_known_word_gets_the_labels_frequencies(model):
    frequencies = np.array(list(model.label_counts.values())) / len(CORPUS.texts)
    np.testing.assert_allclose(model.predict_proba(["", "zqzq 123"]), [frequencies] * 2, rtol=1e-6)
    assert model.predict([""], 3)[0].scores == pytest.approx(sorted(frequencies, reverse=True)[:3])
