"""Times the neighbours of the Triton backend's tile sizes on a GPU, one change at a time.

    python bench/layer/triton_tiles.py    # prints a table of each change's time over the default's
    python bench/layer/triton_tiles.py cases sm_90 | python tests/tools/triton_compile.py warm 16

The second command compiles the kernels beforehand.

The layer has the paper's sizes, and the topic vectors the classifier's.
A time is that of a training step replayed as a CUDA graph, so the host plays no part. A change that wins goes into
`Tiles` in kernels/plan.py. With TRITON_INTERPRET=1 the script rehearses on a tiny problem, and prints no time.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from triton.testing import do_bench_cudagraph

from tae_fast import TAE, BackendUnavailable
from tae_fast.kernels.plan import TILES

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
# The fields of `Case` in tests/tools/triton_compile.py that differ from the paper's.
WORKLOADS: dict[str, dict[str, Any]] = {
    "shared": {},
    "per-topic": {"per_topic": True, "feature_gate": True},
    "topic vectors": {"width": 256, "topics": 128, "attention_dim": 32, "upstream": ["topic_vectors"]},
}
# For each of them, the sizes that matter most to it.
CHANGES: dict[str, list[dict[str, int]]] = {
    "shared": [
        {"tile_tokens": 16, "warps": 4},
        {"tile_tokens": 16, "column_pairs": 16},
        {"tile_tokens": 64, "column_pairs": 4},
        {"backward_step": 1},
        {"backward_step": 4},
        {"backward_warps": 4},
        {"max_backward_parts": 128},
        {"part_size": 32},
        {"part_size": 128},
        {"small_batch": 1},
        {"key_gradient_warps": 1056},
        {"product_block": 64, "product_warps": 4},
    ],
    "per-topic": [
        {"product_warps": 4},
        {"depth_bytes": 128},
        {"stages": 4},
        {"chunk_bytes": 1 << 25},
        {"chunk_bytes": 1 << 29},
    ],
    "topic vectors": [{"vector_block": 32}, {"vector_depth": 64}, {"vector_warps": 8}],
}


def trials() -> Iterator[tuple[str, dict[str, int]]]:
    """Each workload begins with no change."""
    for name, changes in CHANGES.items():
        for change in {}, *changes:
            yield name, change


def training_step(
    per_topic: bool = False,
    feature_gate: bool = False,
    width: int = 300,
    topics: int = 30,
    attention_dim: int = 256,
    upstream: Sequence[str] = (),
) -> Callable[[], Any]:
    batch, length, width, topics = (1, 3, 4, 2) if REHEARSAL else (40, 500, width, topics)
    where: dict[str, Any] = {"device": "cpu" if REHEARSAL else "cuda", "dtype": torch.bfloat16}
    torch.manual_seed(0)
    gate = "feature" if feature_gate else "topic"
    layer = TAE(width, topics, attention_dim=attention_dim, per_topic=per_topic, gate=gate, backend="triton", **where)
    call, shape = (layer.topic_vectors, (batch, topics, width)) if upstream else (layer, (batch, width))
    hidden, grad_output = torch.randn(batch, length, width, **where), torch.randn(shape, **where)
    mask = hidden.new_ones(batch, length, dtype=torch.bool)

    def step() -> Any:
        leaf = hidden.detach().requires_grad_()
        return torch.autograd.grad(call(leaf, mask), [leaf, *layer.parameters()], grad_output, materialize_grads=True)

    return step


def sweep() -> None:
    defaults = dict(TILES)
    print("| workload | change | µs | over the default |\n| --- | --- | --- | --- |")
    for name, change in trials():
        TILES.update({hardware: tiles._replace(**change) for hardware, tiles in defaults.items()})
        step, title = training_step(**WORKLOADS[name]), f"| {name} | {change or 'none'} |"
        try:
            gradients = torch.cat([gradient.flatten() for gradient in step()]).float()
        except BackendUnavailable as error:
            if not change:
                raise
            print(title, f"does not fit | {type(error.__cause__).__name__} |")
            continue
        time = 1.0 if REHEARSAL else 1e3 * do_bench_cudagraph(step, rep=20, return_mode="median")
        if not change:
            expected, default = gradients, time
        if not (gradients - expected).norm() <= 0.02 * expected.norm():
            raise RuntimeError(f"{change} changes the gradients")
        print(title, "rehearsed | |" if REHEARSAL else f"{time:.0f} | {time / default:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["cases"]:
        for name, change in trials():
            print(json.dumps({"target": sys.argv[2], "dtype": "bfloat16", "tiles": change} | WORKLOADS[name]))
    else:
        sweep()
