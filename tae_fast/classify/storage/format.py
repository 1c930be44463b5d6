"""The model folder's format, which every later release must open: what it says of a model, and the checks on that.

A *manifest* is a JSON file that describes a model and names its tensor files. Those are named for their content and
never change. docs/files.md lists the keys.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tae_fast.classify.data.vocabulary import NGRAM_LENGTH, Vocabulary
from tae_fast.classify.options import AMOUNT, COUNT, NUMBER, PROBABILITY, WHOLE
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.scoring.name_index import NameIndex
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage.migrations import Manifest

FORMAT = "tae_fast.classify"
VERSION = 4
MANIFEST = "model.json"
NEXT = "next.json"  # This is the manifest of a run that is not yet the folder's model.
TENSORS = re.compile(r"(weights|resume)-[0-9a-f]{16}\.safetensors")
NAME_INDEX = "name_index."  # In the weights' file, the arrays of the index of names have this prefix.
LARGEST = 1e4  # No slope, shift or inverse document frequency comes near this, and larger ones could overflow.


@dataclass
class Run:
    """What a training run learns from, and how far it has come."""

    corpus: str  # a digest of the training files
    vectors: str | None  # a digest of the frozen vectors; None where they are learned
    words_with_vectors: int
    history: list[dict[str, float]] = field(default_factory=list)  # for each epoch: steps, loss, validation scores
    validation: str | None = None  # a digest of the user's validation documents; None where some are held out
    margin: float = 0.0  # Only in runs of version 3: a score within this of the highest counts as its equal.

    @property
    def best_epoch(self) -> int:
        """The last epoch, counted from 1, that has the highest validation nDCG@5."""
        scores = [epoch["nDCG@5"] for epoch in self.history]
        return max(number for number, score in enumerate(scores, 1) if score >= max(scores) - self.margin)


class Description(NamedTuple):
    """All of a model but its weights."""

    settings: Settings
    run: Run
    calibration: Calibration
    label_counts: dict[str, int]  # in the order of the network's outputs: the training documents that have the label
    documents: int  # how many it has learned from
    label_rule: str | None  # how the training file's cells were split into labels
    words: list[str]
    ngrams: list[str]
    idf: list[float]  # each word's inverse document frequency, if the network has a word prior
    encoder: dict[str, Any] | None  # a pretrained encoder's configuration and tokenizer
    label_names: dict[str, list[str]]  # the names that training was given, by label
    name_index: NameIndex | None = None  # what matches the names; its arrays are stored beside the weights

    def labels(self) -> list[str]:
        """In the order of the scores' columns: the network's outputs, and then the labels that only have a name."""
        return [*self.label_counts, *sorted(filterfalse(self.label_counts.__contains__, self.label_names))]

    def vocabulary(self) -> Vocabulary:
        """How the model reads, unless it has a pretrained encoder."""
        return Vocabulary(self.words, self.ngrams, self.settings.words, self.settings.max_length, self.idf)


def to_manifest(model: Description, weights: str, resume: str | None) -> Manifest:
    return {
        "format": FORMAT,
        "version": VERSION,
        "weights": weights,
        "resume": resume,
        "threshold": model.calibration.threshold,
        "calibration": model.calibration.curve,
        "precisions": model.calibration.precisions,
        "settings": asdict(model.settings),
        "run": asdict(model.run),
        "documents": model.documents,
        "label_rule": model.label_rule,
        "labels": list(model.label_counts),
        "label_counts": list(model.label_counts.values()),
        "label_names": model.label_names,
        "words": model.words,
        "runs": model.ngrams,
        "rarities": model.idf,
        **({"encoder": model.encoder} if model.encoder else {}),
    }


def _require(holds: object, key: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"{key!r} must be {expected}")


def _are_text(values: Iterable[Any]) -> bool:
    """Whether all are strings, and none holds half of a character, which could not be written."""
    try:
        "".join(values).encode()
    except (TypeError, UnicodeEncodeError):
        return False
    return True


def distinct_strings(manifest: Manifest, key: str) -> list[str]:
    values = manifest[key]
    fits = isinstance(values, list) and _are_text(values) and len(set(values)) == len(values)
    _require(fits, key, "a list of different strings")
    return values


def _numbers(manifest: Manifest, key: str, count: int, lowest: float, highest: float, *types: type) -> list[Any]:
    values = manifest[key]
    fits = isinstance(values, list) and len(values) == count and set(map(type, values)) <= {*types}
    array = np.array(values if fits else [], float)
    _require(
        fits and ((lowest <= array) & (array <= highest)).all(), key, f"{count:,} numbers from {lowest} to {highest}"
    )
    return values


def _settings(manifest: Manifest) -> Settings:
    stored = manifest["settings"]
    missing = [each.name for each in fields(Settings) if each.name not in stored]
    _require(not missing, "settings", f"complete, and lacks {', '.join(missing)}")
    settings = Settings.from_stored(stored)
    _require(settings.damp_repeats or not settings.word_prior, "damp_repeats", "true with a word prior")
    _require(not (settings.damp_repeats and settings.reads_order), "damp_repeats", "false for this network")
    _require(isinstance(manifest.get("encoder"), dict) == bool(settings.encoder), "encoder", "as the settings say")
    return settings


def _run(manifest: Manifest) -> Run:
    run = Run(**manifest["run"])
    _require(
        _are_text([run.corpus, *(each for each in (run.vectors, run.validation) if each is not None)]), "run", "digests"
    )
    WHOLE.check("words_with_vectors", run.words_with_vectors)
    AMOUNT.check("margin", run.margin)
    _require(isinstance(run.history, list) and run.history, "history", "a list of epochs")
    for epoch in run.history:
        for key in {"steps", "loss", "P@5", "nDCG@5", *epoch}:
            NUMBER.check(key, epoch[key])
    return run


def _calibration(manifest: Manifest) -> Calibration:
    low, high, shift = _numbers(manifest, "calibration", 3, -LARGEST, LARGEST, int, float)
    _require(low > 0 and high > 0, "calibration", "two slopes above 0 and a shift")
    threshold, pairs = manifest["threshold"], manifest["precisions"]
    _require(isinstance(pairs, list), "precisions", "a list of pairs")
    precisions = [(PROBABILITY.check("precisions", a), PROBABILITY.check("precisions", b)) for a, b in pairs]
    _require(precisions == sorted(precisions), "precisions", "in rising order")
    threshold = None if threshold is None else PROBABILITY.check("threshold", threshold)
    return Calibration((low, high, shift), threshold, tuple(precisions))


def _label_names(manifest: Manifest) -> dict[str, list[str]]:
    names = manifest["label_names"]
    fits = isinstance(names, dict) and all(names) and _are_text(names) and set(map(type, names.values())) <= {list}
    fits = fits and all(names.values()) and _are_text(chain.from_iterable(names.values()))
    _require(fits, "label_names", "a list of names for each of some labels")
    return names


def from_manifest(manifest: Manifest) -> Description:
    """Checks every field. Call it under `reading.blaming`, which names the file in the error."""
    settings, documents = _settings(manifest), COUNT.check("documents", manifest["documents"])
    labels, words, ngrams = (distinct_strings(manifest, key) for key in ("labels", "words", "runs"))
    _require(labels and all(labels), "labels", "at least one, and none of them empty")
    _require(set(map(len, ngrams)) <= {NGRAM_LENGTH}, "runs", f"strings of {NGRAM_LENGTH} characters")
    _require(isinstance(manifest["label_rule"], str | None), "label_rule", "a string")
    resume = manifest["resume"]
    _require(resume is None or (isinstance(resume, str) and TENSORS.fullmatch(resume)), "resume", "a tensor file")
    return Description(
        settings=settings,
        run=_run(manifest),
        calibration=_calibration(manifest),
        label_counts=dict(zip(labels, _numbers(manifest, "label_counts", len(labels), 0, documents, int), strict=True)),
        documents=documents,
        label_rule=manifest["label_rule"],
        words=words,
        ngrams=ngrams,
        idf=_numbers(manifest, "rarities", len(words) * settings.word_prior, 1 / LARGEST, LARGEST, int, float),
        encoder=manifest.get("encoder"),
        label_names=_label_names(manifest),
    )


def tensor_name(kind: str, path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return f"{kind}-{digest.hexdigest()[:16]}.safetensors"
