"""How dtypes and tensors are passed to a compiled module."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor


@cache
def dtype_codes(module: ModuleType) -> dict[torch.dtype, int]:
    """The codes of csrc/dtype.h, as this module was built with them."""
    return {getattr(torch, name): code for code, name in enumerate(module.DTYPES)}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
