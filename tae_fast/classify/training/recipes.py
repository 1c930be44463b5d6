"""The two recipes: the settings that each chooses where the user does not, and the weights that it starts from."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.vocabulary import FIRST_WORD, Vocabulary, count_runs
from tae_fast.classify.errors import SettingError
from tae_fast.classify.networks.baselines import AttentionXML
from tae_fast.classify.settings import RECIPES, Settings

MOST_WORDS, MOST_RUNS = 60_000, 30_000
FEW_TOKENS = 20_000  # below this, even a word that comes once is worth a row
LONG_TEXT = 64  # words on average, from which a text is taken to be a title or a lead, and a body
MANY_LABELS = 2_000  # from here on, the head's backward is worth sampling
VECTOR_SPREAD = 0.03  # the standard deviation at which the fast recipe starts learned vectors


class Counts(NamedTuple):
    """All that a recipe knows of a corpus."""

    documents: int
    labels: int
    words: Counter[str]


def given_settings(options: Mapping[str, Any], frozen_vectors: bool) -> Settings:
    """What is settled before the texts are read. Refuses options that do not go together."""
    settings = Settings(**{"recipe": RECIPES[0], **options})
    for name in "topics", "per_topic", "gate", "attention_dim":
        if name in options and not settings.has_topics:
            raise SettingError(f"{{}} is for the TAE models, and {settings.title} has no topics", name)
    if frozen_vectors and settings.letter_runs:
        raise SettingError("{} is for learned vectors, and those of {} are frozen", "letter_runs", "vectors")
    return settings


def _clip(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def _worth_a_row(found: Counter[str], counts: Counts, most: int) -> int:
    fewest = 1 if counts.words.total() < FEW_TOKENS else 2
    return _clip(sum(count >= fewest for count in found.values()), 1, most)


def _fast(given: Settings, options: Mapping[str, Any], counts: Counts, frozen_vectors: bool) -> dict[str, Any]:
    long = counts.words.total() >= LONG_TEXT * counts.documents
    batch_size = _clip(1 << (counts.documents // 80).bit_length(), 8, 32 if given.reads_order else 256)
    decay = min(counts.documents / 3, 100.0, 600_000 / counts.documents)
    return {
        "gate": "feature",
        "attention_dim": 32,
        "embedding_dim": 256,
        "vocabulary_size": min(len(counts.words), MOST_WORDS)
        if frozen_vectors
        else _worth_a_row(counts.words, counts, MOST_WORDS),
        "epochs": _clip(250_000 // counts.documents, 5, 30),
        "patience": 0 if "epochs" in options else _clip(30_000 // counts.documents, 2, 10),
        "batch_size": batch_size,
        "learning_rate": 2e-3,
        "validation_size": _clip(counts.documents // 20, 100, 1_500),
        "word_dropout": 0.2 if frozen_vectors else 0.5,
        "word_decay": 0.0 if frozen_vectors or given.reads_order else decay,
        "feature_dropout": 0.1 if long else 0.3,
        "damp_repeats": not given.reads_order,
        "leading_words": 10 if long else 0,
        "normalize": True,
        "gradient_floor": 0.02 if counts.labels >= MANY_LABELS else 0.0,
    }


def choose(options: Mapping[str, Any], counts: Counts, frozen_vectors: bool) -> tuple[Settings, Vocabulary]:
    """Fills in what `options` leave open. The paper's recipe is the defaults of `Settings`."""
    given = given_settings(options, frozen_vectors)
    chosen = _fast(given, options, counts, frozen_vectors) if given.recipe == "fast" else {}
    runs: Counter[str] = Counter()
    if options.get("letter_runs", given.recipe == "fast" and not frozen_vectors):
        runs = Counter(count_runs(counts.words))
        chosen["letter_runs"] = _worth_a_row(runs, counts, MOST_RUNS)
    settings = Settings(**{**chosen, "recipe": given.recipe, "prior_for_unknown": True, **options})
    words = [word for word, _ in counts.words.most_common(settings.vocabulary_size)]
    return settings, Vocabulary(words, [run for run, _ in runs.most_common(settings.letter_runs)])


@torch.no_grad()
def initialize(classifier: Classifier, vectors: Mapping[str, Tensor]) -> None:
    """Starts a network that has just been built. A word that `vectors` lacks gets a random one of their scale."""
    network, fast = classifier.network, classifier.settings.recipe == "fast"
    table, spread = network.embedding.weight, VECTOR_SPREAD
    if vectors:
        known = torch.stack(list(vectors.values()))
        spread = known.square().mean().sqrt().item()
        table.normal_(std=spread)
        table[[classifier.vocabulary.tokens[word] for word in vectors]] = known
    elif fast:
        table *= spread / table.std()
    table[:FIRST_WORD] = 0  # training may never meet the unknown word, which must then say nothing
    frequencies = classifier.frequencies
    network.head.start_at(frequencies if network.head.out_features > 1 else frequencies.mean())
    if fast and isinstance(network, AttentionXML):
        network.queries.normal_()  # they are all that tells its labels apart
    elif fast:
        network.head.weight.zero_()
        if spread and not classifier.settings.reads_order:
            network.encoders[0].key_weight *= 0.3 / spread  # so that the keys start alike at any scale of the vectors
