import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from tae_fast.classify import fit
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.losses import Targets, binary_cross_entropy
from tae_fast.classify.training.shortlist import PADDING_LOG_WEIGHT, Shortlists


@pytest.mark.parametrize("groups", [1, 7, 32])
@pytest.mark.parametrize("share", [0, 0.003, 0.3])
def test_the_loss_is_that_of_the_listed_labels_which_hold_every_true_one(groups, share):
    torch.manual_seed(0)
    head, truth = LabelHead(5, 3001, groups, dtype=torch.float64), torch.rand(6, 3001) < share
    features = torch.randn(6, groups, 5, dtype=torch.float64).squeeze(1).requires_grad_()
    documents, labels = truth.nonzero().T
    targets = Shortlists(torch.full((3001,), 0.01).numpy(), 100, groups).draw(
        Targets(documents, labels), torch.Generator()
    )
    listed, log_weights = targets.shortlist
    real = log_weights != PADDING_LOG_WEIGHT
    assert torch.equal(listed[targets.labels], labels) and real[targets.labels].all()
    assert 90 <= real.sum() == len(listed[real].unique()) <= 100 + groups + len(labels)
    logits, counts = head(features)[:, listed[real]], log_weights[real].double().exp()
    expected = binary_cross_entropy_with_logits(logits, truth[:, listed[real]].double(), counts, reduction="sum")
    found, weights = binary_cross_entropy(head, features, targets, floor=1e-9), [features, head.weight, head.bias]
    assert_close(
        [found, *torch.autograd.grad(found, weights)],
        [expected, *torch.autograd.grad(expected, weights)],
        rtol=1e-6,
        atol=1e-6,
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_the_mean_gradient_is_that_of_all_labels_for_rare_and_frequent_ones_alike(groups):
    torch.manual_seed(0)
    frequencies, head = torch.logspace(-2.5, -0.5, 42), LabelHead(3, 42, groups)
    head.start_at(frequencies)
    shortlists, features = Shortlists(frequencies.numpy(), 12, groups), torch.randn(8, groups, 3).squeeze(1)
    targets = Targets(*(torch.rand(8, 42) < frequencies).nonzero().T)
    [exact] = torch.autograd.grad(binary_cross_entropy(head, features, targets), head.bias)
    for _ in range(400):
        binary_cross_entropy(
            head, features, shortlists.draw(targets, torch.default_generator), 1 / 400, 0.02
        ).backward()
    assert_close(head.bias.grad, exact, rtol=0.35, atol=0.005)
    assert head.bias.grad[:10].sum().item() == pytest.approx(exact[:10].sum().item(), rel=0.1)


@pytest.mark.parametrize("head", ["summed", "topic"])
def test_a_model_learns_from_shortlists(head, monkeypatch):
    sizes, draw = [], Shortlists.draw

    def watched(*arguments):
        targets = draw(*arguments)
        sizes.append((targets.shortlist.log_weights != PADDING_LOG_WEIGHT).sum())
        return targets

    monkeypatch.setattr(Shortlists, "draw", watched)
    texts, labels = [f"a{i} b{i}" for i in range(101)], [[f"x{i}", f"y{i}"] for i in range(101)]
    options = {"head": head, "topics": 3, "shortlist": 30, "batch_size": 16, "embedding_dim": 64, "epochs": 6}
    model = fit([f"{text} {word}" for word in "xyz" for text in texts], labels * 3, progress=False, **options)
    assert 0 < max(sizes) <= 30 + 2 * 16
    assert model.evaluate(texts, labels)["R@3"] > 0.95
