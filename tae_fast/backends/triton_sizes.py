"""What the Triton backend's forward and backward agree on: the plan of a call, and the sizes that follow from it."""

from typing import Any

import torch
from torch import Tensor

from tae_fast.backends import triton_runtime as runtime
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.kernels.plan import TILES, Plan, Tiles, make_plan
from tae_fast.tokens import Tokens

ALL_REGISTERS = 255  # for the kernels in which ptxas would otherwise spill a little, to fit one more program
REGISTERS_FOR_12_WARPS = 168  # With this limit a multiprocessor holds 12 warps, and with `ALL_REGISTERS` it holds 8.


def shared_backward_registers(plan: Plan, dtype: torch.dtype) -> int:
    """The limit on each thread's registers in `shared_backward_kernel`.

    The lower limit lets more warps hide each other's loads, and spills only outside the inner loops. Programs of one
    warp are the exception: before sm_90 it makes their inner loop spill. They also gain little from it, since their
    launch has at most 1,024 warps, which is about 8 for each multiprocessor of an A100 or H100.
    """
    return ALL_REGISTERS if dtype == torch.float64 or plan.sweep_columns == 32 else REGISTERS_FOR_12_WARPS


def _allows_tf32(values: Tensor) -> bool:
    return values.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def plan_of(inputs: Inputs, scored: bool = False) -> tuple[Plan, Tiles]:
    values = inputs.values
    hardware, (topics, attention_dim) = runtime.hardware(values.device), inputs.queries.shape
    tiles = TILES[hardware]
    plan = make_plan(
        hardware, tiles, values.itemsize, _allows_tf32(values), values.shape[1], topics, attention_dim,
        inputs.gate_down.shape[0], inputs.per_topic, inputs.feature_gate, scored,
    )  # fmt: skip
    return plan, tiles


def plan_of_vectors(values: Tensor, attention: Tensor) -> Plan:
    hardware, width, topics = runtime.hardware(values.device), values.shape[1], attention.shape[1]
    return make_plan(hardware, TILES[hardware], values.itemsize, _allows_tf32(values), width, topics)


def layout_of(tokens: Tokens) -> dict[str, Any]:
    """The arguments by which a kernel finds its tokens and their rows."""
    return {
        "values_ptr": tokens.values,
        "real_ptr": tokens.real,
        "offsets_ptr": tokens.offsets,
        "index_ptr": tokens.index,
        "documents": tokens.documents,
        "total": tokens.total,
        "row_count": tokens.values.shape[0],
    }


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def slots(tokens: Tokens, total: int, size: int) -> int:
    """The programs that `total` tokens get at `size` for each: see kernels/layout.py."""
    if tokens.offsets is None:
        return tokens.documents * ceil_div(total // tokens.documents, size)
    return total // size + tokens.documents


def chunk_size(values: Tensor, plan: Plan, tiles: Tiles) -> int:
    """The rows whose keys are held at once. Chunks are about equal, and whole blocks."""
    rows = values.shape[0]
    if not plan.per_topic:
        return rows
    blocks, fitting = ceil_div(rows, plan.block), tiles.chunk_bytes // (plan.block * plan.key_dim * values.itemsize)
    return min(rows, plan.block * ceil_div(blocks, ceil_div(blocks, max(1, fitting))))


def chunks(rows: int, size: int) -> list[tuple[int, int]]:
    """Each chunk's start and stop. The stream orders the chunks' launches, so they can share their buffers."""
    return [(0, rows)] if size == rows else [(start, min(start + size, rows)) for start in range(0, rows, size)]


def cut(matrix: Tensor, start: int, stop: int) -> Tensor:
    """`matrix[start:stop]`, without the cost of a view where that is the whole."""
    return matrix if stop - start == matrix.shape[0] else matrix[start:stop]


def scratch(values: Tensor, *sizes: int) -> list[Tensor]:
    """Flat wide buffers of at least these sizes, aligned to 16 bytes, from one allocation."""
    aligned = [size + 3 & -4 for size in sizes]
    whole = values.new_empty(sum(aligned), dtype=accumulation_dtype(values.dtype))
    return whole.unsafe_split_with_sizes(aligned)  # type: ignore[return-value]  # autograd need not know them as views
