"""Builds the network that a model's settings describe."""

from typing import Any

import torch
from torch import nn

from tae_fast.classify.errors import InputError
from tae_fast.classify.networks import baselines, models
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.settings import Settings

NETWORKS: dict[str, Any] = {
    "vanilla": models.VanillaTAE,
    "tae-xmlcnn": models.TAEXMLCNN,
    "tae-bilstm": models.TAEBiLSTM,
    "tae-bertxml": models.TAEBertXML,
    "xmlcnn": baselines.XMLCNN,
    "bilstm-att": baselines.BiLSTMAttention,
    "attentionxml": baselines.AttentionXML,
    "bertxml": baselines.BertXML,
}


def keywords_of(settings: Settings, backend: str) -> dict[str, Any]:
    """The constructor's keywords that all networks take, or all TAE models."""
    keywords: dict[str, Any] = {"word_dropout": settings.word_dropout, "normalize": settings.normalize}
    if settings.has_topics:
        keywords.update(num_topics=settings.topics, attention_dim=settings.attention_dim, backend=backend)
        keywords.update(per_topic=settings.per_topic, gate=settings.gate, head=settings.head)
        if settings.feature_dropout is not None:
            keywords.update(dropout=settings.feature_dropout)
    return keywords


def build(settings: Settings, num_tokens: int, num_labels: int, backend: str = "auto") -> WordNetwork:
    """A new network. Its word vectors are zeros, for a recipe or a model folder to fill."""
    network, keywords = NETWORKS[settings.model], keywords_of(settings, backend)
    if network is models.VanillaTAE:
        keywords.update(token_dropout=0.0 if settings.word_dropout else 0.2, word_prior=settings.word_prior)
    if network is baselines.AttentionXML:
        keywords.update(own_outputs=settings.own_outputs)
    if network in (models.TAEBertXML, baselines.BertXML):
        keywords.update(max_length=settings.max_length)
    vectors = nn.Embedding.from_pretrained(torch.zeros(num_tokens, settings.embedding_dim), freeze=False, padding_idx=0)
    try:
        return network(vectors, num_labels, **keywords)
    except ValueError as error:
        raise InputError(str(error)) from error
