import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from tae_fast.classify import fit
from tae_fast.classify.networks.head import LabelHead, Targets
from tae_fast.classify.training.shortlist import NEVER, Shortlists


@pytest.mark.parametrize("groups", [1, 7, 32])
@pytest.mark.parametrize("share", [0, 0.003, 0.3])
def test_the_loss_is_that_of_the_listed_labels_which_hold_every_true_one(groups, share):
    torch.manual_seed(0)
    head, truth = LabelHead(5, 3001, groups, dtype=torch.float64), torch.rand(6, 3001) < share
    features = torch.randn(6, groups, 5, dtype=torch.float64).squeeze(1).requires_grad_()
    documents, labels = truth.nonzero().T
    targets = Shortlists(torch.full((3001,), 0.01).numpy(), 100, groups).draw(Targets(documents, labels), 6)
    listed, offsets = targets.shortlist
    real = offsets != NEVER
    assert torch.equal(listed[targets.labels], labels) and real[targets.labels].all()
    assert 90 <= real.sum() == len(listed[real].unique()) <= 100 + groups + len(labels)
    logits = head(features)[:, listed[real]] + offsets[real]
    expected = binary_cross_entropy_with_logits(logits, truth[:, listed[real]].double(), reduction="sum")
    found, weights = head.loss(features, targets, floor=1e-9), [features, head.weight, head.bias]
    assert_close([found, *torch.autograd.grad(found, weights)], [expected, *torch.autograd.grad(expected, weights)])


@pytest.mark.parametrize("groups", [1, 4])
def test_an_offset_is_minus_the_log_of_how_often_a_wrong_document_meets_the_label(groups):
    torch.manual_seed(0)
    frequencies, met, wrong, shares = torch.logspace(-2.5, -0.5, 42), *torch.zeros(3, 42)
    shortlists = Shortlists(frequencies.numpy(), 8, groups)
    for truth in torch.rand(1500, 8, 42) < frequencies:
        listed, offsets = shortlists.draw(Targets(*truth.nonzero().T), 8).shortlist
        listed, offsets, lacking = listed[offsets != NEVER], offsets[offsets != NEVER], (~truth).sum(0)
        met[listed] += lacking[listed]
        wrong += lacking
        shares[listed] = (-offsets).exp()
    assert_close(met / wrong, shares, atol=0.05, rtol=0)


@pytest.mark.parametrize("head", ["summed", "topic"])
def test_a_model_learns_from_shortlists(head, monkeypatch):
    sizes, draw = [], Shortlists.draw

    def watched(*arguments):
        targets = draw(*arguments)
        sizes.append((targets.shortlist.offsets != NEVER).sum())
        return targets

    monkeypatch.setattr(Shortlists, "draw", watched)
    texts, labels = [f"a{i} b{i}" for i in range(101)], [[f"x{i}", f"y{i}"] for i in range(101)]
    options = {"head": head, "topics": 3, "shortlist": 30, "batch_size": 16, "embedding_dim": 64, "epochs": 6}
    model = fit(texts * 3, labels * 3, progress=False, **options)
    assert 0 < max(sizes) <= 30 + 2 * 16
    assert model.evaluate(texts, labels)["R@3"] > 0.95
