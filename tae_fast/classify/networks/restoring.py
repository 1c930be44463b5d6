"""The vocabulary and the torch network of a stored model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tae_fast.classify import encoders
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.storage.format import Description


class _WithoutNoise(TorchFunctionMode):
    """On the meta device `normal_` does nothing, but takes seconds to import torch's compiler first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.normal_, torch.nn.init.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def restore(model: Description, weights: Mapping[str, Tensor], backend: str) -> tuple[Vocabulary, WordNetwork]:
    """The network takes over the tensors of `weights`, its state dict, without copying them."""
    settings, labels = model.settings, len(model.label_counts)
    if settings.encoder:
        vocabulary, network = encoders.restore(settings, model.encoder or {}, labels, backend)
    else:
        vocabulary = Vocabulary(model.words, model.runs, settings.words, settings.max_length, model.rarities)
        with torch.device("meta"), _WithoutNoise():
            network = build(settings, len(vocabulary), labels, backend)
    network.load_state_dict(weights, assign=True)
    return vocabulary, network.eval()
