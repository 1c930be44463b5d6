import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from tae_fast.classify.networks import head as module
from tae_fast.classify.networks import losses
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.losses import Targets, binary_cross_entropy


def problem(documents, width, labels, dtype, groups=1):
    torch.manual_seed(0)
    head = LabelHead(width, labels, groups, dtype=dtype)
    head.start_at(torch.full((labels,), 0.003))
    features = torch.randn(documents, groups, width, dtype=dtype).squeeze(1).mul(2).requires_grad_()
    return head, features, (torch.rand(documents, labels) < 0.003).to(dtype)


def with_gradients(loss, head, features):
    gradients = torch.autograd.grad(3 * loss, [features, head.weight, head.bias])
    return [loss.detach(), *gradients]


def logits_of(head, features):
    """Label l reads the features of group l % G."""
    features, labels = features.view(len(features), head.groups, -1), torch.arange(head.out_features)
    return (features @ head.weight.T)[:, labels % head.groups, labels] + head.bias


def plain(head, features, truth):
    return with_gradients(
        0.5 * binary_cross_entropy_with_logits(logits_of(head, features), truth, reduction="sum"), head, features
    )


def ours(head, features, truth, floor=0.0):
    return with_gradients(binary_cross_entropy(head, features, Targets(*truth.nonzero().T), 0.5, floor), head, features)


@pytest.mark.parametrize("labels, groups", [(12, 1), (12, 4), (13, 4), (3, 8)])
def test_a_label_reads_its_group(labels, groups):
    head, features, _ = problem(7, 5, labels, torch.float64, groups)
    assert_close(head(features), logits_of(head, features))


@pytest.mark.parametrize("groups", [1, 7])
@pytest.mark.parametrize("sizes, dtype", [((7, 5, 1000), torch.float64), ((128, 64, 9000), torch.float32)])
def test_the_loss_is_binary_cross_entropy(sizes, dtype, groups, monkeypatch):
    if dtype == torch.float64:
        monkeypatch.setattr(losses, "CACHED_LOGITS", 2000)
    head, features, truth = problem(*sizes, dtype, groups)
    for labelled in truth, 0 * truth:
        for found, expected in zip(ours(head, features, labelled), plain(head, features, labelled), strict=True):
            assert (found - expected).norm() <= 200 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("groups", [1, 7])
def test_the_sampled_loss_is_sparse_and_unbiased(groups):
    head, features, truth = problem(128, 64, 4500, torch.float32, groups)  # two blocks
    draws, exact = [ours(head, features, truth, 0.05) for _ in range(36)], plain(head, features, truth)
    assert draws[0][0].item() == pytest.approx(exact[0].item(), rel=0.02)
    for part in 1, 2, 3:  # noise without bias falls as the root of the draws
        samples = torch.stack([draw[part] for draw in draws])
        assert (samples.mean(0) - exact[part]).norm() < 0.25 * (samples[0] - exact[part]).norm()
    binary_cross_entropy(
        head, features, Targets(*truth.nonzero().T), floor=0.05, row_gradients=(sparse := {})
    ).backward()
    gradient = sparse[head.weight]
    assert head.weight.grad is None and len(gradient.rows) < truth.numel() / 5


@pytest.mark.parametrize("groups", [1, 7, 1003])
def test_gradients_above_the_floor_are_exact(groups, monkeypatch):
    monkeypatch.setattr(losses, "CACHED_LOGITS", 2000)
    head, features, truth = problem(7, 5, 1000, torch.float64, groups)
    assert_close(ours(head, features, truth, 1e-9), plain(head, features, truth))


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("labels, k", [(3, 3), (1000, 1), (1003, 5), (2500, 5), (2500, 1200)])
def test_top_is_topk(labels, k, groups, monkeypatch):
    monkeypatch.setattr(module, "MAX_LOGITS", 7 * 1001)
    head, features, _ = problem(7, 5, labels, torch.float64, groups)
    assert_close(head.top(features, k), tuple(logits_of(head, features).detach().topk(k)))


def test_no_tensor_is_as_large_as_batch_times_labels():
    head, features, truth = problem(512, 4, 40_000, torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        for floor in 0.0, 0.5:
            ours(head, features, truth, floor)
        head.top(features, 5)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * module.MAX_LOGITS < truth.numel()
