"""What `FlopCounterMode` counts for the layer."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from problems import every_architecture, make_batch, make_layer, make_packed
from tae_fast import TAE, released
from targets import CPU

# torch does not count a product with a vector, in which the reference takes the scores under shared weights.
MATRIX_BY_VECTOR = {torch.ops.aten.mv: lambda matrix, vector, out_shape: 2 * matrix.numel()}


def count(call):
    with FlopCounterMode(display=False, custom_mapping=MATRIX_BY_VECTOR) as counter:
        call()
    return counter.get_total_flops()


@every_architecture
def test_a_forward_counts_as_the_reference_does(architecture):
    layer, twin = make_layer(CPU, architecture)
    hidden, mask = make_batch(CPU)
    expected = count(lambda: twin(hidden, mask.long()))
    assert count(lambda: layer(hidden, mask.long())) == expected
    assert count(torch.no_grad()(lambda: layer(hidden, mask.long()))) == expected
    exported = torch.export.export(layer, (hidden, mask)).module()
    assert count(lambda: exported(hidden, mask)) == expected
    assert count(lambda: layer.to("meta")(hidden.to("meta"))) == expected


@pytest.mark.parametrize("wanted", ["all", "hidden", "topics", "key_weight", "score_weight", "gate_down", "gate_up"])
def test_a_step_counts_as_the_reference_does_whatever_is_frozen(wanted):
    def step(layer):
        hidden = torch.randn(2, 7, 12)
        for name, tensor in [("hidden", hidden), *layer.named_parameters()]:
            tensor.requires_grad_(wanted in ("all", name))
        return count(lambda: layer(hidden).sum().backward())

    layer, twin = make_layer(CPU, {"per_topic": True, "gate": "feature"})
    assert step(layer) == step(twin)


def test_indexed_topic_vectors_score_each_row_once_and_pool_each_token():
    layer, _ = make_layer(CPU, {})  # D=12, N=3, A=10
    hidden, layout = make_packed(CPU, (4, 0, 7), indexed=True)
    queries, keys, scores, pooling = 3 * 12 * 10, len(hidden) * 12 * 10, len(hidden) * 3 * 10, 11 * 3 * 12
    forward = 2 * (queries + keys + scores + pooling)
    assert count(lambda: layer.topic_vectors(hidden, **layout)) == forward
    assert count(lambda: layer.topic_vectors(hidden, **layout).sum().backward()) == 3 * forward


def test_the_drop_in_counts_as_the_plain_layer_does():
    hidden, plain = torch.randn(4, 50, 12), TAE(12, 4, per_topic=True, gate="feature")
    assert count(lambda: released.TAE(4, 12, 12)(hidden)) == pytest.approx(count(lambda: plain(hidden)), rel=0.01)


def test_the_counter_may_be_imported_after_the_layer():
    code = """
import sys, torch
from tae_fast import TAE
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    TAE(8)(torch.randn(2, 5, 8))
assert counter.get_flop_counts()["TAE"][torch.ops.tae_fast.encode] > 2 * 10 * 8 * 256
"""
    subprocess.run([sys.executable, "-c", code], check=True)
