"""The one matrix product of the GPU backends that a plain `torch.mm` would get wrong: a sum over all tokens.

cuBLAS splits so long a sum into parts, and torch by default lets it add the parts in the result's dtype. So the half
types ask for a float32 result.
"""

from functools import cache

import torch
from torch import Tensor

from tae_fast.inputs import accumulation_dtype

WIDENED_ELEMENTS = 2**24  # the most that is copied to float32 at once, where torch has no product with a wider result


@cache
def _has_bfloat16_units(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _has_wide_result(left: Tensor) -> bool:
    """Whether `torch.mm` takes `out_dtype=torch.float32` for this half-precision tensor."""
    if not left.is_cuda or torch.version.hip:
        return False
    if left.dtype == torch.bfloat16:
        return _has_bfloat16_units(left.device)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def add_outer(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left.T @ right` for [T, X] and [T, Y], summed and returned in the accumulation dtype.

    T is at least 1. `total` is changed in place, and None stands for zeros.
    """
    wide = accumulation_dtype(left.dtype)
    if left.dtype == wide:
        return torch.mm(left.T, right) if total is None else total.addmm_(left.T, right)
    if _has_wide_result(left):
        product = torch.mm(left.T, right, out_dtype=wide)
        return product if total is None else total.add_(product)
    step = max(1, WIDENED_ELEMENTS // (left.shape[1] + right.shape[1]))
    for left_part, right_part in zip(left.split(step), right.split(step), strict=True):
        total = add_outer(total, left_part.to(wide), right_part.to(wide))
    assert total is not None
    return total
