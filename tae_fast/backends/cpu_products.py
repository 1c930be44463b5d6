"""The key projection and its two gradients on a CPU: the routes that they can take, and the choice among them.

Each product covers a range of *slots*, which number the rows that real tokens use. docs/cpu.md has the reasons.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast import internals, products
from tae_fast.backends.addresses import dtype_codes
from tae_fast.extension import load_extension
from tae_fast.inputs import Inputs, accumulation_dtype

MIN_INTEGER_ROWS = 128  # With fewer rows, rounding the weight takes about as long as the integers save.
MIN_PRODUCTS_PER_NUMBER = 28  # Integers pay from this many multiplications for each number that is converted.
MAX_FLOAT_WIDTH = 1024  # Our float tiles are not known to beat MKL on wider states, except on Zen 5.
MAX_FLOAT_COLUMNS_AMD = 256  # MKL is slow on AMD processors, so our float tiles beat it up to this attention size.
MAX_FLOAT_COLUMNS = 64  # On other processors they beat it only while copying the states is much of its time.
MAX_FEW_ROWS = 64  # Up to so many rows, our float tiles read the weight where it lies instead of packing it.
MIN_ROWS_PER_COLUMN = 8  # With fewer rows for each column of the keys, packing the weight is not repaid.

_tf32_allowed = ContextVar("tf32_allowed", default=False)


@contextmanager
def allowing_tf32() -> Iterator[None]:
    """Lets the layer's CPU products run as if torch allowed TF32, in this thread alone and until the block ends.

    A backward on the CPU runs in the thread that calls it, so it is covered if it is called inside the block.
    """
    token = _tf32_allowed.set(True)
    try:
        yield
    finally:
        _tf32_allowed.reset(token)


class Route(Enum):
    INTEGER_TILES = "our tiles in 16-bit integers"
    FLOAT_TILES = "our tiles in float32 or float64"
    TORCH = "torch's matrix product"


class Processor(NamedTuple):
    """What the choice depends on, given the build of the kernels that runs."""

    has_vector_tiles: bool  # whether our tiles have fused multiply-adds to work with
    integers_are_faster: bool  # whether 16-bit integers multiply faster than float32
    multiplies_bfloat16: bool  # whether it has any units for bfloat16
    has_amx: bool  # whether it has Intel's matrix units, on which bfloat16 is several times faster still
    is_amd: bool
    is_zen5_or_later: bool


@cache
def processor(instruction_set: str) -> Processor:
    module = load_extension("_cpu")
    bfloat16 = instruction_set == "avx512" and products.multiplies_bfloat16()
    return Processor(
        has_vector_tiles=instruction_set != "baseline",
        integers_are_faster=module.integers_are_faster(instruction_set),
        multiplies_bfloat16=bfloat16,
        has_amx=bfloat16 and module.has_amx(),
        is_amd=module.is_amd(),
        is_zen5_or_later=module.is_zen5_or_later(),
    )


def _may_round(dtype: torch.dtype) -> bool:
    """Whether factors of this dtype may be rounded to about 11 bits."""
    if dtype == torch.float32:
        return _tf32_allowed.get() or internals.cpu_matmul_precision() in ("tf32", "bf16")
    return dtype != torch.float64


def choose_route(inputs: Inputs, slots: int, cpu: Processor) -> Route:
    """The fastest route that is accurate enough for a call whose real tokens use `slots` rows."""
    dtype, (attention_dim, width) = inputs.values.dtype, inputs.key_weight.shape[-2:]
    columns = inputs.key_weight.numel() // width
    # With per-topic weights, keys in bfloat16 halve the memory traffic, and the large weight need not be converted.
    if dtype == torch.bfloat16 and (cpu.has_amx or (cpu.multiplies_bfloat16 and inputs.per_topic)):
        return Route.TORCH
    repays_rounding = slots >= MIN_INTEGER_ROWS and width * columns >= MIN_PRODUCTS_PER_NUMBER * (width + columns)
    if cpu.integers_are_faster and repays_rounding and _may_round(dtype):
        return Route.INTEGER_TILES
    if not cpu.has_vector_tiles:
        return Route.TORCH
    # MKL reaches half of Zen 5's speed, and on any AMD processor it spends most of a small call packing the weight.
    if cpu.is_zen5_or_later or (cpu.is_amd and slots <= MAX_FEW_ROWS):
        return Route.FLOAT_TILES
    narrow = width <= MAX_FLOAT_WIDTH and columns <= (MAX_FLOAT_COLUMNS_AMD if cpu.is_amd else MAX_FLOAT_COLUMNS)
    return Route.FLOAT_TILES if narrow and slots >= MIN_ROWS_PER_COLUMN * attention_dim else Route.TORCH


class TileProducts:
    """The products of csrc/cpu/key_products.h, which read the states where they lie.

    `batch` is the C++ module's view of the call. In every method, `weight` is some rows of the key weight,
    [columns, width], and the keys or their gradient are [end - begin, columns]. Both have the dtype `self.dtype`.
    """

    def __init__(self, batch: Any, values: Tensor, integers: bool) -> None:
        self.batch, self.integers = batch, integers
        self.dtype = accumulation_dtype(values.dtype)

    def _projection(self, begin: int, end: int, keys: Tensor, weight: Tensor) -> dict[str, Any]:
        """The fields of the kernels' `Projection`."""
        return {
            "begin": begin,
            "end": end,
            "columns": weight.shape[0],
            "keys": keys.data_ptr(),
            "weight": weight.data_ptr(),
            "integers": self.integers,
        }

    def project(self, begin: int, end: int, weight: Tensor, keys: Tensor) -> int:
        """Writes the slots' keys. Returns how many rows were multiplied as integers."""
        return self.batch.project(**self._projection(begin, end, keys, weight))

    def project_backward(
        self, begin: int, end: int, weight: Tensor, grad_keys: Tensor, grad_states: Tensor, add: bool
    ) -> None:
        """Writes or adds `grad_keys @ weight` to `grad_states`, which has the accumulation dtype."""
        projection = self._projection(begin, end, grad_keys, weight)
        self.batch.project_backward(**projection, grad_states=grad_states.data_ptr(), add=add)

    def add_weight_gradient(self, begin: int, end: int, grad_keys: Tensor, grad_weight: Tensor) -> None:
        """Adds `grad_keys.T @ states` to `grad_weight`, which has the accumulation dtype."""
        self.batch.add_weight_gradient(**self._projection(begin, end, grad_keys, grad_weight))


class TorchProducts:
    """The methods of `TileProducts`, by torch's matrix product, for which the states are gathered first."""

    def __init__(self, batch: Any, values: Tensor, cpu: Processor) -> None:
        self.batch, self.values = batch, values
        # Without units for them, torch multiplies the half types several times slower than float32.
        on_own_units = values.dtype == torch.bfloat16 and cpu.multiplies_bfloat16
        self.dtype = values.dtype if on_own_units else accumulation_dtype(values.dtype)
        self._gathered: tuple[int, Tensor] | None = None  # the first slot and the states of the latest chunk

    def _states(self, begin: int, end: int) -> Tensor:
        values = self.values
        if self.batch.slots == values.shape[0] and values.dtype == self.dtype:
            return values if end - begin == values.shape[0] else values[begin:end]
        if self._gathered is None or self._gathered[0] != begin:
            self._gathered = None  # This frees the last chunk's memory for the new one.
            states = values.new_empty(end - begin, values.shape[1], dtype=self.dtype)
            products.prefer_huge_pages(states)
            code = dtype_codes(load_extension("_cpu"))[self.dtype]
            self.batch.gather(begin=begin, end=end, block=states.data_ptr(), block_dtype=code)
            self._gathered = begin, states
        return self._gathered[1]

    def project(self, begin: int, end: int, weight: Tensor, keys: Tensor) -> int:
        torch.mm(self._states(begin, end), weight.t(), out=keys)
        return 0

    def project_backward(
        self, begin: int, end: int, weight: Tensor, grad_keys: Tensor, grad_states: Tensor, add: bool
    ) -> None:
        _multiply_into(grad_states, grad_keys, weight, add)

    def add_weight_gradient(self, begin: int, end: int, grad_keys: Tensor, grad_weight: Tensor) -> None:
        _multiply_into(grad_weight, grad_keys.t(), self._states(begin, end), add=True)


def _multiply_into(result: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Writes or adds `left @ right` to `result`, whose dtype may be wider than the factors'."""
    if left.dtype == result.dtype:
        result.addmm_(left, right, beta=int(add))
    elif add:
        result.add_(left @ right)
    else:
        result.copy_(left @ right)


def key_products(batch: Any, inputs: Inputs, instruction_set: str) -> TileProducts | TorchProducts:
    """The products for one forward or one backward. `batch` is the C++ module's view of `inputs`."""
    cpu = processor(instruction_set)
    route = choose_route(inputs, batch.slots, cpu)
    if route is Route.TORCH:
        return TorchProducts(batch, inputs.values, cpu)
    return TileProducts(batch, inputs.values, integers=route is Route.INTEGER_TILES)
