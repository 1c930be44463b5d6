"""How the Triton kernels divide their work.

`Tiles` holds the sizes that can be tuned. `make_plan` combines them with a layer's sizes into a `Plan`, which is
compiled into every kernel. The numbers of documents and tokens are no part of a plan, so a new batch compiles nothing.

The shape notes in this folder use these letters:

    B documents    T tokens, padding included    R rows of the values    D features of a row    N topics
    A attention size    K keys of a row    C channels of the gate    G units in the gate's bottleneck

The weights have the paper's names: W3 is `key_weight`, w1 `score_weight`, W5 `gate_down` and W4 `gate_up`.

PD, PN and PC are D, N and C padded to a power of two. BL, BN, BD, BA, BP, BR, BM and BK are the sides of the blocks
that a program holds in registers, and `Plan` defines them.
"""

from functools import cache
from typing import Literal, NamedTuple

Hardware = Literal["ampere", "turing", "amd", "interpreter"]  # "ampere" stands for every later NVIDIA GPU too.


class Tiles(NamedTuple):
    """The sizes that can be tuned. bench/layer/triton_tiles.py times other values on a GPU.

    Each must be a power of two, except `stages` and those that only the host reads.
    """

    # The forward's scoring with shared weights.
    tile_tokens: int = 32  # A program scores this many tokens,
    group_topics: int = 32  # for this many topics,
    column_pairs: int = 8  # and takes this many pairs of the A columns in each step.
    warps: int = 8  # The kernels that pool, and their backwards, have as many warps.

    # The scoring's backward with shared weights.
    backward_step: int = 2  # A program takes this many rows in each step.
    backward_warps: int = 2  # Each thread of these warps has one of the A columns.

    # The products with W3 on tensor cores. They must fit 99 KB of shared memory on "ampere", and 64 KB elsewhere.
    product_block: int = 128  # A program computes a square of the result with this side.
    depth_bytes: int = 64  # Each step takes this many bytes along the summed axis.
    product_warps: int = 8
    stages: int = 3  # This is Triton's `num_stages`, the depth to which a loop's loads are pipelined.

    # The three products of the topic vectors.
    vector_block: int = 64  # A program has this many tokens or topics, and on tensor cores twice as many features.
    vector_depth: int = 32  # Each step takes this many elements along the summed axis.
    vector_warps: int = 4

    # Pooling and its backward cut a document into parts, with a program for each.
    part_size: int = 64  # Fewer tokens than these are not worth a program.
    most_parts: int = 128  # One program adds the parts up, so a long document gets longer parts and not more.
    step_scale: int = 1  # This multiplies the number of rows that these kernels take in each step.

    # Only the host reads the rest.
    small_batch: int = 128  # Fewer documents than these cannot fill a GPU with one program each.
    max_pooled_in_small_batch: int = 256  # In a small batch, one program pools a document of up to this many tokens.
    max_pooled_in_large_batch: int = 2048  # In a larger batch, it pools up to this many.
    max_backward_parts: int = 1024  # This bounds the memory for the partial sums of the queries' gradient.
    key_gradient_warps: int = 2112  # W3's gradient is split to fill this many warps, 16 per multiprocessor of an H100.
    chunk_bytes: int = 1 << 27  # Per-topic keys, and their gradient, are held in chunks of at most this size.


TILES: dict[Hardware, Tiles] = {
    "ampere": Tiles(),
    "turing": Tiles(),
    "amd": Tiles(stages=2),
    # The interpreter pays for each operation and hardly for its size, so it takes longer steps through the same code.
    "interpreter": Tiles(
        tile_tokens=128,
        column_pairs=32,
        backward_step=128,
        backward_warps=4,
        depth_bytes=256,
        vector_block=128,
        vector_depth=256,
        part_size=512,
        step_scale=8,
        max_pooled_in_small_batch=1024,
    ),
}


class Plan(NamedTuple):
    """Everything that is compiled into a kernel, passed as one `constexpr`. `Tiles` explains the fields it shares."""

    # The layer.
    width: int  # D
    num_topics: int  # N
    attention_dim: int  # A
    gate_dim: int  # G
    gate_channels: int  # C, which is D for the feature gate and N for the topic gate
    key_dim: int  # K, which is A with shared weights and N * A with per-topic weights
    per_topic: bool
    feature_gate: bool

    # The GPU.
    inline_ptx: bool  # Only NVIDIA's GPUs take inline PTX.
    tensor_cores: bool  # Where `tl.dot` gets no tensor cores for the dtype, torch computes the products with W3.
    tf32: bool  # Products of float32 may use TF32.

    # The kernels that pool, and their backwards, hold whole rows of D, N or C values, and take BR rows in each step.
    warps: int
    part_size: int
    most_parts: int
    padded_width: int  # PD
    padded_topics: int  # PN
    padded_channels: int  # PC
    pool_step: int  # BR in the weighted sum
    expectation_step: int  # BR in `expectations_kernel`
    softmax_step: int  # BR in the loops that hold only rows of N
    gate_step: int  # BR in the loops over the gate's bottleneck

    # A program of the forward scores BL tokens for BN topics.
    tile_tokens: int  # BL
    group_topics: int  # BN
    column_pairs: int  # BP
    forward_warps: int

    # A program of `shared_backward_kernel` has BA columns, and takes BR rows and BN topics in each step.
    backward_span: int  # The rows are dealt out to the programs in spans of this many.
    backward_step: int  # BR
    backward_columns: int  # BA

    # A product with W3 multiplies [BM, BK] by [BK, BM] in each step. Kernels around torch's products take [BM, BM].
    product_block: int  # BM
    product_depth: int  # BK
    product_warps: int
    stages: int

    # A program of `reduction_kernel` adds up the partial sums of one block of a weight's gradient.
    reduction_block: int  # A block has this many elements.
    key_reduction_block: int  # W3 is large and has few partial sums, so its blocks are larger.
    reduction_programs: int  # All weights but W3 have this many blocks together.

    # The products of the topic vectors.
    vector_part_size: int  # The forward cuts a document into parts of at least this many tokens.
    vector_tokens: int  # BL
    vector_topics: int  # BN
    vector_features: int  # BD
    vector_depth: int  # BK
    vector_warps: int


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@cache
def make_plan(
    hardware: Hardware,
    tiles: Tiles,
    itemsize: int,
    allow_tf32: bool,
    width: int,
    num_topics: int,
    attention_dim: int = 1,
    gate_dim: int = 1,
    per_topic: bool = False,
    feature_gate: bool = False,
    prescored: bool = False,
) -> Plan:
    """The plan for a layer of these sizes, whose dtype has `itemsize` bytes.

    `prescored` asks for the plan of a forward whose scores an earlier launch has written. The topic vectors' kernels
    read none of the sizes that have a default.
    """
    is_float64 = itemsize == 8
    tf32 = allow_tf32 and itemsize == 4 and hardware == "ampere"
    tensor_cores = tf32 or (itemsize == 2 and hardware != "turing")
    gate_channels = width if feature_gate else num_topics
    key_dim = num_topics * attention_dim if per_topic else attention_dim
    padded_width = _next_power_of_2(width)
    padded_topics = _next_power_of_2(num_topics)
    padded_attention_dim = _next_power_of_2(attention_dim)

    def rows_that_fit(row_size: int, registers: int) -> int:
        """How many rows of `row_size` values a program can hold, if each thread spends `registers` on them."""
        elements = tiles.step_scale * 32 * tiles.warps * registers // (2 if is_float64 else 1)
        return max(1, min(64 * tiles.step_scale, elements // _next_power_of_2(row_size)))

    # Without tensor cores, and more so in float64, the full blocks would not fit into the registers.
    product_block = tiles.product_block
    if not tensor_cores and hardware != "interpreter":
        product_block //= 4 if is_float64 else 2
    vector_block = tiles.vector_block // (2 if is_float64 else 1)
    vector_depth = tiles.vector_depth // (8 if is_float64 else 1 if tensor_cores else 2)

    if per_topic and not prescored:  # Each topic has keys of its own, so a program scores a block for one topic.
        tile_tokens, group_topics, forward_warps = product_block, 1, tiles.product_warps
    else:
        tile_tokens, forward_warps = tiles.tile_tokens, tiles.warps
        group_topics = min(padded_topics, tiles.group_topics // (4 if is_float64 else 1))

    reduction_block = 128 * tiles.step_scale
    # These are the sizes of the queries, w1, W5 and W4.
    gradient_sizes = num_topics * attention_dim, key_dim, gate_dim * gate_channels, gate_channels * gate_dim

    return Plan(
        width=width,
        num_topics=num_topics,
        attention_dim=attention_dim,
        gate_dim=gate_dim,
        gate_channels=gate_channels,
        key_dim=key_dim,
        per_topic=per_topic,
        feature_gate=feature_gate,
        inline_ptx=hardware in ("ampere", "turing"),
        tensor_cores=tensor_cores,
        tf32=tf32,
        warps=tiles.warps,
        part_size=tiles.part_size,
        most_parts=tiles.most_parts,
        padded_width=padded_width,
        padded_topics=padded_topics,
        padded_channels=_next_power_of_2(gate_channels),
        pool_step=min(rows_that_fit(width, registers=64), rows_that_fit(num_topics, registers=8)),
        expectation_step=min(rows_that_fit(width, registers=32), rows_that_fit(num_topics, registers=2)),
        softmax_step=rows_that_fit(num_topics, registers=4),
        gate_step=min(rows_that_fit(gate_channels, registers=16), _next_power_of_2(gate_dim)),
        tile_tokens=tile_tokens,
        group_topics=group_topics,
        column_pairs=tiles.column_pairs,
        forward_warps=forward_warps,
        # A small attention size gives few programs for each span, so its spans are shorter and there are more of them.
        backward_span=min(tiles.part_size, max(16, padded_attention_dim // 2) * tiles.step_scale**2),
        backward_step=tiles.backward_step,
        backward_columns=max(32, min(32 * tiles.backward_warps, padded_attention_dim)),
        product_block=product_block,
        product_depth=tiles.depth_bytes // itemsize,
        product_warps=tiles.product_warps,
        stages=tiles.stages if tensor_cores else 1,
        reduction_block=reduction_block,
        key_reduction_block=1024 * tiles.step_scale**2,
        reduction_programs=sum(ceil_div(size, reduction_block) for size in gradient_sizes),
        # With at least 4 N tokens in a part, the parts' sums have at most half as many elements as [T, D].
        vector_part_size=max(4 * tiles.part_size, 4 * padded_topics),
        vector_tokens=vector_block,
        vector_topics=max(16, min(padded_topics, vector_block)),  # `tl.dot` takes no side under 16.
        vector_features=max(16, min(padded_width, 2 * vector_block if tensor_cores else vector_block)),
        vector_depth=vector_depth,
        vector_warps=tiles.vector_warps,
    )
