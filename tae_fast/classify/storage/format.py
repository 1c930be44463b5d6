"""The model folder, a stored format that every later release must open: its description, and reading it.

A manifest is a JSON file that describes a model and names its tensor files. Those are named for their content and never
change. docs/files.md lists the keys.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from tae_fast.classify.errors import InputError, is_out_of_memory
from tae_fast.classify.options import COUNT, NUMBER, POSITIVE, PROBABILITY, WHOLE
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import Settings
from tae_fast.products import prefer_huge_pages

FORMAT = "tae_fast.classify"
VERSION = 4
MANIFEST = "model.json"
NEXT = "next.json"  # the manifest of a run that is not yet the folder's model
TENSORS = re.compile(r"(weights|resume)-[0-9a-f]{16}\.safetensors")


def _from_version_3(old: dict[str, Any]) -> dict[str, Any]:
    """A run with a "rehearsal" added documents to another model. It predicts as any other, but cannot be resumed."""
    run = dict(old.get("run", {}))
    rehearsal = run.pop("rehearsal", None)
    settings = dict(old.get("settings", {}))
    if (words := settings.get("words", "standard")) != "version-1":  # The model keeps its own word rules.
        settings["words"] = f"version-3-{words}"
    # Version 3 chose its thresholds for precisions by an unsound bound, so they are withdrawn.
    return {"run": run, "settings": settings, "precisions": [], "resume": None if rehearsal else old.get("resume")}


# For each old version, what makes its manifest one of the next. New settings need nothing: their defaults are the old.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: lambda old: {"settings": {**old["settings"], "words": "version-1"}, "threshold": None, "runs": []},
    2: lambda old: {
        "calibration": list(Calibration.curve),
        "precisions": [],
        "rarities": [],
        "label_rule": None,
    },
    3: _from_version_3,
}

Manifest = dict[str, Any]
Built = TypeVar("Built")


@dataclass
class Run:
    """What a training run learns from, and how far it has come."""

    corpus: str  # a digest of the training files
    vectors: str | None  # a digest of the frozen vectors; None where they are learned
    words_with_vectors: int
    history: list[dict[str, float]] = field(default_factory=list)  # for each epoch: steps, loss, validation scores
    validation: str | None = None  # a digest of the user's validation documents; None where some are held out
    margin: float = 0.0  # scores within this of the highest count as its equals

    def last_within(self, margin: float) -> int:
        """The last epoch, counted from 1, whose validation nDCG@5 is at most `margin` below the highest."""
        scores = [epoch["nDCG@5"] for epoch in self.history]
        return max(number for number, score in enumerate(scores, 1) if score >= max(scores) - margin)

    @property
    def best_epoch(self) -> int:
        return self.last_within(self.margin)


class Description(NamedTuple):
    """All of a model but its weights."""

    settings: Settings
    run: Run
    calibration: Calibration
    label_counts: dict[str, int]  # in the order of the network's outputs: the training documents that have the label
    documents: int
    label_rule: str | None
    words: list[str]
    runs: list[str]
    rarities: list[float]
    encoder: dict[str, Any] | None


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
        "words": model.words,
        "runs": model.runs,
        "rarities": model.rarities,
        **({"encoder": model.encoder} if model.encoder else {}),
    }


def names(manifest: Manifest, key: str) -> list[str]:
    values = manifest[key]
    if not isinstance(values, list) or not set(map(type, values)) <= {str} or len(set(values)) < len(values):
        raise ValueError(f"{key!r} must be a list of different strings")
    return values


def from_manifest(manifest: Manifest) -> Description:
    """Call it under `blaming`."""
    run, threshold, counts = Run(**manifest["run"]), manifest["threshold"], manifest["label_counts"]
    for epoch in run.history:
        for key in "steps", "loss", "P@5", "nDCG@5":
            NUMBER.check(key, epoch[key])
    for count in {*counts}:
        WHOLE.check("label_counts", count)
    low, high, shift = manifest["calibration"]
    calibration = Calibration(
        (POSITIVE.check("calibration", low), POSITIVE.check("calibration", high), NUMBER.check("calibration", shift)),
        None if threshold is None else PROBABILITY.check("threshold", threshold),
        tuple(
            (PROBABILITY.check("precisions", a), PROBABILITY.check("precisions", b)) for a, b in manifest["precisions"]
        ),
    )
    if not isinstance(manifest["label_rule"], str | None):
        raise ValueError("'label_rule' must be a string")
    return Description(
        Settings.from_stored(manifest["settings"]),
        run,
        calibration,
        dict(zip(names(manifest, "labels"), counts, strict=True)),
        COUNT.check("documents", manifest["documents"]),
        manifest["label_rule"],
        names(manifest, "words"),
        names(manifest, "runs"),
        manifest["rarities"],
        manifest.get("encoder"),
    )


def tensor_name(kind: str, path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return f"{kind}-{digest.hexdigest()[:16]}.safetensors"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """What goes wrong in this block is the fault of the manifest at `path`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        if is_out_of_memory(error) or (isinstance(error, InputError) and str(path.parent) in str(error)):
            raise
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is damaged or does not fit its weights ({' '.join(cause.split())})") from error


def read_manifest(path: Path) -> Manifest:
    """In the form of the current version."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a model folder: it has no {path.name}")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path} does not describe a tae_fast model")
    if (version := manifest.get("version")) not in (*MIGRATIONS, VERSION):
        raise InputError(f"{path} has version {version}, and this tae_fast reads 1 to {VERSION}; upgrade it")
    with blaming(path):
        for old in range(version, VERSION):
            manifest |= MIGRATIONS[old](manifest)
    return manifest


def read_tensors(folder: Path, manifest: Manifest, kind: str) -> dict[str, Tensor]:
    """`kind` is "weights" or "resume". They are copied, so that nothing depends on the file from here on."""
    if not TENSORS.fullmatch(manifest[kind]):
        raise ValueError(f"{manifest[kind]!r} is not the name of a tensor file")
    path = folder / manifest[kind]
    if tensor_name(kind, path) != path.name:
        raise InputError(f"{path} is damaged: its content does not match the checksum in its name")
    tensors = safetensors.torch.load_file(path)
    for name, mapped in tensors.items():
        prefer_huge_pages(own := torch.empty_like(mapped, dtype=torch.float32 if mapped.dtype == torch.half else None))
        tensors[name] = own.copy_(mapped)
    return tensors


def read(folder: Path, build: Callable[[Description, dict[str, Tensor]], Built]) -> Built:
    """What `build` makes of the folder's model and its weights. Safe while a run saves into the folder."""
    path = folder / MANIFEST
    while True:
        manifest = read_manifest(path)
        try:
            with blaming(path):
                return build(from_manifest(manifest), read_tensors(folder, manifest, "weights"))
        except (FileNotFoundError, InputError):
            if read_manifest(path).get("weights") == manifest.get("weights"):  # or else a newer save removed the file
                raise
