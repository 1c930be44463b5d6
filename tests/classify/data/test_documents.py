import math
from collections import Counter

import numpy as np
import pytest

from tae_fast.classify.data import lists as module
from tae_fast.classify.data.documents import Cuts, Documents, Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.settings import Settings


def unpacked(lists):
    return [part.tolist() for part in np.split(lists.values, lists.offsets[1:-1])]


def read(texts, vocabulary, **settings):
    return Documents.of(Texts.read(texts, vocabulary), vocabulary, Settings(**settings))


def test_lists_are_numbered_chosen_and_filtered():
    lists, names = Lists.number([["b", "c", "b"], [], ["a", "d"]], ["a", "b"])
    assert (unpacked(lists), names) == ([[1, 2, 1], [], [0, 3]], ["a", "b", "c", "d"])
    assert unpacked(lists[np.array([2, 1, 0])]) == [[0, 3], [], [1, 2, 1]]
    assert unpacked(lists.where(lists.values != 1)) == [[2], [], [0, 3]]


@pytest.mark.parametrize("at_once", [4, module.SORTED_AT_ONCE])
def test_a_bag_has_each_value_with_its_count_and_first_place(at_once, monkeypatch):
    monkeypatch.setattr(module, "SORTED_AT_ONCE", at_once)
    draw = np.random.default_rng(0)
    lengths = [0, *draw.integers(0, 12, at_once), 0, 0, 0, 0, 0, 9, 0]
    rows = [draw.choice([0, 1, 2, 77, 2**31 - 1], length).tolist() for length in lengths]
    bags, counts, firsts = Lists(np.concatenate(rows).astype(np.int32), np.cumsum([0, *lengths])).distinct()
    assert unpacked(bags) == [sorted(set(row)) for row in rows]
    assert counts.tolist() == [count for row in rows for _, count in sorted(Counter(row).items())]
    assert firsts.tolist() == [row.index(value) for row in rows for value in sorted(set(row))]


@pytest.mark.parametrize("leading, copies", [(0, [1, 1, 4, 2, 1]), (1, [2, 1, 4, 2, 2])])
def test_repeats_are_damped_and_leading_words_count_again(leading, copies):
    bags = read(["a b" + " c" * 20, "", "c a a"], Vocabulary(list("abc")), damp_repeats=True, leading_words=leading)
    assert unpacked(bags.tokens) == [[0, 1, 2], [], [0, 2]]
    assert np.exp(bags.token_features[0]) == pytest.approx(copies)


def test_a_word_s_features_are_its_count_idf_and_place():
    vocabulary = Vocabulary(["rain", "fog"], ["rain", "ain "], idf=[1.5, 4.0])
    bags = read(["zzz", "rain " + "zzz " * 63 + "fog rain brain rain"], vocabulary, damp_repeats=True, word_prior=True)
    batch = Batch.of(bags, np.array([1, 0]))
    assert batch.offsets.tolist() == [0, 3, 3], "a word of which nothing is known is left out"
    rain, fog = [math.log(1 + math.log(3)), math.log(1.5), 0, 1], [0, math.log(4), math.log(1 + 64 / 32), 0]
    brain = [0, math.log(4), math.log(1 + 66 / 32), 0]  # it has only n-grams, and counts as the rarest
    assert batch.token_features.T.numpy() == pytest.approx(np.array([rain, fog, brain]))


def test_a_batch_holds_each_of_its_words_once():
    batch = Batch.of(read(["x", "b a b", "a"], Vocabulary(["a", "b", "x"])), np.array([2, 1]))
    assert (len(batch.rows), batch.offsets.tolist(), batch.longest) == (2, [0, 1, 4], 3)
    assert batch.rows[batch.word_of_token].tolist() == [2, 3, 2, 3]


def test_cuts_are_counted():
    vocabulary = Vocabulary([], limit=3)
    texts = Texts.read(["a b c", "a b c d", "", "a " * 8], vocabulary)
    assert (texts.tokens.lengths.tolist(), texts.cuts) == ([3, 3, 0, 3], Cuts(texts=4, cut=2, words=12, unread=6))
    assert "first 3 words of a text: 2 of 4 texts are longer, and lose 50% of their 12" in texts.cuts.report(vocabulary)
