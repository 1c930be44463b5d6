"""The vocabulary and the torch network of a stored model, and a state dict in the form in which it is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tae_fast.classify import encoders
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.storage.format import Description
from tae_fast.products import prefer_huge_pages


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """For a model folder. A matrix becomes float16 if that loses nothing. Others may share their tensor's memory."""
    arrays = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        is_matrix = tensor.dim() == 2 and tensor.is_floating_point()
        lossless = is_matrix and all(part.half().float().equal(part) for part in tensor.split(1024))
        arrays[name] = (tensor.half() if lossless else tensor).numpy()
    return arrays


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """The reverse of `to_arrays`. The tensors are copies."""
    tensors = {}
    for name, array in arrays.items():
        stored = torch.from_numpy(np.require(array, requirements="W"))
        prefer_huge_pages(own := torch.empty_like(stored, dtype=torch.float32 if stored.dtype == torch.half else None))
        tensors[name] = own.copy_(stored)
    return tensors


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
        vocabulary = model.vocabulary()
        with torch.device("meta"), _WithoutNoise():
            network = build(settings, len(vocabulary), labels, backend)
    network.load_state_dict(weights, assign=True)
    return vocabulary, network.eval()
