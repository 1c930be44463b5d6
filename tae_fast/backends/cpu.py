"""The C++ kernels of csrc/cpu around torch's matrix product. csrc/cpu/kernels.h describes each keyword.

The rows that real tokens use, which the kernels number as *slots*, go through in chunks. So padding is never
projected, and a chunk's keys are still in cache when they are scored.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tae_fast.backends import cpu_products as products
from tae_fast.backends.extension import address, dtype_codes, load_extension
from tae_fast.backends.interface import Gradients, Inputs, Needs, Saved, Upstream, accumulation_dtype
from tae_fast.tokens import Tokens

# A chunk of keys has at most this many rows for each of up to 8 threads, and this many columns or one topic's.
CHUNK_TOKENS = 4096
CHUNK_COLUMNS = 768
HUGE_BYTES = 1 << 22  # a buffer of this size asks for huge pages


def check(device: torch.device) -> None:
    load_extension("_cpu")


def instruction_sets() -> list[str]:
    """The builds of the kernels that this processor can run, from the slowest to the fastest."""
    return load_extension("_cpu").instruction_sets()


@cache
def instruction_set() -> str:
    return instruction_sets()[-1]


def _product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without units for them, torch multiplies the half types several times slower than float32."""
    if dtype == torch.bfloat16 and instruction_set() == "avx512" and load_extension("_cpu").multiplies_bfloat16():
        return dtype
    return accumulation_dtype(dtype)


def _empty(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A large buffer is new memory on every call, and faulting it in by small pages can cost more than filling it."""
    tensor = torch.empty(rows, columns, dtype=dtype, device="cpu")
    if (size := rows * columns * dtype.itemsize) >= HUGE_BYTES:
        load_extension("_cpu").advise_huge_pages(address=tensor.data_ptr(), bytes=size)
    return tensor


class _Batch:
    """The tokens as the kernels take them."""

    def __init__(self, tokens: Tokens, topics: int) -> None:
        module, values, offsets, index = load_extension("_cpu"), tokens.values, tokens.offsets, tokens.index
        self.values, self.topics, self.codes = values, topics, dtype_codes(module)
        self.rows, self.width = values.shape
        self.total = self.rows if index is None else index.shape[0]
        self.threads = torch.get_num_threads()
        self.kernels = module.Batch(
            instruction_set(),
            dtype=self.codes[values.dtype],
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

    def clear_unused(self, by_row: Tensor) -> None:
        if self.slots < self.rows:
            self.kernels.clear_unused(array=by_row.data_ptr(), row_bytes=by_row.shape[1] * by_row.itemsize)


class _Chunks(_Batch):
    """One call's walk over the slots and the topics. It owns every tensor whose address the kernels are given."""

    def __init__(self, inputs: Inputs) -> None:
        topics, self.attention_dim = inputs.queries.shape
        super().__init__(inputs.tokens, topics)
        dtype, self.per_topic = self.values.dtype, inputs.per_topic
        self.wide, self.product = accumulation_dtype(dtype), _product_dtype(dtype)
        small: Sequence[Tensor] = inputs.queries, inputs.score_weight, inputs.gate_down, inputs.gate_up
        self.key_weight = inputs.key_weight.view(-1, self.width) if self.per_topic else inputs.key_weight
        if dtype != self.wide:
            small, self.key_weight = [tensor.to(self.wide) for tensor in small], self.key_weight.to(self.product)
        self.queries, self.score_weight, self.gate_down, self.gate_up = small
        self.gate = {
            "gate_down": self.gate_down.data_ptr(),
            "gate_up": self.gate_up.data_ptr(),
            "gate_dim": self.gate_down.shape[0],
            "feature_gate": inputs.feature_gate,
        }
        self.by_blocks = self.slots >= products.BLOCK and products.takes_onednn(self.product)
        self.chunk_slots = products.BLOCK if self.by_blocks else min(self.slots, CHUNK_TOKENS * min(self.threads, 8))
        self.topic_step = max(1, CHUNK_COLUMNS // self.attention_dim) if self.per_topic else topics
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Memory that every chunk reuses. The first run of topics is the widest."""
        if name not in self._buffers:
            self._buffers[name] = _empty(self.chunk_slots, columns, dtype)
        buffer = self._buffers[name]
        return buffer if buffer.shape == (rows, columns) else buffer.as_strided((rows, columns), (columns, 1))

    def slot_ranges(self, kept_rows: int) -> Iterator[tuple[int, int, bool]]:
        """Each chunk, and whether it lies within the rows that are kept. None lies partly within them."""
        kept = self.kernels.slots_before(kept_rows) if 0 < kept_rows < self.rows else min(kept_rows, self.slots)
        end = 0
        while end < self.slots:
            begin = end
            last = kept if begin < kept else self.slots
            end = min(begin + self.chunk_slots, last)
            if end < last and not self.by_blocks:
                end = self.kernels.chunk_end(begin, self.chunk_slots)
            yield begin, end, begin < kept

    def topic_ranges(self) -> Iterator[tuple[int, int, slice]]:
        """Each run of topics, and its rows of `key_weight`."""
        size = self.attention_dim
        for first in range(0, self.topics, self.topic_step):
            count = min(self.topic_step, self.topics - first)
            yield first, count, slice(first * size, (first + count) * size)

    def states(self, begin: int, end: int) -> Tensor:
        """These slots' values, ready to be multiplied."""
        if self.slots == self.rows and self.values.dtype == self.product:
            return self.values if end - begin == self.rows else self.values[begin:end]
        states = self.buffer("states", end - begin, self.width, self.product)
        self.kernels.gather(**self.block(states, begin, end))
        return states

    def project(
        self, rows: Tensor, weight: Tensor, name: str, dtype: torch.dtype, place: Tensor | None = None
    ) -> Tensor:
        """`rows @ weight`, where oneDNN leaves a whole block; or else in `place` or in the buffer of this name."""
        if self.by_blocks and rows.shape[0] == products.BLOCK:
            return products.onednn_product(rows, weight)
        place = self.buffer(name, rows.shape[0], weight.shape[1], dtype) if place is None else place
        products.project(rows, weight, place)
        return place

    def block(self, matrix: Tensor, begin: int, end: int) -> dict[str, Any]:
        return {"begin": begin, "end": end, "block": matrix.data_ptr(), "block_dtype": self.codes[matrix.dtype]}

    def chunk(self, keys: Tensor, kept: Tensor | None, begin: int, end: int, first: int, count: int) -> dict[str, Any]:
        return {
            "key_dtype": self.codes[self.product],
            "keys": keys.data_ptr(),
            "begin": begin,
            "end": end,
            "first_topic": first,
            "topics": count,
            "attention_dim": self.attention_dim,
            "per_topic": self.per_topic,
            "queries": self.queries.data_ptr(),
            "score_weight": self.score_weight.data_ptr(),
            "kept": address(kept),
        }


def forward(inputs: Inputs, training: bool) -> tuple[Tensor, Saved]:
    chunks, tokens = _Chunks(inputs), inputs.tokens
    dtype, wide, topics = tokens.values.dtype, chunks.wide, chunks.topics
    output = _empty(tokens.documents, chunks.width, dtype)
    attention = _empty(chunks.total, topics, wide)
    scores = attention if tokens.index is None else _empty(chunks.slots, topics, wide)
    summary = _empty(tokens.documents, chunks.width if inputs.feature_gate else topics, wide)
    kept_rows, kept_columns = inputs.kept_shape(training)
    kept = _empty(kept_rows, kept_columns, dtype)
    encoding = {
        **chunks.gate,
        "scores": scores.data_ptr(),
        "attention": attention.data_ptr(),
        "summary": summary.data_ptr(),
        "output": output.data_ptr(),
    }
    in_place = training and not chunks.per_topic and chunks.slots == chunks.rows and dtype == chunks.product

    for begin, end, is_kept in chunks.slot_ranges(kept_rows):
        states = chunks.states(begin, end)
        for first, count, rows in chunks.topic_ranges():
            key_weight = chunks.key_weight[rows] if chunks.per_topic else chunks.key_weight
            place = kept[begin:end] if in_place else None
            keys = chunks.project(states, key_weight.t(), "keys", chunks.product, place)
            chunk = chunks.chunk(keys, kept if is_kept and keys is not place else None, begin, end, first, count)
            chunks.kernels.encode(**chunk, **encoding)
            del keys  # so that the next product can have their memory

    if chunks.slots == 0:
        chunks.kernels.encode(**chunks.chunk(kept, None, 0, 0, 0, topics), **encoding)
    if tokens.real is not None:
        chunks.clear_unused(attention)
    return output, Saved(attention, summary, kept)


def _gate_backward(chunks: _Chunks, saved: Saved, upstream: Upstream, needs: Needs) -> list[Tensor | None]:
    """The gradients of the gate's two weights. The kernels hold on to what the pooling's backward needs."""
    summary = saved.summary
    grad_logits, bottleneck = torch.empty_like(summary), summary.new_empty(summary.shape[0], chunks.gate["gate_dim"])
    grad_bottleneck = torch.empty_like(bottleneck)
    chunks.kernels.gate_backward(
        **chunks.gate,
        summary=summary.data_ptr(),
        attention=saved.attention.data_ptr(),
        grad_output=upstream.output.data_ptr(),
        grad_summary=address(upstream.summary),
        grad_attention=address(upstream.attention),
        grad_logits=grad_logits.data_ptr(),
        bottleneck=bottleneck.data_ptr(),
        grad_bottleneck=grad_bottleneck.data_ptr(),
    )
    return [
        grad_bottleneck.t().mm(summary) if needs.gate_down else None,
        grad_logits.t().mm(bottleneck) if needs.gate_up else None,
    ]


def backward(inputs: Inputs, saved: Saved, upstream: Upstream, needs: Needs) -> Gradients:
    chunks = _Chunks(inputs)
    grad_gate = _gate_backward(chunks, saved, upstream, needs)
    if not needs.scoring:
        return Gradients(None, None, None, None, *grad_gate)

    kernels, width, dtype = chunks.kernels, chunks.width, chunks.values.dtype
    grad_values = _empty(chunks.rows, width, dtype) if needs.values else None
    grad_key_weight = torch.zeros_like(inputs.key_weight, dtype=chunks.wide) if needs.key_weight else None
    grad_queries, grad_score_weight = torch.zeros_like(chunks.queries), torch.zeros_like(chunks.score_weight)
    in_place = dtype == chunks.wide and chunks.slots == chunks.rows
    sums = {"grad_queries": grad_queries.data_ptr(), "grad_score_weight": grad_score_weight.data_ptr()}

    for begin, end, is_kept in chunks.slot_ranges(saved.kept.shape[0]):
        grad_scores = chunks.buffer("grad_scores", end - begin, chunks.topics, chunks.wide)
        kernels.pool_backward(**chunks.block(grad_scores, begin, end))
        if needs.key_weight or not is_kept:
            states = chunks.states(begin, end)
        place = grad_values[begin:end] if grad_values is not None and in_place else None

        for first, count, rows in chunks.topic_ranges():
            key_weight = chunks.key_weight[rows] if chunks.per_topic else chunks.key_weight
            if is_kept:
                grad_keys = chunks.buffer("keys", end - begin, key_weight.shape[0], chunks.product)
            else:
                grad_keys = chunks.project(states, key_weight.t(), "keys", chunks.product)
            chunk = chunks.chunk(grad_keys, saved.kept if is_kept else None, begin, end, first, count)
            kernels.score_backward(**chunk, **sums, grad_scores=grad_scores.data_ptr())
            if grad_key_weight is not None:
                products.add_outer(grad_keys, states, grad_key_weight.view(-1, width)[rows])
            if grad_values is not None and first == 0:
                through_keys = chunks.project(grad_keys, key_weight, "through_keys", chunks.wide, place)
            elif grad_values is not None:
                products.project(grad_keys, key_weight, through_keys, add=True)

        if grad_values is not None:
            kernels.scatter(**chunks.block(through_keys, begin, end), grad_values=grad_values.data_ptr())
            del through_keys

    if grad_values is not None:
        chunks.clear_unused(grad_values)
    return Gradients(grad_values, grad_queries, grad_key_weight, grad_score_weight, *grad_gate)


def topic_vectors(tokens: Tokens, attention: Tensor) -> Tensor:
    batch = _Batch(tokens, attention.shape[1])
    vectors = tokens.values.new_empty(tokens.documents, batch.topics, batch.width)
    batch.kernels.topic_vectors(
        attention=attention.data_ptr(), vectors=vectors.data_ptr(), grad_attention=0, grad_values=0
    )
    return vectors


def topic_vectors_backward(
    tokens: Tokens, attention: Tensor, grad_vectors: Tensor, needs_values: bool
) -> tuple[Tensor, Tensor | None]:
    batch = _Batch(tokens, attention.shape[1])
    grad_attention = _empty(batch.total, batch.topics, attention.dtype)
    grad_values = _empty(batch.rows, batch.width, tokens.values.dtype) if needs_values else None
    batch.kernels.topic_vectors_backward(
        attention=attention.data_ptr(),
        vectors=grad_vectors.data_ptr(),
        grad_attention=grad_attention.data_ptr(),
        grad_values=address(grad_values),
    )
    if grad_values is not None:
        batch.clear_unused(grad_values)
    return grad_attention, grad_values
