"""Large matrix products by the fastest of torch's own routes, and memory for their results.

The classifier's label head uses these products. Without the C++ module, they take torch's default route.
"""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from tae_fast.extension import BackendUnavailable, load_extension
from tae_fast.internals import onednn_product

LARGE_PRODUCT = 1 << 24  # oneDNN generates code for each new shape, which fewer multiplications would not repay.
HUGE_BYTES = 1 << 22  # A smaller buffer would hardly contain a whole huge page of 2 MiB.


def prefer_huge_pages(fresh: Tensor) -> None:
    """Asks Linux for huge pages for a tensor that has not been written yet, if it is large.

    A large buffer is new memory on every call, and faulting it in by small pages costs more than filling it.
    """
    if fresh.nbytes >= HUGE_BYTES and fresh.is_cpu:
        with suppress(BackendUnavailable):
            load_extension("_cpu").advise_huge_pages(address=fresh.data_ptr(), bytes=fresh.nbytes)


def _onednn_and_processor(question: str) -> bool:
    """Whether torch has oneDNN, and the C++ module's function of this name says yes of the processor."""
    try:
        return getattr(load_extension("_cpu"), question)() and torch.backends.mkldnn.is_available()
    except BackendUnavailable:
        return False


@cache
def multiplies_bfloat16() -> bool:
    """Whether the processor has units for bfloat16, without which torch multiplies it slower than float32."""
    return _onednn_and_processor("multiplies_bfloat16")


@cache
def onednn_is_faster() -> bool:
    """`mm` gives float32 to MKL, which on AMD's Zen 5 runs at half the speed of oneDNN, which torch ships too."""
    return _onednn_and_processor("is_zen5_or_later")


def takes_onednn(dtype: torch.dtype) -> bool:
    """Whether a large product in this dtype is faster by a direct call of oneDNN than by `mm`."""
    faster = multiplies_bfloat16() if dtype == torch.bfloat16 else dtype == torch.float32 and onednn_is_faster()
    return faster and bool(torch.backends.mkldnn.enabled)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` on any device, for shapes that recur. Autograd does not follow it."""
    if left.is_cpu and left.numel() * right.shape[1] >= LARGE_PRODUCT and takes_onednn(left.dtype):
        result = onednn_product(left, right)
        return result if out is None else out.copy_(result)
    return torch.mm(left, right, out=out)
