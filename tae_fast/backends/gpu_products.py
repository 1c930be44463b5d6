"""The product that gives the key weight's gradient on a GPU, which a plain `torch.mm` would compute too coarsely.

It sums over all tokens. cuBLAS splits so long a sum into parts, and torch by default lets it add the parts in the
result's dtype. So for float16 and bfloat16 we ask for a float32 result, or cast the factors where torch has none.
"""

from functools import cache

import torch
from torch import Tensor

from tae_fast.inputs import accumulation_dtype

MAX_UPCAST_ELEMENTS = 2**24  # Where the factors must be cast to float32, this bounds the size of the copies.


@cache
def _has_bfloat16_units(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _supports_float32_result(left: Tensor) -> bool:
    """Whether `torch.mm` takes `out_dtype=torch.float32` for this half-precision tensor."""
    if not left.is_cuda or torch.version.hip:
        return False
    if left.dtype == torch.bfloat16:
        return _has_bfloat16_units(left.device)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def add_transposed_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left.T @ right` for [T, X] and [T, Y], summed and returned in the accumulation dtype.

    T is at least 1. `total` is changed in place, and None stands for zeros.
    """
    dtype = accumulation_dtype(left.dtype)
    if left.dtype == dtype:
        return torch.mm(left.T, right) if total is None else total.addmm_(left.T, right)
    if _supports_float32_result(left):
        product = torch.mm(left.T, right, out_dtype=dtype)
        return product if total is None else total.add_(product)
    step = max(1, MAX_UPCAST_ELEMENTS // (left.shape[1] + right.shape[1]))
    for left_part, right_part in zip(left.split(step), right.split(step), strict=True):
        total = add_transposed_product(total, left_part.to(dtype), right_part.to(dtype))
    assert total is not None
    return total
