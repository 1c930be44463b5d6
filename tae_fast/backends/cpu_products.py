"""The CPU backend's large matrix products, through the fastest of torch's own routes."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from tae_fast.backends.extension import load_extension
from tae_fast.internals import onednn_product

# oneDNN generates code for each new shape, which costs as much as multiplying a few thousand tokens. So it only gets
# multiples of STEP tokens, up to BLOCK, and `addmm` takes what is left.
STEP, BLOCK = 256, 4096


@cache
def onednn_is_faster() -> bool:
    """`mm` gives float32 to MKL, which on AMD's Zen 5 runs at half the speed of oneDNN, which torch ships too."""
    return load_extension("_cpu").is_zen5_or_later() and torch.backends.mkldnn.is_available()


def takes_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def _onednn_tokens(tokens: int, dtype: torch.dtype) -> int:
    return tokens - tokens % STEP if tokens >= STEP and takes_onednn(dtype) else 0


def _blocks(tokens: int) -> Iterator[slice]:
    return (slice(begin, min(begin + BLOCK, tokens)) for begin in range(0, tokens, BLOCK))


def _put(product: Tensor, out: Tensor, add: bool) -> None:
    out.add_(product) if add else out.copy_(product)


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
