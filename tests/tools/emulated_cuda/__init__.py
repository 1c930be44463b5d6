"""Runs the CUDA backend, its kernel source and its Python launch code alike, on CPU tensors."""

import importlib.util
import shutil
from functools import cache

import pytest

from emulated_cuda.build import COMPILER, build
from tae_fast.backends import cuda


def load(path):
    specification = importlib.util.spec_from_file_location("_cuda", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@cache
def plain_module():
    if not shutil.which(COMPILER):
        pytest.skip(f"emulating CUDA needs {COMPILER}")
    return load(build())


def activate(monkeypatch):
    """Puts the emulated `_cuda` behind `tae_fast.backends.cuda`."""
    module = plain_module()
    monkeypatch.setattr(cuda, "load_extension", lambda name: module)
    monkeypatch.setattr(cuda, "current_stream", lambda device_index: 0)
