"""The kernels under GCC's sanitizers, and faults put into them to show that the sanitizers look.

    pytest --slow tests/backends/test_sanitizers.py

Each run is a child Python with the sanitizer's runtime preloaded, so the launch code and torch's buffers are the
real ones.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

from emulated_cuda.build import COMPILER, KERNELS, ROOT, build
from tae_fast.backends import cpu
from tae_fast.backends.cpu_products import processor

pytestmark = pytest.mark.slow

MEMORY, THREADS = "address,undefined", "thread"


def runtime(library):
    if not shutil.which(COMPILER):
        pytest.skip(f"needs {COMPILER}")
    path = subprocess.run([COMPILER, f"-print-file-name={library}"], capture_output=True, text=True).stdout.strip()
    return path if os.path.isabs(path) else pytest.skip(f"{COMPILER} has no {library}")


def preload(sanitizers):
    """Python links no libstdc++, whose exceptions the sanitizer must intercept from the start."""
    return f"{runtime('libtsan.so' if sanitizers == THREADS else 'libasan.so')} {runtime('libstdc++.so')}"


def watch(sanitizers, module, *targets, threads=1):
    """The exit status and the output of the layer's workload."""
    return python_under(sanitizers, "-m", "emulated_cuda.workload", *targets, "--module", module, threads=threads)


def python_under(sanitizers, *arguments, threads=1):
    environment = os.environ | {
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    # These runtimes need a fixed address layout on kernels that randomise many bits of it.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed_layout, "true"], capture_output=True).returncode:
        fixed_layout = []
    command = [*fixed_layout, "env", f"LD_PRELOAD={preload(sanitizers)}", sys.executable, *arguments]
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    return child.returncode, child.stdout + child.stderr


@pytest.mark.parametrize("sanitizers", [MEMORY, THREADS])
def test_the_cuda_kernels_are_clean(sanitizers):
    preload(sanitizers)  # skips before a build that could not link
    status, output = watch(sanitizers, build(sanitizers), "cuda-emulated")
    assert status == 0 and "steps done" in output, output


# The sanitizer, the file, the text to replace, its replacement, and what the report must say.
FAULTS = {
    "a block's barrier removed": (
        THREADS,
        "pool.cu",
        "__syncthreads();  // All 32 shares have been written.",
        "",
        "data race",
    ),
    "a warp's barrier removed": (
        THREADS,
        "score.cu",
        "__syncwarp();  // Every lane has read the staged",
        "//",
        "data race",
    ),
    "a product's barrier removed": (
        THREADS,
        "vectors.cu",
        '#include "product.cuh"',
        '#include "launch.cuh"\n#define __syncwarp()\n#include "product.cuh"',
        "data race",
    ),
    "a pitch that only the C++ guide allows": (
        MEMORY,
        "vectors.cu",
        '#include "product.cuh"',
        "#include <mma.h>\n"
        "#define store_matrix_sync(corner, sums, pitch, order) store_matrix_sync(corner, sums, 36, order)\n"
        '#include "product.cuh"',
        "tensor cores is misaligned",
    ),
    "blocks that share a row": (
        THREADS,
        "pool.cu",
        "{blockIdx.x} * p.width",
        "{blockIdx.x / 2} * p.width",
        "data race",
    ),
    "one past a tensor": (
        MEMORY,
        "score_backward.cu",
        "has_column = column < num_columns",
        "has_column = column <= num_columns",
        "heap-buffer-overflow",
    ),
    "one past an array of the scratch": (
        MEMORY,
        "pool.cu",
        "feature < p.width ? document.num_tiles() : 0",
        "feature <= p.width ? document.num_tiles() : 0",
        "use-after-poison",
    ),
    "too few slots": (
        MEMORY,
        "pool_backward.cu",
        "allocate(count_slots(shape) * shape.num_topics",
        "allocate(shape.num_tokens / kTileSize * shape.num_topics",
        "heap-buffer-overflow",
    ),
    "a barrier that some threads miss": (
        MEMORY,
        "pool.cu",
        "__syncthreads();  // All 32 shares",
        "if (warp_slice.real) __syncthreads();  //",
        "same barrier",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(tmp_path, fault):
    sanitizers, name, right, wrong, report = FAULTS[fault]
    preload(sanitizers)
    source = (KERNELS / name).read_text()
    assert source.count(right) == 1
    (tmp_path / name).write_text(source.replace(right, wrong))
    status, output = watch(sanitizers, build(sanitizers, tmp_path / name), "cuda-emulated")
    assert status != 0 and report in output, output
    assert report in ("same barrier", "tensor cores is misaligned") or name in output, output  # the emulator's own


def build_for_cpu(name, sanitizers, tmp_path):
    preload(sanitizers)
    tools = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    configure = [
        *("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", f"-DTAE_MODULE={name}"),
        f"-DCMAKE_CXX_COMPILER={COMPILER}",
        f"-DCMAKE_CXX_FLAGS=-fsanitize={sanitizers} -fno-sanitize-recover=all",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tmp_path}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    for command in configure, ["cmake", "--build", tmp_path, "-j", str(os.cpu_count())]:
        subprocess.run(command, check=True, env=os.environ | tools)
    return next(tmp_path.glob(f"{name}*.so"))


def test_the_cpu_kernels_are_clean(tmp_path):
    variants = [f"cpu-{name}" for name in cpu.instruction_sets()]
    variants += [f"cpu-{name}-int16" for name in cpu.instruction_sets() if processor(name).integers_are_faster]
    status, output = watch(MEMORY, build_for_cpu("_cpu", MEMORY, tmp_path), *variants, threads=2)
    assert status == 0 and output.count("steps done") == len(variants), output


SCORING_TESTS = """import sys, pytest, tae_fast
tae_fast.__path__.insert(0, sys.argv[1])
from tae_fast import _scoring
assert _scoring.__file__.startswith(sys.argv[1])
sys.exit(pytest.main(["-q", "--capture=sys", *sys.argv[2:]]))
"""


@pytest.mark.parametrize("sanitizers, chosen", [(MEMORY, "not numpy"), (THREADS, "other_threads")])
def test_the_scoring_module_is_clean(tmp_path, sanitizers, chosen):
    build_for_cpu("_scoring", sanitizers, tmp_path)
    tests = ROOT / "tests/classify/scoring"
    status, output = python_under(sanitizers, "-c", SCORING_TESTS, tmp_path, tests, "-k", chosen)
    assert status == 0 and " passed" in output, output
