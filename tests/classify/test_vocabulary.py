import numpy as np
import pytest

from tae_fast.classify.data.documents import Lists, pack
from tae_fast.classify.data.vocabulary import FIRST_WORD, UNKNOWN, Vocabulary, count_runs


def unpacked(lists):
    return [part.tolist() for part in np.split(lists.values, lists.offsets[1:-1])]


def spelled(vocabulary, words):
    names = [None] * FIRST_WORD + [word.upper() for word in vocabulary.words] + vocabulary.runs
    starts, rows, weights, _ = vocabulary.spell(words)
    parts = np.split(np.arange(len(rows)), starts[1:-1])
    return [{names[rows[place]]: weights[place] for place in part} for part in parts]


def test_runs_are_counted_within_words_and_mark_their_ends():
    assert count_runs({"rain": 2, "a": 5, "train": 1, "ü𝔞": 4}) == {
        " rai": 2, "rain": 3, "ain ": 3, " tra": 1, "trai": 1, " ü𝔞 ": 4
    }  # fmt: skip
    assert sum(count_runs({"x" * 100_000: 1}).values()) < 50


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


def test_lists_are_numbered_chosen_and_filtered():
    lists, names = Lists.number([["b", "c", "b"], [], ["a", "d"]], ["a", "b"])
    assert (unpacked(lists), names) == ([[1, 2, 1], [], [0, 3]], ["a", "b", "c", "d"])
    assert unpacked(lists[np.array([2, 1, 0])]) == [[0, 3], [], [1, 2, 1]]
    assert unpacked(lists.where(lists.values != 1)) == [[2], [], [0, 3]]


def test_repeats_are_damped_and_leading_words_count_again():
    lists, _ = Lists.number([["a", "b"] + ["c"] * 20, [], ["c", "a", "a"]])
    assert unpacked(lists.damped(0)) == [[0, 1, 2, 2, 2, 2], [], [0, 0, 2]]
    assert unpacked(lists.damped(1)) == [[0, 0, 1, 2, 2, 2, 2], [], [0, 0, 2, 2]]


def test_a_batch_holds_each_of_its_words_once():
    lists, words = Lists.number([["x"], ["b", "a", "b"], ["a"]])
    batch = pack(lists[np.array([2, 1])], Vocabulary(["a", "b", "x"]).spell(words))
    assert (len(batch.rows), batch.offsets.tolist(), batch.longest) == (2, [0, 1, 4], 3)
    assert batch.rows[batch.word_of_token].tolist() == [2, 3, 2, 3]
