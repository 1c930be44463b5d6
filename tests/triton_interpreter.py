"""Adjusts Triton's interpreter for the tests: less time, and a watch on memory."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime import interpreter


def patch_once_a_launch(monkeypatch):
    """The interpreter swaps its own functions into the language anew at every call of a device function.

    Once for each launch is enough for our modules, and once more for Triton's, which see the language by another name.
    """
    patched, patch, run = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch(*arguments, **keywords):
        patched.clear()
        return run(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


@contextmanager
def confined_to(tensors):
    """Refuses a load, store or atomic outside these tensors before it happens. Yields a list of the accesses' sizes."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors if tensor is not None]
    builder, accesses = interpreter.interpreter_builder, []

    def watching(name, place_of_pointers, place_of_mask):
        access = getattr(builder, name)

        def watched(*arguments, **keywords):
            addresses = arguments[place_of_pointers].data[arguments[place_of_mask].data.astype(bool)]
            assert np.any([(start <= addresses) & (addresses < stop) for start, stop in spans], 0).all(), "stray access"
            accesses.append(addresses.size)
            return access(*arguments, **keywords)

        return mock.patch.object(builder, name, watched)

    with (
        watching("create_masked_load", 0, 1),
        watching("create_masked_store", 0, 2),
        watching("create_atomic_rmw", 1, 3),
    ):
        yield accesses
