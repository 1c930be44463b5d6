"""Counts what the Triton backend asks of an H100, from the compiler's output. It needs no GPU and times nothing.

python bench/layer/instruction_counts.py
"""

import importlib
import itertools
import os
import sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "tools"))
compiler = importlib.import_module("triton_compile")

CASES = {
    "shared, fp32": {"dtype": "float32"},
    "shared, bf16": {"dtype": "bfloat16"},
    "per-topic, fp32": {"dtype": "float32", "per_topic": True, "feature_gate": True},
    "per-topic, bf16": {"dtype": "bfloat16", "per_topic": True, "feature_gate": True},
}
HEAD = {"width": 256, "topics": 128, "attention_dim": 32, "biased": True, "upstream": ("topic_vectors",)}


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print(f"Triton {compiler.triton.__version__}, sm_90, B=40, L=500, D=300, N=30, A=256.")
    print("The head takes topic vectors with a score bias, at D=256, N=128, A=32.\n")
    calls = [row("case", "layout", "Triton launches in the forward", "in the backward")]
    loops = [row("case", "layout", "kernel", "tanh", "instructions for each term", "special-function ones among them")]
    kernels = [row("case", "layout", "kernel", "warps", "registers", "spilled bytes", "shared KB", "tensor cores")]
    cases = list(itertools.product(CASES.items(), ("padded", "packed", "indexed")))
    cases += [((f"head, {dtype}", HEAD | {"dtype": dtype}), "indexed") for dtype in ("float32", "bfloat16")]
    for (title, fields), layout in cases:
        case = compiler.Case(**fields, layout=layout)
        calls.append(row(title, layout, *map(len, compiler.launches_of(case))))
        for _, launch in compiler.distinct_launches([case]):
            facts = compiler.describe_launch(case, launch)
            name = title, layout, facts["name"].removesuffix("_kernel")
            use = facts["warps"], facts["registers"], facts["stack"], facts["shared"] // 1024
            kernels.append(row(*name, *use, "yes" if facts["tensor_cores"] else "no"))
            for path, costs in sorted(facts.get("tanh", {}).items()):
                loops.append(row(*name, path, *(f"{cost:.2f}" for cost in costs)))
    for header, *rows in calls, loops, kernels:
        print(header, "| --- " * (header.count("|") - 1) + "|", *rows, "", sep="\n")


if __name__ == "__main__":
    main()
