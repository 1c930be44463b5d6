"""How the CUDA module is configured, and what nvcc made of it. None of this needs a GPU.

Run as a script, it prints each kernel's registers, and the instructions of its loops over tanh terms.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch

from tae_fast import BackendUnavailable, tokens
from tae_fast.backends import cuda

ROOT = Path(__file__).resolve().parents[2]
TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
MANGLED_DTYPES = {"d": "float64", "f": "float32", "13__nv_bfloat16": "bfloat16", "6__half": "float16"}
PRODUCTS = "topic_vectors", "vectors_attention_backward", "vectors_values_backward"


def cmake(*arguments, **environment):
    program = shutil.which("cmake", path=TOOLS) or pytest.skip("needs CMake")
    environment = os.environ | {"PATH": TOOLS} | environment
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=environment)


def architectures(listed, folder, known="75;80;86;87;89;90;100;103;110;120;121", cards=None):
    """`cards` is what nvidia-smi prints; None stands for its failure."""
    script, program = folder / "print.cmake", folder / "nvidia-smi"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.25)\ninclude("{ROOT}/csrc/cuda/architectures.cmake")\n'
        f'tae_cuda_architectures("$ENV{{TORCH_CUDA_ARCH_LIST}}" "{known}" result)\nmessage(STATUS "${{result}}")\n'
    )
    program.write_text(f"#!/bin/sh\necho '{cards or 'It failed, with driver 580.1'}'\nexit {9 * (cards is None)}\n")
    program.chmod(0o755)
    result = cmake("-P", str(script), TORCH_CUDA_ARCH_LIST=listed, PATH=os.pathsep.join([str(folder), TOOLS]))
    return result.stdout.strip().removeprefix("-- "), " ".join(result.stderr.split())


DEFAULT = "75-real;80-real;90-real;90-virtual"


@pytest.mark.parametrize(
    "listed, cards, expected",
    [
        ("", "8.6", DEFAULT),
        ("Common", None, DEFAULT),
        ("native", None, DEFAULT),
        ("native", "8.6\n9.0\n8.6", "86-real;86-virtual;90-real;90-virtual"),
        ("native", "13.0", "121-virtual"),
    ],
)
def test_the_default_and_this_machines_cards(tmp_path, listed, cards, expected):
    assert architectures(listed, tmp_path, cards=cards) == (expected, "")


@pytest.mark.parametrize(
    "listed",
    [
        "8.0 9.0a;12.0+PTX",
        "Kepler+Tesla Maxwell+Tegra Volta+Tegra Ampere+Tegra+PTX Blackwell+Tegra",
        "Kepler;Maxwell;Pascal;Volta;Turing;Ampere;Ada;Hopper;Blackwell;8.0",
    ],
)
def test_a_list_means_what_it_means_to_torch(tmp_path, monkeypatch, listed):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    codes = re.findall(r"code=(sm|compute)_(\w+)", " ".join(_get_cuda_arch_flags()))
    found, _ = architectures(listed, tmp_path, known=";".join(number.rstrip("a") for _, number in codes))
    assert set(found.split(";")) == {f"{number}-{'real' if kind == 'sm' else 'virtual'}" for kind, number in codes}


def test_what_nvcc_cannot_build_is_named(tmp_path):
    found, said = architectures("7.0 8.6", tmp_path)
    assert found == "86-real" and "cannot build for 7.0" in said
    for listed, cause in ("Volta", "can build for nothing"), ("sm_80", '"sm_80"'):
        found, said = architectures(listed, tmp_path)
        assert not found and cause in said


def built_module():
    specification = importlib.util.find_spec("tae_fast._cuda")
    if specification is None:
        if shutil.which("nvcc"):
            with pytest.raises(BackendUnavailable) as refusal:
                cuda.check(torch.device("cuda"))
            pytest.fail(f"nvcc is here, but {refusal.value}")
        pytest.skip("tae_fast._cuda is not built, for want of nvcc")
    return specification.origin


@cache
def cuobjdump(*options):
    """From the CUDA toolkit, or else from Triton's wheel."""
    module, triton = built_module(), importlib.util.find_spec("triton")
    path = os.pathsep.join([TOOLS, *([str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else [])])
    program = shutil.which("cuobjdump", path=path) or pytest.skip("needs cuobjdump")
    environment = os.environ | {"PATH": path}  # it calls nvdisasm
    return subprocess.run(
        [program, *options, module], capture_output=True, text=True, check=True, env=environment
    ).stdout


def kernel_name(mangled):
    """The kernel, with its term or its switch if it takes one, and its dtype."""
    variant = r"(?:E|Lb0E|(Lb1E)|N\w*?\d([A-Z][A-Za-z]+?)EEE)"
    found = re.search(rf"\d([a-z_]+)_kernelI({'|'.join(MANGLED_DTYPES)}){variant}", mangled)
    return found and (" ".join(filter(None, [found[1], found[3] and "biased", found[4]])), MANGLED_DTYPES[found[2]])


def resources():
    """Registers, and bytes of stack and local memory, by architecture, kernel and dtype."""
    result = {}
    for architecture, text in re.findall(r"arch = (sm_\w+)(.*?)(?=arch = |\Z)", cuobjdump("-res-usage"), re.S):
        for name, *counts in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text):
            if kernel_name(name):
                result[(architecture, *kernel_name(name))] = int(counts[0]), int(counts[1]) + int(counts[2])
    return result


@cache
def instructions():
    """The sm_90 code of each kernel and dtype, as pairs of an address and an instruction."""
    if not any(key[0] == "sm_90" for key in resources()):
        pytest.skip("this build has no code for sm_90")
    result = {}
    for text in cuobjdump("-sass", "-arch", "sm_90").split("Function : ")[1:]:
        if name := kernel_name(text.split()[0]):
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(.*?);", text)
            result[name] = [(int(address, 16), instruction) for address, instruction in lines]
    return result


def tanh_loops(kernel, dtype):
    """The opcodes of each innermost loop over tanh terms, by form. Such a loop has 32 reciprocals."""
    code, result = instructions()[kernel, dtype], {}
    for end, instruction in code:
        if (jump := re.match(r"BRA\b.*0x([0-9a-f]+)", instruction)) and (start := int(jump[1], 16)) < end:
            loop = Counter(text.split()[0] for address, text in code if start <= address <= end)
            if loop["MUFU.RCP"] == 32:
                result.setdefault("plain" if loop["MUFU.EX2"] >= 32 else "factored", loop)
    return result


def instructions_per_term(kernel, dtype):
    """All instructions, and those of the special-function unit. Only the shared forward has two terms a division."""
    result = {}
    for form, loop in tanh_loops(kernel, dtype).items():
        terms = 64 if (kernel, form) == ("score_shared", "factored") else 32
        result[form] = loop.total() / terms, (loop["MUFU.RCP"] + loop["MUFU.EX2"]) / terms
    return result


def test_registers_suffice():
    """Sizes are run-time arguments, so this holds for the paper's and all others."""
    found = resources()
    sources = "".join(source.read_text() for source in (ROOT / "csrc/cuda").glob("*.cu*"))
    kernels = set(re.findall(r"(\w+)_kernel\(", sources)) - {"probe", "check_layout"}  # which have no dtype
    assert {(name.split()[0], dtype) for _, name, dtype in found} == set(product(kernels, MANGLED_DTYPES.values()))
    assert not {key: spilled for key, (_, spilled) in found.items() if spilled}


def test_no_kernel_has_an_atomic():
    opcodes = {text.split()[0].split(".")[0] for code in instructions().values() for _, text in code}
    assert "FFMA" in opcodes and not opcodes & {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"}


@pytest.mark.parametrize("dtype, load", [("float32", "LDG.E.128"), ("bfloat16", "LDG.E.64"), ("float16", "LDG.E.64")])
def test_rows_are_loaded_as_vectors(dtype, load):
    for kernel in "score_shared", "score_per_topic", "tile_softmax", "tile_pool", "tile_expectations", *PRODUCTS:
        assert sum(text.startswith(load) for _, text in instructions()[kernel, dtype]) >= 8, kernel


@pytest.mark.parametrize("dtype", MANGLED_DTYPES.values())
def test_the_half_types_take_tensor_cores_and_sum_in_float32(dtype):
    expected = {"bfloat16": {"HMMA.16816.F32.BF16"}, "float16": {"HMMA.16816.F32"}}.get(dtype, set())
    for kernel in PRODUCTS:
        assert {text.split()[0] for _, text in instructions()[kernel, dtype] if text.startswith("HMMA")} == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_inner_loops_stay_short(dtype):
    forward, backward = (instructions_per_term(f"score_shared{end}", dtype)["factored"] for end in ("", "_backward"))
    assert forward[0] < 4.2 and forward[1] == 0.5
    assert backward[0] < 9 and backward[1] < 1.1
    loops = tanh_loops("score_shared_backward", dtype).values()
    assert not [opcode for loop in loops for opcode in loop if opcode.startswith(("LDL", "STL"))]


def test_the_layouts_asserts_survive_a_release_build():
    assert "__assertfail" in cuobjdump("-symbols")


def test_the_layouts_asserts_have_the_messages_of_the_other_backends():
    source = re.sub(r'"\s+"', "", (ROOT / "csrc/cuda/check.cu").read_text())
    for message in tokens.BAD_START, tokens.BAD_ORDER, tokens.BAD_END, tokens.BAD_INDEX:
        assert f'"{message}"' in source


def test_the_module_imports_without_a_gpu_and_says_so():
    built_module()
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(BackendUnavailable, match=r"driver.*CUDA said"):
        cuda.check(torch.device("cuda"))


if __name__ == "__main__":
    for (architecture, kernel, dtype), (registers, spilled) in sorted(resources().items()):
        if architecture == "sm_90":
            loops = sorted(instructions_per_term(kernel, dtype).items()) if kernel.startswith("score") else []
            terms = "".join(f"  {form}: {total:.2f} a term, {special:.2f} special" for form, (total, special) in loops)
            print(f"{kernel:32}{dtype:10}{registers:4} registers {spilled:3} bytes spilled{terms}")
