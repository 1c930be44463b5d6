"""How the work is divided: `Tiles` holds every size that is a choice, and `Plan` what the kernels compile in.

The numbers of documents and tokens are no part of a plan, so they cause no compiling.
"""

from functools import cache
from typing import Literal, NamedTuple

Hardware = Literal["ampere", "turing", "amd", "interpreter"]  # "ampere" stands for every later NVIDIA GPU too


class Tiles(NamedTuple):
    """Powers of two, but for `stages` and the last six. bench/layer/triton_tiles.py times their neighbours on a GPU."""

    # The scoring with shared weights, and its backward, the sweep.
    tile: int = 32  # the tokens of a program
    group: int = 32  # its topics
    pairs: int = 8  # the pairs of columns in a step
    warps: int = 8  # also of the kernels that hold whole rows
    sweep_tokens: int = 2  # in a step
    sweep_warps: int = 2  # a thread has one column of the keys

    # Products on tensor cores. They must fit 99 KB of shared memory on "ampere", and 64 KB elsewhere.
    block: int = 128
    depth_bytes: int = 64
    product_warps: int = 8
    stages: int = 3

    # The topic vectors' three products.
    vector_block: int = 64  # the tokens or topics of a program; on tensor cores it has twice as many features
    vector_depth: int = 32
    vector_warps: int = 4

    # Pooling and its backward.
    span: int = 64  # the fewest tokens worth a program
    most_parts: int = 128  # the most programs that share a document's tokens, or a row's
    stride: int = 1  # scales the steps of the kernels that hold whole rows

    # Known to the host alone.
    few_documents: int = 128  # fewer than these cannot occupy a GPU with one program each
    longest_of_few: int = 256  # the longest document that one program pools when there are few,
    longest_of_many: int = 2048  # and when there are many
    sweep_parts: int = 1024  # the most partial sums of the queries' gradient
    split_warps: int = 2112  # 16 for each multiprocessor of an H100: dK^T H is split until it has as many
    chunk_bytes: int = 1 << 27  # the most that is held of per-topic keys, and of their gradient


TILES: dict[Hardware, Tiles] = {
    "ampere": Tiles(),
    "turing": Tiles(),
    "amd": Tiles(stages=2),
    # The interpreter pays for each operation and hardly for its size, so it takes longer steps through the same code.
    "interpreter": Tiles(
        tile=128, pairs=32, sweep_tokens=128, sweep_warps=4, depth_bytes=256, vector_block=128, vector_depth=256,
        span=512, stride=8, longest_of_few=1024,
    ),
}  # fmt: skip


class Plan(NamedTuple):
    """Passed as one `constexpr`."""

    width: int  # D
    topics: int  # N
    attention_dim: int  # A
    gate_dim: int  # G
    gated: int  # C: D for the feature gate, N for the topic gate
    key_dim: int  # K, the keys of one row: A, or N * A with per-topic weights
    per_topic: bool
    feature_gate: bool
    ptx: bool  # whether inline PTX may be used
    tensor_cores: bool  # whether `tl.dot` gets them for this dtype. If not, torch multiplies.
    tf32: bool
    warps: int
    span: int
    most_parts: int

    # Rows of D, N or C values are held whole, padded to these sizes, and a step takes BR of them.
    padded_width: int  # PD
    padded_topics: int  # PN
    padded_gated: int  # PC
    token_rows: int
    alignment_rows: int
    partial_rows: int
    gate_rows: int

    # A program of the forward scores BL tokens for BN topics.
    tile: int  # BL
    group: int  # BN
    forward_warps: int
    pairs: int  # BP
    sweep_span: int  # the rows that are dealt to a program of the sweep at a time
    sweep_tokens: int  # BT
    sweep_columns: int  # BA

    # Matrix products take [BM, BK] x [BK, BM] at a step. The kernels around torch's products take [BM, BM].
    block: int  # BM
    depth: int  # BK
    product_warps: int
    stages: int

    # The elements of a weight's gradient that one program sums. W3 is large and has few partial sums.
    sum_columns: int
    key_sum_columns: int
    sum_blocks: int  # the programs for all weights but W3

    # The topic vectors' products. A program of the forward sums over at least `vector_span` tokens.
    vector_span: int
    vector_tokens: int  # BL
    vector_topics: int  # BN
    vector_features: int  # BD
    vector_depth: int  # BK
    vector_warps: int


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def make_plan(
    hardware: Hardware,
    tiles: Tiles,
    itemsize: int,
    allow_tf32: bool,
    width: int,
    topics: int,
    attention_dim: int = 1,
    gate_dim: int = 1,
    per_topic: bool = False,
    feature_gate: bool = False,
    scored: bool = False,
) -> Plan:
    """With `scored`, the plan of a forward that finds its rows scored by an earlier launch."""
    tf32 = allow_tf32 and itemsize == 4 and hardware == "ampere"
    tensor_cores = tf32 or (itemsize == 2 and hardware != "turing")
    narrowing = 1 if tensor_cores else 4 if itemsize == 8 else 2
    block = tiles.block if hardware == "interpreter" else tiles.block // narrowing
    vector_block = tiles.vector_block // (2 if itemsize == 8 else 1)
    one_topic = per_topic and not scored
    gated, key_dim = width if feature_gate else topics, topics * attention_dim if per_topic else attention_dim
    sum_columns, weights = 128 * tiles.stride, (topics * attention_dim, key_dim, gate_dim * gated, gate_dim * gated)

    def rows(size: int, registers: int) -> int:
        """As many rows as fit into `registers` of each thread."""
        elements = tiles.stride * 32 * tiles.warps * registers * 4 // max(itemsize, 4)
        return max(1, min(64 * tiles.stride, elements // _padded(size)))

    return Plan(
        width=width,
        topics=topics,
        attention_dim=attention_dim,
        gate_dim=gate_dim,
        gated=gated,
        key_dim=key_dim,
        per_topic=per_topic,
        feature_gate=feature_gate,
        ptx=hardware in ("ampere", "turing"),
        tensor_cores=tensor_cores,
        tf32=tf32,
        warps=tiles.warps,
        span=tiles.span,
        most_parts=tiles.most_parts,
        padded_width=_padded(width),
        padded_topics=_padded(topics),
        padded_gated=_padded(gated),
        token_rows=min(rows(width, 64), rows(topics, 8)),
        alignment_rows=min(rows(width, 32), rows(topics, 2)),
        partial_rows=rows(topics, 4),
        gate_rows=min(rows(gated, 16), _padded(gate_dim)),
        tile=block if one_topic else tiles.tile,
        group=1 if one_topic else min(_padded(topics), tiles.group // 4 if itemsize == 8 else tiles.group),
        forward_warps=tiles.product_warps if one_topic else tiles.warps,
        pairs=tiles.pairs,
        # Few columns make few programs, unless each has few rows.
        sweep_span=min(tiles.span, max(16, _padded(attention_dim) // 2) * tiles.stride**2),
        sweep_tokens=tiles.sweep_tokens,
        sweep_columns=max(32, min(32 * tiles.sweep_warps, _padded(attention_dim))),
        block=block,
        depth=tiles.depth_bytes // itemsize,
        product_warps=tiles.product_warps,
        stages=tiles.stages if tensor_cores else 1,
        sum_columns=sum_columns,
        sum_blocks=sum(-(-size // sum_columns) for size in weights),
        key_sum_columns=1024 * tiles.stride**2,
        vector_span=max(4 * tiles.span, 4 * _padded(topics)),  # so partial sums stay under half of [T, D]
        vector_tokens=vector_block,
        vector_topics=max(16, min(_padded(topics), vector_block)),  # `tl.dot` takes no side under 16
        vector_features=max(16, min(_padded(width), 2 * vector_block if tensor_cores else vector_block)),
        vector_depth=tiles.vector_depth // (8 if itemsize == 8 else 1 if tensor_cores else 2),
        vector_warps=tiles.vector_warps,
    )
