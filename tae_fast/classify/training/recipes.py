"""A recipe owns what the user leaves open: the settings, the first weights, the optimizers and the loss's scale."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.networks.baselines import AttentionXML
from tae_fast.classify.networks.models import VanillaTAE
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.optimizers import Adam, Optimizer, RowAdagrad, RowAdam

MOST_WORDS, MOST_RUNS = 60_000, 30_000
FEW_TOKENS = 20_000  # below this, even a word that comes once is worth a row
LONG_TEXT = 64  # words on average, from which a text is taken to be a title or a lead, and a body
MANY_LABELS = 2_000  # from here on, the head's backward is worth sampling
SHORTLIST = 4_096
KEYWORD_F1 = 0.5


class Counts(NamedTuple):
    """All that a recipe knows of a corpus."""

    documents: int
    labels: int
    distinct: float  # words in a document, on average
    words: Counter[str]
    runs: Callable[[], Counter[str]]
    keyword_f1: Callable[[], float]  # how well one word each predicts the labels


class Optimizers(NamedTuple):
    """One for each of a network's `Parts` that has weights to train."""

    words: Optimizer | None
    labels: Optimizer | None
    transformer: Optimizer | None
    prior: Optimizer | None
    rest: Optimizer | None

    def each(self) -> list[Optimizer]:
        return [optimizer for optimizer in self if optimizer]


def _adam(weights: list[Any], rate: float) -> Adam | None:
    return Adam(weights, rate) if weights else None


class Recipe:
    """The paper's, of its section 5.4: the defaults of `Settings`, and Adam on the mean loss."""

    averages = False  # whether the model is a moving average of the weights
    spread = 0.1  # the standard deviation at which learned word vectors start

    def before_reading(self, given: Settings) -> dict[str, Any]:
        """The settings that decide how the texts are read."""
        return {}

    def after_reading(
        self, given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool
    ) -> dict[str, Any]:
        return {"prior_for_unknown": True, "calibrate": True}

    def held_out(self, documents: int) -> int:
        return Settings.validation_size

    def margin(self, validated: int) -> float:
        """Of `Run`, for so many validation documents."""
        return 0.0

    def start_vectors(self, table: Tensor, given: Mapping[int, Tensor]) -> float:
        """A row that is not `given` gets a random vector of their scale, which is returned."""
        known = torch.stack(list(given.values())) if given else None
        spread = self.spread if known is None else known.square().mean().sqrt().item()
        table.uniform_(-(3**0.5) * spread, 3**0.5 * spread)  # several times faster to draw than normal numbers
        if known is not None:
            table[list(given)] = known
        table[:FIRST_WORD] = 0  # training may never meet the unknown word, which must then say nothing
        return spread

    def start(self, network: WordNetwork, settings: Settings, frequencies: Tensor, spread: float) -> None:
        """Starts all but the word vectors, whose scale is `spread`."""
        network.head.start_at(frequencies if network.head.out_features > 1 else frequencies.mean())
        if settings.encoder:  # so that no noise from a random head reaches the encoder in the first steps
            network.head.weight.zero_()

    def optimizers(self, network: WordNetwork, settings: Settings) -> Optimizers:
        parts, rate = network.parts(), settings.learning_rate
        return Optimizers(
            words=RowAdam(parts.words[0], rate) if parts.words else None,
            labels=_adam(parts.labels, rate),
            transformer=_adam(parts.transformer, settings.encoder_learning_rate if settings.encoder else rate),
            prior=None,
            rest=_adam(parts.rest, rate),
        )

    def loss_scale(self, pairs: int) -> float:
        """For a batch with so many pairs of a document and a label."""
        return 1 / pairs


def _clip(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def fewest_uses(words: Counter[str]) -> int:
    """That make a word or a run of letters worth a row, in a corpus of these words."""
    return 1 if words.total() < FEW_TOKENS else 2


def _worth_a_row(found: Counter[str], counts: Counts, most: int) -> int:
    fewest = fewest_uses(counts.words)
    return _clip(sum(count >= fewest for count in found.values()), 1, most)


class Fast(Recipe):
    """The default. docs/models.md gives the reason for each of its parts."""

    averages = True
    spread = 0.03
    # RowAdagrad's rate, as a multiple of Adam's, and its epsilon.
    words, labels = (25, 0.3), (20, 0.1)
    transformer = 0.1  # its share of the rate: at the whole, with no warm-up, BertXML collapses
    prior = 0.25, 2.5  # likewise, on short texts and on long ones
    short_prior, long_prior = (1.0, 1.0, 0.0, 0.0), (1.0, 1.0, -0.4, 0.3)  # the first weights of `TRAITS`

    def before_reading(self, given: Settings) -> dict[str, Any]:
        return {} if given.reads_order else {"max_length": None, "words": "pairs"}

    def held_out(self, documents: int) -> int:
        return _clip(documents // 20, 100, 1_500)

    def margin(self, validated: int) -> float:
        return 1 / validated  # one document's luck must not undo an epoch's learning

    def schedule(self, given: Settings, options: Mapping[str, Any], documents: int, labels: int) -> dict[str, Any]:
        """The settings that follow from the size of the corpus, and leave the network's shape alone."""
        largest = 32 if given.reads_order else 256 if documents < 1 << 15 else 512
        batch_size = _clip(1 << (documents // 80).bit_length(), 8, largest)
        epochs, patience = _clip(200_000 // documents, 4, 100), _clip(30_000 // documents, 2, 10)
        if given.encoder:  # it learns in fewer epochs, and each costs far more
            epochs, patience = min(epochs, 10), 2
        return {
            "epochs": epochs,
            "patience": 0 if "epochs" in options else patience,
            "batch_size": batch_size,
            "snapshots": _clip(documents // batch_size // 40, 1, 4),
            "gradient_floor": 0.02 if labels >= MANY_LABELS or options.get("shortlist") else 0.0,
            "shortlist": SHORTLIST if labels >= 3 * SHORTLIST and given.model != "attentionxml" else 0,
            "final_passes": 3,
        }

    def after_reading(
        self, given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool
    ) -> dict[str, Any]:
        long, bags = counts.words.total() >= LONG_TEXT * counts.documents, not given.reads_order
        # A word's gradient is its share of the document's, so long texts bear less decay.
        decay = min(counts.documents / 3, 100.0, 600_000 / counts.documents, 4_000 / counts.distinct)
        may_choose = bags and long and "gate" not in options  # only the summed head has one
        head = options.get("head") or ("topic" if may_choose and counts.keyword_f1() >= KEYWORD_F1 else "summed")
        chosen = {
            "head": head,
            "topics": 32 if head == "topic" else 8,
            "gate": "feature",
            "attention_dim": 32,
            "embedding_dim": 256,
            "vocabulary_size": MOST_WORDS if frozen_vectors else _worth_a_row(counts.words, counts, MOST_WORDS),
            "learning_rate": 2e-3,
            "word_dropout": 0.0 if given.encoder else 0.2 if frozen_vectors else 0.3 if head == "topic" else 0.5,
            "word_decay": decay if bags and not frozen_vectors else 0.0,
            "feature_dropout": 0.1 if long and head == "summed" else 0.3,
            "damp_repeats": bags,
            "word_prior": bags,
            "leading_words": 10 if long else 0,
            "normalize": True,
            "own_outputs": True,
            "half_tables": not given.encoder,
        }
        if not frozen_vectors and "letter_runs" not in options:
            chosen["letter_runs"] = _worth_a_row(counts.runs(), counts, MOST_RUNS)
        chosen |= self.schedule(given, options, counts.documents, counts.labels)
        return chosen | super().after_reading(given, options, counts, frozen_vectors)

    def start(self, network: WordNetwork, settings: Settings, frequencies: Tensor, spread: float) -> None:
        super().start(network, settings, frequencies, spread)
        network.head.weight.zero_()
        if isinstance(network, AttentionXML):
            network.queries.normal_()  # small ones would all attend alike
        if isinstance(network, VanillaTAE):
            if spread:  # so that the keys start alike at any scale of the vectors
                network.get_parameter("encoders.0.key_weight").mul_(0.3 / spread)
            if network.prior is not None:
                network.prior.copy_(torch.tensor(self.long_prior if settings.leading_words else self.short_prior))

    def optimizers(self, network: WordNetwork, settings: Settings) -> Optimizers:
        parts, rate = network.parts(), settings.learning_rate
        layers = settings.encoder_learning_rate if settings.encoder else rate * self.transformer
        return Optimizers(
            words=RowAdagrad(parts.words[0], rate * self.words[0], self.words[1]) if parts.words else None,
            labels=RowAdagrad(parts.labels[0], rate * self.labels[0], self.labels[1]),
            transformer=_adam(parts.transformer, layers),
            prior=_adam(parts.prior, rate * self.prior[bool(settings.leading_words)]),
            rest=_adam(parts.rest, rate),
        )

    def loss_scale(self, pairs: int) -> float:
        return 1.0


BY_NAME = {"paper": Recipe(), "fast": Fast()}
