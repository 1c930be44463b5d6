"""A few small steps that reach every kernel and every edge, for a sanitizer to watch.

    python -m emulated_cuda.workload TARGET... [--module FILE] [--brief] [--architectures NAME...]

Nothing is compared here: a fault must be found by the tool, and not by a wrong number.
"""

import argparse
import importlib.util
import sys

import pytest
import torch

import emulated_cuda
import targets
from problems import ARCHITECTURES, EXTRAS, make_problem
from tae_fast.backends import cuda

RAGGED = {"batch": 2, "length": 37, "width": 13, "topics": 34, "attention_dim": 70}
ALIGNED = {"batch": 3, "length": 33, "width": 16, "topics": 4, "attention_dim": 132, "dtype": torch.bfloat16}
CASES = [
    # Ragged in every dimension, with two groups of topics and more columns than the warps stage at once.
    RAGGED | {"mask": "holes", "extras": EXTRAS, "biased": True},
    # Vector loads, of arrays that end with a real token.
    ALIGNED | {"mask": "none"},
    ALIGNED | {"layout": "packed", "extras": EXTRAS, "biased": True},
    # Two rows, each with a whole segment of 32 tokens.
    RAGGED | {"length": 80, "mask": "none", "layout": "indexed", "rows": 2, "extras": EXTRAS},
    {"batch": 1, "length": 70, "width": 132, "topics": 18, "attention_dim": 8, "mask": "left", "dtype": torch.float64},
    {"batch": 9, "length": 1, "width": 1, "topics": 1, "attention_dim": 1, "mask": "none", "dtype": torch.float16},
    # Topic vectors in parts.
    {"batch": 2, "length": 520, "width": 8, "topics": 2, "attention_dim": 4, "mask": "none", "extras": EXTRAS},
    RAGGED | {"width": 35, "layout": "indexed", "extras": EXTRAS, "biased": True, "dtype": torch.float16},
    # The CPU's products in two panels of odd depth, for the keys and for their gradient.
    {"batch": 1, "length": 67, "width": 531, "topics": 1, "attention_dim": 3, "mask": "none"},
    {"batch": 1, "length": 3, "width": 3, "topics": 1, "attention_dim": 531, "mask": "none"},
    # Empty documents, and rows that no token uses.
    {"batch": 12, "length": 2, "mask": "holes", "layout": "packed", "extras": EXTRAS},
    {"batch": 12, "length": 2, "mask": "holes", "layout": "indexed", "rows": 70, "extras": EXTRAS},
]
# So many of the first cases, in these architectures, launch every kernel but the merge of topic vectors.
BRIEF, BRIEF_ARCHITECTURES = 4, ["shared-topic", "per_topic-feature"]


def run(target, cases, architectures):
    for case in cases:
        for architecture in architectures:
            problem = make_problem(target, ARCHITECTURES[architecture], **case)
            problem.run(target.backend)
            # Again with no alignment, with the plain tanh, with frozen embeddings and 32-bit offsets.
            problem.tensors["topics"] *= 50
            problem.positions = torch.int32
            for name, tensor in problem.tensors.items():
                problem.tensors[name] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
            problem.run(target.backend, wanted=set(problem.tensors) - {"hidden"})["output"].cpu()


def main():
    known = {target.name: target for target in (targets.CPU, *targets.KERNELS)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=known)
    parser.add_argument("--module", help="an instrumented build of the targets' extension")
    parser.add_argument("--brief", action="store_true", help=f"only the first {BRIEF} cases")
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    options = parser.parse_args()
    if options.module and options.targets == ["cuda-emulated"]:
        module = emulated_cuda.load(options.module)
        emulated_cuda.plain_module = lambda: module
    elif options.module:
        specification = importlib.util.spec_from_file_location("tae_fast._cpu", options.module)
        sys.modules["tae_fast._cpu"] = module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
    cuda.CHUNK_ELEMENTS = 2**17  # the first case takes two chunks
    for name in options.targets:
        with pytest.MonkeyPatch.context() as monkeypatch:
            calls = targets.activate(known[name], monkeypatch)
            run(known[name], CASES[:BRIEF] if options.brief else CASES, options.architectures)
        print(f"{name}: {calls['backward']} steps done", flush=True)


if __name__ == "__main__":
    main()
