"""Registers the layer's ops once torch has been imported, without being the one to import it.

A program that loads an exported graph needs the op `tae_fast::encode`, and gets it by `import tae_fast`, before or
after `import torch`. But a classifier predicts without torch, and Python imports `tae_fast` on the way to it too.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

WITHOUT_TORCH = "__main__", "_scoring", "classify", "extension", "switches"  # All other modules of ours import torch.


def _register_ops() -> None:
    importlib.import_module("tae_fast.autograd")


class _Watcher(Loader):
    """Stands first among Python's finders until the first module that brings torch has been imported.

    That is torch itself or a module of the layer. The ops' own modules cannot be imported while one of the layer's is
    half done, so in either case the ops are registered after that module has run.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if name != "torch" and (package != "tae_fast" or module.partition(".")[0] in WITHOUT_TORCH):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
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
        _register_ops()


def register_ops_with_torch() -> None:
    if sys.modules.get("torch"):
        _register_ops()
    else:
        sys.meta_path.insert(0, _Watcher())
