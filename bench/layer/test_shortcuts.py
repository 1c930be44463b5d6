"""What the private calls in tae_fast/internals.py save."""

from unittest import mock

import torch

from tae_fast import internals


def _public_autocast_dtype(tensor):
    device = tensor.device
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def test_shortcuts(race, workload):
    """A hundred calls on one document of 32 tokens."""
    ours = workload("forward", batch=1, length=32).ours()

    def repeated(**replacements):
        def call():
            with mock.patch.dict(vars(internals), replacements):
                for _ in range(100):
                    ours()

        return call

    contenders = {
        "with the shortcuts": repeated(),
        "through the dispatcher": repeated(unobserved=lambda *arguments: False),
        "autocast by public calls": repeated(autocast_dtype=_public_autocast_dtype),
    }
    race(contenders, rounds=51)
