"""Imports one of the compiled modules, or says why there is none. This file needs no torch."""

import ctypes
import importlib
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

# setup.py writes this file. For each module that it could not build, it holds the cause and the cure.
BUILD_LOG = Path(__file__).parent / "_build_log.json"


class BackendUnavailable(RuntimeError):
    """A backend cannot run here. The message gives the cause and the cure."""


@cache
def load_extension(name: str) -> ModuleType:
    if name == "_cpu" and sys.platform == "linux":
        # That module links no OpenMP runtime. This finds the one that torch has loaded, and makes its symbols visible.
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
