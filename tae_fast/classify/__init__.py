"""The paper's classifiers. The networks need only torch; reading text and model folders needs the `classify` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tae_fast.classify.networks.baselines import XMLCNN, AttentionXML, BertXML, BiLSTMAttention
from tae_fast.classify.networks.frozen import freeze
from tae_fast.classify.networks.models import TAEXMLCNN, TAEBertXML, TAEBiLSTM, VanillaTAE

if TYPE_CHECKING:
    from tae_fast.classify.classifier import Classifier, load
    from tae_fast.classify.classifier import Classifier as Model
    from tae_fast.classify.training.fitting import fit

__all__ = [
    "TAEXMLCNN",
    "XMLCNN",
    "AttentionXML",
    "BertXML",
    "BiLSTMAttention",
    "Classifier",
    "Model",
    "TAEBertXML",
    "TAEBiLSTM",
    "VanillaTAE",
    "fit",
    "freeze",
    "load",
]


def __getattr__(name: str) -> Any:
    """The names that need the `classify` extra are imported on first use."""
    if name not in ("Classifier", "Model", "fit", "load"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f"{__name__}.{'training.fitting' if name == 'fit' else 'classifier'}")
        return getattr(module, "Classifier" if name == "Model" else name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs the `classify` extra: pip install 'tae_fast[classify]'") from error
