"""The layer as a module: its parameters, its arguments and `attention`."""

import io
import math
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence

from problems import assert_near, both_weightings, every_architecture, make_batch, make_layer
from tae_fast import TAE, functional, reference
from targets import CPU


@pytest.mark.parametrize(
    "options, shapes",
    [
        ({}, [(30, 20), (256, 20), (256, 20), (256,), (15, 30), (30, 15)]),
        ({"gate": "feature", "topic_dim": 7}, [(30, 7), (256, 7), (256, 20), (256,), (30, 20), (20, 30)]),
        (
            {"per_topic": True, "gate_dim": 2},
            [(30, 20), (30, 256, 20), (30, 256), (30, 256, 20), (30, 256), (2, 30), (30, 2)],
        ),
    ],
)
def test_the_state_dict_is_as_documented(options, shapes):
    names = ["topics", "query_weight", "query_bias", "key_weight", "score_weight", "gate_down", "gate_up"]
    if "per_topic" not in options:
        names.remove("query_bias")
    state = TAE(20, **options).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == dict(zip(names, shapes, strict=True))


@every_architecture
def test_a_layer_built_on_meta_initialises_every_parameter(architecture):
    layer = TAE(40, device="meta", **architecture)
    assert layer(torch.empty(2, 5, 40, device="meta"), torch.empty(2, 5, device="meta")).shape == (2, 40)
    layer.to_empty(device="cpu")
    for weight in layer.parameters():
        weight.detach().fill_(torch.nan)
    layer.reset_parameters()
    for name, weight in layer.named_parameters():
        fan_in = 40 if name == "query_bias" else weight.shape[-1]
        bound = math.sqrt(6 / (30 + 40)) if name == "topics" else fan_in**-0.5
        if name in ("topics", "query_weight") and not layer.per_topic:
            assert weight.std().item() == pytest.approx(math.sqrt(1.5 / math.sqrt(40)), rel=0.1), name
        else:
            assert 0.9 * bound < weight.abs().max() <= bound, name


@every_architecture
def test_the_reference_is_the_papers_equations_for_each_document(architecture):
    _, layer = make_layer(CPU, architecture, torch.float64)
    hidden, mask = make_batch(CPU, dtype=torch.float64)
    for states, real, found in zip(hidden, mask, layer(hidden, mask), strict=True):
        contexts = []
        for i, topic in enumerate(layer.topics):
            w1, w2, w3 = (
                w[i] if layer.per_topic else w for w in (layer.score_weight, layer.query_weight, layer.key_weight)
            )
            query = w2 @ topic + (layer.query_bias[i] if layer.per_topic else 0)
            powers = torch.stack([(w1 @ torch.tanh(query + w3 @ state)).exp() for state in states[real]])
            contexts.append(powers / powers.sum() @ states[real])
        contexts = torch.stack(contexts)
        summary = contexts.mean(0 if layer.gate == "feature" else 1)
        gate = torch.sigmoid(layer.gate_up @ torch.relu(layer.gate_down @ summary))
        torch.testing.assert_close(found, gate * contexts.sum(0) if layer.gate == "feature" else gate @ contexts)


@every_architecture
def test_attention_explains_the_output(target, architecture):
    layer, twin = make_layer(target, architecture)
    hidden, mask = make_batch(target)
    weights, gate, share = layer.attention(hidden, mask)
    queries = reference.project_topics(twin.topics, twin.query_weight, twin.query_bias)
    assert_near(weights, reference.attend(reference.score(hidden, queries, twin.key_weight, twin.score_weight), mask))
    pooled = (share[:, :, None] * hidden).sum(1)
    assert_near(gate * pooled if layer.gate == "feature" else pooled, twin(hidden, mask))
    assert not share[~mask].any() and all(tensor.requires_grad for tensor in (weights, gate, share))
    assert_near(layer(hidden, mask, return_attention=True), (twin(hidden, mask), twin.attention(hidden, mask)))
    assert_near(layer.topic_vectors(hidden, mask), weights @ hidden)


def test_topics_start_apart():
    torch.manual_seed(0)
    layer = TAE(300)
    assert 1.4 < (layer.topics @ layer.query_weight.T).std() < 1.6
    weights = layer.attention(torch.randn(1, 200, 300)).weights[0]
    assert (weights[1:] - weights[:-1]).abs().sum(1).mean() / 2 > 0.04  # total variation; small queries give 0.004


@both_weightings
def test_inference_mode(target, architecture):
    layer, twin = make_layer(target, architecture)
    with torch.inference_mode():
        hidden, mask = make_batch(target)
        assert_near(layer(hidden, mask), twin(hidden, mask))


def test_the_output_can_be_changed_in_place(target):
    hidden, mask = make_batch(target)
    assert_near(*(torch.autograd.grad(m(hidden, mask).relu_().sum(), hidden) for m in make_layer(target, {})))


def test_a_whole_layer_can_be_saved():
    layer, file, hidden = TAE(12, gate="feature"), io.BytesIO(), torch.randn(2, 3, 12)
    expected = layer(hidden)
    torch.save(layer, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(hidden), expected)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, but is 0"),
        ({"num_topics": -1}, ValueError, "num_topics must be at least 1"),
        ({"attention_dim": 2.0}, TypeError, "attention_dim must be an integer"),
        ({"gate_dim": 0}, ValueError, "gate_dim must be at least 1"),
        ({"gate": "token"}, ValueError, "'feature'), but is 'token'"),
        ({"backend": "cuda"}, ValueError, "'reference'), but is 'cuda'"),
    ],
)
def test_a_bad_constructor_argument_is_named(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        TAE(**{"hidden_size": 4} | options)


HIDDEN = torch.zeros(2, 3, 4)
BAD_CALLS = {
    "[batch, length, hidden_size], but has [3, 4]": lambda: (HIDDEN[0],),
    "[batch, length, 4], but has [2, 4, 3]": lambda: (HIDDEN.mT,),
    "hidden is torch.float64 but topics is torch.float32": lambda: (HIDDEN.double(),),
    "but has torch.int64": lambda: (HIDDEN.long(),),
    "hidden's device, meta, but is on cpu": lambda: (HIDDEN.to("meta"),),
    "hidden must be a tensor, but is a tuple": lambda: ((HIDDEN, None),),
    "must be a dense tensor": lambda: (HIDDEN.to_sparse(),),
    "pad_packed_sequence": lambda: (pack_sequence(list(HIDDEN)),),
    "layout=torch.jagged": lambda: (torch.nested.nested_tensor(list(HIDDEN)),),
    "[batch, length] = [2, 3], but has [2, 1, 3]": lambda: (HIDDEN, torch.ones(2, 1, 3)),
    "mask must be on hidden's device": lambda: (HIDDEN, torch.ones(2, 3, device="meta")),
    "mask must be a tensor, but is a list": lambda: (HIDDEN, [3, 2]),
    "but is torch.complex64": lambda: (HIDDEN, torch.ones(2, 3, dtype=torch.complex64)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_what_was_expected(backend, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        TAE(4, backend=backend)(*BAD_CALLS[message]())


def test_the_reference_refuses_an_additive_mask():
    with pytest.raises(RuntimeError, match="additive mask"):
        TAE(4, backend="reference")(HIDDEN, torch.full((2, 3), -torch.inf))


@both_weightings
@pytest.mark.parametrize("name", ["query_weight", "score_weight", "gate_down", "gate_up"])
def test_a_misshapen_weight_is_named(architecture, name):
    weights = dict(TAE(4, **architecture).named_parameters())
    weights[name] = weights[name][..., 1:]
    with pytest.raises(ValueError, match=f"{name} must have the shape"):
        functional.tae(HIDDEN, **weights, gate=architecture["gate"])


@pytest.mark.parametrize("alter", [partial(prune.l1_unstructured, amount=0.5), parametrizations.orthogonal])
def test_a_pruned_or_parametrized_weight_takes_effect(alter):
    layer, hidden = TAE(4, attention_dim=4), torch.randn(2, 3, 4)
    before, weights = layer(hidden), dict(layer.named_parameters())
    alter(layer, "key_weight")
    expected = functional.tae(hidden, **weights | {"key_weight": layer.key_weight})
    assert torch.equal(layer(hidden), expected) and not torch.equal(before, expected)


def test_the_import_loads_neither_triton_nor_the_classifiers():
    code = "import sys, tae_fast; print([m for m in sys.modules if m.startswith(('triton', 'tae_fast.classify'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
