"""Builds a copy of the checkout, and installs it into new environments, with and without the build's tools."""

import json
import os
import platform
import pty
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pybind11
import pytest

from children import child_environment

pytestmark = pytest.mark.xdist_group("install")
ROOT = Path(__file__).parents[2]
# nvcc would multiply the build's time, and its absence is a case to test.
INHERITED = child_environment("PYTHONPATH")
ENVIRONMENT = INHERITED | {
    "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
    "CUDACXX": "/no/nvcc",
    "TAE_FAST_MODULES": "",
}
BUILD = sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"
# Prints the kernels' error, whether one OpenMP runtime is loaded and is torch's, and why there is no CUDA module.
NATIVE_RUN = """
import torch
from tae_fast import selfcheck
from tae_fast.extension import load_extension
torch.set_num_threads(2)
print("accurate", selfcheck.largest_error("native", torch.device("cpu")) < 1e-5)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line}
print("runtimes", len(runtimes))
try:
    load_extension("_cuda")
except Exception as error:
    print(error)
"""


def run(*command, cwd, succeeds=True, **variables):
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout + result.stderr


def copy_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "_build_log.json", "__pycache__")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


def install(requirement, folder):
    """The new environment borrows this one's torch by path, which leaves out an editable tae_fast."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile", requirement, cwd=folder
    )
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / "tae_fast/__init__.py").exists()
    return python


class Checkout:
    """An unpacked sdist, and a compiler that notes its sources. It does not optimise, which is most of a build."""

    def __init__(self, folder):
        run(*BUILD, "--sdist", "--outdir", folder, cwd=copy_checkout(folder))
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "unpacked")
        self.source, self.notes, self.compiler = next(folder.glob("unpacked/*")), folder / "notes", folder / "c++"
        self.compiler.write_text(f'#!/bin/sh\necho "$@" >>"{self.notes}"\nexec {os.getenv("CXX", "c++")} "$@" -O0\n')
        self.compiler.chmod(0o755)
        self.first = self.build(folder / "dist")
        self.wheel = next(folder.glob("dist/*.whl"))

    def build(self, folder, **variables):
        """The names of our sources that were compiled."""
        self.notes.write_text("")
        self.printed = run(*BUILD, "--wheel", "--outdir", folder, cwd=self.source, CXX=self.compiler, **variables)
        return [
            Path(word).name for word in self.notes.read_text().split() if "/csrc/" in word and word.endswith(".cpp")
        ]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("checkout"))


def test_the_wheel_holds_one_package_with_every_python_file(checkout):
    names = zipfile.ZipFile(checkout.wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"tae_fast"}
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tae_fast/**/*.py")}
    kernels = {f"tae_fast/kernels/{path.name}" for path in ROOT.glob("kernels/*.py")}
    assert {"tae_fast/py.typed", *sources, *kernels} <= set(names)


@pytest.mark.skipif(sys.platform != "linux", reason="manylinux wheels are for Linux")
def test_the_wheel_is_manylinux_and_runs_on_torchs_threads_with_no_compiler(checkout, tmp_path):
    report = run(sys.executable, "-m", "auditwheel", "show", checkout.wheel, cwd=tmp_path)
    assert 'platform tag: "manylinux_' in " ".join(report.split())
    python = install(checkout.wheel, tmp_path)
    printed = run(python, "-c", NATIVE_RUN, cwd=tmp_path, PATH=python.parent)
    assert "accurate True\nruntimes 1\ntae_fast._cuda is not built" in printed and "nvcc" in printed
    assert b"GOMP_parallel" in next(tmp_path.glob("env/lib/*/site-packages/tae_fast/_cpu*")).read_bytes()


def test_the_manual_s_command_installs_a_predictor_that_has_no_torch(checkout, tmp_path):
    [command] = re.findall(r"\$ (pip install --no-deps .*)", (ROOT / "docs/install.md").read_text("utf-8"))
    arguments = [checkout.wheel if word == "." else word for word in command.split()[1:]]
    venv.create(tmp_path / "env")
    python, model = tmp_path / "env/bin/python", ROOT / "tests/classify/stored/version-3"
    run(sys.executable, "-m", "pip", "--python", python, *arguments, "--no-compile", cwd=tmp_path)
    assert "No module named 'torch'" in run(python, "-c", "import torch", cwd=tmp_path, succeeds=False)
    (tmp_path / "texts.txt").write_text("Rain, wind and café\n", "utf-8")
    program = python.with_name("tae-fast")
    answer = run(program, "predict", model, "texts.txt", "--evidence", "--backend", "native", cwd=tmp_path)
    assert json.loads(answer)["labels"][0] == "weather"
    run(python, "-c", f"from tae_fast.classify import load; load({str(model)!r}).save('copy')", cwd=tmp_path)
    assert "pip install torch" in run(program, "train", "texts.txt", "--out", "new", cwd=tmp_path, succeeds=False)
    assert "without torch" in run(program, "predict", model, "--device", "cuda", cwd=tmp_path, succeeds=False)


def test_a_second_build_compiles_only_what_changed(checkout, tmp_path):
    """Its pybind11 lies elsewhere, as in each of pip's builds."""
    shutil.copytree(Path(pybind11.__file__).parent, tmp_path / "pybind11", copy_function=shutil.copy)
    (checkout.source / "csrc/cpu/bindings.cpp").touch()
    compiled = checkout.build(tmp_path / "dist", PYTHONPATH=tmp_path)
    assert "kernels.cpp" in checkout.first and compiled == ["bindings.cpp"]
    assert "tae_fast._cpu [1/" in checkout.printed
    assert checkout.build(tmp_path / "dist") == []


def test_without_a_compiler_it_installs_says_so_on_the_terminal_and_warns_once(tmp_path):
    """The build's output is captured, as pip captures it, under a terminal of the test's own."""
    screen, terminal = pty.openpty()
    attach = f"import os, sys; os.open({os.ttyname(terminal)!r}, os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    subprocess.run(
        [sys.executable, "-c", attach, *BUILD, "--wheel", "--outdir", tmp_path],
        cwd=copy_checkout(tmp_path),
        env=ENVIRONMENT | {"CXX": "/no/compiler"},
        capture_output=True,
        check=True,
        start_new_session=True,
    )
    os.write(terminal, b"\n")  # so that there is something to read in any case
    shown = os.read(screen, 10_000)
    os.close(screen), os.close(terminal)
    assert b"tae_fast._cpu is left out" in shown
    code = "import torch, tae_fast\nfor _ in range(2): print(tae_fast.TAE(4)(torch.ones(2, 3, 4)).shape)"
    printed = run(install(next(tmp_path.glob("*.whl")), tmp_path), "-W", "always", "-c", code, cwd=tmp_path)
    assert printed.count("torch.Size([2, 4])") == 2 and printed.count("It needs GCC or Clang") == 1


@pytest.mark.parametrize("modules, message", [("cuda", "tae_fast._cuda could not be built"), ("gpu", "but is gpu")])
def test_a_module_asked_for_by_name_is_built_or_the_build_fails(tmp_path, modules, message):
    source = copy_checkout(tmp_path)
    assert message in run(*BUILD, "--wheel", cwd=source, succeeds=False, TAE_FAST_MODULES=modules)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sdist", "git"])
def test_it_installs_from_source(tmp_path, source):
    run(*BUILD, "--sdist", "--outdir", tmp_path, cwd=copy_checkout(tmp_path))
    requirement = next(tmp_path.glob("*.tar.gz")) if source == "sdist" else f"git+{ROOT.as_uri()}"
    assert "native on cpu: works" in run(install(requirement, tmp_path).with_name("tae-fast"), cwd=tmp_path)


@pytest.fixture(scope="module")
def released_wheel(tmp_path_factory):
    source = copy_checkout(tmp_path_factory.mktemp("released"))
    run(source / "tools/build-wheel", cwd=source)
    return next(source.glob("dist/*manylinux*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize("processor, expected", [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_the_wheel_runs_on_an_older_processor(request, tmp_path, processor, expected):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs an x86-64 machine with qemu-x86_64 (Debian: qemu-user)")
    code = (
        "import torch; from tae_fast import selfcheck; from tae_fast.backends import cpu\n"
        "print(cpu.instruction_set(), selfcheck.largest_error('native', torch.device('cpu')) < 1e-5)"
    )
    python = install(request.getfixturevalue("released_wheel"), tmp_path)
    # Left to choose its own kernels, NumPy 2.4's OpenBLAS crashes at import on the emulated Nehalem.
    output = run("qemu-x86_64", "-cpu", processor, python, "-c", code, cwd=tmp_path, OPENBLAS_CORETYPE=processor)
    assert f"{expected} True" in output
