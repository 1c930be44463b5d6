"""Opacus's gradient for each document."""

import copy

import pytest
import torch
from torch import nn

from problems import both_weightings
from tae_fast import TAE, released

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
MASK = torch.arange(6) < torch.tensor([[6], [2], [0]])
CALLS = {
    "positional": lambda pool, hidden, mask: pool(hidden, mask),
    "keyword": lambda pool, hidden, mask: pool(hidden, mask=mask.long()),
    "biased": lambda pool, hidden, mask: pool(hidden, mask, score_bias=3 * hidden[..., 0]),
    "looked_at": lambda pool, hidden, mask: pool(hidden, mask) + pool.topic_vectors(hidden, mask).detach()[:, 0],
    "twice": lambda pool, hidden, mask: pool(hidden, mask=~mask) * pool(hidden),
}


class Model(nn.Module):
    def __init__(self, pool, call=CALLS["positional"]):
        super().__init__()
        self.embed, self.pool, self.call = nn.Linear(8, 8), pool, call

    def forward(self, hidden, mask):
        return self.call(self.pool, self.embed(hidden), mask).square().sum()


@both_weightings
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_documents_gradient_respects_its_mask(architecture, call):
    torch.manual_seed(0)
    plain, hidden = Model(TAE(8, 4, attention_dim=5, **architecture), call).double(), torch.randn(3, 6, 8).double()
    private = opacus.GradSampleModule(copy.deepcopy(plain), loss_reduction="sum")
    with torch.no_grad():
        private(hidden, ~MASK)
    private(hidden, MASK).backward()
    for row in range(3):
        expected = torch.autograd.grad(plain(hidden[row, None], MASK[row, None]), list(plain.parameters()))
        torch.testing.assert_close([weight.grad_sample[row] for weight in private.parameters()], list(expected))


def test_a_batch_of_no_documents():
    private = opacus.GradSampleModule(Model(TAE(8)), loss_reduction="sum")
    private(torch.randn(0, 6, 8), MASK[:0]).backward()
    assert all(weight.grad_sample.shape == (0, *weight.shape) for weight in private.parameters())


def test_packed_input_is_refused():
    with pytest.raises(ValueError, match="padded input and a mask"):
        opacus.GradSampleModule(TAE(8))(torch.randn(5, 8), offsets=torch.tensor([0, 2, 5]))


UNSEEN = {
    "topic_vectors": lambda pool, hidden, mask: pool.topic_vectors(hidden, mask),
    "weights": lambda pool, hidden, mask: pool.attention(hidden, mask).weights,
    "gate": lambda pool, hidden, mask: pool.attention(hidden, mask).gate,
    "share": lambda pool, hidden, mask: pool.attention(hidden, mask).share,
}


@pytest.mark.parametrize("unseen", UNSEEN.values(), ids=UNSEEN)
def test_a_loss_that_opacus_would_drop_is_refused(unseen):
    model = Model(TAE(8), lambda pool, *inputs: pool(*inputs).sum() + unseen(pool, *inputs).square().sum())
    private, hidden = opacus.GradSampleModule(model), torch.randn(3, 6, 8)
    with pytest.raises(ValueError, match="would drop"):
        private(hidden, MASK).backward()
    private.to_standard_module()(hidden, MASK).backward()
    assert model.pool.topics.grad.any()


def test_the_released_layer_is_refused_at_the_step():
    private = opacus.GradSampleModule(Model(released.TAE(2, 4, 8)))
    optimizer = torch.optim.SGD(private.parameters())
    optimizer = opacus.optimizers.DPOptimizer(optimizer, noise_multiplier=1, max_grad_norm=1, expected_batch_size=3)
    private(torch.randn(3, 6, 8), MASK).backward()
    with pytest.raises(ValueError, match="Per sample gradient is not initialized"):
        optimizer.step()
