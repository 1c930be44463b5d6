"""Builds the native modules with CMake and ninja. One that cannot be built is left out, and the cause is recorded.

TAE_FAST_MODULES=cpu, or cpu,cuda, builds just those, and makes a failure of either the install's failure.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

ROOT = Path(__file__).resolve().parent
# pip gives each install a new temporary folder. This one lasts, so ninja compiles only what changed.
TREES = ROOT / "build" / f"native-{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
NEEDS_COMPILER = "It needs GCC or Clang and the Python headers; install them, then reinstall tae_fast."
CURES = {
    "_cpu": NEEDS_COMPILER,
    "_scoring": NEEDS_COMPILER,
    "_cuda": "It needs the CUDA toolkit's nvcc on the PATH or named by CUDACXX; install it, then reinstall tae_fast.",
}
LEFT_OUT = "This build left it out on request (TAE_FAST_MODULES), so install from source."


def first_error(log: str) -> str:
    """The lines of a build's output that say what went wrong."""
    lines = log.strip().splitlines()
    start = next((number for number, line in enumerate(lines) if "error" in line.lower()), max(0, len(lines) - 4))
    return " ".join(" ".join(lines[start : start + 4]).split())[:500]


def show(progress: str) -> None:
    """pip swallows a build's output, so progress also goes straight to the terminal, where there is one."""
    print(progress, flush=True)
    if not sys.stdout.isatty():
        with suppress(OSError), open(os.open("/dev/tty", os.O_WRONLY), "w") as terminal:
            terminal.write(f"\r\033[K  {progress}\n")


def run(label: str, *command: str | Path) -> None:
    log = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        for line in process.stdout or ():
            log.append(line)
            if step := re.match(r"(\[\d+/\d+\]).* (?:\S*CMakeFiles/)?(\S+)$", line):
                show(f"{label} {step[1]} {step[2]}")
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, "".join(log))


def lasting_pybind11() -> Path:
    """pybind11's CMake folder, in a copy: pip unpacks the package afresh for each build, which would outdate ours."""
    import pybind11

    copy = TREES / f"pybind11-{pybind11.__version__}"
    if not copy.exists():
        partial = copy.with_name("pybind11-partial")
        shutil.copytree(pybind11.get_include(), partial / "include", dirs_exist_ok=True)
        shutil.copytree(pybind11.get_cmake_dir(), partial / "share/cmake/pybind11", dirs_exist_ok=True)
        partial.rename(copy)
    return copy / "share/cmake/pybind11"


def build_module(name: str, target: Path) -> None:
    tree, label = TREES / name, f"tae_fast.{name}"
    show(f"{label}: checking the compiler, then compiling what has changed")
    run(  # --fresh looks for the tools again, and keeps the object files
        label,
        *("cmake", "--fresh", "-S", ROOT, "-B", tree, "-G", "Ninja"),
        f"-DTAE_MODULE={name}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tree}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={lasting_pybind11()}",
    )
    run(label, "cmake", "--build", tree)
    shutil.copy(tree / target.name, target)


class CMakeBuild(build_ext):
    def run(self) -> None:
        required = {f"_{name}" for name in os.environ.get("TAE_FAST_MODULES", "").replace(",", " ").split()}
        if not required <= CURES.keys():
            raise OptionError(f"TAE_FAST_MODULES takes cpu, cuda or cpu,cuda, but is {os.environ['TAE_FAST_MODULES']}")
        if "_cpu" in required:  # Users know the layer's and the classifier's module for CPUs as one.
            required.add("_scoring")
        failures = {}
        for name, cure in CURES.items():
            target = Path(self.get_ext_fullpath(f"tae_fast.{name}"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a failed build must not leave an older module in use
            if required and name not in required:
                failures[name] = f"{LEFT_OUT} {cure}"
                continue
            try:
                build_module(name, target)
            except (OSError, subprocess.CalledProcessError) as error:
                log = getattr(error, "output", None) or str(error)
                print(log, file=sys.stderr)
                if required:
                    raise CompileError(f"tae_fast.{name} could not be built. {cure}") from error
                failures[name] = f"{cure} The build said: {first_error(log)}"
                show(f"tae_fast.{name} is left out. {cure}")
        target.with_name("_build_log.json").write_text(json.dumps(failures, indent=1), encoding="utf-8")


setup(
    ext_modules=[Extension(f"tae_fast.{name}", sources=[], optional=True) for name in CURES],
    cmdclass={"build_ext": CMakeBuild},
)
