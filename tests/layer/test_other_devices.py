"""Devices without kernels, such as Apple's MPS, take the reference. Tensors without data stand in for theirs."""

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tae_fast import TAE, internals

TOKENS, ROWS, WIDTH, TOPICS = 5000, 100, 256, 32


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.asserts_on = 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket is torch.ops.aten._assert_async:
            self.asserts_on.add(arguments[0].device.type)
        result = function(*arguments, **(keywords or {}))
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_packed_input_takes_no_tensor_of_tokens_times_topics_times_width():
    layer = TAE(WIDTH, TOPICS, attention_dim=4, device="meta")
    offsets, index = (torch.empty(size, dtype=torch.long, device="meta") for size in (3, TOKENS))
    with Watch() as watch:
        layer(torch.empty(ROWS, WIDTH, device="meta"), offsets=offsets, index=index).sum().backward()
    assert watch.largest == TOKENS * WIDTH


def test_mps_is_checked_on_the_cpu():
    """Before torch 2.13 it has no `_assert_async`."""
    with FakeTensorMode(), Watch() as watch:
        internals.assert_on_device(torch.empty((), dtype=torch.bool, device="mps"), "")
    assert watch.asserts_on == {"cpu"}
