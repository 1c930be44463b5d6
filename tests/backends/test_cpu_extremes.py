"""The CPU kernels on another architecture, and on batches too large for 32-bit offsets."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from problems import assert_near, both_weightings
from tae_fast import TAE

TOOLS = Path(__file__).parents[1] / "tools"
SOURCES = TOOLS.parents[1] / "csrc/cpu"


@pytest.mark.slow
def test_a_cross_build_for_aarch64_agrees_with_x86(tmp_path):
    if platform.machine() != "x86_64" or not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])):
        pytest.skip("needs an x86-64 machine with Debian's g++-aarch64-linux-gnu and qemu-user")

    def dump(compiler, name, *emulator):
        flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-static", f"-DTAE_INSTRUCTION_SET={name}", f"-I{SOURCES}"]
        sources = [TOOLS / "kernel_dump.cpp", SOURCES / "kernels.cpp"]
        subprocess.run([compiler, *flags, *sources, "-o", tmp_path / name], check=True)
        lines = subprocess.check_output([*emulator, tmp_path / name], text=True).splitlines()
        return [np.array(line.split(), float) for line in lines]

    ours, theirs = dump("g++", "baseline"), dump("aarch64-linux-gnu-g++", "neon", "qemu-aarch64")
    assert ours
    for expected, found in zip(ours, theirs, strict=True):
        tolerance = {8: 1e-11, 4: 1e-4, 2: 4e-3}[expected[0]]
        assert np.linalg.norm(found - expected) <= tolerance * max(np.linalg.norm(expected[1:]), 1e-2)


def assert_the_last_row_is_as_alone(layer, hidden):
    mask = torch.ones(hidden.shape[:2], dtype=torch.bool)
    mask[:, 1] = False
    results = []
    for rows in slice(None), slice(-1, None):
        part = hidden[rows].requires_grad_()
        output = layer(part, mask[rows])[-1]
        gradients = torch.autograd.grad(output.sum(), [part, layer.key_weight])
        results.append([output, gradients[0][-1].clone(), gradients[1]])
    assert results[1][1].any()
    if hidden.dtype == torch.float32:
        assert_near(*results)
    else:
        torch.testing.assert_close(*results, rtol=0.02, atol=0.01)


@both_weightings
def test_more_than_65535_documents(architecture):
    layer = TAE(4, 2, attention_dim=4, backend="native", **architecture)
    assert_the_last_row_is_as_alone(layer, torch.randn(70_000, 3, 4))


@pytest.mark.slow
@both_weightings
def test_more_than_2_to_the_31_elements(architecture):
    """It takes 9 GB."""
    layer = TAE(1024, 2, attention_dim=4, backend="native", dtype=torch.bfloat16, **architecture)
    hidden = torch.ones(2**11 + 1, 1024, 1024, dtype=torch.bfloat16)
    hidden[-1].normal_()
    assert_the_last_row_is_as_alone(layer, hidden)
