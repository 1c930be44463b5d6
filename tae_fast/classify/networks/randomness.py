"""Lets training draw its random numbers from a generator of its own.

torch's layers draw from one generator that all threads share. A run that seeded it would not repeat while another
thread draws, and would upset that thread's numbers in turn.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def current() -> torch.Generator | None:
    """The generator that this thread is `using`. None stands for torch's global one."""
    return _generator.get()


@contextmanager
def using(generator: torch.Generator) -> Iterator[None]:
    """Within this block, our own dropout and sampling draw from `generator`, which is on the CPU."""
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


def redirected(device: torch.device | str = "cpu") -> AbstractContextManager[None]:
    """Within this block, the layers of torch and of other libraries draw from the `current` generator too.

    Every op then passes through Python, so keep the block small. It does nothing for layers on a GPU, whose fused
    kernels accept no generator.
    """
    generator = current()
    return _Redirection(generator) if generator and torch.device(device).type == "cpu" else nullcontext()


@cache
def _accepts_generator(op: Any) -> bool:
    return any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments)


class _Redirection(TorchDispatchMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would spend a second importing torch's compiler.

    # The inherited methods also save and restore flags of the whole process, which two threads can leave set for ever.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *error: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _accepts_generator(op) and kwargs.get("generator") is None:
            kwargs["generator"] = self.generator
        return op(*args, **kwargs)
