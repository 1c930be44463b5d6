"""The replacement for the authors' module, against one recorded run of theirs."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import parametrizations, prune

import tae_fast
from tae_fast.released import TAE

RUN = {name: torch.from_numpy(array) for name, array in np.load(Path(__file__).with_name("released-tae.npz")).items()}
STATE = {name.removeprefix("state/"): tensor for name, tensor in RUN.items() if name.startswith("state/")}


def make(**options):
    return TAE(4, 10, 12, dtype=torch.float64, **options)


def trained():
    layer = make()
    layer.load_state_dict(STATE)
    return layer


def assert_same_state(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, check_dtype=False)


def test_it_repeats_their_run(kernels):
    layer = make(backend=kernels.backend, device=kernels.device)
    layer.load_state_dict(STATE)
    hidden = RUN["hidden"].detach().to(kernels.device).requires_grad_()
    output = layer(inputs=hidden, masks=None)
    output.backward(RUN["grad_output"].to(kernels.device))
    for name, found in ("output", output), ("grad_hidden", hidden.grad), ("grad_topics", layer.topic_emb.weight.grad):
        torch.testing.assert_close(found.cpu(), RUN[name], rtol=0, atol=1e-10)


def test_it_loads_and_saves_their_keys_inside_a_parent(tmp_path):
    model = nn.ModuleDict({"encoder": make(), "head": nn.Linear(12, 2)})
    state = {f"encoder.{key}": tensor for key, tensor in STATE.items()} | model["head"].state_dict(prefix="head.")
    given = dict(state)
    model.load_state_dict(given)
    assert given.keys() == state.keys()
    assert_same_state(model.state_dict(), state)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert_same_state(torch.load(tmp_path / "model.pt"), state)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_same_state(safetensors.torch.load_file(tmp_path / "model.safetensors"), state)


def test_it_loads_by_assignment_onto_meta():
    layer = make(device="meta")
    layer.load_state_dict(STATE, assign=True)
    assert_same_state(layer.state_dict(), STATE)


@pytest.mark.parametrize("key", ["clusterAttList.2.v.weight", "topc_att.fc.2.weight"])
def test_a_missing_or_misshapen_key_is_reported_under_their_name(key):
    layer, without = make(), {name: tensor for name, tensor in STATE.items() if name != key}
    kept = layer.state_dict()[key].clone()
    assert tuple(layer.load_state_dict(without, strict=False)) == ([key], [])
    assert_same_state(layer.state_dict(), without | {key: kept})
    with pytest.raises(RuntimeError, match=f"size mismatch for {re.escape(key)}"):
        layer.load_state_dict(STATE | {key: STATE[key][:, 1:]})


def test_a_topic_too_many_is_unexpected():
    extra = "clusterAttList.4.v.weight"
    assert make().load_state_dict(STATE | {extra: torch.zeros(1, 256)}, strict=False).unexpected_keys == [extra]


@pytest.mark.parametrize("strict", [True, False])
def test_a_plain_layer_names_the_import_to_use(strict):
    with pytest.raises(RuntimeError, match=r"from tae_fast\.released import TAE"):
        tae_fast.TAE(12, 4).load_state_dict(STATE, strict=strict)


def test_the_parameters_have_their_names_and_order_and_start():
    layer = make(device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    for started in layer, make():
        assert [name for name, _ in started.named_parameters()] == list(STATE)
        for name, weight in started.named_parameters():
            bound = (6 / 14) ** 0.5 if name == "topic_emb.weight" else (weight.shape[1:] or [10])[0] ** -0.5
            assert 0.7 * bound < weight.abs().max() <= bound, name


def test_the_plain_form_is_a_copy_whose_state_dict_loads_back():
    layer, other = trained(), make()
    layer.topc_att.requires_grad_(False)
    with torch.no_grad():
        plain = layer.eval().to_plain()
    assert type(plain) is tae_fast.TAE and not plain.training
    assert [name for name, weight in plain.named_parameters() if not weight.requires_grad] == ["gate_down", "gate_up"]
    torch.testing.assert_close(plain(RUN["hidden"]), RUN["output"])
    torch.testing.assert_close(plain.attention(RUN["hidden"]), layer.attention(RUN["hidden"]))
    torch.testing.assert_close(plain.topic_vectors(RUN["hidden"]), layer.topic_vectors(RUN["hidden"]))
    other.load_state_dict(plain.state_dict())
    plain.reset_parameters()
    assert_same_state(other.state_dict(), STATE)
    assert_same_state(layer.state_dict(), STATE)


def through_safetensors(saved, loaded, folder):
    safetensors.torch.save_model(saved, folder / "layer")
    safetensors.torch.load_model(loaded, folder / "layer")


def through_accelerate(saved, loaded, folder):
    accelerate = pytest.importorskip("accelerate")
    first, second = accelerate.Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    first.prepare(saved), second.prepare(loaded)
    first.save_state(folder)
    second.load_state(folder)


def through_distributed_checkpoint(saved, loaded, folder):
    dcp.save(get_model_state_dict(saved), checkpoint_id=folder, no_dist=True)
    state = get_model_state_dict(loaded)
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    set_model_state_dict(loaded, state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("route", [through_safetensors, through_accelerate, through_distributed_checkpoint])
def test_it_saves_whole(route, tmp_path):
    loaded = make()
    route(trained(), loaded, tmp_path)
    assert_same_state(loaded.state_dict(), STATE)


@pytest.mark.parametrize("assign", [False, True])
def test_slices_of_one_storage_as_release_0_1_saved_them_load_and_save_again(assign, tmp_path):
    parts = torch.cat([tensor.flatten() for tensor in STATE.values()]).split([t.numel() for t in STATE.values()])
    sliced = {key: part.view_as(tensor) for (key, tensor), part in zip(STATE.items(), parts, strict=True)}
    layer, loaded = make(), make()
    layer.load_state_dict(STATE | {key: sliced[key] for key in STATE if "clusterAttList" in key}, assign=assign)
    through_safetensors(layer, loaded, tmp_path)
    assert_same_state(loaded.state_dict(), STATE)


def test_a_whole_layer_pickles():
    torch.save(trained(), file := io.BytesIO())
    assert_same_state(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(), STATE)


class LowRank(nn.Module):
    """As a LoRA adapter, it shows its base's `weight`."""

    def __init__(self, base):
        super().__init__()
        self.base, self.in_features = base, base.in_features
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    weight = property(lambda self: self.base.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("alter", [pruned, nn.utils.weight_norm, parametrizations.weight_norm, LowRank])
def test_altered_submodules_take_effect_train_and_reload(alter):
    def altered(layer):
        topic = layer.clusterAttList[1]
        topic.attn_Ua, topic.attn_Wa, topic.v = alter(topic.attn_Ua), alter(topic.attn_Wa), alter(topic.v)
        layer.topic_emb = layer.topic_emb if alter is LowRank else alter(layer.topic_emb)
        return layer.double()

    layer, loaded, hidden = altered(trained()), altered(make()), RUN["hidden"]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(2):
        layer(hidden).sum().backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in layer.parameters())
    loaded.load_state_dict(layer.state_dict())

    topics = zip(layer.clusterAttList, layer.topic_emb(torch.arange(4)), strict=True)
    scores = [one.v(torch.tanh(one.attn_Ua(topic) + one.attn_Wa(hidden))) for one, topic in topics]
    contexts = torch.cat(scores, 2).softmax(1).mT @ hidden
    torch.testing.assert_close(loaded(hidden), layer.topc_att.fc(contexts.mean(1)) * contexts.sum(1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda layer: torch.export.export(layer, (RUN["hidden"],)).module(),
        lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda layer: torch.fx.symbolic_trace(layer),
        lambda layer: lambda hidden: torch.func.functional_call(make(), layer.state_dict(), hidden),
        lambda layer: pytest.importorskip("accelerate").cpu_offload(layer, "cpu"),
    ],
    ids=["export", "compile", "fx", "functional_call", "offload"],
)
def test_it_can_be_transformed(transform):
    torch.testing.assert_close(transform(trained())(RUN["hidden"]), RUN["output"])
