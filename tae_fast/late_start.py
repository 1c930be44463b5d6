"""Starts a layer's weights inside a Hugging Face model, which would leave them as uninitialised memory.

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
    """It then replaces torch's initialisers with its own, which pass over the weights that it loaded."""
    return nn.init.uniform_.__module__.startswith("transformers.")


def _transformers_is_loading_empty_memory() -> bool:
    return any(frame.f_code.co_name == "_move_missing_keys_from_meta_to_cpu" for frame, _ in traceback.walk_stack(None))


def draw(weight: Tensor, method: str, *arguments: float) -> None:
    """`nn.init`'s function of that name, so that `reset_parameters` spares loaded weights inside `_init_weights`."""
    if weight.is_meta:  # there `normal_` would take a second to import torch's compiler, for nothing
        return
    if getattr(nn.init, method)(weight, *arguments) is None:  # a stub, as when transformers builds for DeepSpeed
        getattr(weight.data, method)(*arguments)


class LateStart(nn.Module):
    """A module that has only parameters of its own. Its `reset_parameters` ends by calling this one."""

    _unstarted: frozenset[str] = frozenset()  # the weights that began on the meta device and have not been loaded since
    _visited = False

    def reset_parameters(self) -> None:
        doomed = torch.get_default_device().type == "meta"  # `from_pretrained` empties weights on a named device too
        self._unstarted = frozenset(name for name, weight in self.named_parameters() if doomed or weight.is_meta)

    @property
    def _is_hf_initialized(self) -> bool:
        if _transformers_is_initialising():  # now, so that a model's own `_init_weights` has the last word
            self._start_the_rest()
        return self._visited

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, visited: bool) -> None:
        self._start_the_rest()  # for releases that do not replace torch's initialisers
        self._visited = visited

    def _start_the_rest(self) -> None:
        if not self._unstarted:
            return
        loaded = {
            name: weight
            for name, weight in self.named_parameters(recurse=False)
            if name not in self._unstarted or getattr(weight, "_is_hf_initialized", False)
        }
        self._parameters.update({name: nn.Parameter(weight.to("meta")) for name, weight in loaded.items()})
        try:
            self.reset_parameters()  # with stand-ins for what was loaded
        finally:
            self._parameters.update(loaded)
        self._unstarted -= loaded.keys()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self._unstarted and _transformers_is_loading_empty_memory():
            self._start_the_rest()
        else:
            self._unstarted = frozenset(name for name in self._unstarted if prefix + name not in state_dict)
