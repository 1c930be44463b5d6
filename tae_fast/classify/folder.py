"""The model folder, a stored format that every later release must open: its description, and reading it.

A manifest is a JSON file that describes a model and names its tensor files. Those are named for their content and never
change. `keeping.py` writes folders, and docs/files.md lists the keys.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from tae_fast.classify import encoders, options
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import InputError, is_out_of_memory
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.loop import Run

FORMAT = "tae_fast.classify"
VERSION = 2
MANIFEST = "model.json"
NEXT = "next.json"  # the manifest of a run that is not yet the folder's model
TENSORS = re.compile(r"(weights|resume)-[0-9a-f]{16}\.safetensors")

Manifest = dict[str, Any]


class Stored(NamedTuple):
    classifier: Classifier  # of the best epoch, on the CPU
    run: Run
    threshold: float | None  # tuned when training ends


def describe(stored: Stored, weights: str, resume: str | None) -> Manifest:
    classifier = stored.classifier
    return {
        "format": FORMAT,
        "version": VERSION,
        "weights": weights,
        "resume": resume,
        "threshold": stored.threshold,
        "settings": asdict(classifier.settings),
        "run": asdict(stored.run),
        "documents": classifier.documents,
        "labels": list(classifier.label_counts),
        "label_counts": list(classifier.label_counts.values()),
        "words": classifier.vocabulary.words,
        "runs": classifier.vocabulary.runs,
        **({"encoder": classifier.describe()} if isinstance(classifier, encoders.EncoderClassifier) else {}),
    }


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
    if manifest.get("version") == 1:
        with blaming(path):
            manifest["settings"]["words"] = "version-1"
        return {**manifest, "version": VERSION, "threshold": None, "runs": []}
    if manifest.get("version") != VERSION:
        version = manifest.get("version")
        raise InputError(f"{path} has version {version}, and this tae_fast reads 1 to {VERSION}; upgrade it")
    return manifest


def read_tensors(folder: Path, manifest: Manifest, kind: str) -> dict[str, Tensor]:
    """`kind` is "weights" or "resume"."""
    if not TENSORS.fullmatch(manifest[kind]):
        raise ValueError(f"{manifest[kind]!r} is not the name of a tensor file")
    path = folder / manifest[kind]
    if tensor_name(kind, path) != path.name:
        raise InputError(f"{path} is damaged: its content does not match the checksum in its name")
    mapped = safetensors.torch.load_file(path)  # copied, so that nothing depends on the file from here on
    return {name: tensor.clone() for name, tensor in mapped.items()}


def names(manifest: Manifest, key: str) -> list[str]:
    values = manifest[key]
    if not isinstance(values, list) or not set(map(type, values)) <= {str} or len(set(values)) < len(values):
        raise ValueError(f"{key!r} must be a list of different strings")
    return values


def restore(folder: Path, manifest: Manifest, backend: str) -> Stored:
    """Call it under `blaming`."""
    defaults = asdict(Settings())
    for name, value in manifest["settings"].items():
        if name in options.SETTINGS:
            options.SETTINGS[name].check(name, value)
        elif name in defaults and isinstance(defaults[name], int | float) and not isinstance(value, int | float):
            raise ValueError(f"{name!r} cannot be {value!r}")
    run = Run(**manifest["run"])
    if not all(
        isinstance(epoch[key], int | float) for epoch in run.history for key in ("steps", "loss", "P@5", "nDCG@5")
    ):
        raise ValueError("the history must hold numbers")
    counts = [options.WHOLE.check("label_counts", count) for count in manifest["label_counts"]]
    settings = Settings(**manifest["settings"])
    rest = (
        dict(zip(names(manifest, "labels"), counts, strict=True)),
        options.COUNT.check("documents", manifest["documents"]),
        read_tensors(folder, manifest, "weights"),
        backend,
    )
    if settings.encoder:
        classifier: Classifier = encoders.restore(settings, manifest["encoder"], *rest)
    else:
        classifier = Classifier.restore(settings, Vocabulary(names(manifest, "words"), names(manifest, "runs")), *rest)
    threshold = manifest["threshold"]
    return Stored(classifier, run, None if threshold is None else options.PROBABILITY.check("threshold", threshold))


def read(folder: Path, backend: str = "auto") -> Stored:
    """Safe while a run saves into the folder."""
    path = folder / MANIFEST
    while True:
        manifest = read_manifest(path)
        try:
            with blaming(path):
                return restore(folder, manifest, backend)
        except (FileNotFoundError, InputError):
            if read_manifest(path).get("weights") == manifest.get("weights"):  # or else a newer save removed the file
                raise


def load(folder: str | Path, device: str | torch.device = "cpu", backend: str = "auto") -> Classifier:
    """The bare classifier. `tae_fast.classify.load` adds thresholds, evaluation and saving."""
    classifier = read(Path(folder), backend).classifier
    classifier.network.to(device).eval()
    return classifier
