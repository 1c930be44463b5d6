"""`torch.fx.symbolic_trace`, in which the layer is one node."""

import pickle

import pytest
import torch
from torch import nn

from problems import both_weightings
from tae_fast import TAE

MASK = torch.arange(5) < torch.tensor([[5], [2]])
CALLS = {
    "padded": lambda pool, hidden, mask, offsets: pool(hidden, mask),
    "packed": lambda pool, hidden, mask, offsets: pool(hidden[mask], offsets=offsets),
    "return_attention": lambda pool, hidden, mask, offsets: pool(hidden, mask, return_attention=True)[1].share,
    "attention": lambda pool, hidden, mask, offsets: pool.attention(hidden, mask).weights,
    "topic_vectors": lambda pool, hidden, mask, offsets: pool.topic_vectors(hidden, mask),
}


class Model(nn.Module):
    def __init__(self, pool, call):
        super().__init__()
        self.pool, self.call = pool, call

    def forward(self, hidden, mask, offsets):
        return self.call(self.pool, hidden, mask, offsets)


@both_weightings
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_traced_model_gives_the_same_results_and_gradients(architecture, call):
    model, inputs = Model(TAE(8, 3, **architecture), call), (torch.randn(2, 5, 8), MASK, torch.tensor([0, 5, 7]))
    traced = torch.fx.symbolic_trace(model)
    outputs = traced(*inputs), model(*inputs)
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(output.square().sum(), model.pool.key_weight)[0] for output in outputs))


def test_the_layer_alone_traces_and_the_trace_pickles():
    layer, hidden = TAE(8, 3), torch.randn(2, 5, 8)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(layer)))
    assert torch.equal(traced(hidden, MASK), layer(hidden, MASK)) and torch.equal(traced(hidden), layer(hidden))
