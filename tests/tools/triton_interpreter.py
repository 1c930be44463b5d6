"""Adjusts Triton's interpreter for the tests: less time, a watch on memory, and a GPU's rounding errors."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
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
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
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


def approximate_as_ptx(monkeypatch):
    """Interprets our inline PTX, and gives it and `exp2` random errors up to the bounds in NVIDIA's manual."""
    builder, random = interpreter.interpreter_builder, np.random.default_rng(0)
    exact_exp2 = builder.create_exp2

    def erring(exact, bound):
        noise = random.uniform(-bound, bound, exact.shape) * (abs(exact) != 1)  # a saturated result is exact
        return interpreter.TensorHandle((exact * (1 + noise)).astype(np.float32), tl.float32)

    instructions = {
        "rcp.approx.ftz.f32 $0, $1;": lambda x: erring(1 / x.astype(np.float64), 2**-23),
        "tanh.approx.f32 $0, $1;": lambda x: erring(np.tanh(x.astype(np.float64)), 2**-11),
        "cvt.f32.f16 $0, $1;": lambda x: erring(x.astype(np.float64), 0),
        "mov.b32 $0, {0, $1};": lambda x: erring((x.astype(np.uint32) << 16).view(np.float32), 0),
    }
    used = set()

    def inline_asm(text, constraints, arguments, *_):
        used.add(text.split()[0])
        return SimpleNamespace(get_result=lambda place: instructions[text](arguments[0].data))

    def exp2(x):
        return erring(np.exp2(x.data.astype(np.float64)), 2**-22) if x.data.dtype == np.float32 else exact_exp2(x)

    monkeypatch.setattr(builder, "create_inline_asm", inline_asm)
    monkeypatch.setattr(builder, "create_exp2", exp2)
    return used
