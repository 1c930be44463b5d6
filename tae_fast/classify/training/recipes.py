"""A recipe decides what the user leaves open: the settings, the first weights, the optimizers and the loss's scale."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.counting import Counts
from tae_fast.classify.training.optimizers import Adam, Optimizer, RowAdagrad, RowAdam

MAX_WORDS = 60_000
MAX_NGRAMS = 30_000
SMALL_CORPUS = 20_000  # In a corpus of fewer tokens, even a word that comes once is worth a vector.
MANY_LABELS = 2_000  # From this many labels on, sampling the head's gradient is faster than computing it all.
SHORTLIST = 4_096  # A step draws this many labels beside its true ones.


class Optimizers(NamedTuple):
    """One for each of a network's `ParameterGroups` that has weights to train."""

    words: Optimizer | None
    labels: Optimizer | None
    transformer: Optimizer | None
    prior: Optimizer | None
    rest: Optimizer | None

    def each(self) -> list[Optimizer]:
        return [optimizer for optimizer in self if optimizer]


def _adam(weights: list[Tensor], rate: float) -> Adam | None:
    return Adam(weights, rate) if weights else None


class Recipe:
    """The paper's recipe, from its section 5.4: the defaults of `Settings`, and Adam on the mean loss.

    In the methods that choose settings, `options` are those that the user gave, and `given` is a `Settings` with them.
    The user's options win over whatever is returned.
    """

    corrects_frequency = False  # Whether validation may shift the labels' biases by their frequencies.
    averages = False  # Whether the model is a moving average of the trained weights.
    allows_tf32 = False  # Whether the layer's products on a CPU may round their factors to about 11 bits.
    vector_std = 0.1  # Learned word vectors start with this standard deviation.

    def before_reading(self, given: Settings) -> dict[str, Any]:
        """The settings that decide how the texts are split into words."""
        return {}

    def after_reading(
        self, given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool
    ) -> dict[str, Any]:
        """All other settings. The word vectors are frozen if they come from a file or a pretrained encoder."""
        return {"prior_for_unknown": True, "calibrate": True, "copies_together": True}

    def start_vectors(self, table: Tensor, pretrained: Mapping[int, Tensor]) -> float:
        """Fills `table` with the `pretrained` rows and random ones of the same standard deviation, which it returns."""
        known = torch.stack(list(pretrained.values())) if pretrained else None
        std = self.vector_std if known is None else known.square().mean().sqrt().item()
        table.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)  # Normal numbers take several times as long to draw.
        if known is not None:
            table[list(pretrained)] = known
        table[:FIRST_WORD] = 0  # Training may never meet the unknown word, which must then say nothing.
        return std

    def start(self, network: WordNetwork, settings: Settings, frequencies: Tensor, vector_std: float) -> None:
        """Sets the other first weights. `frequencies` has the share of the documents that have each label."""
        network.head.start_at(frequencies if network.head.out_features > 1 else frequencies.mean())
        if settings.encoder:  # A random head would send noise into the encoder in the first steps.
            network.head.weight.zero_()

    def optimizers(self, network: WordNetwork, settings: Settings) -> Optimizers:
        groups, rate = network.parameter_groups(), settings.learning_rate
        return Optimizers(
            words=RowAdam(groups.words[0], rate) if groups.words else None,
            labels=_adam(groups.labels, rate),
            transformer=_adam(groups.transformer, settings.encoder_learning_rate if settings.encoder else rate),
            prior=None,
            rest=_adam(groups.rest, rate),
        )

    def loss_scale(self, pairs: int) -> float:
        """The factor on the summed loss of a batch that has so many pairs of a document and a label."""
        return 1 / pairs


def _clip(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


class Fast(Recipe):
    """The default recipe. docs/models.md gives the reason for each of its parts, and what each rule is worth."""

    corrects_frequency = True
    averages = True
    allows_tf32 = True
    vector_std = 0.03
    # The rates are multiples of the setting `learning_rate`.
    word_rate = 25
    label_rate = 20
    prior_rate = 2.5
    transformer_rate = 0.1  # At the whole rate, with no warm-up, BertXML collapses.
    word_epsilon = 0.3  # Adagrad adds this to the root of a word's sum of squares.
    label_epsilon = 0.1

    def before_reading(self, given: Settings) -> dict[str, Any]:
        return {} if given.reads_order else {"max_length": None, "words": "pairs"}

    def after_reading(
        self, given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool
    ) -> dict[str, Any]:
        return {
            **super().after_reading(given, options, counts, frozen_vectors),
            **self._network(given, options, counts),
            **self._vocabulary(given, options, counts, frozen_vectors),
            **self._schedule(given, options, counts),
        }

    def _network(self, given: Settings, options: Mapping[str, Any], counts: Counts) -> dict[str, Any]:
        # Two labels of a document compete for attention if they share a topic, which happens to one pair in `topics`.
        label_pairs = counts.labels_per_document * (counts.labels_per_document - 1) / 2
        return {
            "head": "summed" if "gate" in options else "topic",  # Only the summed head has a gate.
            "topics": _clip(round(label_pairs), 4, 32),
            "gate": "feature",
            "attention_dim": 32,
            "embedding_dim": 256,
            "word_dropout": 0.0 if given.encoder else 0.3,
            "feature_dropout": 0.3,
            "damp_repeats": not given.reads_order,
            "word_prior": not given.reads_order,
            "normalize": True,
            "own_outputs": True,
            "half_tables": not given.encoder,
        }

    def _vocabulary(
        self, given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool
    ) -> dict[str, Any]:
        if frozen_vectors:
            return {"vocabulary_size": MAX_WORDS}
        min_count = 1 if counts.words.total() < SMALL_CORPUS else 2
        chosen: dict[str, Any] = {"vocabulary_size": _clip(counts.words.at_least(min_count), 1, MAX_WORDS)}
        if "letter_runs" not in options:
            chosen["letter_runs"] = _clip(counts.ngrams.at_least(min_count), 1, MAX_NGRAMS)
        if not given.reads_order:
            # In a long text each word gets less of the gradient, so the decay must be weaker there.
            by_length = 4_000 / counts.distinct_words_per_document
            chosen["word_decay"] = min(counts.documents / 3, 60.0, by_length)
        return chosen

    def _schedule(self, given: Settings, options: Mapping[str, Any], counts: Counts) -> dict[str, Any]:
        documents = counts.documents
        epochs, patience = _clip(200_000 // documents, 4, 100), _clip(30_000 // documents, 2, 10)
        if given.encoder:  # It learns in fewer epochs, and each costs far more.
            epochs, patience = min(epochs, 10), 2
        return {
            "epochs": epochs,
            "patience": 0 if "epochs" in options else patience,
            "batch_size": _clip(2 ** round(math.log2(documents / 64)), 8, 32 if given.reads_order else 512),
            "learning_rate": 2e-3,
            "validation_size": _clip(documents // 20, 100, 1_500),
            "gradient_floor": 0.02 if counts.labels >= MANY_LABELS or options.get("shortlist") else 0.0,
            "shortlist": SHORTLIST if counts.labels >= 3 * SHORTLIST and given.model != "attentionxml" else 0,
            "final_passes": 3,
        }

    def start(self, network: WordNetwork, settings: Settings, frequencies: Tensor, vector_std: float) -> None:
        super().start(network, settings, frequencies, vector_std)
        network.head.weight.zero_()
        network.sharpen_attention(vector_std)

    def optimizers(self, network: WordNetwork, settings: Settings) -> Optimizers:
        groups, rate = network.parameter_groups(), settings.learning_rate
        transformer_rate = settings.encoder_learning_rate if settings.encoder else rate * self.transformer_rate
        return Optimizers(
            words=RowAdagrad(groups.words[0], rate * self.word_rate, self.word_epsilon) if groups.words else None,
            labels=RowAdagrad(groups.labels[0], rate * self.label_rate, self.label_epsilon),
            transformer=_adam(groups.transformer, transformer_rate),
            prior=_adam(groups.prior, rate * self.prior_rate),
            rest=_adam(groups.rest, rate),
        )

    def loss_scale(self, pairs: int) -> float:
        return 1.0


BY_NAME = {"paper": Recipe(), "fast": Fast()}
