"""What decides a model and its training. Each setting is declared here once, for Python, the command line and the
manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tae_fast.classify.options import AMOUNT, COUNT, FRACTION, NAME, POSITIVE, SWITCH, WHOLE, Range, one_of
from tae_fast.switches import GATES

MODELS = {  # These are the paper's names, by their names on the command line.
    "vanilla": "Vanilla-TAE",
    "tae-xmlcnn": "TAE-XMLCNN",
    "tae-bilstm": "TAE-BiLSTM",
    "tae-bertxml": "TAE-BertXML",
    "xmlcnn": "XML-CNN",
    "bilstm-att": "BiLSTM-ATT",
    "attentionxml": "AttentionXML-1",
    "bertxml": "BertXML",
}
RECIPES = "fast", "paper"
_OLD_RULES = "version-1", "version-3-standard", "version-3-pairs", "version-3-spaces"  # See `data.words.RULES`.
RULES = one_of("standard", "pairs", "spaces", stored=_OLD_RULES)


def _setting(default: Any, allowed: Range, meaning: str | None = None) -> Any:
    """A setting with a `meaning`, its help text, is an option for users. Only a recipe sets the others."""
    return field(default=default, metadata={"range": allowed, "help": meaning})


@dataclass(frozen=True)
class Settings:
    """A model folder stores these under the fields' names, so a new field needs an entry in `storage.migrations`.

    The defaults here are the behaviour of the oldest models. A new run's recipe chooses its own.
    """

    recipe: str = _setting("paper", one_of(*RECIPES), "the set of defaults (default: fast)")
    model: str = _setting("vanilla", one_of(*MODELS), "the network (default: vanilla)")
    head: str = _setting("summed", one_of("summed", "topic"), "what a label reads: all topics' sum, or its own topic")
    single_label: bool = _setting(False, SWITCH, "each text has one label (default: if all training texts have)")
    topics: int = _setting(30, COUNT, "the number of topics")
    per_topic: bool = _setting(False, SWITCH, "give each topic its own attention weights")
    gate: str = _setting("topic", one_of(*GATES), "what the gate of the summed head weighs")
    attention_dim: int = _setting(256, COUNT, "the width at which words and topics are compared")
    embedding_dim: int = _setting(300, COUNT, "the width of the word vectors that are learned without --vectors")
    words: str = _setting(
        "standard", RULES, "pairs adds pairs of Chinese or Japanese characters; spaces: already split"
    )
    max_length: int | None = _setting(500, COUNT, "the words read from the start of a text")  # None reads all.
    vocabulary_size: int = _setting(40_000, COUNT, "the number of frequent words kept")
    letter_runs: int = _setting(0, WHOLE, "the number of frequent character 4-grams kept, which spell unseen words")
    epochs: int = _setting(10, COUNT, "the passes over the data, counting those before a --resume")
    patience: int = _setting(0, WHOLE, "stop after so many epochs without a better one; 0 is never")
    batch_size: int = _setting(40, COUNT, "the documents in a batch")
    shortlist: int = _setting(0, WHOLE, "the labels that a step on a CPU draws beside its true ones; 0 takes all")
    learning_rate: float = _setting(1e-3, POSITIVE, "Adam's step size")
    validation_size: int = _setting(200, COUNT, "the documents held out without --validation, at most a fifth")
    word_drop: float = _setting(0.0, FRACTION, "the share of words removed from training documents")
    seed: int = _setting(0, WHOLE, "decides everything random (default: 0)")
    precision: str = _setting("float32", one_of("float32", "bfloat16"), "bfloat16 is mixed precision")
    encoder: str = _setting("", NAME, "put TAE on this Hugging Face encoder: a name or a folder")
    freeze_encoder: bool = _setting(False, SWITCH, "leave the encoder as it is")
    encoder_learning_rate: float = _setting(5e-5, POSITIVE, "Adam's step size for the encoder (default: 5e-5)")

    # This dropout on the word vectors has one mask for each distinct word. In Vanilla-TAE it replaces the paper's.
    word_dropout: float = _setting(0.0, FRACTION)
    # This dropout comes before a TAE model's head. None stands for the paper's rate.
    feature_dropout: float | None = _setting(None, FRACTION)
    # The L2 penalty on learned word vectors has this weight beside the summed loss of one epoch.
    word_decay: float = _setting(0.0, AMOUNT)
    # A document is read as a bag of its distinct words, in which a repeated word counts less than in proportion.
    damp_repeats: bool = _setting(False, SWITCH)
    # In a bag, a word's weight is learned from its count, its inverse document frequency and its first place.
    word_prior: bool = _setting(False, SWITCH)
    # In a bag without a word prior, as in models of version 2, this many first words count one time more.
    leading_words: int = _setting(0, WHOLE)
    # AttentionXML has an output vector for each label, not one for all.
    own_outputs: bool = _setting(False, SWITCH)
    # The features are scaled and centred before the head.
    normalize: bool = _setting(False, SWITCH)
    # On a CPU, the gradients of the logits that are smaller than this are sampled.
    gradient_floor: float = _setting(0.0, FRACTION)
    # A text with no known word gets the labels' frequencies, and one with few known words gets lower scores.
    prior_for_unknown: bool = _setting(False, SWITCH)
    # Copies of a text stay on one side of the validation split. Runs of older versions split by rows.
    copies_together: bool = _setting(False, SWITCH)
    # The held-out documents are learned in this many passes, once they have served for validation.
    final_passes: int = _setting(0, WHOLE)
    # A curve that is fitted on the validation documents turns the logits into scores.
    calibrate: bool = _setting(False, SWITCH)
    # The word vectors and the label head are rounded to float16.
    half_tables: bool = _setting(False, SWITCH)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Settings":
        for name, value in stored.items():
            if value is not None or name not in ("max_length", "feature_dropout"):
                _FIELDS[name]["range"].check(name, value)
        return cls(**stored)

    @property
    def title(self) -> str:
        return "TAE on a pretrained encoder" if self.encoder else MODELS[self.model]

    @property
    def has_topics(self) -> bool:
        return "TAE" in self.title

    @property
    def reads_order(self) -> bool:
        """Whether a backbone reads the words in order, and so needs padded batches."""
        return self.model != "vanilla" or bool(self.encoder)


_FIELDS = {each.name: each.metadata for each in fields(Settings)}
OPTIONS = {name: declared for name, declared in _FIELDS.items() if declared["help"]}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in `given`, each checked against its range. None stands for one that is left out."""
    for name in given:
        if name not in OPTIONS:
            raise TypeError(f"{name!r} is not an option; the settings are {', '.join(OPTIONS)}")
    return {name: OPTIONS[name]["range"].check(name, value) for name, value in given.items() if value is not None}
