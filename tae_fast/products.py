"""Large matrix products by the fastest of torch's own routes, and memory for their results.

The CPU backend and the classifier's label head share them. Without the C++ module, they take torch's default route.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from tae_fast.extension import BackendUnavailable, load_extension
from tae_fast.internals import onednn_product

# oneDNN generates code for each new shape, which costs as much as multiplying a few thousand tokens. So it only gets
# multiples of STEP tokens, up to BLOCK, and `addmm` takes what is left.
STEP, BLOCK = 256, 4096
LARGE_PRODUCT = 1 << 24  # the multiplications from which a product of any shape is worth that
HUGE_BYTES = 1 << 22  # a buffer of this size asks for huge pages


def prefer_huge_pages(fresh: Tensor) -> None:
    """A large buffer is new memory on every call, and faulting it in by small pages costs more than filling it."""
    if fresh.nbytes >= HUGE_BYTES and fresh.is_cpu:
        with suppress(BackendUnavailable):
            load_extension("_cpu").advise_huge_pages(address=fresh.data_ptr(), bytes=fresh.nbytes)


def _processor(question: str) -> bool:
    try:
        return getattr(load_extension("_cpu"), question)() and torch.backends.mkldnn.is_available()
    except BackendUnavailable:
        return False


@cache
def multiplies_bfloat16() -> bool:
    """Without units for it, torch multiplies bfloat16 several times slower than float32."""
    return _processor("multiplies_bfloat16")


@cache
def onednn_is_faster() -> bool:
    """`mm` gives float32 to MKL, which on AMD's Zen 5 runs at half the speed of oneDNN, which torch ships too."""
    return _processor("is_zen5_or_later")


def takes_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` on any device, for shapes that recur. Autograd does not follow it."""
    large = left.is_cpu and left.numel() * right.shape[1] >= LARGE_PRODUCT and torch.backends.mkldnn.enabled
    if large and (multiplies_bfloat16() if left.dtype == torch.bfloat16 else takes_onednn(left.dtype)):
        result = onednn_product(left, right)
        return result if out is None else out.copy_(result)
    return torch.mm(left, right, out=out)


def _onednn_tokens(tokens: int, dtype: torch.dtype) -> int:
    return tokens - tokens % STEP if tokens >= STEP and takes_onednn(dtype) else 0


def _blocks(tokens: int) -> Iterator[slice]:
    return (slice(begin, min(begin + BLOCK, tokens)) for begin in range(0, tokens, BLOCK))


def _put(result: Tensor, out: Tensor, add: bool) -> None:
    out.add_(result) if add else out.copy_(result)


def _addmm(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """Sums of products stay in the dtype of `out`, which may be wider than the factors'."""
    if left.dtype == out.dtype:
        out.addmm_(left, right, beta=int(add))
    else:
        _put(left @ right, out, add)


def project(rows: Tensor, weight: Tensor, out: Tensor, add: bool = False) -> None:
    """Writes or adds `rows @ weight` to `out`. Both `rows` and `out` have a row for each token."""
    if done := _onednn_tokens(rows.shape[0], rows.dtype):
        for block in _blocks(done):
            _put(onednn_product(rows[block], weight), out[block], add)
        rows, out = rows[done:], out[done:]
    if rows.shape[0]:
        _addmm(rows, weight, out, add)


def _transposed(matrix: Tensor) -> Tensor:
    """oneDNN needs its left factor by rows, and torch's own copy would add half to the product's time."""
    source, (rows, columns) = matrix.contiguous(), matrix.shape
    target = source.new_empty(columns, rows)
    load_extension("_cpu").transpose(
        source=source.data_ptr(), target=target.data_ptr(), rows=rows, columns=columns, threads=torch.get_num_threads()
    )
    return target


def add_outer(left: Tensor, right: Tensor, out: Tensor, copies: dict[int, Tensor] | None = None) -> None:
    """Adds `left.T @ right` to `out`: a sum over the tokens. Calls with the same `right` may share `copies`."""
    done = _onednn_tokens(left.shape[0], left.dtype)
    for block in _blocks(done):
        if left.shape[1] <= right.shape[1]:  # so that the narrower one is copied
            out.add_(onednn_product(_transposed(left[block]), right[block]))
        else:
            known = {} if copies is None else copies
            if block.start not in known:
                known[block.start] = _transposed(right[block])
            out.add_(_transposed(onednn_product(known[block.start], left[block])))
    if done:
        left, right = left[done:], right[done:]
    if left.shape[0]:
        _addmm(left.t(), right, out, add=True)
