import numpy as np
import pytest

from tae_fast.classify.data.vocabulary import FIRST_WORD, UNKNOWN, Vocabulary, count_ngrams


def spelled(vocabulary, words):
    names = [None] * FIRST_WORD + [word.upper() for word in vocabulary.words] + vocabulary.ngrams
    starts, rows, weights, *_ = vocabulary.spell(words)
    parts = np.split(np.arange(len(rows)), starts[1:-1])
    return [{names[rows[place]]: weights[place] for place in part} for part in parts]


def test_runs_are_counted_within_words_and_mark_their_ends():
    assert count_ngrams({"rain": 2, "a": 5, "train": 1, "ü𝔞": 4}) == {
        " rai": 2, "rain": 3, "ain ": 3, " tra": 1, "trai": 1, " ü𝔞 ": 4
    }  # fmt: skip
    assert not count_ngrams({"19710304": 9})
    assert sum(count_ngrams({"x" * 100_000: 1}).values()) < 50


def test_a_word_is_its_row_and_its_runs_and_a_stranger_is_nothing():
    vocabulary, words = Vocabulary(["rain", "a"], ["rain", " rai", "ain "]), ["a", "b", "rain", "zzain", "brain"]
    third = pytest.approx(3**-0.5)
    assert spelled(vocabulary, words) == [
        {"A": 1}, {}, {"RAIN": 1, " rai": third, "rain": third, "ain ": third}, {}, {"rain": 0.5, "ain ": 0.5}
    ]  # fmt: skip
    assert vocabulary.spell(words).known.tolist() == [True, False, True, False, True]


def test_without_runs_unknown_words_share_a_row():
    spellings = Vocabulary(["rain"]).spell(["brain", "rain"])
    assert (spellings.rows.tolist(), spellings.known.tolist()) == ([UNKNOWN, FIRST_WORD], [False, True])
