"""A network with the words and labels that give its numbers meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.networks.frozen import freeze
from tae_fast.classify.metrics import CUTOFFS, Propensity, measure
from tae_fast.classify.networks.models import VanillaTAE
from tae_fast.classify.settings import Settings
from tae_fast.classify.data.vocabulary import Vocabulary, pad_batch
from tae_fast.classify.data.words import split_words


class Prediction(NamedTuple):
    labels: list[str]  # the likeliest first
    scores: list[float]  # each label's own probability


@dataclass
class Classifier:
    settings: Settings
    vocabulary: Vocabulary
    label_counts: dict[str, int]  # in the order of the network's outputs: the training documents that have the label
    documents: int  # in the training files
    network: Any

    @property
    def device(self) -> torch.device:
        return next(chain(self.network.parameters(), self.network.buffers())).device

    def words(self, text: str) -> list[str]:
        return split_words(text, self.settings.max_length)

    def encode(self, text: str) -> Tensor:
        return self.vocabulary.encode(self.words(text))

    def frozen(self) -> "Classifier":
        """For many predictions: Vanilla-TAE as a table of scores, and any other model as it is."""
        return replace(self, network=freeze(self.network)) if isinstance(self.network, VanillaTAE) else self

    @torch.no_grad()
    def predict(self, texts: Sequence[str], top_k: int = 5) -> list[Prediction]:
        if isinstance(texts, str):
            raise TypeError("texts must be a list of documents, but is one string")
        self.network.eval()
        labels, size = list(self.label_counts), self.settings.batch_size
        documents = [self.encode(text) for text in texts]
        order = sorted(range(len(texts)), key=lambda index: len(documents[index]))  # like lengths need little padding
        predictions = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            logits = self.network(pad_batch([documents[index] for index in batch]).to(self.device))
            top = logits.topk(min(top_k, len(labels)))
            for index, columns, scores in zip(batch, top.indices.tolist(), top.values.sigmoid().tolist(), strict=True):
                predictions[index] = Prediction([labels[column] for column in columns], scores)
        return [predictions[index] for index in range(len(texts))]

    def evaluate(self, corpus: Corpus, a: float = Propensity.a, b: float = Propensity.b) -> dict[str, float]:
        rankings = [prediction.labels for prediction in self.predict(corpus.texts, max(CUTOFFS))]
        return measure(corpus.labels, rankings, Propensity(self.label_counts, self.documents, a, b))
