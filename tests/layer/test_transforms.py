"""TAE under autocast, checkpointing, `torch.func` and second derivatives."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

from problems import (
    EXTRAS,
    assert_near,
    both_weightings,
    every_layout,
    make_batch,
    make_layer,
    make_packed,
    make_problem,
    step,
)
from targets import CPU


def loss_of(layer):
    return lambda weights, hidden, mask: functional_call(layer, weights, (hidden, mask)).square().sum()


@both_weightings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast(target, architecture, dtype, input_dtype):
    layer, twin = make_layer(target, architecture)
    hidden, mask = make_batch(target, dtype=input_dtype)
    found = step(layer, hidden, mask, torch.autocast(target.device, dtype)(layer.forward))  # the backward is outside
    assert [tensor.dtype for tensor in found] == [dtype, input_dtype] + [torch.float32] * (len(found) - 2)
    tolerance = 4 * max(torch.finfo(dtype).eps, torch.finfo(input_dtype).eps)
    expected = step(twin, hidden.float(), mask)
    largest = max(tensor.norm() for tensor in expected[1:])
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert (ours - exact).norm() <= tolerance * (largest if index else exact.norm())


@pytest.mark.parametrize("indexed", [False, True], ids=["packed", "indexed"])
def test_autocast_and_checkpointing_on_packed_input(target, indexed):
    layer, _ = make_layer(target, {})
    hidden, layout = make_packed(target, indexed=indexed)

    @torch.autocast(target.device, torch.bfloat16)
    def call(hidden, **layout):
        output, attention = checkpoint(layer, hidden, **layout, return_attention=True, use_reentrant=False)
        assert {tensor.dtype for tensor in (output, *attention)} == {torch.bfloat16}
        return output

    found = step(layer, hidden, layout, call)
    assert {gradient.dtype for gradient in found[1:]} == {torch.float32}
    expected = step(layer.bfloat16(), hidden.bfloat16(), layout)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def test_a_backward_inside_autocast(target):
    layer, _ = make_layer(target, {})
    batch, autocast = make_batch(target), torch.autocast(target.device, torch.bfloat16)
    with autocast:
        inside = step(layer, *batch)
    torch.testing.assert_close(inside, step(layer, *batch, autocast(layer.forward)), rtol=0.02, atol=0.02)


@both_weightings
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(target, architecture, reentrant):
    layer, twin = make_layer(target, architecture)
    hidden, mask = make_batch(target)
    checkpoint(layer, hidden, mask, use_reentrant=reentrant).square().sum().backward()
    assert_near([leaf.grad for leaf in (hidden, *layer.parameters())], step(twin, hidden, mask)[1:])


@both_weightings
def test_grad_uses_the_fused_backward(target, calls, architecture):
    layer, twin = make_layer(target, architecture)
    arguments = dict(layer.named_parameters()), *make_batch(target)
    assert_near(grad(loss_of(layer), (0, 1))(*arguments), grad(loss_of(twin), (0, 1))(*arguments))
    assert calls == {"forward": 1, "backward": 1}


@both_weightings
@pytest.mark.parametrize("grad_mode", [True, False], ids=["grad", "no_grad"])
@pytest.mark.parametrize("dims", [(0, 0), (1, None), (None, 0)], ids=str)
def test_vmap_over_inputs(target, architecture, grad_mode, dims):
    layers = make_layer(target, architecture)
    hidden, mask = make_batch(target, 4)
    batch = [
        tensor[:2] if dim is None else tensor.unflatten(0, (2, 2)).movedim(0, dim)
        for tensor, dim in zip((hidden, mask.long()), dims, strict=True)
    ]
    with torch.set_grad_enabled(grad_mode):
        outputs = [vmap(layer, dims)(*batch) for layer in layers]
    assert_near(*outputs)
    if grad_mode:
        leaves = [[hidden, *layer.parameters()] for layer in layers]
        assert_near(*map(partial(torch.autograd.grad, retain_graph=True), (x.square().sum() for x in outputs), leaves))


@both_weightings
def test_per_sample_gradients(target, architecture):
    layer, twin = make_layer(target, architecture)
    hidden, mask = make_batch(target)
    arguments = dict(layer.named_parameters()), hidden[:, None], mask[:, None]
    assert_near(*(vmap(grad(loss_of(model)), (None, 0, 0))(*arguments) for model in (layer, twin)))


def test_vmap_over_packed_input():
    hidden, layout = make_packed(CPU, indexed=True)

    def transformed(layer):
        def loss(hidden):
            return layer.attention(hidden, **layout).share.square().sum()

        return vmap(torch.func.grad_and_value(loss))(torch.stack([hidden, -hidden]))

    assert_near(*map(transformed, make_layer(CPU, {})))


@both_weightings
def test_vmap_over_stacked_weights(target, architecture):
    (layer, twin), (other, _) = (make_layer(target, architecture, seed=seed) for seed in (0, 1))
    arguments = torch.func.stack_module_state([layer, other])[0], *make_batch(target)
    transformed = (vmap(torch.func.grad_and_value(loss_of(model)), (0, None, None)) for model in (layer, twin))
    assert_near(*(function(*arguments) for function in transformed))


@both_weightings
def test_jacobians(target, architecture):
    hidden, mask = make_batch(target, 1, 3)
    slices = (lambda hidden, layer=layer: layer(hidden, mask)[0, :2] for layer in make_layer(target, architecture))
    assert_near(*(torch.func.jacrev(function)(hidden) for function in slices))


def _gradgradcheck(target, architecture, **options):
    sizes = {"length": 3, "width": 3, "topics": 2, "attention_dim": 2}
    problem = make_problem(target, architecture, dtype=torch.float64, **sizes, **options)

    def encode(*tensors):
        named = dict(zip(problem.tensors, tensors, strict=True))
        return tuple(problem.results(named, target.backend, problem.layout).values())

    tensors = [tensor.requires_grad_() for tensor in problem.tensors.values()]
    assert torch.autograd.gradgradcheck(encode, tensors, fast_mode=True)


@both_weightings
def test_gradgradcheck(target, architecture):
    _gradgradcheck(target, architecture)


@both_weightings
@every_layout
def test_gradgradcheck_of_every_result(architecture, layout):
    _gradgradcheck(CPU, architecture, layout=layout, extras=EXTRAS)


@both_weightings
def test_a_gradient_penalty_and_a_third_derivative(architecture):
    hidden, mask = make_batch(CPU, dtype=torch.float64)

    def derivatives(layer):
        value = layer(hidden, mask)
        for _ in range(3):
            value, weight = torch.autograd.grad(value.square().sum(), (hidden, layer.key_weight), create_graph=True)
            yield value, weight

    torch.testing.assert_close(*(list(derivatives(layer)) for layer in make_layer(CPU, architecture, torch.float64)))


@pytest.mark.launches_nothing
@pytest.mark.parametrize("frozen", [False, True])
def test_forward_mode_raises(target, frozen):
    layer = make_layer(target, {})[0].requires_grad_(not frozen)
    hidden = make_batch(target)[0].detach()
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(layer, (hidden,), (hidden,))
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        layer(forward_ad.make_dual(hidden, hidden))
