"""The C++ kernels of training, in csrc/cpu/classify. They take float32 on a CPU; torch serves anything else."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tae_fast import internals
from tae_fast.extension import BackendUnavailable, load_extension


@cache
def instruction_set() -> str | None:
    """The fastest that this processor has, or None where the extension is missing."""
    try:
        return load_extension("_cpu").instruction_sets()[-1]
    except BackendUnavailable:
        return None


def takes(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    return plain and internals.in_memory(tensor) and instruction_set() is not None


def _call(name: str, **arguments: Any) -> Any:
    """Tensors must be contiguous, and go as their addresses."""
    assert all(value.is_contiguous() for value in arguments.values() if isinstance(value, Tensor))
    given = {key: value.data_ptr() if isinstance(value, Tensor) else value for key, value in arguments.items()}
    return getattr(load_extension("_cpu").classify, name)(instruction_set(), threads=torch.get_num_threads(), **given)


dropout: Callable[..., None] = partial(_call, "dropout")
update_rows: Callable[..., None] = partial(_call, "update_rows")
