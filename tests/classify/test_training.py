from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from classify.paths import REAL_DATA, TINY
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import MODELS, RECIPES, Settings
from tae_fast.classify.training import recipes
from tae_fast.classify.training.loop import Run, resume, start
from tae_fast.classify.training.optimizers import RowAdagrad

ROWS = {
    "rain and fog all day": "weather",
    "a late goal won the final": "sport",
    "shares fell at the bank": "money",
    "bake the bread with butter": "food",
    "the train left the station": "travel",
}
FIVE = Corpus(list(ROWS) * 8, [[label] for label in ROWS.values()] * 8)


def trained(corpus, **options):
    trainer = start(options, corpus)
    while not trainer.finished:
        trainer.epoch()
    return trainer


@cache
def losses(options, data, backend, device, count):
    if data == "tiny":
        corpus, vectors = read_corpus(TINY, "train"), None
    elif REAL_DATA.is_dir():
        whole, vectors = read_corpus(REAL_DATA / data, "train"), REAL_DATA / "vectors-300d.txt.gz"
        corpus = Corpus(whole.texts[:2200], whole.labels[:2200])
    else:
        pytest.skip("needs Reuters-21578 and word vectors in ../shared/data")
    trainer = start(dict(options), corpus, None, vectors, backend, device)
    return torch.stack(list(islice(chain.from_iterable(iter(trainer.steps, None)), count)))


@pytest.mark.parametrize(
    "data, options",
    [
        pytest.param("tiny", {"recipe": "paper", "embedding_dim": 32, "topics": 6, "batch_size": 10}, id="tiny-paper"),
        pytest.param("tiny", {"embedding_dim": 32, "topics": 6, "batch_size": 10}, id="tiny-fast"),
        pytest.param("reuters21578", {"recipe": "paper"}, id="reuters", marks=pytest.mark.slow),
    ],
)
def test_the_first_losses_follow_the_reference_s(target, data, options):
    count = 50
    if target.name == "fallback":
        pytest.skip("this target is the reference itself")
    if target.simulated:
        count, options = 3, {**options, "batch_size": 3, "max_length": 64}
    run = tuple(options.items()), data
    expected = losses(*run, "reference", target.device, count)
    assert_close(losses.__wrapped__(*run, target.backend, target.device, count), expected, rtol=1e-4, atol=0)
    assert target.simulated or expected[-10:].mean() < expected[:10].mean()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_under_both_recipes(model, recipe):
    corpus = Corpus([*FIVE.texts, ""], [*FIVE.labels, []])
    trainer = trained(corpus, model=model, recipe=recipe, embedding_dim=32, batch_size=8, learning_rate=3e-3, epochs=8)
    history = [epoch["loss"] for epoch in trainer.run.history]
    assert history[-1] < 0.95 * history[0]
    if recipe == "fast":
        assert trainer.classifier.evaluate(FIVE)["P@1"] == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_unknown_text_gets_the_labels_frequencies_and_mostly_unknown_text_no_sure_label(recipe):
    classifier = trained(FIVE, recipe=recipe, epochs=30, batch_size=8).classifier
    texts = ["zzz qqq", "rain and fog all day", "", "Завтра будет солнечно", "zzz qqq www the"]
    chances = classifier.probabilities(texts)
    assert_close(chances[[0, 2, 3]], torch.full((3, 5), 0.2))
    assert chances[1].max() > 0.9
    assert chances[4].max() <= 0.25
    for predictor in classifier, classifier.frozen():
        scores = [prediction.scores for prediction in predictor.predict(texts, 9)]
        assert_close(torch.tensor(scores), chances.sort(descending=True).values)


def test_a_word_that_training_never_saw_means_what_its_letters_do():
    predictions = trained(FIVE).classifier.predict(["buttery", "stations", "trainstation"], 1)
    assert [prediction.labels for prediction in predictions] == [["food"], ["travel"], ["travel"]]


def test_attention_covers_every_word_and_the_topics_differ():
    words, known, [(weights, gate, share)] = trained(FIVE).classifier.attention("the fog the zzz the the bank")
    assert (len(words), known.count(False), weights.shape, gate.shape) == (7, 1, (30, 7), (256,))
    assert_close(weights.sum(1), torch.ones(30))
    assert_close(weights.sum(0), share)
    assert torch.equal(weights[:, 0], weights[:, 2])
    assert torch.pdist(weights, 1).mean() / 2 > 0.01


@pytest.mark.parametrize("recipe", RECIPES)
def test_given_vectors_stay_frozen_and_others_are_learned(recipe, tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 2 3 4\nrain 4 3 2 1\n")
    for vectors in tmp_path / "vectors.txt", None:
        trainer = start({"recipe": recipe, "topics": 2}, FIVE, None, vectors)
        weight = trainer.classifier.network.embedding.weight
        before = weight.clone()
        trainer.epoch()
        assert torch.equal(weight, before) == (vectors is not None)
        assert not vectors or weight[trainer.classifier.vocabulary.tokens["rain"]].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("last_is_best", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_that_is_resumed_for_more_epochs_equals_one_that_planned_them(recipe, last_is_best, monkeypatch):
    monkeypatch.setattr(recipes, "MANY_LABELS", 2)
    options = {"recipe": recipe, "embedding_dim": 8, "batch_size": 8, "word_drop": 0.2}
    first = trained(FIVE, **options, epochs=1)
    best = deepcopy(first.classifier)
    first.epoch()
    first.run.history[-1]["nDCG@5"] = 2 if last_is_best else -1
    best = deepcopy(first.classifier) if last_is_best else best
    resumed = resume(replace(best, settings=best.settings.extended(3)), first.run, first.state(), FIVE)
    resumed.epoch()
    expected = trained(FIVE, **options, epochs=3).classifier.network.state_dict()
    assert_close(resumed.classifier.network.state_dict(), expected, rtol=0, atol=0)


def test_validation_is_held_out_and_word_drop_touches_only_the_rest():
    corpus = Corpus([f"w{index} " * 20 for index in range(1100)], [["a"]] * 1100)
    whole, dropped = (start({"recipe": "paper", "embedding_dim": 2, "word_drop": share}, corpus) for share in (0, 0.3))
    assert dropped.validation == whole.validation
    held_out = {int(text.split()[0][1:]) for text in whole.validation.texts}
    assert (len(held_out), len(whole.documents)) == (200, 900)
    assert held_out.isdisjoint(whole.documents.values.tolist())
    assert len(whole.documents.values) == 18_000
    assert len(dropped.documents.values) == pytest.approx(0.7 * 18_000, rel=0.02)
    own = start({"embedding_dim": 2}, corpus, FIVE)
    assert (own.validation, own.run.validation, len(own.documents)) == (FIVE, FIVE.digest(), 1100)


def test_backbones_get_every_document_once_in_batches_of_like_lengths():
    lengths = np.random.default_rng(0).integers(1, 100, 1000)
    trainer = start({"model": "xmlcnn", "embedding_dim": 2}, Corpus(["a " * n for n in lengths], [["a"]] * 1000))
    batches, lengths = trainer.shuffle(), trainer.documents.lengths
    assert sorted(np.concatenate(batches)) == list(range(900))
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.15 * lengths.sum()


@pytest.mark.parametrize("options, stops", [({}, True), ({"epochs": 20}, False), ({"epochs": 20, "patience": 2}, True)])
def test_training_stops_early_unless_the_epochs_are_given(options, stops):
    trainer = start({"embedding_dim": 2, **options}, FIVE)
    trainer.run.history = [{"nDCG@5": score} for score in (0.1, 0.5, 0.4)]
    assert not trainer.finished
    trainer.run.history += [{"nDCG@5": 0.4}] * 9
    assert trainer.finished == stops


def test_the_best_epoch_is_the_last_with_the_highest_ndcg():
    assert Run("", None, 0, [{"nDCG@5": score} for score in (0.1, 0.5, 0.5, 0.4)]).best_epoch == 3


def test_the_fast_recipe_counts_a_loss_of_under_one_document_as_a_tie():
    for recipe, best in ("fast", 2), ("paper", 1):
        run = start({"recipe": recipe, "embedding_dim": 2}, FIVE).run  # 8 documents validate
        run.history = [{"nDCG@5": score} for score in (0.9, 0.8, 0.7)]
        assert run.best_epoch == best


def test_recipes_follow_the_counts_and_yield_to_options():
    words = Counter({"often": 50_000, "twice": 2, "once": 1})
    small, large = recipes.Counts(300, 20, words), recipes.Counts(100_000, 20_000, words)
    assert recipes.choose({"recipe": "paper"}, large, False)[0] == Settings(prior_for_unknown=True)
    (few, _), (many, vocabulary) = recipes.choose({}, small, False), recipes.choose({}, large, False)
    assert (few.batch_size, few.validation_size, few.gradient_floor) == (8, 100, 0)
    assert (many.batch_size, many.validation_size, many.gradient_floor) == (256, 1500, 0.02)
    assert (vocabulary.words, " onc" in vocabulary.runs, "twic" in vocabulary.runs) == (["often", "twice"], False, True)
    settings, vocabulary = recipes.choose({"vocabulary_size": 1, "letter_runs": 0, "gate": "topic"}, large, False)
    assert (vocabulary.words, vocabulary.runs, settings.gate) == (["often"], [], "topic")


def test_errors_name_settings_and_no_flags(tmp_path):
    with pytest.raises(InputError, match=r"^topics is for the TAE models"):
        start({"model": "xmlcnn", "topics": 3}, FIVE)
    with pytest.raises(InputError, match=r"^letter_runs is for learned vectors"):
        start({"letter_runs": 5}, FIVE, None, tmp_path)
    with pytest.raises(InputError, match=r"diverged .* a lower learning_rate$"):
        trained(FIVE, learning_rate=1e37)


def test_row_adagrad_treats_dense_sparse_and_repeated_rows_alike():
    grad = torch.tensor([[3.0, 4.0], [0, 0], [0, 2]])
    repeated = torch.sparse_coo_tensor(
        [[2, 0, 2]], torch.stack([grad[2] / 2, grad[0], grad[2] / 2]), check_invariants=True
    )
    size = grad.square().mean(1, keepdim=True)
    expected = -0.5 * grad * (1 / (size.sqrt() + 0.1) + 1 / ((2 * size).sqrt() + 0.1))
    for form in grad, grad.to_sparse(1), repeated:
        weight = torch.zeros(3, 2, requires_grad=True)
        optimizer = RowAdagrad([weight], 0.5, 0.1)
        for _ in range(2):
            weight.grad = form.clone()
            optimizer.step()
        assert_close(weight.detach(), expected)


def test_decay_follows_the_penalty_s_gradient_at_each_row_s_rate():
    weight = torch.ones(2, 2, dtype=torch.float64, requires_grad=True)
    optimizer = RowAdagrad([weight], 0.5, 0.1)
    weight.grad = torch.tensor([[3.0, 3.0], [0, 0]], dtype=torch.float64)
    optimizer.step()
    expected = weight.detach() * (1 - torch.tensor([[0.5 / 3.1], [0.5 / 0.1]]).double() * 0.2 / 1e7) ** 1e7
    optimizer.decay(0.2)
    assert_close(weight.detach(), expected)


@pytest.mark.parametrize("options, decays", [({}, True), ({"recipe": "paper"}, False), ({"model": "xmlcnn"}, False)])
def test_only_the_fast_vanilla_tae_forgets_a_word_that_it_never_trains_on(options, decays):
    corpus = Corpus([f"w{index}" for index in range(50)], [["a"], ["b"]] * 25)
    trainer = start({"embedding_dim": 8, **options}, corpus)
    vector = trainer.network.embedding.weight.detach()[
        trainer.classifier.vocabulary.tokens[trainer.validation.texts[0]]
    ]
    before = vector.clone()
    trainer.epoch()
    assert vector.norm() < 0.1 * before.norm() if decays else torch.equal(vector, before)
