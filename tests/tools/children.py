"""The environment of a process that a test starts."""

import os


def child_environment(*without, **changes):
    """conftest.py turns Triton's interpreter on, under which nothing compiles. A child that wants it says so."""
    return {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", *without)} | changes
