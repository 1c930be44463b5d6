"""Packed, jagged and indexed input, and gradients that come back through the attention."""

import re
from dataclasses import replace

import pytest
import torch

from problems import (
    EXTRAS,
    assert_accurate,
    assert_identical,
    assert_near,
    both_weightings,
    every_architecture,
    make_layer,
    make_packed,
    make_problem,
    step,
)
from tae_fast import TAE
from targets import CPU

SHARED = {"per_topic": False, "gate": "topic"}
unpadded = pytest.mark.parametrize("layout", ["packed", "indexed"])


def _with_lengths(target, architecture, lengths, **options):
    problem = make_problem(target, architecture, batch=len(lengths), length=max(lengths), **options)
    problem.mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(target.device)
    return problem


@both_weightings
@unpadded
def test_empty_documents_first_last_and_together(kernels, architecture, layout):
    lengths = [0, 0, 5, 0, 0, 0, 64, 1, 33, 0]
    problem = _with_lengths(kernels, architecture, lengths, layout=layout, extras=EXTRAS)
    found = assert_accurate(replace(problem, positions=torch.int32), kernels)
    assert not found["output"][torch.tensor(lengths) == 0].any()


@both_weightings
@unpadded
def test_a_long_document_among_short_ones(target, architecture, layout):
    lengths = [3, 2100 if target.simulated else 100_000, 1, 7]
    assert_accurate(_with_lengths(target, architecture, lengths, layout=layout, rows=50, extras=["share"]), target)


@pytest.mark.parametrize("hint", [-1, 0, 1, 70, 2**40])
def test_no_max_length_gives_a_wrong_result(target, hint):
    assert_accurate(replace(_with_lengths(target, SHARED, [70, 2], layout="packed"), max_length=hint), target)


@pytest.mark.launches_nothing
@unpadded
@pytest.mark.parametrize("batch", [0, 2])
def test_no_tokens_give_zeros(target, layout, batch):
    problem = make_problem(target, SHARED, batch=batch, layout=layout, extras=["weights", "share", "topic_vectors"])
    problem.mask[:] = False
    found = problem.run(target.backend)
    assert found["output"].shape == (batch, 12) and not any(tensor.any() for tensor in found.values())


@both_weightings
def test_a_row_that_every_token_uses(kernels, architecture):
    problem = make_problem(kernels, architecture, batch=3, length=70, layout="indexed", extras=["topic_vectors"])
    problem.index[:] = 1
    assert_accurate(problem, kernels, cancelling=True)


@every_architecture
def test_a_row_that_no_token_uses_has_no_effect(kernels, architecture):
    problem = make_problem(kernels, architecture, length=21, layout="indexed", rows=100, extras=EXTRAS)
    clean = assert_accurate(problem, kernels)
    unused = ~torch.isin(torch.arange(100, device=kernels.device), problem.index[problem.mask])
    problem.tensors["hidden"][unused] = torch.tensor([torch.nan, torch.inf, -torch.inf] * 4).to(kernels.device)
    assert_identical(problem.run(kernels.backend), clean)
    assert not clean["hidden"][unused].any()


@both_weightings
@unpadded
def test_a_nan_stays_in_its_document(kernels, architecture, layout):
    problem = make_problem(kernels, architecture, batch=3, layout=layout, rows=27, extras=EXTRAS)
    problem.index = None if layout == "packed" else torch.arange(27, device=kernels.device).view(3, 9)
    clean = problem.run(kernels.backend)
    problem.tensors["hidden"].view(3, 9, 12)[1, 0, 3] = torch.nan
    found = problem.run(kernels.backend)
    assert found["output"][1].isnan().all()
    for name in "output", "hidden", "result topic_vectors":
        torch.testing.assert_close(found[name].view(3, -1)[::2], clean[name].view(3, -1)[::2])


@every_architecture
def test_junk_that_comes_back_to_padding_is_ignored(kernels, architecture):
    problem = make_problem(kernels, architecture, length=21, mask="holes", extras=EXTRAS)
    clean = assert_accurate(problem, kernels)
    padding = ~problem.mask
    problem.extras["weights"].mT[padding] = problem.extras["share"][padding] = torch.nan
    problem.tensors["hidden"][padding] = torch.nan
    assert_identical(problem.run(kernels.backend), clean)


@both_weightings
@pytest.mark.parametrize("wanted", [("hidden",), ("topics",), ("key_weight",), ("gate_up",)], ids="+".join)
def test_frozen_parts(target, architecture, wanted):
    assert_accurate(make_problem(target, architecture, layout="indexed", extras=EXTRAS), target, wanted)


@both_weightings
def test_an_entropy_loss_alone_trains_the_scores(target, calls, architecture):
    hidden, layout = make_packed(target)

    def gradients(layer):
        entropy = torch.special.entr(layer.attention(hidden, **layout).weights).sum()
        return torch.autograd.grad(entropy, [hidden, layer.topics, layer.key_weight, layer.score_weight])

    found, expected = map(gradients, make_layer(target, architecture))
    assert_near(found, expected)
    assert all(gradient.any() for gradient in found) and calls["backward"] == 1


def test_an_entropy_loss_survives_weights_that_underflow(kernels):
    layer, _ = make_layer(kernels, SHARED)
    layer.score_weight.detach().mul_(100)
    hidden, layout = make_packed(kernels, (40, 9))
    weights = layer.attention(hidden, **layout).weights
    assert (weights == 0).any()
    found, expected = (
        torch.autograd.grad(torch.special.entr(tensor).sum(), [hidden, layer.key_weight], retain_graph=True)
        for tensor in (weights, weights[weights > 0])
    )
    torch.testing.assert_close(found, expected)


def test_every_form_of_packed_input_agrees():
    layer, twin = make_layer(CPU, SHARED)
    padded, lengths = torch.randn(3, 6, 12, requires_grad=True), torch.tensor([4, 0, 6])
    mask, offsets = torch.arange(6) < lengths[:, None], torch.tensor([0, 4, 4, 10])
    forms = [
        lambda: layer(padded[mask][None], offsets=offsets),
        lambda: layer(padded[mask], offsets=offsets.repeat_interleave(2)[::2]),
        lambda: layer(torch.nested.as_nested_tensor(list(padded[mask].split([4, 0, 6])), layout=torch.jagged)),
        lambda: layer(torch.nested.narrow(padded, 1, torch.zeros_like(lengths), lengths, layout=torch.jagged)),
    ]
    for form in forms:
        assert_near(step(layer, padded, None, lambda *_, form=form: form()), step(twin, padded, mask))


BAD_VALUES = {
    "as for EmbeddingBag": ([0, 2], None, "must end at the number of tokens"),
    "past the end": ([0, 2, 2**30], None, "must end at the number of tokens"),
    "falling": ([0, 4, 2, 5], None, "must never fall"),
    "far outside": ([0, -(2**40), 2**40, 5], None, "must never fall"),
    "lengths": ([2, 5], None, "must start at 0"),
    "no document": ([0], None, "must end at the number of tokens"),
    "index of -1": ([0, 2], [0, -1], "index must lie in"),
    "index of R": ([0, 2], [5, 0], "index must lie in"),
    "index of 2^32": ([0, 2], [2**32, 0], "index must lie in"),
}


@pytest.mark.launches_nothing
@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_offsets_and_indices_are_refused(target, case):
    if target.device == "cuda":
        pytest.skip("a device-side assert ends the process's CUDA context; test_gpu.py tries it in a child")
    offsets, index, message = BAD_VALUES[case]
    for layer in make_layer(target, SHARED):
        with pytest.raises(Exception, match=message):
            layer(torch.ones(5, 12), offsets=torch.tensor(offsets), index=index and torch.tensor(index))


ROWS, OFFSETS = torch.zeros(5, 4), torch.tensor([0, 2, 5])
JAGGED = torch.nested.nested_tensor_from_jagged(ROWS, OFFSETS)
BAD_CALLS = {
    "Packed tokens need `offsets`": {"hidden": ROWS},
    "index needs offsets": {"hidden": ROWS, "index": OFFSETS},
    "either a mask or offsets": {"hidden": ROWS, "offsets": OFFSETS, "mask": torch.ones(5)},
    "[1, tokens, hidden_size], but has [2, 5, 4]": {"hidden": ROWS.expand(2, 5, 4), "offsets": OFFSETS},
    "[tokens, 4], but has [4, 5]": {"hidden": ROWS.T, "offsets": OFFSETS},
    "offsets must be a tensor, but is a list": {"hidden": ROWS, "offsets": [0, 5]},
    "offsets must be int32 or int64": {"hidden": ROWS, "offsets": OFFSETS.float()},
    "offsets must be on hidden's device": {"hidden": ROWS, "offsets": OFFSETS.to("meta")},
    "but is empty": {"hidden": ROWS, "offsets": OFFSETS[:0]},
    "index must have one dimension": {"hidden": ROWS, "offsets": OFFSETS, "index": OFFSETS[None]},
    "max_length must be an integer": {"hidden": ROWS, "offsets": OFFSETS, "max_length": 2.5},
    "holds its own offsets": {"hidden": JAGGED, "offsets": OFFSETS},
    "[batch, j, hidden_size]": {"hidden": JAGGED.mT},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_what_was_expected(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        TAE(4)(**BAD_CALLS[message])


def test_one_topic_is_the_attention_of_abmil_and_nrms():
    """Both score an instance as w . tanh(V h + b), where ABMIL may leave b out. The one query is that b."""
    layer, bag = TAE(12, 1, attention_dim=8), torch.randn(9, 12)
    attention = torch.nn.Sequential(torch.nn.Linear(12, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1, bias=False))
    attention.load_state_dict(
        {
            "0.weight": layer.key_weight,
            "0.bias": layer.query_weight @ layer.topics[0],
            "2.weight": layer.score_weight[None],
        }
    )
    expected = attention(bag).softmax(0).T
    torch.testing.assert_close(layer.attention(bag[None]).weights[0], expected)
    torch.testing.assert_close(layer.topic_vectors(bag[None])[0], expected @ bag)
