"""A call's tokens as the CPU kernels take them, and its walk through them. csrc/cpu/kernels.h describes each keyword.

The rows that real tokens use, which the kernels number as *slots*, go through in chunks. So padding is never
projected, and a chunk's keys are still in cache when they are scored.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from tae_fast import products
from tae_fast.backends import cpu_tanh_cache as tanh_cache
from tae_fast.backends.addresses import address, dtype_codes
from tae_fast.extension import load_extension
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.tokens import Tokens

# A chunk of keys has at most this many rows for each of a few threads, and this many columns or one topic's.
CHUNK_ROWS = 4096
CHUNK_COLUMNS = 768
OWN_WIDTH = 1024  # the widest rows that csrc/cpu/key_products.h multiplies, as it sums a row in one chain


@cache
def own_attention_dim() -> int:
    """The largest attention size that csrc/cpu/key_products.h multiplies. On Intel's processors MKL is at its best."""
    return 256 if load_extension("_cpu").is_amd() else 64


class Batch:
    """The tokens, checked and listed by the kernels."""

    def __init__(self, tokens: Tokens, topics: int, instruction_set: str) -> None:
        module, values, offsets, index = load_extension("_cpu"), tokens.values, tokens.offsets, tokens.index
        self.values, self.topics, self.codes = values, topics, dtype_codes(module)
        self.rows, self.width = values.shape
        self.total = self.rows if index is None else index.shape[0]
        self.dtype, self.threads = values.dtype, torch.get_num_threads()
        self.kernels = module.Batch(
            instruction_set,
            dtype=self.codes[self.dtype],
            values=values.data_ptr(),
            rows=self.rows,
            width=self.width,
            documents=tokens.documents,
            topics=topics,
            threads=self.threads,
            total=self.total,
            offsets=address(offsets),
            real=address(tokens.real),
            index=address(index),
            long_offsets=offsets is not None and offsets.dtype == torch.int64,
            long_index=index is not None and index.dtype == torch.int64,
        )
        self.slots: int = self.kernels.slots
        if self.slots < 0:
            tokens.check()  # says what is wrong
            raise RuntimeError("offsets or index changed during the call")

    def empty(self, rows: int, columns: int, dtype: torch.dtype, sparse: bool = False) -> Tensor:
        """Few rows of a `sparse` buffer are ever written, so small pages suit it."""
        new = self.values.new_empty
        tensor = new(rows, columns) if dtype is self.dtype else new(rows, columns, dtype=dtype)  # the first is faster
        if not sparse:
            products.prefer_huge_pages(tensor)
        return tensor

    def clear_unused(self, by_row: Tensor) -> None:
        if self.slots < self.rows:
            self.kernels.clear_unused(array=by_row.data_ptr(), row_bytes=by_row.shape[1] * by_row.itemsize)


def _product_dtype(dtype: torch.dtype, instruction_set: str) -> torch.dtype:
    """Without units for them, torch multiplies the half types several times slower than float32."""
    if dtype == torch.bfloat16 and instruction_set == "avx512" and products.multiplies_bfloat16():
        return dtype
    return accumulation_dtype(dtype)


def _own_product(kernel: Callable[..., None], left: Tensor, right: Tensor, result: Tensor, add: bool) -> None:
    sizes = {"rows": left.shape[0], "depth": left.shape[1], "columns": right.shape[1]}
    kernel(left=left.data_ptr(), right=right.data_ptr(), result=result.data_ptr(), add=add, **sizes)


class Chunks(Batch):
    """The walk over the slots and the topics. It owns the weights and buffers whose addresses the kernels are given."""

    def __init__(self, inputs: Inputs, instruction_set: str) -> None:
        topics, self.attention_dim = inputs.queries.shape
        super().__init__(inputs.tokens, topics, instruction_set)
        self.per_topic, self.with_vectors = inputs.per_topic, inputs.with_vectors
        if self.with_vectors:
            self.kernels.merge(score_bias=address(inputs.score_bias))
        self.wide = self.product = accumulation_dtype(self.dtype)
        self.key_weight = inputs.key_weight
        small: Sequence[Tensor] = inputs.queries, inputs.score_weight, inputs.gate_down, inputs.gate_up
        if self.dtype != self.wide:
            self.product = _product_dtype(self.dtype, instruction_set)
            small, self.key_weight = [tensor.to(self.wide) for tensor in small], self.key_weight.to(self.product)
        self.queries, self.score_weight, self.gate_down, self.gate_up = small
        self.gate = {
            "gate_down": self.gate_down.data_ptr(),
            "gate_up": self.gate_up.data_ptr(),
            "gate_dim": self.gate_down.shape[0],
            "feature_gate": inputs.feature_gate,
        }
        self.topic_step = max(1, CHUNK_COLUMNS // self.attention_dim) if self.per_topic else topics
        small_weight = not self.per_topic and self.attention_dim <= own_attention_dim() and self.width <= OWN_WIDTH
        repays_packing = self.slots >= 8 * self.attention_dim
        self.by_own = small_weight and repays_packing and self.product == self.wide and instruction_set != "baseline"
        self.by_onednn = not self.by_own and self.slots >= products.STEP and products.takes_onednn(self.product)
        if self.by_onednn:  # a chunk is then one call of it, and a shorter one if keys or rows are wide
            wide_chunk = self.per_topic or self.width >= CHUNK_COLUMNS
            self.chunk_slots = min(self.slots, products.BLOCK // 2 if wide_chunk else products.BLOCK)
        else:
            self.chunk_slots = min(self.slots, CHUNK_ROWS * min(self.threads, 2 if self.per_topic else 8))
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Memory that every chunk reuses."""
        buffer = self._buffers.get(name)
        if buffer is None or buffer.numel() < rows * columns:
            buffer = self._buffers[name] = self.empty(rows if self.by_onednn else self.chunk_slots, columns, dtype)
        return buffer if buffer.shape == (rows, columns) else buffer.as_strided((rows, columns), (columns, 1))

    def slot_ranges(self) -> Iterator[tuple[int, int]]:
        end = 0
        while end < self.slots:
            begin, end = end, min(end + self.chunk_slots, self.slots)
            if self.by_onednn and end - begin >= 4 * products.STEP:  # where a further chunk costs less than a copy
                end -= (end - begin) % products.STEP
            elif end < self.slots and not self.by_onednn:
                end = self.kernels.chunk_end(begin, self.chunk_slots)
            yield begin, end

    def room_for_tanh(self, ticket: Tensor, begin: int, end: int) -> Tensor | None:
        rows, columns = end - begin, self.queries.numel()
        size = rows * columns * self.product.itemsize
        return tanh_cache.reserve(ticket, (begin, end), size, lambda: self.empty(rows, columns, self.product))

    def topic_ranges(self) -> Iterator[tuple[range, Tensor]]:
        """Each run of topics, and its rows of `key_weight`."""
        for first in range(0, self.topics, self.topic_step):
            topics = range(first, min(first + self.topic_step, self.topics))
            yield topics, self.of_topics(self.key_weight, topics)

    def of_topics(self, weight: Tensor, topics: range) -> Tensor:
        """Their rows of a tensor shaped like `key_weight`, as a matrix."""
        return weight[topics.start : topics.stop].view(-1, self.width) if self.per_topic else weight

    def states(self, begin: int, end: int) -> Tensor:
        """These slots' values, ready to be multiplied."""
        if self.slots == self.rows and self.dtype == self.product:
            return self.values if end - begin == self.rows else self.values[begin:end]
        states = self.buffer("states", end - begin, self.width, self.product)
        self.kernels.gather(**self.block(states, begin, end))
        return states

    @cached_property
    def _key_columns(self) -> Tensor:
        return self.key_weight.t().contiguous()

    def keys(self, states: Tensor, key_weight: Tensor, place: Tensor | None) -> Tensor:
        """Their keys, under the rows of `key_weight` that `topic_ranges` gave."""
        return self.project(states, self._key_columns if self.by_own else key_weight.t(), "keys", self.product, place)

    def project(self, rows: Tensor, weight: Tensor, name: str, dtype: torch.dtype, place: Tensor | None) -> Tensor:
        """`rows @ weight`: where oneDNN leaves it, if that takes it whole; or else in `place` or the named buffer."""
        if self.by_onednn and rows.shape[0] % products.STEP == 0:
            return products.onednn_product(rows, weight)
        place = self.buffer(name, rows.shape[0], weight.shape[1], dtype) if place is None else place
        self.multiply(rows, weight, place)
        return place

    def multiply(self, rows: Tensor, weight: Tensor, result: Tensor, add: bool = False) -> None:
        """Writes or adds `rows @ weight` to `result`."""
        if self.by_own:
            _own_product(self.kernels.multiply, rows, weight, result, add)
        else:
            products.project(rows, weight, result, add)

    def add_outer(self, left: Tensor, right: Tensor, result: Tensor, copies: dict[int, Tensor]) -> None:
        """As `products.add_outer`."""
        if self.by_own:
            _own_product(self.kernels.outer, left, right, result, add=True)
        else:
            products.add_outer(left, right, result, copies)

    def block(self, matrix: Tensor, begin: int, end: int) -> dict[str, Any]:
        """The kernels' `Block`."""
        return {"begin": begin, "end": end, "block": matrix.data_ptr(), "block_dtype": self.codes[matrix.dtype]}

    def chunk(self, keys: Tensor, kept: Tensor | None, begin: int, end: int, topics: range) -> dict[str, Any]:
        """The kernels' `Chunk`."""
        return {
            "key_dtype": self.codes[self.product],
            "keys": keys.data_ptr(),
            "begin": begin,
            "end": end,
            "first_topic": topics.start,
            "topics": len(topics),
            "attention_dim": self.attention_dim,
            "per_topic": self.per_topic,
            "queries": self.queries.data_ptr(),
            "score_weight": self.score_weight.data_ptr(),
            "kept": address(kept),
        }
