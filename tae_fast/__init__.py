"""The topic-aware encoder (TAE) as a fused PyTorch layer.

The layer's names are imported on first use, so that `tae_fast.classify` can predict without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tae_fast.extension import BackendUnavailable
from tae_fast.import_hook import register_ops_with_torch

if TYPE_CHECKING:
    from tae_fast import functional
    from tae_fast.functional import Attention
    from tae_fast.module import TAE

__all__ = ["TAE", "Attention", "BackendUnavailable", "functional"]


def __getattr__(name: str) -> Any:
    if name in ("functional", "backends"):
        return import_module(f"tae_fast.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module("tae_fast.module" if name == "TAE" else "tae_fast.functional"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_ops_with_torch()
