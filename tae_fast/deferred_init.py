"""Initialises a layer's new weights inside a Hugging Face model, which would leave them as empty memory.

`from_pretrained` builds a model on the meta device, assigns the checkpoint's weights, and gives the others empty
memory. Then it visits each module: it reads the module's `_is_hf_initialized`, calls the model's `_init_weights`, which
knows only torch's own layers, and sets the flag. That visit is the only sign that a layer gets.

transformers 4 hands over the empty memory through `load_state_dict`, just as it does the checkpoint's weights. Only the
caller tells the two apart.
"""

import traceback
from typing import Any

import torch
from torch import Tensor, nn


def _transformers_is_initialising() -> bool:
    """While transformers initialises a model, it replaces torch's initialisers with ones that skip loaded weights."""
    return nn.init.uniform_.__module__.startswith("transformers.")


def _transformers_is_loading_empty_memory() -> bool:
    return any(frame.f_code.co_name == "_move_missing_keys_from_meta_to_cpu" for frame, _ in traceback.walk_stack(None))


def initialize(weight: Tensor, method: str, *arguments: float) -> None:
    """Calls the function of `nn.init` that `method` names, such as "normal_".

    It is looked up on each call, so that inside transformers' `_init_weights` the loaded weights are skipped.
    """
    if weight.is_meta:  # On the meta device `normal_` would take a second to import torch's compiler, for nothing.
        return
    if getattr(nn.init, method)(weight, *arguments) is None:
        # The initialiser has been replaced by one that does nothing, as when transformers builds for DeepSpeed.
        getattr(weight.data, method)(*arguments)


class DeferredInit(nn.Module):
    """A base for a module without submodules. The subclass's `reset_parameters` must end by calling this class's."""

    # The names of the weights that began on the meta device and have not been loaded since.
    _uninitialized: frozenset[str] = frozenset()
    _visited = False  # The value that transformers gave to `_is_hf_initialized`.

    def reset_parameters(self) -> None:
        # Inside `from_pretrained`, even a weight that was made on a named device is replaced by empty memory.
        building_on_meta = torch.get_default_device().type == "meta"
        self._uninitialized = frozenset(
            name for name, weight in self.named_parameters() if building_on_meta or weight.is_meta
        )

    @property
    def _is_hf_initialized(self) -> bool:
        if _transformers_is_initialising():  # The model's own `_init_weights` comes next, and may override this.
            self._initialize_the_rest()
        return self._visited

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, visited: bool) -> None:
        self._initialize_the_rest()  # Older releases of transformers give no earlier sign.
        self._visited = visited

    def _initialize_the_rest(self) -> None:
        if not self._uninitialized:
            return
        loaded = {
            name: weight
            for name, weight in self.named_parameters(recurse=False)
            if name not in self._uninitialized or getattr(weight, "_is_hf_initialized", False)
        }
        # Stand-ins on the meta device hide the loaded weights from `reset_parameters`.
        self._parameters.update({name: nn.Parameter(weight.to("meta")) for name, weight in loaded.items()})
        try:
            self.reset_parameters()
        finally:
            self._parameters.update(loaded)
        self._uninitialized -= loaded.keys()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self._uninitialized and _transformers_is_loading_empty_memory():
            self._initialize_the_rest()
        else:
            self._uninitialized = frozenset(name for name in self._uninitialized if prefix + name not in state_dict)
