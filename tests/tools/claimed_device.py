"""A stand-in for a GPU: tensors that claim another device, and hold their numbers on the CPU.

As on a GPU, an operation that mixes devices raises. One that would make the host wait is noted. Registering the device
cannot be undone, so `register` is for a process of its own.
"""

import traceback

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "claimed"
aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class Claimed(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=f"{NAME}:0")
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise RuntimeError(f"{function} was called outside `Device`")

    def tolist(self):
        return self.cpu().tolist()


class Device(TorchDispatchMode):
    """Runs the device's operations. `waits` names each wait and the line that caused it."""

    def __init__(self):
        super().__init__()
        self.waits, self.operations = [], 0

    def _wait(self, function):
        frames = (each for each in reversed(traceback.extract_stack()) if each.filename != __file__)
        caller = next(each for each in frames if not each.filename.startswith(torch.__path__[0]))
        self.waits.append(f"{function} at {caller.filename}:{caller.lineno}")

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, operation = dict(keywords or {}), function.overloadpacket
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        there = {id(each.held): each for each in tensors if isinstance(each, Claimed)}
        goes_there = keywords["device"].type == NAME if keywords.get("device") else bool(there)
        if not (there or goes_there):
            return function(*arguments, **keywords)
        self.operations += 1
        here = [each for each in tensors if not isinstance(each, Claimed)]
        if operation in (aten._to_copy, aten.copy_):
            goes_there = isinstance(arguments[0], Claimed) if operation is aten.copy_ else goes_there
            waits = not goes_there or (here and not (keywords.get("non_blocking") or any(arguments[2:])))
        elif operation in INDEXING and isinstance(arguments[0], Claimed):
            waits = any(
                not isinstance(each, Claimed) or each.dtype == torch.bool
                for each in tree_leaves(arguments[1])
                if each is not None
            )
        elif any(each.dim() for each in here) or (
            function._schema.is_mutable and any(arguments[0] is each for each in here)
        ):
            raise RuntimeError(f"{function} was given tensors on two devices")
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(
                function.tags
            ) and not keywords.get("output_size")
        if waits:
            self._wait(function)
        if keywords.get("device"):
            keywords["device"] = torch.device("cpu")
        arguments, keywords = tree_map_only(Claimed, lambda each: each.held, (arguments, keywords))
        result = function(*arguments, **keywords)
        if not goes_there:
            return result
        return tree_map_only(Tensor, lambda each: there[id(each)] if id(each) in there else Claimed(each), result)


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _lstm(self, inputs):
    """Torch would ask the device for a fused cell."""
    state = cell = inputs.new_zeros(len(inputs), self.hidden_size)
    states = []
    for gates in (inputs @ self.weight_ih_l0.T + self.bias_ih_l0 + self.bias_hh_l0).unbind(1):
        enter, forget, new, leave = (gates + state @ self.weight_hh_l0.T).chunk(4, 1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
        states.append(state := leave.sigmoid() * cell.tanh())
    return torch.stack(states, 1), None


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)
    torch.nn.LSTM.forward = _lstm
