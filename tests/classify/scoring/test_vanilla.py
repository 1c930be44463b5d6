"""Vanilla-TAE predicts in C++ and in NumPy what the torch network that trained it computes."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from classify.paths import STORED
from tae_fast.classify import load
from tae_fast.classify.data.vocabulary import count_ngrams
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.networks.restoring import to_arrays
from tae_fast.classify.networks.scorer import TOKENS_IN_BATCH, NetworkScorer
from tae_fast.classify.scoring import native
from tae_fast.classify.scoring.native import NativeScorer
from tae_fast.classify.scoring.plain import PlainScorer
from tae_fast.classify.settings import Settings
from tae_fast.extension import BackendUnavailable, load_extension
from targets import INSTRUCTION_SETS

WORDS = ["a", "rain", "train", "über", "東京", "𐌰𐌱𐌲𐌳", "x" * 50, *(f"word{number}" for number in range(60))]
UNSEEN = ["b", "brain", "überall", "zzzz", "𐌰𐌱𐌲𐌳𐌴", "x" * 41, "é" * 45, "word", "word100"]
BAGS = {"damp_repeats": True, "word_prior": True, "normalize": True, "letter_runs": 1}
NETWORKS = {
    "topic head": {**BAGS, "head": "topic", "topics": 6, "embedding_dim": 80},
    "more topics than labels": {**BAGS, "head": "topic", "topics": 41, "embedding_dim": 7, "attention_dim": 1},
    "one topic": {**BAGS, "head": "topic", "topics": 1, "embedding_dim": 1},
    "feature gate": {**BAGS, "gate": "feature", "topics": 17},
    "topic gate, per topic": {**BAGS, "per_topic": True, "topics": 19, "attention_dim": 20},
    "damped repeats": {**BAGS, "word_prior": False, "leading_words": 3, "gate": "feature"},
    "paper": {"topics": 3},
    "the authors'": {"topics": 3, "gate": "feature", "per_topic": True, "head": "topic"},
}


@pytest.fixture(params=[*INSTRUCTION_SETS, None], ids=lambda name: name or "numpy")
def make_scorer(request, monkeypatch):
    if not request.param:
        return PlainScorer
    if request.param not in load_extension("_scoring").instruction_sets():
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setattr(native, "instruction_set", lambda: request.param)
    monkeypatch.setattr(native, "thread_count", lambda: 3)
    return NativeScorer


def random_model(labels=37, half=True, **options):
    """A description, and a torch network whose every weight matters."""
    torch.manual_seed(0)
    settings = Settings(**{"embedding_dim": 37, "attention_dim": 5, "max_length": None} | options)
    description = load(STORED / "version-1").description._replace(
        settings=settings,
        label_counts={str(label): 1 for label in range(labels)},
        words=WORDS,
        ngrams=list(count_ngrams(dict.fromkeys(WORDS, 1))) * settings.letter_runs,
        idf=(1 + 5 * torch.rand(len(WORDS))).tolist() * settings.word_prior,
    )
    network = build(settings, len(description.vocabulary()), labels, "reference").requires_grad_(False).eval()
    for weight in network.state_dict().values():
        weight.copy_(weight.normal_(std=0.3).half() if half else weight.normal_(std=0.3))
    return description, network


def random_texts(count):
    draw = random.Random(0)
    return [[], ["zzzz"], *(draw.choices(WORDS + UNSEEN, k=draw.choice([1, 3, 20, 150])) for _ in range(count))]


def by_place(reasons):
    order = reasons.places.argsort()
    return [field[..., order] for field in reasons]


@pytest.mark.parametrize("half", [True, False], ids=["float16", "float32"])
@pytest.mark.parametrize("options", NETWORKS.values(), ids=NETWORKS)
def test_it_computes_what_the_torch_network_does(make_scorer, options, half):
    description, network = random_model(half=half, **options)
    ours = make_scorer(description, to_arrays(network.state_dict()))
    assert ours.network.embedding.dtype == (np.float16 if half else np.float32)
    theirs, texts = NetworkScorer(network, description.vocabulary(), description.settings), random_texts(50)
    expected, known = theirs.logits(texts)
    assert expected.std(0).min() > 1e-3
    for _ in "computed", "cached":
        found, our_known = ours.logits(texts)
        assert_allclose(found, expected, atol=5e-5)
        assert our_known == known
    top = ours.top(texts, 4)
    assert_allclose(top.logits, -np.sort(-expected)[:, :4], atol=5e-5)
    assert_allclose(np.take_along_axis(expected, top.columns, 1), top.logits, atol=5e-5)
    assert top.listed == known
    columns = [[0, 36, 5][: place % 4] for place in range(len(texts))]
    for one, other in zip(ours.reasons(texts, columns), theirs.reasons(texts, columns), strict=True):
        for field, wanted in zip(by_place(one), by_place(other), strict=True):
            assert_allclose(field, wanted, atol=5e-5)


def test_a_bag_of_words_equals_all_its_occurrences_where_repeats_are_not_damped(make_scorer):
    description, network = random_model(topics=3)
    text, rows = random_texts(9)[-1] * 2, description.vocabulary().tokens
    expected = network(torch.tensor([[rows.get(word, 1) for word in text]]))
    assert_allclose(make_scorer(description, to_arrays(network.state_dict())).logits([text])[0], expected, atol=1e-5)


SPOILERS = {
    "plain": lambda weight, bias, mean: None,
    "huge weights": lambda weight, bias, mean: weight.mul_(1e20),
    "tiny weights": lambda weight, bias, mean: (weight.mul_(1e-25), bias.zero_()),
    "rows of all scales": lambda weight, bias, mean: weight.mul_(torch.logspace(-20, 3, len(weight))[:, None]),
    "one large weight in a row": lambda weight, bias, mean: weight[:, 0].fill_(500),
    "one large feature": lambda weight, bias, mean: (weight[:, 0].zero_(), mean[..., 0].fill_(1e4)),
    "the largest sums": lambda weight, bias, mean: (weight.mul_(0.01).add_(1), mean.fill_(-1e3)),
    "rows that round alike": lambda weight, bias, mean: (weight.mul_(1e-3).add_(weight[0] * 1e3), bias.zero_()),
    "ties": lambda weight, bias, mean: (weight.copy_(weight[:1].clone()), bias.zero_()),
    "zeros": lambda weight, bias, mean: (weight.zero_(), bias.zero_()),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_the_search_finds_the_exact_top(make_scorer, spoiler):
    for labels, width, topics, k in (
        (1003, 256, 1, 5),
        (1003, 37, 7, 64),
        (300, 1, 32, 1),
        (5, 3, 8, 5),
        (99, 700, 2, 5),
    ):
        description, network = random_model(labels, False, **BAGS, head="topic", topics=topics, embedding_dim=width)
        SPOILERS[spoiler](network.head.weight, network.head.bias, network.normalize.mean)
        scorer, texts = make_scorer(description, to_arrays(network.state_dict())), random_texts(5)
        features = scorer._features(texts)[0].astype(float)[:, np.arange(labels) % topics]
        terms, bias = features * scorer.network.head, scorer.network.bias
        exact, rounding = terms.sum(2) + bias, 1e-6 * (np.abs(terms).sum(2) + np.abs(bias)).max()
        top = scorer.top(texts, k)
        assert all(len(set(row)) == k for row in top.columns.tolist())
        for logits in top.logits, np.take_along_axis(exact, top.columns, 1):
            assert_allclose(logits, -np.sort(-exact)[:, :k], rtol=0, atol=rounding)


def test_a_text_has_the_same_bits_alone_in_a_batch_and_beside_other_threads():
    description, network = random_model(500, **NETWORKS["topic head"])
    weights, texts = to_arrays(network.state_dict()), random_texts(200)
    prepared, shared = NativeScorer(description, weights), NativeScorer(description, weights)
    prepared.prepare()
    alone = np.concatenate([prepared.top([text], 5).logits for text in texts])
    with ThreadPoolExecutor(4) as pool:
        for top in pool.map(shared.top, [texts] * 4, [5] * 4):
            assert_array_equal(top.logits, alone)


def test_the_weights_cannot_change_under_what_is_derived_from_them():
    with torch.inference_mode():
        model = load(STORED / "version-3")
    for array in model.scorer.weights().values():
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    with pytest.raises(AttributeError):
        model.threshold = 0.5


def test_a_backend_that_is_named_runs_or_raises_and_auto_warns(monkeypatch):
    folder = STORED / "version-3"
    compiled = load(folder, backend="native")
    assert (type(compiled.scorer), type(load(folder, backend="reference").scorer)) == (NativeScorer, PlainScorer)

    def missing(name):
        raise BackendUnavailable("it is not built")

    monkeypatch.setattr(native, "load_extension", missing)
    with pytest.raises(BackendUnavailable, match=r"^it is not built"):
        load(folder, backend="native")
    for make in lambda: load(folder), lambda: pickle.loads(pickle.dumps(compiled)):
        with pytest.warns(RuntimeWarning, match="NumPy alone.*not built"):
            assert make().predict(["rain"])[0].labels == compiled.predict(["rain"])[0].labels


def test_torch_takes_a_huge_text_in_a_batch_of_its_own():
    description, network = random_model(model="xmlcnn")
    scorer = NetworkScorer(network, description.vocabulary(), description.settings)
    documents, _ = scorer.read([["a"], ["a"] * (TOKENS_IN_BATCH + 1), ["a", "a"]])
    assert [places.tolist() for places, _ in scorer.batches(documents)] == [[0, 2], [1]]
