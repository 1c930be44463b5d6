"""The gate s = sigmoid(W4 relu(W5 z)), the paper's equation (5), and its derivative, for one document.

z is called the summary, W5 `gate_down`, W4 `gate_up`, and relu(W5 z) the bottleneck. The summary, the gate and their
gradients are [PC] and have the accumulation dtype. plan.py explains the letters.
"""

from typing import Any

import triton
import triton.language as tl

from tae_fast.kernels.primitives import load_rows, load_upcast


@triton.jit
def _bottleneck(
    summary: tl.tensor, gate_down_ptr: tl.tensor, gate_up_ptr: tl.tensor, units: tl.tensor, plan: tl.constexpr
) -> tuple[Any, Any, Any]:
    """Returns these `units` of the bottleneck, [BR], and their rows of W5 and columns of W4, both [BR, PC]."""
    channels = tl.arange(0, plan.padded_channels)[None, :]
    unit_mask = units < plan.gate_dim
    down = load_rows(gate_down_ptr, units, unit_mask, plan.gate_channels, plan.padded_channels)
    up_ptrs = gate_up_ptr + channels * plan.gate_dim + units[:, None]
    up = load_upcast(up_ptrs, unit_mask[:, None] & (channels < plan.gate_channels))
    bottleneck = tl.sum(down * summary[None, :], 1)
    return tl.where(bottleneck < 0, 0, bottleneck), down, up  # `tl.maximum` would turn NaN into 0.


@triton.jit
def compute_gate(summary: tl.tensor, gate_down_ptr: tl.tensor, gate_up_ptr: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    logits = tl.full([plan.padded_channels], 0, summary.dtype)
    for first_unit in range(0, plan.gate_dim, plan.gate_step):
        units = first_unit + tl.arange(0, plan.gate_step)
        bottleneck, _down, up = _bottleneck(summary, gate_down_ptr, gate_up_ptr, units, plan)
        logits += tl.sum(up * bottleneck[:, None], 0)
    return 1 / (1 + tl.exp(-logits))


@triton.jit
def gate_backward(
    summary: tl.tensor,
    grad_gate: tl.tensor,
    gate_down_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    gate_factors_ptr: tl.tensor,  # [C + 2G] out, for this document
    stores_factors: tl.tensor,  # Several programs may compute one document's gate, and only one of them stores.
    plan: tl.constexpr,
) -> tuple[Any, Any]:
    """Returns the gate, computed again, and the summary's gradient.

    The gradients of W4 and W5 are sums of outer products over all documents, which `reduction_kernel` takes later. So
    this stores their factors: the logits' gradient, [C], the bottleneck, [G], and the bottleneck's gradient, [G].
    """
    channels = tl.arange(0, plan.padded_channels)
    gate = compute_gate(summary, gate_down_ptr, gate_up_ptr, plan)
    grad_logits = grad_gate * gate * (1 - gate)
    if stores_factors:
        tl.store(gate_factors_ptr + channels, grad_logits, channels < plan.gate_channels)
    grad_summary = tl.full([plan.padded_channels], 0, summary.dtype)
    for first_unit in range(0, plan.gate_dim, plan.gate_step):
        units = first_unit + tl.arange(0, plan.gate_step)
        bottleneck, down, up = _bottleneck(summary, gate_down_ptr, gate_up_ptr, units, plan)
        grad_bottleneck = tl.where(bottleneck <= 0, 0, tl.sum(up * grad_logits[None, :], 1))  # [BR]
        grad_summary += tl.sum(down * grad_bottleneck[:, None], 0)
        if stores_factors:
            bottleneck_ptr = gate_factors_ptr + plan.gate_channels
            tl.store(bottleneck_ptr + units, bottleneck, units < plan.gate_dim)
            tl.store(bottleneck_ptr + plan.gate_dim + units, grad_bottleneck, units < plan.gate_dim)
    return gate, grad_summary
