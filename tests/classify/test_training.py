from functools import cache
from itertools import chain, islice

import pytest
import torch
from torch.testing import assert_close

from classify.paths import REAL_DATA, TINY
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.settings import MODELS, Settings
from tae_fast.classify.training.loop import Run, Trainer, start


def trainer_of(settings, corpus, vectors=None, backend="auto", device="cpu"):
    classifier, run = start(settings, corpus, vectors, backend)
    classifier.network.to(device)
    return Trainer(classifier, run, corpus)


@cache
def losses(settings, data, backend, device, count):
    if data == "tiny":
        corpus, vectors = read_corpus(TINY, "train"), None
    elif REAL_DATA.is_dir():
        whole, vectors = read_corpus(REAL_DATA / data, "train"), REAL_DATA / "vectors-300d.txt.gz"
        corpus = Corpus(whole.texts[:2200], whole.labels[:2200])
    else:
        pytest.skip("needs Reuters-21578 and word vectors in ../shared/data")
    trainer = trainer_of(settings, corpus, vectors, backend, device)
    return torch.stack(list(islice(chain.from_iterable(iter(trainer.steps, None)), count)))


@pytest.mark.parametrize(
    "data, sizes",
    [
        pytest.param("tiny", {"embedding_dim": 32, "topics": 6, "batch_size": 10}, id="tiny"),
        pytest.param("reuters21578", {"max_length": 16}, id="reuters-headlines"),
        pytest.param("reuters21578", {}, id="reuters", marks=pytest.mark.slow),
    ],
)
def test_the_first_losses_follow_the_reference_s(target, data, sizes, request):
    count = 50
    if target.name == "fallback":
        pytest.skip("this target is the reference itself")
    if target.simulated:
        if data != "tiny" and not request.node.get_closest_marker("slow"):
            pytest.skip("too slow for simulated GPU code; --slow runs it on Reuters")
        count, sizes = 3, {**sizes, "batch_size": 3, "max_length": 64}
    settings = Settings(**sizes)
    expected = losses(settings, data, "reference", target.device, count)
    assert_close(losses.__wrapped__(settings, data, target.backend, target.device, count), expected, rtol=1e-4, atol=0)
    assert target.simulated or expected[-10:].mean() < expected[:10].mean()


@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_by_the_same_loop(model):
    corpus = Corpus(["red apple", "blue sky", "", "green grass"] * 2, [["food"], ["air", "colour"], ["air"], []] * 2)
    trainer = trainer_of(Settings(model, topics=2, embedding_dim=8, max_length=4, learning_rate=3e-3), corpus)
    history = [trainer.epoch()["loss"] for _ in range(8)]
    assert history[-1] < history[0]


def test_given_vectors_stay_frozen_and_others_are_learned(tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 2 3 4\nrain 4 3 2 1\n")
    for vectors in tmp_path / "vectors.txt", None:
        trainer = trainer_of(Settings(topics=2, embedding_dim=4), read_corpus(TINY, "train"), vectors)
        weight = trainer.classifier.network.embedding.weight
        before = weight.clone()
        trainer.epoch()
        assert torch.equal(weight, before) == (vectors is not None)


def test_validation_is_held_out_and_word_drop_touches_only_the_rest():
    corpus = Corpus([f"w{index} " * 20 for index in range(1100)], [["a"]] * 1100)
    whole, dropped = (trainer_of(Settings(embedding_dim=2, word_drop=share), corpus) for share in (0, 0.3))
    assert dropped.validation == whole.validation
    held_out = {int(whole.classifier.encode(text)[0]) for text in whole.validation.texts}
    assert (len(held_out), len(whole.documents)) == (200, 900)
    assert held_out.isdisjoint(int(document[0]) for document in whole.documents)
    assert sum(map(len, whole.documents)) == 18_000
    assert sum(map(len, dropped.documents)) == pytest.approx(0.7 * 18_000, rel=0.02)


def test_the_best_epoch_is_the_last_with_the_highest_ndcg():
    assert Run("", None, 0, [{"nDCG@5": score} for score in (0.1, 0.5, 0.5, 0.4)]).best_epoch == 3
