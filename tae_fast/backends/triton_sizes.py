"""What the Triton backend's forward and backward share: a call's plan, and the sizes and limits that follow from it."""

from typing import Any

import torch
from torch import Tensor

from tae_fast.backends import triton_runtime as runtime
from tae_fast.inputs import Inputs, accumulation_dtype
from tae_fast.kernels.plan import TILES, Plan, Tiles, ceil_div, make_plan
from tae_fast.tokens import Tokens

# This is the hardware's maximum for a thread. Without a stated limit, ptxas may spill a few registers so that one more
# program fits on the multiprocessor.
ALL_REGISTERS = 255
REGISTERS_FOR_12_WARPS = 168  # With this limit a multiprocessor holds 12 warps, and with `ALL_REGISTERS` it holds 8.


def scoring_registers(plan: Plan) -> int | None:
    """The limit on each thread's registers in a kernel that scores. With fewer warps, each thread needs more."""
    return ALL_REGISTERS if plan.forward_warps < plan.warps else None


def shared_backward_registers(plan: Plan, dtype: torch.dtype) -> int:
    """The limit on each thread's registers in `shared_backward_kernel`.

    The lower limit lets more warps hide each other's loads, and its spills lie almost all outside the inner loops.
    Programs of one warp are the exception: before sm_90, spills would be up to an eighth of their inner loop. They also
    gain little from the lower limit, since their launch has at most 1,024 warps, or 8 to 10 for each multiprocessor of
    an H100 or A100.
    """
    is_one_warp = plan.backward_columns == 32
    return ALL_REGISTERS if dtype == torch.float64 or is_one_warp else REGISTERS_FOR_12_WARPS


def _allows_tf32(values: Tensor) -> bool:
    return values.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def layer_plan(inputs: Inputs, prescored: bool = False) -> tuple[Plan, Tiles]:
    """The plan for these inputs, and the tunable sizes of their GPU. `make_plan` explains `prescored`."""
    values = inputs.values
    num_topics, attention_dim = inputs.queries.shape
    width, gate_dim = values.shape[1], inputs.gate_down.shape[0]
    hardware = runtime.hardware(values.device)
    tiles = TILES[hardware]
    plan = make_plan(
        hardware,
        tiles,
        values.itemsize,
        _allows_tf32(values),
        width,
        num_topics,
        attention_dim,
        gate_dim,
        inputs.per_topic,
        inputs.feature_gate,
        prescored,
    )
    return plan, tiles


def topic_vectors_plan(values: Tensor, attention: Tensor) -> Plan:
    width, num_topics = values.shape[1], attention.shape[1]
    hardware = runtime.hardware(values.device)
    return make_plan(hardware, TILES[hardware], values.itemsize, _allows_tf32(values), width, num_topics)


def layout_arguments(tokens: Tokens) -> dict[str, Any]:
    """The arguments by which a kernel finds its tokens and their rows."""
    return {
        "values_ptr": tokens.values,
        "real_ptr": tokens.real,
        "offsets_ptr": tokens.offsets,
        "index_ptr": tokens.index,
        "num_documents": tokens.documents,
        "num_tokens": tokens.total,
        "num_rows": tokens.values.shape[0],
    }


def count_slots(tokens: Tokens, num_tokens: int, slot_size: int) -> int:
    """How many programs are enough, if each takes `slot_size` tokens of one document. kernels/layout.py shows why."""
    if tokens.offsets is None:
        return tokens.documents * ceil_div(num_tokens // tokens.documents, slot_size)
    return num_tokens // slot_size + tokens.documents


def rows_per_chunk(values: Tensor, plan: Plan, tiles: Tiles) -> int:
    """How many rows' keys are held at once. Per-topic keys come in chunks of about equal size and of whole blocks."""
    num_rows = values.shape[0]
    if not plan.per_topic:
        return num_rows
    num_blocks = ceil_div(num_rows, plan.product_block)
    block_bytes = plan.product_block * plan.key_dim * values.itemsize
    num_chunks = ceil_div(num_blocks, max(1, tiles.chunk_bytes // block_bytes))
    return min(num_rows, plan.product_block * ceil_div(num_blocks, num_chunks))


def chunk_bounds(num_rows: int, chunk_rows: int) -> list[tuple[int, int]]:
    """Where each chunk begins and ends. The stream runs the chunks' launches in order, so they can share buffers."""
    if chunk_rows == num_rows:
        return [(0, num_rows)]
    return [(begin, min(begin + chunk_rows, num_rows)) for begin in range(0, num_rows, chunk_rows)]


def slice_rows(matrix: Tensor, begin: int, end: int) -> Tensor:
    """`matrix[begin:end]`, without the cost of a view where that is the whole matrix."""
    return matrix if end - begin == matrix.shape[0] else matrix[begin:end]


def allocate_scratch(values: Tensor, *sizes: int) -> list[Tensor]:
    """A flat buffer of at least each size, in the values' accumulation dtype. One allocation holds them all."""
    aligned_sizes = [(size + 3) // 4 * 4 for size in sizes]  # Multiples of 4 elements keep each aligned to 16 bytes.
    whole = values.new_empty(sum(aligned_sizes), dtype=accumulation_dtype(values.dtype))
    # The "unsafe" split is faster because autograd does not track its results as views, which scratch does not need.
    return whole.unsafe_split_with_sizes(aligned_sizes)  # type: ignore[return-value]
