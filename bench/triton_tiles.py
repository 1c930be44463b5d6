"""Times the neighbours of the Triton backend's tile sizes on a GPU, one change at a time, at the paper's sizes.

    python bench/triton_tiles.py             a table of each change's time over the default's
    python bench/triton_tiles.py cases sm_90 | python tests/tools/triton_compile.py warm 16    compiles them beforehand

A time is that of a training step replayed as a CUDA graph, so the host plays no part. A change that wins goes into
`Tiles` in kernels/plan.py. With TRITON_INTERPRET=1 the script rehearses on a tiny problem, and prints no time.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.testing import do_bench_cudagraph

from tae_fast import TAE, BackendUnavailable
from tae_fast.kernels.plan import TILES

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
# For each kind of weights, the sizes that matter most to it.
CHANGES: dict[bool, list[dict[str, int]]] = {
    False: [
        {"tile": 16, "warps": 4},
        {"tile": 16, "pairs": 16},
        {"tile": 64, "pairs": 4},
        {"sweep_tokens": 1},
        {"sweep_tokens": 4},
        {"sweep_warps": 4},
        {"sweep_parts": 128},
        {"span": 32},
        {"span": 128},
        {"few_documents": 1},
        {"split_warps": 1056},
        {"block": 64, "product_warps": 4},
    ],
    True: [
        {"product_warps": 4},
        {"depth_bytes": 128},
        {"stages": 4},
        {"chunk_bytes": 1 << 25},
        {"chunk_bytes": 1 << 29},
    ],
}


def trials() -> Iterator[tuple[bool, dict[str, int]]]:
    """Each kind of weights begins with no change."""
    for per_topic, changes in CHANGES.items():
        for change in {}, *changes:
            yield per_topic, change


def training_step(per_topic: bool) -> Callable[[], Any]:
    batch, length, width, topics = (1, 3, 4, 2) if REHEARSAL else (40, 500, 300, 30)
    where: dict[str, Any] = {"device": "cpu" if REHEARSAL else "cuda", "dtype": torch.bfloat16}
    torch.manual_seed(0)
    layer = TAE(width, topics, per_topic=per_topic, gate="feature" if per_topic else "topic", backend="triton", **where)
    hidden, grad_output = torch.randn(batch, length, width, **where), torch.randn(batch, width, **where)
    mask = hidden.new_ones(batch, length, dtype=torch.bool)

    def step() -> Any:
        leaf = hidden.detach().requires_grad_()
        return torch.autograd.grad(layer(leaf, mask), [leaf, *layer.parameters()], grad_output)

    return step


def sweep() -> None:
    defaults = dict(TILES)
    print("| weights | change | µs | over the default |\n| --- | --- | --- | --- |")
    for per_topic, change in trials():
        TILES.update({hardware: tiles._replace(**change) for hardware, tiles in defaults.items()})
        step, title = training_step(per_topic), f"| {'per-topic' if per_topic else 'shared'} | {change or 'none'} |"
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
        for per_topic, change in trials():
            case = {"target": sys.argv[2], "dtype": "bfloat16", "per_topic": per_topic, "feature_gate": per_topic}
            print(json.dumps(case | {"tiles": change}))
    else:
        sweep()
