"""Text classifiers. Each name is imported on first use, so that a program that only predicts does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tae_fast.classify.classifier import Classifier
    from tae_fast.classify.loading import load
    from tae_fast.classify.networks.baselines import XMLCNN, AttentionXML, BertXML, BiLSTMAttention
    from tae_fast.classify.networks.frozen import freeze
    from tae_fast.classify.networks.models import TAEXMLCNN, TAEBertXML, TAEBiLSTM, VanillaTAE
    from tae_fast.classify.training.fitting import fit

__all__ = [
    "TAEXMLCNN",
    "XMLCNN",
    "AttentionXML",
    "BertXML",
    "BiLSTMAttention",
    "Classifier",
    "TAEBertXML",
    "TAEBiLSTM",
    "VanillaTAE",
    "fit",
    "freeze",
    "load",
]
_MODULES = {
    "Classifier": "classifier",
    "load": "loading",
    "fit": "training.fitting",
    "freeze": "networks.frozen",
    **dict.fromkeys(["XMLCNN", "AttentionXML", "BertXML", "BiLSTMAttention"], "networks.baselines"),
    **dict.fromkeys(["TAEXMLCNN", "TAEBertXML", "TAEBiLSTM", "VanillaTAE"], "networks.models"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        cure = "install tae_fast with its dependencies and the `classify` extra"
        raise ImportError(f"{name} needs {error.name}; {cure}") from error
