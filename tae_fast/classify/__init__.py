"""The paper's classifiers. The networks need only torch; reading text and model folders needs the `classify` extra."""

from tae_fast.classify.networks.baselines import XMLCNN, AttentionXML, BertXML, BiLSTMAttention
from tae_fast.classify.networks.frozen import freeze
from tae_fast.classify.networks.models import TAEXMLCNN, TAEBertXML, TAEBiLSTM, VanillaTAE

__all__ = [
    "TAEXMLCNN",
    "XMLCNN",
    "AttentionXML",
    "BertXML",
    "BiLSTMAttention",
    "TAEBertXML",
    "TAEBiLSTM",
    "VanillaTAE",
    "freeze",
]
