"""What decides a model and its training, and the network that follows from it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import nn

from tae_fast.classify.errors import InputError
from tae_fast.classify.networks import baselines, models
from tae_fast.classify.networks.backbones import PADDING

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
RECIPES = "fast", "paper"
PRECISIONS = "float32", "bfloat16"


@dataclass(frozen=True)
class Settings:
    """Stored in a model folder under these names, so a new field needs a default that keeps the old behaviour.

    A new run's defaults are not these: `training.recipes` chooses them.
    """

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
    recipe: str = "paper"
    words: str = "standard"  # the rules that split text
    attention_dim: int = 256
    letter_runs: int = 0  # how many of the most frequent have a row
    patience: int = 0  # epochs without a better one, after which training stops; 0 is never
    precision: str = "float32"  # of training's products
    encoder: str = ""  # the name or folder of the pretrained encoder that the run began with
    freeze_encoder: bool = False
    encoder_learning_rate: float = 5e-5

    # Only a recipe sets these.
    word_dropout: float = 0.0  # with a mask for each distinct word; in Vanilla-TAE it replaces that for each token
    word_decay: float = 0.0  # the L2 penalty on learned word vectors, beside the loss of a whole epoch
    feature_dropout: float | None = None  # before a TAE model's head; None is the paper's rate
    damp_repeats: bool = False
    leading_words: int = 0  # with `damp_repeats`: how many count once more, since a text often begins with its title
    normalize: bool = False  # the features
    gradient_floor: float = 0.0  # of `LabelHead.loss`
    prior_for_unknown: bool = False  # a text with no known word gets the labels' frequencies

    @property
    def title(self) -> str:
        return "TAE on a pretrained encoder" if self.encoder else MODELS[self.model][0]

    @property
    def has_topics(self) -> bool:
        return issubclass(MODELS[self.model][1], models.TAEClassifier)

    @property
    def reads_order(self) -> bool:
        """Whether a backbone reads the words in order, and so needs padded batches."""
        return self.model != "vanilla" or bool(self.encoder)

    def extended(self, epochs: int) -> "Settings":
        """For a run that is to go on to exactly so many epochs."""
        return replace(self, epochs=epochs, patience=0)


_NAMES = [field.name for field in fields(Settings)]
OPTIONS = tuple(_NAMES[: _NAMES.index("word_dropout")])  # what a user may set


def network_keywords(settings: Settings, backend: str) -> dict[str, Any]:
    keywords: dict[str, Any] = {"word_dropout": settings.word_dropout, "normalize": settings.normalize}
    if settings.has_topics:
        keywords.update(num_topics=settings.topics, attention_dim=settings.attention_dim, backend=backend)
        keywords.update(per_topic=settings.per_topic, gate=settings.gate)
        if settings.feature_dropout is not None:
            keywords.update(dropout=settings.feature_dropout)
    return keywords


def build(settings: Settings, num_tokens: int, num_labels: int, backend: str = "auto") -> Any:
    """A new network. Its `embedding` is small noise, to be learned or replaced."""
    vectors = torch.empty(num_tokens, settings.embedding_dim).normal_(std=0.1)
    vectors[PADDING] = 0
    network = MODELS[settings.model][1]
    keywords = network_keywords(settings, backend)
    if network is models.VanillaTAE and settings.word_dropout:
        keywords.update(token_dropout=0.0)
    if network in (models.TAEBertXML, baselines.BertXML):
        keywords.update(max_length=settings.max_length)
    try:
        return network(nn.Embedding.from_pretrained(vectors, freeze=False, padding_idx=PADDING), num_labels, **keywords)
    except ValueError as error:
        raise InputError(str(error)) from error
