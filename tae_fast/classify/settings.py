"""What decides a model and its training, and the network that follows from it."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from tae_fast.classify.networks import baselines, models
from tae_fast.classify.networks.backbones import PADDING
from tae_fast.classify.errors import InputError

MODELS: dict[str, tuple[str, type[nn.Module]]] = {  # by the name on the command line: the paper's name, the class
    "vanilla": ("Vanilla-TAE", models.VanillaTAE),
    "tae-xmlcnn": ("TAE-XMLCNN", models.TAEXMLCNN),
    "tae-bilstm": ("TAE-BiLSTM", models.TAEBiLSTM),
    "tae-bertxml": ("TAE-BertXML", models.TAEBertXML),
    "xmlcnn": ("XML-CNN", baselines.XMLCNN),
    "bilstm-att": ("BiLSTM-ATT", baselines.BiLSTMAttention),
    "attentionxml": ("AttentionXML-1", baselines.AttentionXML),
    "bertxml": ("BertXML", baselines.BertXML),
}


@dataclass(frozen=True)
class Settings:
    """Stored in a model folder under these names, so a new field needs a default that keeps the old behaviour."""

    model: str = "vanilla"
    topics: int = 30
    per_topic: bool = False
    gate: Literal["topic", "feature"] = "topic"
    embedding_dim: int = 300
    vocabulary_size: int = 40_000
    max_length: int = 500
    epochs: int = 10
    batch_size: int = 40
    learning_rate: float = 1e-3
    validation_size: int = 200
    word_drop: float = 0.0
    seed: int = 0

    @property
    def title(self) -> str:
        return MODELS[self.model][0]

    @property
    def has_topics(self) -> bool:
        return issubclass(MODELS[self.model][1], models.TAEClassifier)


def build(settings: Settings, num_tokens: int, num_labels: int, backend: str = "auto") -> Any:
    """A new network. Its `embedding` is small noise, to be learned or replaced."""
    vectors = 0.1 * torch.randn(num_tokens, settings.embedding_dim)
    vectors[PADDING] = 0
    network = MODELS[settings.model][1]
    keywords: dict[str, Any] = {}
    if settings.has_topics:
        keywords.update(num_topics=settings.topics, per_topic=settings.per_topic, gate=settings.gate, backend=backend)
    if network in (models.TAEBertXML, baselines.BertXML):
        keywords.update(max_length=settings.max_length)
    try:
        return network(nn.Embedding.from_pretrained(vectors, freeze=False, padding_idx=PADDING), num_labels, **keywords)
    except ValueError as error:
        raise InputError(str(error)) from error
