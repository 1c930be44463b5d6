"""The classifier's C++ kernels on each instruction set, and what takes their place where they are missing."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tae_fast.backends import cpu
from tae_fast.classify import native
from tae_fast.classify.networks.batch import Batch, word_vectors
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.rows import RowGradient
from tae_fast.classify.training.optimizers import RowAdagrad
from targets import INSTRUCTION_SETS


@pytest.fixture(autouse=True, params=[*INSTRUCTION_SETS, None], ids=lambda name: name or "torch")
def instructions(request, monkeypatch):
    """Fails unless a kernel ran, or with None unless none did."""
    if request.param and request.param not in cpu.instruction_sets():
        pytest.skip(f"this processor cannot run {request.param}")
    calls, threads = Counter(), torch.get_num_threads()
    monkeypatch.setattr(native, "instruction_set", lambda: request.param)
    for name in "dropout", "update_rows":
        kernel = getattr(native, name)
        monkeypatch.setattr(native, name, lambda kernel=kernel, **given: calls.update([kernel]) or kernel(**given))
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield request.param
    torch.set_num_threads(threads)
    assert bool(calls) == bool(request.param)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_follows_the_seed_and_masks_the_gradient(rate):
    ones, dropout = torch.ones(333, 301, requires_grad=True), Dropout(rate)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert first.mean().item() == pytest.approx(1, abs=0.02)
    for other in second, *(first.flatten().roll(shift).view_as(first) for shift in (1, 16, 256, 1 << 14)):
        assert (first * other).mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 5), (129, 131)])
def test_dropout_takes_any_size_and_stride(shape):
    source = torch.randn(shape).T.requires_grad_()
    dropped, grad = Dropout(0.5)(source), torch.randn(shape).T
    assert_close(dropped, 2 * source * (dropped != 0))
    assert_close(torch.autograd.grad(dropped, source, grad)[0], 2 * grad * (dropped != 0))


@pytest.mark.parametrize("through", ["dropout", "word vectors"])
def test_gradients_that_are_not_plain_memory_pass(through):
    """Those of `sgn` have no memory, a batch of them has no address, and a negated view has the wrong sign there."""
    table, places = torch.nn.Embedding(3, 5), torch.arange(4)
    source, batch = table.weight, Batch(places, places[:3], places, places[:3], torch.ones(3), 1)
    result = Dropout(0.5)(source) if through == "dropout" else word_vectors(table, batch)
    factors, grads = (result / source).detach(), torch.randn(2, 3, 5)
    gradient = partial(torch.autograd.grad, inputs=source, retain_graph=True)
    assert_close(gradient(result, grad_outputs=grads[0])[0], factors * grads[0])
    assert_close(gradient(result, grad_outputs=grads[0]._neg_view())[0], -factors * grads[0])
    assert not gradient(result.sgn(), grad_outputs=grads[0])[0].any()
    assert_close(gradient(result, grad_outputs=grads, is_grads_batched=True)[0], factors * grads)


@pytest.mark.parametrize("width", [1, 7, 128, 300])
@pytest.mark.parametrize("terms", [0, 1, 500])
def test_rows_are_summed_and_updated(width, terms):
    count = 5000  # a row's number has more than one digit of the sort
    rows = torch.tensor([0, 1, 2047, 2048, 2049, 4097, count - 1])[torch.randint(7, (terms,))]
    gradient = RowGradient(rows, torch.randint(9, (terms,)), torch.randn(terms), torch.randn(9, width))
    values = gradient.weights.double()[:, None] * gradient.matrix[gradient.sources]
    sums = torch.zeros(count, width, dtype=torch.float64).index_add_(0, rows, values).float()
    assert_close(gradient.dense(count), sums, rtol=1e-4, atol=1e-4)
    optimizer = RowAdagrad(table := torch.ones(count, width), 0.5, 0.1)
    optimizer.squares.fill_(2)
    optimizer.step({table: gradient})
    assert_close(optimizer.squares, squares := 2 + sums.square().mean(1), rtol=1e-4, atol=1e-4)
    assert_close(table, 1 - 0.5 * sums / (squares.sqrt() + 0.1)[:, None])
