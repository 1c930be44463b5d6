"""Imports a compiled module, or says why there is none; and how dtypes and tensors are passed to one."""

import ctypes
import importlib
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from tae_fast.backends.interface import BackendUnavailable

# Written by setup.py: for each module that it could not build, the cause and the cure.
BUILD_LOG = Path(__file__).parent.parent / "_build_log.json"


@cache
def load_extension(name: str) -> ModuleType:
    if name == "_cpu" and sys.platform == "linux":
        # It links no OpenMP runtime. This name finds the one that torch has loaded, and makes its symbols visible.
        with suppress(OSError):
            ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
    try:
        return importlib.import_module(f"tae_fast.{name}")
    except ModuleNotFoundError as error:
        failures = json.loads(BUILD_LOG.read_bytes()) if BUILD_LOG.exists() else {}
        reason = failures.get(name, "In a checkout, `pip install -e .` builds it.")
        raise BackendUnavailable(f"tae_fast.{name} is not built. {reason}") from error
    except ImportError as error:
        raise BackendUnavailable(f"tae_fast.{name} does not load ({error}). Reinstall tae_fast here.") from error


@cache
def dtype_codes(module: ModuleType) -> dict[torch.dtype, int]:
    """The codes of csrc/dtype.h, as this module was built with them."""
    return {getattr(torch, name): code for code, name in enumerate(module.DTYPES)}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
