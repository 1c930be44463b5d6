"""One call of the CPU backend as the C++ kernels take it. csrc/cpu/kernels.h describes each keyword.

The rows that real tokens use are numbered from 0, and such a number is a *slot*. The slots go through the kernels in
*chunks*. So padding is never projected, and a chunk's keys are still in cache when they are scored.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tae_fast import products
from tae_fast.backends import cpu_tanh_cache as tanh_cache
from tae_fast.backends.addresses import address, dtype_codes
from tae_fast.backends.cpu_products import key_products
from tae_fast.extension import load_extension
from tae_fast.inputs import Inputs, accumulation_dtype

CHUNK_ROWS = 4096  # The slots in a chunk, for each thread. Their keys then fit the last level of cache.
CHUNK_COLUMNS = 768  # The keys of per-topic weights are computed for as many topics as fit in so many columns.
MAX_CHUNK_THREADS = 8  # Beyond this many threads a chunk no longer grows, which bounds its memory.
MAX_CHUNK_THREADS_PER_TOPIC = 2  # This bound is lower, because a chunk of per-topic keys is three times as wide.


class Chunks:
    """The walk over a call's slots and topics. It owns the weights and buffers whose addresses the kernels are given.

    "Wide" means the accumulation dtype: float64 for float64, and float32 for the rest.
    """

    def __init__(self, inputs: Inputs, instruction_set: str) -> None:
        module, tokens = load_extension("_cpu"), inputs.tokens
        values, offsets, index = tokens.values, tokens.offsets, tokens.index
        self.values, self.dtype, self.wide = values, values.dtype, accumulation_dtype(values.dtype)
        self.rows, self.width = values.shape
        self.topics, self.attention_dim = inputs.queries.shape
        self.total = self.rows if index is None else index.shape[0]  # tokens, with padding
        self.per_topic, self.with_vectors = inputs.per_topic, inputs.with_vectors
        self.codes, threads = dtype_codes(module), torch.get_num_threads()
        self.kernels = module.Batch(
            instruction_set,
            dtype=self.codes[self.dtype],
            values=values.data_ptr(),
            rows=self.rows,
            width=self.width,
            documents=tokens.documents,
            topics=self.topics,
            threads=threads,
            total=self.total,
            offsets=address(offsets),
            real=address(tokens.real),
            index=address(index),
            long_offsets=offsets is not None and offsets.dtype == torch.int64,
            long_index=index is not None and index.dtype == torch.int64,
        )
        self.slots: int = self.kernels.slots
        if self.slots < 0:  # The kernels have refused the offsets or the index, and `check` says why.
            tokens.check()
            raise RuntimeError("offsets or index changed during the call")
        if self.with_vectors:
            self.kernels.merge_repeats(score_bias=address(inputs.score_bias))

        self.products = key_products(self.kernels, inputs, instruction_set)
        self.key_dtype, self.key_weight = self.products.dtype, inputs.key_weight
        small: Sequence[Tensor] = inputs.best_queries, inputs.score_weight, inputs.gate_down, inputs.gate_up
        if self.dtype != self.wide:
            small, self.key_weight = [tensor.to(self.wide) for tensor in small], self.key_weight.to(self.key_dtype)
        self.queries, self.score_weight, self.gate_down, self.gate_up = small
        self.gate = {  # the fields of the kernels' `Gate`
            "gate_down": self.gate_down.data_ptr(),
            "gate_up": self.gate_up.data_ptr(),
            "gate_dim": self.gate_down.shape[0],
            "feature_gate": inputs.feature_gate,
        }
        most_threads = MAX_CHUNK_THREADS_PER_TOPIC if self.per_topic else MAX_CHUNK_THREADS
        self.chunk_slots = min(self.slots, CHUNK_ROWS * min(threads, most_threads))
        self._buffers: dict[str, Tensor] = {}

    def empty(self, rows: int, columns: int, dtype: torch.dtype, sparse: bool = False) -> Tensor:
        """A new matrix. Few rows of a `sparse` one are ever written, so it does not ask for huge pages."""
        new = self.values.new_empty
        tensor = new(rows, columns) if dtype is self.dtype else new(rows, columns, dtype=dtype)  # The first is faster.
        if not sparse:
            products.prefer_huge_pages(tensor)
        return tensor

    def buffer(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """A matrix in the memory that every chunk reuses under this name."""
        buffer = self._buffers.get(name)
        if buffer is None:  # No later request is wider than the first.
            buffer = self._buffers[name] = self.empty(self.chunk_slots, columns, dtype)
        return buffer if buffer.shape == (rows, columns) else buffer.as_strided((rows, columns), (columns, 1))

    def key_buffer(self, slots: int, weight: Tensor) -> Tensor:
        """Room for so many slots' keys under these rows of the key weight, or for their gradient."""
        return self.buffer("keys", slots, weight.shape[0], self.key_dtype)

    def clear_unused(self, by_row: Tensor) -> None:
        """Zeroes the rows that have no slot, in a matrix with a row for each row of the values."""
        if self.slots < self.rows:
            self.kernels.clear_unused(array=by_row.data_ptr(), row_bytes=by_row.shape[1] * by_row.itemsize)

    def slot_ranges(self) -> Iterator[tuple[int, int]]:
        """Each chunk's first slot, and the slot after its last."""
        end = 0
        while end < self.slots:
            begin, is_last = end, end + self.chunk_slots >= self.slots
            end = self.slots if is_last else self.kernels.chunk_end(begin, self.chunk_slots)
            yield begin, end

    def topic_ranges(self) -> Iterator[tuple[range, Tensor]]:
        """Each range of topics whose keys one product gives, and its rows of `key_weight`."""
        step = max(1, CHUNK_COLUMNS // self.attention_dim) if self.per_topic else self.topics
        for first in range(0, self.topics, step):
            topics = range(first, min(first + step, self.topics))
            yield topics, self.rows_of_topics(self.key_weight, topics)

    def rows_of_topics(self, weight: Tensor, topics: range) -> Tensor:
        """These topics' part of a tensor that is shaped like `key_weight`, as a matrix."""
        return weight[topics.start : topics.stop].view(-1, self.width) if self.per_topic else weight

    def room_for_tanh(self, kept: Tensor, begin: int, end: int) -> Tensor | None:
        """Memory for a chunk's per-topic tanh that lives as long as `kept`, or None if the budget is spent."""
        rows, columns = end - begin, self.queries.numel()
        size = rows * columns * self.key_dtype.itemsize
        return tanh_cache.reserve(kept, (begin, end), size, lambda: self.empty(rows, columns, self.key_dtype))

    def block(self, matrix: Tensor, begin: int, end: int) -> dict[str, Any]:
        """The fields of the kernels' `Block`."""
        return {"begin": begin, "end": end, "block": matrix.data_ptr(), "block_dtype": self.codes[matrix.dtype]}

    def chunk(self, keys: Tensor, kept: Tensor | None, begin: int, end: int, topics: range) -> dict[str, Any]:
        """The fields of the kernels' `Chunk`."""
        return {
            "key_dtype": self.codes[self.key_dtype],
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
