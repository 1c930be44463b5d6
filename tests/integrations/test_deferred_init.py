"""A TAE inside a user's own `PreTrainedModel`, which knows nothing of it."""

import copy
import inspect
import pickle

import pytest
import safetensors.torch
import torch

from tae_fast import TAE, released

transformers = pytest.importorskip("transformers")
LAYERS = {
    "shared": lambda: TAE(16),
    "per_topic": lambda: TAE(16, 4, per_topic=True, gate="feature"),
    "named_device": lambda: TAE(16, device="cpu"),
    "released": lambda: released.TAE(4, 8, 16),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def missing_weights_hold_nan(monkeypatch):
    empty_like = torch.empty_like

    def poisoned(tensor, **options):
        return empty_like(tensor, **options).fill_(torch.nan if tensor.is_floating_point() else 0)

    monkeypatch.setattr(torch, "empty_like", poisoned)


def model_with(make, start=lambda layer: None):
    class Model(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.pool = transformers.BertModel(config), make()
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, TAE):
                start(module)

    return Model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_started_like(layer, fresh):
    for (name, weight), other in zip(layer.named_parameters(), fresh.parameters(), strict=True):
        assert 0.7 < weight.std() / other.std() < 1.4, name


@pytest.mark.parametrize("name", ["shared", "per_topic", "named_device"])
def test_a_new_layer_on_a_bare_encoder_starts_as_usual_and_by_the_seed(tiny_encoder, name):
    folder, layers = tiny_encoder(), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        layers.append(model_with(LAYERS[name]).from_pretrained(folder).pool)
    assert_started_like(layers[0], LAYERS[name]())
    assert_same(layers[0].state_dict(), layers[1].state_dict())
    assert not torch.equal(layers[0].topics, layers[2].topics)
    hidden = torch.randn(2, 5, 16)
    assert_same(pickle.loads(pickle.dumps(layers[0]))(hidden), layers[0](hidden))
    torch.testing.assert_close(torch.compile(layers[0], fullgraph=True, backend="eager")(hidden), layers[0](hidden))


def test_the_released_layer_starts_as_the_authors_would_there(tiny_encoder):
    layer = model_with(LAYERS["released"]).from_pretrained(tiny_encoder()).pool
    assert all(0.01 < weight.std() < 0.03 for name, weight in layer.named_parameters() if "bias" not in name)


@every_layer
@pytest.mark.parametrize("start", [lambda layer: None, TAE.reset_parameters], ids=["unknown", "reset"])
@pytest.mark.parametrize("dropped", [0, 2])
def test_loaded_weights_are_never_touched_and_the_others_start(tiny_encoder, tmp_path, make, start, dropped):
    kind = model_with(make, start)
    saved = kind(transformers.AutoConfig.from_pretrained(tiny_encoder()))
    saved.save_pretrained(tmp_path)
    kept = safetensors.torch.load_file(tmp_path / "model.safetensors")
    missing = [key for key in saved.state_dict() if key.startswith("pool.")][:dropped]
    kept = {key: tensor.clone() for key, tensor in kept.items() if key not in missing}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    state = kind.from_pretrained(tmp_path).state_dict()
    assert_same({key: state[key] for key in state if key not in missing}, kept)
    assert all(0.5 < state[key].std() / saved.state_dict()[key].std() < 2 for key in missing)


def test_the_models_own_start_has_the_last_word(tiny_encoder):
    layer = model_with(LAYERS["shared"], lambda layer: layer.topics.data.fill_(3)).from_pretrained(tiny_encoder()).pool
    assert (layer.topics == 3).all() and layer.key_weight.isfinite().all()


def test_a_layer_loaded_beforehand_keeps_its_weights_in_a_new_model(tiny_encoder):
    source, layer = TAE(16), TAE(16, device="meta")
    layer.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    model = model_with(lambda: layer)(transformers.AutoConfig.from_pretrained(tiny_encoder()))
    assert_same(model.pool.state_dict(), source.state_dict())


def test_transformers_4s_empty_memory_is_started_and_its_checkpoints_weights_stay():
    """Its steps, in its order. It gives the layer one weight at a time, whether empty or real."""

    def give(name, tensor):
        layer.load_state_dict({name: tensor}, strict=False, assign=True)

    def _move_missing_keys_from_meta_to_cpu(names):
        for name in names:
            give(name, torch.empty_like(getattr(layer, name), device="cpu"))

    source, layer = TAE(16), TAE(16, device="meta")
    _move_missing_keys_from_meta_to_cpu(["topics", "query_weight", "key_weight", "gate_up"])
    assert not layer._is_hf_initialized
    layer.topics.data.copy_(source.topics)  # a model's own `_init_weights`
    layer._is_hf_initialized = True
    for name in "score_weight", "gate_down":
        give(name, getattr(source, name).detach().clone())
    layer._is_hf_initialized = True  # as when the model becomes part of another
    assert_started_like(layer, source)
    for name in "topics", "score_weight", "gate_down":
        assert_same(getattr(layer, name), getattr(source, name))


def test_weights_written_after_to_empty_stay():
    source, layer = TAE(16), TAE(16, device="meta").to_empty(device="cpu")
    for weight, value in zip(layer.parameters(), source.parameters(), strict=True):
        weight.data.copy_(value)
    inspect.getmembers(layer)
    layer(torch.randn(2, 3, 16))
    assert_same(layer.state_dict(), source.state_dict())


def test_it_starts_where_transformers_turns_torchs_initialisers_off():
    """So it builds a model for DeepSpeed's ZeRO-3: on real memory, and with no second chance for unknown layers."""
    with pytest.importorskip("transformers.initialization").no_init_weights():
        layer = TAE(16)
    assert_started_like(layer, TAE(16))
