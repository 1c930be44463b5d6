import pytest
import torch
from torch.testing import assert_close

from tae_fast.classify.networks.rows import RowGradient
from tae_fast.classify.training.optimizers import Adam, RowAdagrad, RowAdam


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the first takes the C++ kernel
def test_row_adagrad_treats_dense_and_repeated_rows_alike(dtype):
    grad = torch.tensor([[3.0, 4.0], [0, 0], [0, 2]], dtype=dtype)
    repeated = RowGradient.of(torch.tensor([2, 0, 2]), torch.stack([grad[2] / 2, grad[0], grad[2] / 2]))
    size = grad.square().mean(1, keepdim=True)
    expected = -0.5 * grad * (1 / (size.sqrt() + 0.1) + 1 / ((2 * size).sqrt() + 0.1))
    for dense in True, False:
        weight = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
        optimizer = RowAdagrad(weight, 0.5, 0.1)
        for _ in range(2):
            weight.grad = grad.clone() if dense else None
            optimizer.step(sparse := {} if dense else {weight: repeated})
        optimizer.step(sparse)  # The gradients are used up.
        assert_close(weight.detach(), expected)


def test_decay_follows_the_penalty_s_gradient_at_each_row_s_rate():
    weight = torch.ones(2, 2, dtype=torch.float64, requires_grad=True)
    optimizer = RowAdagrad(weight, 0.5, 0.1)
    weight.grad = torch.tensor([[3.0, 3.0], [0, 0]], dtype=torch.float64)
    optimizer.step({})
    expected = weight.detach() * (1 - torch.tensor([[0.5 / 3.1], [0.5 / 0.1]]).double() * 0.2 / 1e7) ** 1e7
    optimizer.decay(0.2)
    assert_close(weight.detach(), expected)


def test_row_adam_is_torch_s_sparse_adam():
    torch.manual_seed(0)
    ours, theirs = (torch.ones(9, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizers = RowAdam(ours, 0.1), torch.optim.SparseAdam([theirs], 0.1)
    for _ in range(6):
        rows, values = torch.randint(8, (5,)), torch.randn(5, 5, dtype=torch.float64)
        theirs.grad = torch.sparse_coo_tensor(rows[None], values, theirs.shape, check_invariants=True)
        optimizers[0].step({ours: RowGradient.of(rows, values)})
        optimizers[1].step()
    assert_close(ours, theirs)


def test_adam_is_torch_s_and_passes_over_a_weight_without_a_gradient():
    torch.manual_seed(0)
    ours, theirs = ([torch.ones(size, requires_grad=True) for size in (3, 40)] for _ in range(2))
    optimizers = Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    for used in [0, 1], [1], [], [0, 1]:
        for place in used:
            ours[place].grad = theirs[place].grad = torch.randn_like(ours[place])
        optimizers[0].step({})
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert_close(ours, theirs)
