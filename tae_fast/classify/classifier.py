"""A network with the words and labels that give its numbers meaning."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Lists, pack
from tae_fast.classify.data.vocabulary import Spellings, Vocabulary
from tae_fast.classify.data.words import split_words
from tae_fast.classify.metrics import CUTOFFS, Propensity, measure
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.frozen import freeze
from tae_fast.classify.networks.models import VanillaTAE
from tae_fast.classify.settings import Settings, build
from tae_fast.functional import Attention

PREDICTED_AT_ONCE = 512  # documents, by Vanilla-TAE. The more there are, the more words they share.
TRUSTED = 0.5  # the share of known words below which a text's probabilities are scaled down, by the shortfall squared


class _WithoutNoise(TorchFunctionMode):
    """On the meta device `normal_` does nothing, but takes seconds to import torch's compiler first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.normal_, torch.nn.init.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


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

    @classmethod
    def restore(
        cls,
        settings: Settings,
        vocabulary: Vocabulary,
        label_counts: dict[str, int],
        documents: int,
        weights: Mapping[str, Tensor],
        backend: str = "auto",
    ) -> "Classifier":
        """From a network's state dict, whose tensors it takes over."""
        with torch.device("meta"), _WithoutNoise():
            network = build(settings, len(vocabulary), len(label_counts), backend)
        network.load_state_dict(weights, assign=True)
        return cls(settings, vocabulary, label_counts, documents, network.eval())

    @property
    def device(self) -> torch.device:
        return next(chain(self.network.parameters(), self.network.buffers())).device

    @property
    def frequencies(self) -> Tensor:
        """[labels]: the share of the training documents that have each."""
        return torch.tensor(list(self.label_counts.values())) / self.documents

    def words(self, text: str) -> list[str]:
        return split_words(text, self.settings.max_length, self.settings.words)

    def frozen(self) -> "Classifier":
        """For many predictions: Vanilla-TAE as a table of scores. Other models, and words spelled from runs of
        letters, which no table could list, stay as they are."""
        if isinstance(self.network, VanillaTAE) and not self.vocabulary.runs:
            return replace(self, network=freeze(self.network))
        return self

    def pack(self, documents: Lists, spellings: Spellings) -> Batch:
        """The network's input."""
        if self.settings.damp_repeats:
            documents = documents.damped(self.settings.leading_words)
        return pack(documents, spellings).to(self.device)

    def _batches(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, Batch | None, Tensor]]:
        """Places in `texts`; their batch, or None for those that get the labels' frequencies; and how far to trust it.

        Attention would pick the one known word out of a foreign text, and a network is as sure of that as of a page.
        """
        if isinstance(texts, str):
            raise TypeError("texts must be a list of documents, but is one string")
        self.network.eval()
        documents, words = Lists.number(map(self.words, texts))
        spellings = self.vocabulary.spell(words)
        order = documents.lengths.argsort(kind="stable")  # like lengths need little padding
        trust = torch.ones(len(documents), 1)
        if self.settings.prior_for_unknown:
            known = documents.where(spellings.known[documents.values]).lengths / documents.lengths.clip(min=1)
            trust[:, 0] = torch.from_numpy((known / TRUSTED).clip(max=1) ** 2)
            unknown = known[order] == 0
            if unknown.any():
                yield order[unknown], None, trust[order[unknown]]
            order = order[~unknown]
        size = self.settings.batch_size if self.settings.reads_order else PREDICTED_AT_ONCE
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            yield chosen, self.pack(documents[chosen], spellings), trust[chosen]

    @torch.no_grad()
    def predict(self, texts: Sequence[str], top_k: int = 5) -> list[Prediction]:
        labels, predictions = list(self.label_counts), {}
        top_k = min(top_k, len(labels))
        for chosen, batch, trust in self._batches(texts):
            if batch is None:
                ranked = self.frequencies.sort(descending=True, stable=True)
                scores, columns = (each[:top_k].expand(len(chosen), -1) for each in ranked)
            else:
                logits, columns = self.network.top(batch, top_k)
                scores = logits.sigmoid().cpu() * trust
            for place, best, chances in zip(chosen.tolist(), columns.tolist(), scores.tolist(), strict=True):
                predictions[place] = Prediction([labels[column] for column in best], chances)
        return [predictions[place] for place in range(len(texts))]

    @torch.no_grad()
    def probabilities(self, texts: Sequence[str]) -> Tensor:
        """[texts, labels], on the CPU."""
        result = torch.empty(len(texts), len(self.label_counts))
        for chosen, batch, trust in self._batches(texts):
            result[chosen] = self.frequencies if batch is None else self.network(batch).sigmoid().to(result) * trust
        return result

    def evaluate(self, corpus: Corpus, a: float = Propensity.a, b: float = Propensity.b) -> dict[str, float]:
        rankings = [prediction.labels for prediction in self.predict(corpus.texts, max(CUTOFFS))]
        return measure(corpus.labels, rankings, Propensity(self.label_counts, self.documents, a, b))

    def attention(self, text: str) -> tuple[list[str], list[bool], list[Attention]]:
        """A text's words, whether each is known, and each encoder's attention over them, with no batch dimension."""
        words = self.words(text)
        document, distinct = Lists.number([words])
        spellings = self.vocabulary.spell(distinct)
        batch = self.pack(document, spellings)
        found = self.network.eval().attention(batch)
        if self.settings.reads_order:
            found = [Attention(weights[0], gate[0], share[0]) for weights, gate, share in found]
        else:  # repeats may have been damped, so a word's attention is shared out among its places in the text
            places = torch.from_numpy(document.values).long()

            def by_place(values: Tensor) -> Tensor:
                sums = values.new_zeros(*values.shape[:-1], len(distinct)).index_add_(-1, batch.word_of_token, values)
                return (sums.cpu() / places.bincount())[..., places]

            found = [Attention(by_place(weights), gate[0], by_place(share)) for weights, gate, share in found]
        return words, spellings.known[document.values].tolist(), found
