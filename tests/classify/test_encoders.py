"""`train --encoder`, on tiny random encoders and on one small pretrained one."""

import importlib.util
import json
import shutil
import socket

import numpy as np
import pytest
import torch

from classify.paths import TINY
from integrations.conftest import mini_lm  # noqa: F401
from tae_fast.classify import encoders, fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.errors import TextsCut
from tae_fast.classify.networks import pretrained

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CORPUS = read_corpus(TINY)
TEXTS = ["Fog and rain delayed our flight to the coast", "a goal", "the [PAD] match"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 24}
BY_FAMILY = {
    "albert": {"embedding_size": 8},
    "distilbert": {"hidden_dim": 8},
    "modernbert": dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
}


def save_encoder(folder, family="bert", **settings):
    """Its tokenizer gives a real word the number 0, which is our own networks' padding."""
    markers = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    words = sorted({word for text in CORPUS.texts for word in text.lower().split() if word.isalpha()} - {"rain"})
    rows = {word: row for row, word in enumerate(["rain", *markers.values(), *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(rows, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.TokenizersBackend(tokenizer_object=tokenizer, **markers).save_pretrained(folder)
    sizes = {**SIZES, "vocab_size": len(rows), "intermediate_size": 8, "pad_token_id": 1, **BY_FAMILY.get(family, {})}
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes | settings)).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def encoder(tmp_path):
    return save_encoder(tmp_path / "encoder")


@pytest.fixture
def train(cli, no_plot):
    return lambda out, *options: cli("train", TINY, "--out", out, "--topics", 2, "--batch-size", 32, *options)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments):
        pytest.fail("the network was used")

    return lambda: monkeypatch.setattr(socket, "getaddrinfo", refuse)


def quickly(encoder, **options):
    return fit(CORPUS.texts, CORPUS.labels, encoder=encoder, epochs=1, batch_size=32, progress=False, **options)


def library_states(source, texts):
    tokens = transformers.AutoTokenizer.from_pretrained(source)(texts, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(source)(tokens.input_ids, tokens.attention_mask).last_hidden_state
    return states[tokens.attention_mask.bool()]


def one_batch(model, texts):
    """One padded batch, with the texts in their order if the longest is last."""
    [words] = model.ranker.chunks(texts)
    documents, known = model.scorer.read(words)
    assert set(model.ranker.trust(words, known)) == {1}, "the markers do not count as unknown words"
    [(_, batch)] = model.scorer.batches(documents)
    return batch


def our_states(model, texts):
    [(states, layout)] = model.scorer.network.encoder_inputs(one_batch(model, texts))
    return states[layout["mask"]]


def edit(path, change):
    content = json.loads(path.read_text("utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("family", encoders.FAMILIES)
def test_a_frozen_encoder_gives_the_librarys_states_after_saving(tmp_path, no_plot, family):
    source, texts = save_encoder(tmp_path / family, family), ["rain", TEXTS[0]]
    model = quickly(source, freeze_encoder=True)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", "cpu")
    torch.testing.assert_close(our_states(loaded, texts), library_states(source, texts))
    np.testing.assert_array_equal(loaded.predict_proba(TEXTS), model.predict_proba(TEXTS))
    with pytest.warns(TextsCut, match="tokens of a text: 1 of"):  # to the positions that there are
        assert len(loaded.predict(["rain " * 100])) == 1
    backbone = loaded.scorer.network.backbone.requires_grad_()
    our_states(loaded, texts).sum().backward()
    assert all(weight.grad is not None for weight in backbone.parameters())  # DistributedDataParallel needs that


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_the_encoder_is_tuned_at_its_own_rate(encoder, recipe):
    before = transformers.AutoModel.from_pretrained(encoder).encoder.state_dict()
    for rate in 5e-5, 1e-3:
        options = {"recipe": recipe, "validation": ([f"more {text}" for text in CORPUS.texts[:4]], CORPUS.labels[:4])}
        model = quickly(encoder, **options, **({} if rate == 5e-5 else {"encoder_learning_rate": rate}))
        after = model.scorer.network.backbone.model.encoder.state_dict()
        assert 0.2 * rate < max((after[name] - before[name]).abs().max() for name in before) < 3 * rate  # 3 steps


def test_a_text_scores_the_same_in_any_batch(encoder):
    model = quickly(encoder)
    texts = [*TEXTS, "", "zzz", "\udc80 rain"]
    alone = np.concatenate([model.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(model.predict_proba(texts), alone, atol=1e-6)
    np.testing.assert_allclose(alone[3:5], [model.ranker.frequencies] * 2)
    assert "[PAD]" not in model.vocabulary.split(TEXTS[2])[0]
    model = fit(["", "rain", " ", "goal"], ["a", "b", "a", "c"], encoder=encoder, batch_size=1, epochs=1)
    assert np.isfinite(model.predict_proba(TEXTS)).all()


@pytest.mark.parametrize(
    "options", [[], ["--freeze-encoder", "--head", "topic"], ["--recipe", "paper", "--precision", "bfloat16"]], ids=str
)
def test_every_command_works_once_the_encoder_is_gone(train, cli, tmp_path, encoder, offline, options):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert train(whole, "--encoder", encoder, "--epochs", 2, *options).status == 0
    assert train(parts, "--encoder", encoder, "--epochs", 1, *options).status == 0
    shutil.rmtree(encoder)
    offline()
    assert train(parts, "--resume", "--encoder", "other").refused("--encoder", encoder)
    assert train(parts, "--resume", "--encoder", encoder, "--epochs", 2, *options).status == 0
    assert (parts / "model.json").read_bytes() == (whole / "model.json").read_bytes()  # it has the tensors' checksums
    assert "micro-F1" in cli("evaluate", parts, TINY).out
    assert len(cli("predict", parts, TINY).out.splitlines()) == 24
    assert cli("explain", parts, "RAIN <b> zzz", "--out", tmp_path / "page.html").status == 0
    assert "RAIN" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    "options",
    [["--model", "xmlcnn"], ["--vectors", "glove.txt"], ["--embedding-dim", 8], ["--words", "spaces"]]
    + [["--max-length", length] for length in (2, 25)]
    + [["--freeze-encoder", "--encoder-learning-rate", 0.1]],
    ids=str,
)
def test_options_that_do_not_go_with_it(train, tmp_path, encoder, options):
    assert train(tmp_path / "model", "--encoder", encoder, *options).refused(options[0])


def test_options_that_need_it(train, tmp_path):
    assert train(tmp_path / "model", "--freeze-encoder").refused("--freeze-encoder needs --encoder")
    assert train(tmp_path / "model", "--encoder", "").refused("--encoder needs a name")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (shutil.rmtree, "config.json"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "cannot load"),
        (lambda folder: edit(folder / "config.json", lambda c: c.update(model_type="t5")), "'t5'"),
        (lambda folder: edit(folder / "config.json", lambda c: c.update(num_hidden_layers=2)), "weights lack"),
        (lambda folder: save_encoder(folder, vocab_size=9), "vectors for 9"),
    ],
)
def test_a_bad_encoder_is_named_with_the_cause(train, tmp_path, encoder, offline, damage, cause):
    damage(encoder)
    offline()
    assert train(tmp_path / "model", "--encoder", encoder).refused(encoder, cause)
    assert not (tmp_path / "model" / "model.json").exists()


def test_a_bad_name(train, tmp_path, offline):
    offline()
    assert train(tmp_path / "model", "--encoder", "not a name").refused("cannot load the encoder not a name")


def test_the_missing_extra_is_named(train, cli, tmp_path, encoder, no_plot, monkeypatch):
    quickly(encoder).save(tmp_path / "model")
    monkeypatch.setattr(encoders, "find_spec", lambda name: name != "transformers" and importlib.util.find_spec(name))
    assert train(tmp_path / "new", "--encoder", encoder).refused("tae_fast[transformers]")
    assert cli("predict", tmp_path / "model", TINY).refused("tae_fast[transformers]")


def test_no_folder_runs_code(cli, tmp_path, encoder, no_plot, offline):
    offline()
    asks = dict.fromkeys(("AutoConfig", "AutoModel"), "custom.Thing")
    asks = {"auto_map": asks, "trust_remote_code": True, "quantization_config": {"quant_method": "custom"}}
    asks |= dict.fromkeys(["attn_implementation", "_attn_implementation", "_attn_implementation_internal"], "a b/c")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (encoder / "custom.py").write_text(code)
    edit(encoder / "config.json", lambda config: config.update(asks))
    edit(encoder / "tokenizer_config.json", lambda config: config.update(auto_map={"AutoTokenizer": ["custom.T"] * 2}))
    model, folder = quickly(encoder), tmp_path / "model"
    model.save(folder)
    (folder / "custom.py").write_text(code)
    edit(folder / "model.json", lambda manifest: manifest["encoder"]["config"].update(asks))
    np.testing.assert_array_equal(load(folder, "cpu").predict_proba(TEXTS), model.predict_proba(TEXTS))
    edit(folder / "model.json", lambda manifest: manifest["encoder"]["config"].update(model_type="timm_wrapper"))
    assert cli("predict", folder, TINY).refused("model.json", "'timm_wrapper'")
    assert not (tmp_path / "ran").exists()


def test_a_pretrained_encoder_learns_and_knows_words_that_training_never_saw(mini_lm, tmp_path, no_plot, offline):  # noqa: F811
    texts = ["Un café, s'il vous plaît", "Unbelievably thick fog delayed our flight to 東京 on Monday night"]
    expected = library_states(mini_lm, texts)
    fit(CORPUS.texts, CORPUS.labels, encoder=mini_lm, freeze_encoder=True, epochs=2).save(tmp_path / "model")
    offline()
    model = load(tmp_path / "model", "cpu")
    torch.testing.assert_close(our_states(model, texts), expected, rtol=1e-4, atol=1e-4)
    unseen = {"typhoon hurricane monsoon": "weather", "basketball quarterback playoffs": "sport"}
    assert not any(word in text.lower() for text in CORPUS.texts for word in " ".join(unseen).split())
    assert [labels[0] for labels, _ in model.predict(list(unseen))] == list(unseen.values())


def test_the_topic_head_reads_the_librarys_states(encoder):
    model = quickly(encoder, freeze_encoder=True, head="topic", topics=4)  # for 6 labels
    network, batch = model.scorer.network, one_batch(model, TEXTS[:1])
    vectors = network.encoders[0].topic_vectors(library_states(encoder, TEXTS[:1])[None])
    features = network.normalize(vectors)[0, torch.arange(6) % 4]
    torch.testing.assert_close(network(batch)[0], (features * network.head.weight).sum(1) + network.head.bias)


def test_a_frozen_encoder_encodes_each_text_once_within_its_limit(encoder, monkeypatch):
    encoded, sizes, forward, add = [], [], pretrained.Encoder.forward, pretrained.StateCache.add

    def counted(self, vectors, real):
        encoded.append(len(real))
        return forward(self, vectors, real)

    def measured(self, *arguments):
        added = add(self, *arguments)
        sizes.append(sum(states.untyped_storage().nbytes() for states in self.values()))
        return added

    monkeypatch.setattr(pretrained.Encoder, "forward", counted)
    monkeypatch.setattr(pretrained.StateCache, "add", measured)
    counts, scores = [], []
    for limit in 1 << 30, 40_000, 0:
        monkeypatch.setattr(pretrained, "MAX_CACHE_BYTES", limit)
        encoded.clear(), sizes.clear()
        model = fit(
            CORPUS.texts, CORPUS.labels, encoder=encoder, freeze_encoder=True, epochs=2, batch_size=16, progress=False
        )
        assert max(sizes) <= limit and not model.scorer.network.cache
        counts.append(sum(encoded))
        scores.append(model.predict_proba(TEXTS))
    assert len(CORPUS.texts) == counts[0] < counts[1] < counts[2]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-4)


def test_no_kernel_is_fetched_from_the_hub(encoder, tmp_path, no_plot, monkeypatch):
    hub = pytest.importorskip("transformers.integrations.hub_kernels")
    if not hasattr(hub, "_kernels_kernelize"):
        pytest.skip("this transformers fetches no kernels, or lacks the `kernels` package")
    calls = []
    monkeypatch.setattr(hub, "_kernels_kernelize", lambda *arguments, **keywords: calls.append(keywords))
    quickly(encoder, out=tmp_path / "model").predict(TEXTS)
    load(tmp_path / "model", "cpu").predict(TEXTS)
    assert not calls
    transformers.AutoModel.from_pretrained(encoder, use_kernels=True)
    assert calls, "that is the function which would fetch them"


def test_names_are_matched_by_an_encoders_pieces(encoder):
    model = quickly(encoder, label_names={"weather": "Weather", "seaside": "Coast"})
    named, other = model.predict_proba(["the COAST", "a goal"])[:, model.columns["seaside"]]
    assert named > 0 == other
    [answer] = model.predict(["the COAST"], len(model.labels), evidence=True)
    assert [word["text"] for word in answer.evidence[answer.labels.index("seaside")]] == ["COAST"]
