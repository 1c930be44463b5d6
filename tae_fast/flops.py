"""Tells `torch.utils.flop_counter.FlopCounterMode` how much work the layer's ops do.

As for torch's own ops, only matrix products count, a multiply-add counts as two operations, and the count follows from
the shapes alone. The products are those of the paper's equations, so every backend reports the same number. Padding
counts, although a backend may skip it, and a product that a backward repeats to save memory does not.
"""

from typing import Any, NamedTuple

import torch

from tae_fast import ops
from tae_fast.backends.interface import Needs
from tae_fast.import_hook import after_import


class _Products(NamedTuple):
    """The operations in each matrix product of the forward. The gradient of either factor takes as many again."""

    keys: int  # W3 h_j of equation (2)
    scores: int  # w1 . tanh(...) of equation (2)
    pooling: int  # equation (3)
    gate_layer: int  # either W4 or W5 of equation (5)


def _products(call: ops.Call) -> _Products:
    width = call.hidden.shape[-1]
    rows = call.hidden.numel() // width
    tokens = rows if call.index is None else call.index.shape[0]
    documents = call.hidden.shape[0] if call.offsets is None else call.offsets.shape[0] - 1
    return _Products(
        keys=2 * rows * call.key_weight.numel(),
        scores=2 * rows * call.queries.numel(),
        pooling=2 * tokens * call.queries.shape[0] * width,
        gate_layer=0 if call.with_vectors else 2 * documents * call.gate_down.numel(),
    )


def _forward_flops(*arguments: Any, out_val: Any = None, **keywords: Any) -> int:
    products = _products(ops.Call(*arguments, **keywords))
    return products.keys + products.scores + products.pooling + 2 * products.gate_layer


def _backward_flops(*arguments: Any, out_val: Any = None) -> int:
    """Counts only the gradients that are needed, as autograd would in plain PyTorch."""
    call, backward = ops.split(arguments)
    products, needs = _products(call), Needs(*backward.needs)
    through_tanh = needs.values or needs.queries or needs.key_weight
    # For each product, whether its first and its second factor need a gradient.
    factors = [
        (products.keys, needs.values, needs.key_weight),
        (products.scores, through_tanh, needs.score_weight),
        (products.pooling, needs.softmax, needs.values),
        (products.gate_layer, needs.softmax, needs.gate_down),
        (products.gate_layer, needs.softmax or needs.gate_down, needs.gate_up),
    ]
    return sum(flops * (bool(first) + bool(second)) for flops, first, second in factors)


def _register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.tae_fast.encode, get_raw=True)(_forward_flops)
    register_flop_formula(torch.ops.tae_fast.encode_backward, get_raw=True)(_backward_flops)


def register_with_flop_counter() -> None:
    """Waits until the program imports the counter, because that also imports Triton, which takes a while."""
    after_import("torch.utils.flop_counter", _register)
