"""`score_bias`: one differentiable number for each token, added to its scores."""

import io
import re

import onnxruntime
import pytest
import torch

from problems import (
    ARCHITECTURES,
    DTYPES,
    EXTRAS,
    LAYOUTS,
    assert_accurate,
    assert_identical,
    assert_near,
    both_weightings,
    every_architecture,
    every_layout,
    make_batch,
    make_layer,
    make_packed,
    make_problem,
)
from tae_fast import TAE, released
from targets import CPU

SIZES = {"length": 37, "width": 21, "topics": 19, "attention_dim": 35}


@both_weightings
@pytest.mark.parametrize("layout, dtype", list(zip(["jagged", *LAYOUTS], DTYPES, strict=True)), ids=str)
def test_parity_of_every_result(kernels, architecture, layout, dtype):
    sizes = SIZES | {"topics": 5} if kernels.simulated else SIZES
    options = {"dtype": dtype, "layout": layout, "extras": EXTRAS, "biased": True}
    assert "score_bias" in assert_accurate(make_problem(kernels, architecture, **options, **sizes), kernels)


@every_architecture
def test_parity_in_long_documents(target, architecture):
    problem = make_problem(target, architecture, length=300, layout="indexed", mask="holes", biased=True)
    assert_accurate(problem, target)


@every_layout
def test_first_and_second_derivatives(target, calls, layout):
    sizes = {"length": 4, "width": 3, "topics": 2, "attention_dim": 3, "dtype": torch.float64}
    problem = make_problem(target, {"gate": "topic"}, layout=layout, extras=EXTRAS, biased=True, **sizes)

    def encode(*tensors):
        named = dict(zip(problem.tensors, tensors, strict=True))
        return tuple(problem.results(named, target.backend, layout).values())

    tensors = [tensor.requires_grad_() for tensor in problem.tensors.values()]
    assert torch.autograd.gradcheck(encode, tensors, fast_mode=True) and calls["backward"]
    assert target != CPU or torch.autograd.gradgradcheck(encode, tensors, fast_mode=True)


@both_weightings
@pytest.mark.parametrize("wanted", [("score_bias",), ("score_bias", "gate_up"), ("hidden",)], ids="+".join)
def test_frozen_parts(target, calls, architecture, wanted):
    assert_accurate(make_problem(target, architecture, layout="indexed", biased=True), target, wanted)
    assert calls == {"forward": 1, "backward": 1}


@both_weightings
def test_a_bias_of_ln_c_is_c_copies(target, architecture):
    layer, _ = make_layer(target, architecture)
    rows, layout = make_packed(target, (4, 0, 7), indexed=True)
    counts = torch.randint(4, (11,), device=target.device)
    ends = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    copies = {"offsets": ends[layout["offsets"]], "index": layout["index"].repeat_interleave(counts)}
    for call in layer, layer.topic_vectors:
        assert_near(call(rows, **layout, score_bias=counts.log()), call(rows, **copies))


@both_weightings
@every_layout
def test_minus_infinity_is_as_padding(kernels, architecture, layout):
    """It covers the start of one document, longer than any tile, and the whole of another."""
    options = {"batch": 3, "length": 150, "mask": "none", "layout": layout, "extras": EXTRAS, "biased": True}
    problem = make_problem(kernels, architecture, **options)
    absent = torch.rand(3, 150, device=kernels.device) < 0.3
    absent[0, :130] = absent[1] = True
    problem.tensors["score_bias"][absent] = -torch.inf
    found = assert_accurate(problem, kernels)
    assert not (found["output"][1].any() or found["result topic_vectors"][1].any())
    assert not (found["score_bias"][absent].any() or found["result weights"].mT[absent].any())
    plain = problem.run("reference", layout=layout)
    problem.mask = ~absent
    assert_near(plain, problem.run("reference"))


@both_weightings
def test_junk_at_padding_has_no_effect(kernels, architecture):
    problem = make_problem(kernels, architecture, length=21, mask="holes", extras=EXTRAS, biased=True)
    clean = problem.run(kernels.backend)
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf] * 14, device=kernels.device).view(2, 21)
    problem.tensors["score_bias"] = problem.tensors["score_bias"].where(problem.mask, junk)
    assert_identical(assert_accurate(problem, kernels), clean)
    assert not clean["score_bias"][~problem.mask].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_stays_in_its_document(kernels, value):
    problem = make_problem(kernels, {"gate": "topic"}, batch=3, biased=True)
    clean = problem.run(kernels.backend)
    problem.tensors["score_bias"][1, 0] = value
    found = problem.run(kernels.backend)
    assert found["output"][1].isnan().all() and not found["score_bias"][~problem.mask].any()
    for name in "output", "hidden", "score_bias":
        torch.testing.assert_close(found[name][::2], clean[name][::2])


@pytest.mark.parametrize("shift", [1e4, -1e4, torch.finfo(torch.float32).min])
def test_a_huge_bias_draws_no_padding_in(kernels, shift):
    problem = make_problem(kernels, {"gate": "topic"}, mask="holes", extras=["weights"], biased=True)
    problem.tensors["score_bias"] += shift
    for backend in kernels.backend, "reference":
        weights = problem.run(backend, wanted=())["result weights"]
        assert_near(weights.sum(2), weights.new_ones(2, 3))


def test_a_strided_float32_bias_keeps_its_digits_under_autocast(target):
    layer, twin = make_layer(target, {})
    hidden, mask = make_batch(target)
    bias = (1000 + torch.randn(7, 2, device=target.device)).requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        found = layer(hidden, mask, score_bias=bias.T)
    expected = twin(hidden, mask, score_bias=bias.T)
    (ours,), (plain,) = (torch.autograd.grad(output.sum(), bias) for output in (found, expected))
    assert found.dtype == torch.bfloat16 and (found - expected).norm() < 0.03 * expected.norm()
    assert ours.dtype == torch.float32 and (ours - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize(
    "bias, message",
    [
        (torch.ones(3), "each token, [5]"),
        (torch.ones(5, 1), "has the shape [5, 1]"),
        (torch.ones(5, dtype=torch.long), "has torch.int64"),
        (torch.ones(5, device="meta"), "is on meta"),
        (1.0, "is a float"),
    ],
)
def test_a_bad_bias_is_named(bias, message):
    layout = {"offsets": torch.tensor([0, 5]), "index": torch.tensor([0, 1, 2, 1, 0])}
    with pytest.raises((TypeError, ValueError), match=f"score_bias.*{re.escape(message)}"):
        TAE(4)(torch.ones(3, 4), **layout, score_bias=bias)


def test_no_tokens_give_an_empty_gradient():
    bias = torch.ones(2, 0, requires_grad=True)
    TAE(4)(torch.ones(2, 0, 4), score_bias=bias).sum().backward()
    assert bias.grad.shape == (2, 0)


def test_the_released_layers_other_results_take_it():
    layer, hidden, bias = released.TAE(2, 3, 4), torch.randn(2, 5, 4), torch.randn(2, 5)
    assert_near(layer.topic_vectors(hidden, score_bias=bias), layer.to_plain().topic_vectors(hidden, score_bias=bias))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_vmap(in_dims):
    layer, twin = make_layer(CPU, {})
    stacks = torch.randn(3, 2, 7, 12), torch.randn(3, 2, 7)
    given = [stack[0] if dim is None else stack for stack, dim in zip(stacks, in_dims, strict=True)]

    def mapped(layer):
        each = torch.func.grad_and_value(lambda hidden, bias: layer(hidden, score_bias=bias).square().sum(), 1)
        with torch.no_grad():
            outputs = torch.vmap(lambda hidden, bias: layer(hidden, score_bias=bias), in_dims)(*given)
        return outputs, torch.vmap(each, in_dims)(*given)

    assert_near(mapped(layer), mapped(twin))


def _batch(indexed, *lengths):
    if indexed:
        hidden, keywords = make_packed(CPU, lengths, indexed=True)
    else:
        hidden, mask = make_batch(CPU, len(lengths), max(lengths))
        keywords = {"mask": mask}
    bias = torch.randn(keywords["index" if indexed else "mask"].shape)
    bias.view(-1)[: lengths[0] if indexed else max(lengths)] = -torch.inf  # the whole first document
    return hidden, {**keywords, "score_bias": bias.requires_grad_()}


def _step(call, hidden, keywords):
    output = call(hidden, **keywords)
    return output, *torch.autograd.grad(output.square().sum(), [hidden, keywords["score_bias"]])


def _dynamic(hidden, keywords):
    dims = dict.fromkeys(range(hidden.dim() - 1), torch.export.Dim.DYNAMIC)
    return dict.fromkeys(("hidden", *keywords), dims)


padded_and_indexed = pytest.mark.parametrize("name, indexed", [("shared-topic", True), ("per_topic-feature", False)])


@padded_and_indexed
def test_one_compilation_serves_every_shape(name, indexed):
    torch._dynamo.reset()
    layer, twin = make_layer(CPU, ARCHITECTURES[name])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, lengths in enumerate([(4, 0, 9, 2, 11), (3, 5)]):
        batch = _batch(indexed, *lengths)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_near(_step(compiled, *batch), _step(twin, *batch))


@padded_and_indexed
def test_an_exported_model_trains_at_a_new_shape(name, indexed):
    layer, twin = make_layer(CPU, ARCHITECTURES[name])
    (hidden, keywords), file = _batch(indexed, 4, 7), io.BytesIO()
    torch.export.save(torch.export.export(layer, (hidden,), keywords, dynamic_shapes=_dynamic(hidden, keywords)), file)
    loaded, batch = torch.export.load(io.BytesIO(file.getvalue())).module(), _batch(indexed, 9, 2, 0, 13)
    assert_near(_step(loaded, *batch), _step(twin, *batch))


@padded_and_indexed
def test_onnxruntime_runs_the_export_at_a_new_shape(name, indexed):
    layer, twin = make_layer(CPU, ARCHITECTURES[name])
    hidden, keywords = _batch(indexed, 4, 7)
    program = torch.onnx.export(layer.eval(), (hidden,), kwargs=keywords, dynamic_shapes=_dynamic(hidden, keywords))
    hidden, keywords = _batch(indexed, 9, 2, 0, 13)
    feed = {name: tensor.detach().numpy() for name, tensor in {"hidden": hidden, **keywords}.items()}
    (found,) = onnxruntime.InferenceSession(program.model_proto.SerializeToString()).run(None, feed)
    assert_near(torch.from_numpy(found), twin(hidden, **keywords))
