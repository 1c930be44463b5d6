"""Compiles csrc/cuda for the host, against the headers in include/. Every product is cached by what went into it."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import pybind11

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
KERNELS = ROOT / "csrc" / "cuda"
CACHE = ROOT / "build" / "emulated_cuda"
COMPILER = os.environ.get("TAE_EMULATION_CXX", "g++")
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


def _cached(suffix, arguments, reads=()):
    """Runs the compiler unless it has run with these arguments on these contents. Safe in several processes."""
    contents = [path.read_bytes() for path in reads]
    digest = hashlib.sha256(repr((_compiler_version(), arguments, contents)).encode()).hexdigest()[:20]
    product = CACHE / f"{digest}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{digest}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            unfinished = product.with_suffix(".unfinished")
            result = subprocess.run([COMPILER, *arguments, "-o", unfinished], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"the emulated CUDA build failed:\n{result.stderr}")
            unfinished.rename(product)
    return str(product)


@cache
def _compiler_version():
    return subprocess.run([COMPILER, "--version"], capture_output=True, text=True, check=True).stdout


def build(sanitizers=None, replacement=None):
    """The path of an emulated `_cuda`. `replacement` is a .cu file that stands in for its namesake in csrc/cuda."""
    headers = sorted(
        [KERNELS.parent / "dtype.h", KERNELS / "call.h", *KERNELS.glob("*.cuh"), *(HERE / "include").iterdir()]
    )
    include = [f"-I{HERE / 'include'}", f"-I{KERNELS}"]
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_paths()['include']}"]
    checks = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"] if sanitizers else ["-O1"]

    def compiled(source, flags, reads):
        return _cached(".o", [*COMMON, *flags, "-x", "c++", "-c", str(source)], [source, *reads])

    sources = {path.name: path for path in [*sorted(KERNELS.glob("*.cu")), *([replacement] if replacement else [])]}
    objects = [
        compiled(
            KERNELS / "bindings.cpp",
            ["-O0", *python],
            [*sorted(KERNELS.parent.glob("*.h")), KERNELS / "call.h", Path(pybind11.__file__).parent / "_version.py"],
        ),
        compiled(
            HERE / "scheduler.cpp", ["-O2", "-fcf-protection=none", *include], (HERE / "include").glob("cuda_runtime.h")
        ),
        *(compiled(source, [*checks, *include], headers) for source in sources.values()),
    ]
    return Path(_cached(".so", ["-shared", *checks, *objects]))
