from functools import cache
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from classify.paths import REAL_DATA, TINY, contents
from tae_fast.backends import cpu, cpu_products
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import MODELS, RECIPES, Settings
from tae_fast.classify.storage.format import Run
from tae_fast.classify.training import recipes
from tae_fast.classify.training.loop import Trainer
from tae_fast.classify.training.starting import start

ROWS = {
    "rain and fog all day": "weather",
    "a late goal won the final": "sport",
    "shares fell at the bank": "money",
    "bake the bread with butter": "food",
    "the train left the station": "travel",
}
FIVE = Corpus([f"{text} {number}" for number in range(8) for text in ROWS], [[label] for label in ROWS.values()] * 8)


def trained(corpus, **options):
    trainer = start(options, corpus)
    while not trainer.finished:
        trainer.epoch()
    trainer.finish()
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
def test_the_first_losses_follow_the_reference_s(target, data, options, monkeypatch):
    monkeypatch.setattr(recipes.Fast, "allows_tf32", False)  # The next test covers the rounded products.
    count = 50
    if target.simulated:
        count, options = 3, {**options, "batch_size": 3, "max_length": 64}
    run = tuple(options.items()), data
    expected = losses(*run, "reference", target.device, count)
    assert_close(losses.__wrapped__(*run, target.backend, target.device, count), expected, rtol=1e-4, atol=0)
    assert target.simulated or expected[-10:].mean() < expected[:10].mean()


def test_only_the_fast_recipe_multiplies_in_integers_and_its_losses_stay(monkeypatch):
    if not cpu_products.processor(cpu.instruction_set()).integers_are_faster:
        pytest.skip("this processor multiplies integers no faster than floats")
    rows, project = [], cpu_products.TileProducts.project
    monkeypatch.setattr(cpu_products.TileProducts, "project", lambda *arguments: rows.append(project(*arguments)))

    def run(recipe):
        rows.clear()
        options = {"recipe": recipe, "batch_size": 40}
        return losses.__wrapped__(tuple(options.items()), "tiny", "native", "cpu", 20), sum(rows)

    rounded, integer_rows = run("fast")
    assert integer_rows > 0 == run("paper")[1] and torch.get_float32_matmul_precision() == "highest"
    monkeypatch.setattr(recipes.Fast, "allows_tf32", False)
    assert_close(rounded, run("fast")[0], rtol=2**-10, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_under_both_recipes(model, recipe):
    corpus = Corpus([*FIVE.texts, ""], [*FIVE.labels, []])
    trainer = trained(corpus, model=model, recipe=recipe, embedding_dim=32, batch_size=8, learning_rate=3e-3, epochs=8)
    history = [epoch["loss"] for epoch in trainer.run.history]
    assert history[-1] < 0.95 * history[0]
    if recipe == "fast":
        assert trainer.classifier().evaluate_corpus(FIVE)["P@1"] == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_unknown_text_gets_the_labels_frequencies_and_mostly_unknown_text_no_sure_label(recipe):
    classifier = trained(FIVE, recipe=recipe, epochs=30, batch_size=8, single_label=False).classifier()
    texts = ["zzz qqq", "rain and fog all day", "", "Завтра будет солнечно", "zzz qqq www the"]
    chances = torch.from_numpy(classifier.predict_proba(texts))
    assert_close(
        chances[[0, 2, 3]],
        torch.tensor([list(classifier.label_counts.values())] * 3) / classifier.description.documents,
    )
    assert chances[1].max() > 0.9
    assert chances[4].max() <= 0.25
    for predictor in classifier, classifier.frozen():
        scores = [prediction.scores for prediction in predictor.predict(texts, 9)]
        assert_close(torch.tensor(scores), chances.sort(descending=True).values)


def test_a_word_that_training_never_saw_means_what_its_letters_do():
    predictions = trained(FIVE).classifier().predict(["buttery", "stations", "trainstation"], 1)
    assert [prediction.labels for prediction in predictions] == [["food"], ["travel"], ["travel"]]


def test_attention_covers_every_word_and_the_topics_differ():
    reading = trained(FIVE, topics=30).classifier().reading("the fog the zzz the the bank", ["money"])
    weights = torch.from_numpy(reading.attention)
    assert (len(reading.spans), list(reading.known).count(False), weights.shape) == (7, 1, (30, 4))
    assert_close(weights.sum(1), torch.ones(30))
    assert torch.pdist(weights, 1).mean() / 2 > 0.01


@pytest.mark.parametrize("recipe", RECIPES)
def test_given_vectors_stay_frozen_and_others_are_learned(recipe, tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 2 3 4\nrain 4 3 2 1\n")
    for vectors in tmp_path / "vectors.txt", None:
        trainer = start({"recipe": recipe, "topics": 2}, FIVE, None, vectors)
        weight = trainer.model.embedding.weight
        before = weight.clone()
        trainer.epoch()
        assert torch.equal(weight, before) == (vectors is not None)
        assert not vectors or weight[trainer.vocabulary.tokens["rain"]].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("last_is_best", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_that_is_resumed_for_more_epochs_equals_one_that_planned_them(
    recipe, last_is_best, monkeypatch, tmp_path, no_plot
):
    monkeypatch.setattr(recipes, "MANY_LABELS", 2)
    validate, scores = Trainer.validate, [0.5, 2 if last_is_best else -1, 3]
    monkeypatch.setattr(Trainer, "validate", lambda self: validate(self) | {"nDCG@5": scores[len(self.run.history)]})
    options = {"recipe": recipe, "embedding_dim": 8, "batch_size": 8, "word_drop": 0.2, "progress": False}
    fit(FIVE.texts, FIVE.labels, out=tmp_path / "parts", epochs=2, **options)
    for name in "parts", "whole":
        fit(FIVE.texts, FIVE.labels, out=tmp_path / name, epochs=3, resume=True, **options)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_validation_is_held_out_and_word_drop_removes_its_share():
    corpus = Corpus([f"w{index} " * 20 for index in range(1100)], [["a"]] * 1100)
    whole, dropped = (start({"recipe": "paper", "embedding_dim": 2, "word_drop": share}, corpus) for share in (0, 0.3))
    assert dropped.split.validation == whole.split.validation
    held_out = {int(text.split()[0][1:]) for text in whole.split.validation.texts}
    assert (len(held_out), len(whole.split.training)) == (200, 900)
    assert held_out.isdisjoint(whole.documents.tokens[whole.split.training].values.tolist())
    assert len(whole.documents.tokens[whole.split.training].values) == 18_000
    assert len(dropped.documents.tokens[whole.split.training].values) == pytest.approx(0.7 * 18_000, rel=0.02)
    assert sum(len(text.split()) for text in dropped.split.validation.texts) == 200 * 20
    own = start({"embedding_dim": 2}, corpus, FIVE)
    assert (own.split.validation, own.run.validation, len(own.split.training)) == (FIVE, FIVE.digest(), 1100)


def test_backbones_get_every_document_once_in_batches_of_like_lengths():
    lengths = np.random.default_rng(0).integers(1, 100, 1000)
    trainer = start(
        {"model": "xmlcnn", "embedding_dim": 2}, Corpus([f"a{at} " * n for at, n in enumerate(lengths)], [["a"]] * 1000)
    )
    batches, lengths = trainer.shuffle(trainer.split.training, torch.Generator()), trainer.documents.tokens.lengths
    assert sorted(np.concatenate(batches)) == sorted(trainer.split.training) and len(trainer.split.training) >= 800
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.15 * lengths[trainer.split.training].sum()


@pytest.mark.parametrize("options, stops", [({}, True), ({"epochs": 20}, False), ({"epochs": 20, "patience": 2}, True)])
def test_training_stops_early_unless_the_epochs_are_given(options, stops):
    trainer = start({"embedding_dim": 2, **options}, FIVE)
    trainer.run.history = [{"nDCG@5": score} for score in (0.1, 0.5, 0.4)]
    assert not trainer.finished
    trainer.run.history += [{"nDCG@5": 0.4}] * 15
    assert trainer.finished == stops


def test_the_best_epoch_is_the_last_with_the_highest_ndcg():
    assert Run("", None, 0, [{"nDCG@5": score} for score in (0.1, 0.5, 0.5, 0.4)]).best_epoch == 3


def test_a_run_of_version_3_keeps_its_margin_for_ties():
    assert Run("", None, 0, [{"nDCG@5": score} for score in (0.9, 0.8, 0.7)], margin=0.125).best_epoch == 2


@pytest.mark.parametrize("labels_each, topics", [(1, 4), (5, 10), (12, 32)])
def test_the_fast_recipe_takes_the_topic_head_with_a_topic_for_each_pair_of_labels(labels_each, topics):
    corpus = Corpus(FIVE.texts, [[f"l{first + n:02}" for n in range(labels_each)] for first in range(40)])
    settings = start({"embedding_dim": 2}, corpus).settings
    assert (settings.head, settings.topics) == ("topic", topics)
    assert start({"embedding_dim": 2, "head": "summed"}, corpus).model.head.groups == 1


def test_the_paper_s_recipe_is_its_section_5_4():
    settings = start({"recipe": "paper"}, FIVE).settings
    chosen = {name: value for name, value in vars(settings).items() if value != getattr(Settings, name)}
    assert chosen == dict.fromkeys(["single_label", "prior_for_unknown", "calibrate", "copies_together"], True)


def test_the_fast_recipe_follows_the_counts_and_yields_to_options():
    often = "often " * (recipes.SMALL_CORPUS // 20)
    small, large = (Corpus([often + "twice twice once", *[often] * n], [["a"], *[["b"]] * n]) for n in (9, 400))
    few, many = (start({"embedding_dim": 2}, corpus).classifier() for corpus in (small, large))
    assert few.settings.batch_size <= many.settings.batch_size and few.vocabulary.words == ["often", "once", "twice"]
    vocabulary = many.vocabulary
    assert (vocabulary.words, " onc" in vocabulary.ngrams, "twic" in vocabulary.ngrams) == (
        ["often", "twice"],
        False,
        True,
    )
    given = start({"vocabulary_size": 1, "letter_runs": 0, "gate": "topic"}, small).classifier()
    assert (given.vocabulary.words, given.vocabulary.ngrams, given.settings.gate) == (["often"], [], "topic")
    assert given.settings.head == "summed", "no other has a gate"


def test_errors_name_settings_and_no_flags(tmp_path):
    with pytest.raises(InputError, match=r"^topics is for the TAE models"):
        start({"model": "xmlcnn", "topics": 3}, FIVE)
    with pytest.raises(InputError, match=r"^letter_runs is for learned vectors"):
        start({"letter_runs": 5}, FIVE, None, tmp_path)
    with pytest.raises(InputError, match=r"diverged .* a lower learning_rate$"):
        trained(FIVE, learning_rate=1e37)


@pytest.mark.parametrize("options, decays", [({}, True), ({"recipe": "paper"}, False), ({"model": "xmlcnn"}, False)])
def test_only_the_fast_vanilla_tae_forgets_a_word_that_it_never_trains_on(options, decays):
    corpus = Corpus([f"w{index}" for index in range(50)], [["a"], ["b"]] * 25)
    trainer = start({"embedding_dim": 8, **options}, corpus)
    vector = trainer.network.embedding.weight.detach()[trainer.vocabulary.tokens[trainer.split.validation.texts[0]]]
    before = vector.clone()
    trainer.epoch()
    assert vector.norm() < 0.1 * before.norm() if decays else torch.equal(vector, before)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_documents_that_a_model_counts_are_those_that_it_learned(recipe):
    texts, labels = [f"alpha{i} beta{i} gamma{i} " * 2 for i in range(60)], [f"tag{i}" for i in range(60)]
    model = fit(texts, labels, recipe=recipe, progress=False, **{"fast": {}, "paper": {"epochs": 1}}[recipe])
    learned = {"fast": 60, "paper": 48}[recipe]
    assert model.description.documents == len(model.labels) == learned and set(model.label_counts.values()) == {1}
    if recipe == "fast":
        assert sum(found.labels == [label] for found, label in zip(model.predict(texts), labels, strict=True)) >= 58


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("rate", [1, 1e6])
def test_a_run_that_diverges_to_a_finite_loss_is_refused(recipe, rate):
    with pytest.raises(InputError, match=r"diverged .* a lower learning_rate$"):
        trained(read_corpus(TINY), recipe=recipe, learning_rate=rate, epochs=5, batch_size=8)


def test_a_single_step_that_overflows_the_tables_is_refused():
    with pytest.raises(InputError, match="diverged in epoch 1"):
        fit(
            FIVE.texts,
            FIVE.labels,
            validation=(list(ROWS), list(ROWS.values())),
            learning_rate=1e6,
            epochs=1,
            batch_size=40,
        )


@pytest.mark.parametrize(
    "texts, labels",
    [
        (["rain", "goal"], [["a"], ["b"]]),
        (["rain", "rain", "rain"], [["a"], ["b"], ["c"]]),
        (["a b", "b c"] * 3, [["x", "y"]] * 6),
        ([f"a b w{i}" for i in range(50)], [["x"]] * 49 + [["x", "y"]]),
        ([f"a b w{i}" for i in range(50)], [[]] * 48 + [["x"]] * 2),
        (["rain", "goal", "", "bank", "..."] * 2, [["a"], ["b"], ["c"], [], ["a"]] * 2),
    ],
    ids=["two documents", "one text", "all labels on all", "nearly so", "nearly none", "empty texts"],
)
def test_a_healthy_tiny_run_is_never_refused(texts, labels):
    for options in {}, {"batch_size": 1, "seed": 1, "epochs": 3}, {"recipe": "paper", "epochs": 3}:
        assert np.isfinite(fit(texts, labels, progress=False, **options).predict_proba(texts)).all()


@pytest.mark.parametrize("model", [model for model in MODELS if Settings(model=model).has_topics])
def test_the_topic_head_learns(model):
    options = {"model": model, "head": "topic", "topics": 2, "embedding_dim": 32, "batch_size": 8, "epochs": 6}
    classifier = trained(FIVE, **options).classifier()
    assert classifier.scorer.network.head.groups == 2 and classifier.evaluate_corpus(FIVE)["P@1"] == 1
