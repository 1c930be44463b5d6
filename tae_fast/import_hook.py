"""Runs code once a module has been imported, without being the one to import it. The layer's ops are registered so.

A program that loads an exported graph needs the op `tae_fast::encode`, and gets it by `import tae_fast`, before or
after `import torch`. But `import tae_fast` must not import torch, since a classifier predicts without it.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

WITHOUT_TORCH = "__main__", "_scoring", "classify", "extension", "switches"  # All other modules of ours import torch.


def _register_ops() -> None:
    importlib.import_module("tae_fast.autograd")


class _Watcher(Loader):
    """Stands first among Python's finders until a module whose name `matches` has been imported, and calls `action`."""

    def __init__(self, matches: Callable[[str], bool], action: Callable[[], None]) -> None:
        self.matches, self.action = matches, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self not in sys.meta_path or not self.matches(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if spec := next(filter(None, specs), None):
            spec.loader, spec.loader_state = self, (spec.loader, spec.loader_state)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return spec.loader_state[0].create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        loader, spec.loader_state = spec.loader_state
        spec.loader = module.__loader__ = loader
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        loader.exec_module(module)
        self.action()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls `action` now if the module of this name has been imported, and otherwise right after it is."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(lambda imported: imported == name, action))


def _brings_torch(name: str) -> bool:
    return name == "torch" or (name.startswith("tae_fast.") and name.split(".")[1] not in WITHOUT_TORCH)


def register_ops_with_torch() -> None:
    """Registers the ops after the first module that brings torch, which is torch itself or a module of the layer.

    In the second case it must wait for that whole module, since the ops cannot be imported while it is half done.
    """
    if sys.modules.get("torch"):
        _register_ops()
    elif not any(getattr(finder, "action", None) is _register_ops for finder in sys.meta_path):  # One is enough.
        sys.meta_path.insert(0, _Watcher(_brings_torch, _register_ops))
