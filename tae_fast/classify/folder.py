"""The model folder: a stored format that every later release must open.

`model.json` names the tensor files, which are named for their content and never change. A save writes those first and
then replaces `model.json` in one step, so whenever the process dies, the folder holds the last whole save.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import Settings, build
from tae_fast.classify.training.loop import Run
from tae_fast.classify.data.vocabulary import Vocabulary

FORMAT = "tae_fast.classify"
VERSION = 1
MANIFEST = "model.json"
PLOT = "convergence.png"
LOCK = ".tae-fast.lock"
PARTIAL = ".tae-fast.partial"
TENSORS = re.compile(r"(weights|resume)-[0-9a-f]{16}\.safetensors")


def _tensor_file(kind: str, content: bytes) -> str:
    return f"{kind}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path} does not describe a tae_fast model")
    if manifest.get("version") != VERSION:
        raise InputError(f"{path} has version {manifest.get('version')}, and this tae_fast reads {VERSION}; upgrade it")
    return manifest


@contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    manifest = _manifest(folder)
    try:
        yield manifest
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{folder / MANIFEST} is damaged or does not fit its weights ({cause})") from error


def _read_tensors(folder: Path, manifest: dict[str, Any], kind: str) -> dict[str, Tensor]:
    path = folder / manifest[kind]
    content = path.read_bytes()
    if _tensor_file(kind, content) != path.name:
        raise InputError(f"{path} is damaged: its content does not match the checksum in its name")
    return safetensors.torch.load(content)


def load(folder: str | Path, device: str | torch.device = "cpu", backend: str = "auto") -> Classifier:
    """The classifier of the best epoch."""
    folder = Path(folder)
    with _reading(folder) as manifest, torch.random.fork_rng(devices=[]):
        settings, vocabulary = Settings(**manifest["settings"]), Vocabulary(manifest["words"])
        label_counts = dict(zip(manifest["labels"], manifest["label_counts"], strict=True))
        network = build(settings, len(vocabulary), len(label_counts), backend)
        network.load_state_dict(_read_tensors(folder, manifest, "weights"))
        classifier = Classifier(settings, vocabulary, label_counts, manifest["documents"], network)
    network.to(device).eval()
    return classifier


def load_run(folder: Path) -> tuple[Run, dict[str, Tensor]]:
    """The run so far, and the trainer's state after its last epoch."""
    with _reading(folder) as manifest:
        return Run(**manifest["run"]), _read_tensors(folder, manifest, "resume")


def _write(path: Path, content: bytes) -> None:
    """Replaces `path` in one step."""
    partial = path.with_name(PARTIAL)
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
    if os.name == "posix":  # so that a power cut cannot keep a later step and lose this one
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _write_tensors(folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> str:
    content = safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
    name = _tensor_file(kind, content)
    _write(folder / name, content)
    return name


def _remove_stale(folder: Path, manifest: dict[str, Any]) -> None:
    current = manifest["weights"], manifest["resume"]
    for name in os.listdir(folder):
        if name == PLOT or (TENSORS.fullmatch(name) and name not in current):
            (folder / name).unlink()


def save(folder: Path, classifier: Classifier, run: Run, state: dict[str, Tensor]) -> None:
    """Records the latest epoch, whose weights become the model's if it is the best. Call it under `claim`."""
    if run.best_epoch == len(run.history):
        weights = _write_tensors(folder, "weights", classifier.network.state_dict())
    else:
        weights = _manifest(folder)["weights"]
    resume = _write_tensors(folder, "resume", state)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "weights": weights,
        "resume": resume,
        "settings": asdict(classifier.settings),
        "run": asdict(run),
        "documents": classifier.documents,
        "labels": list(classifier.label_counts),
        "label_counts": list(classifier.label_counts.values()),
        "words": classifier.vocabulary.words,
    }
    _write(folder / MANIFEST, json.dumps(manifest, ensure_ascii=False, indent=1).encode() + b"\n")
    _remove_stale(folder, manifest)


def finish(folder: Path, plot: bytes) -> None:
    """Adds the convergence plot, and tidies after a kill in the last save."""
    _remove_stale(folder, _manifest(folder))
    _write(folder / PLOT, plot)


def _holds_model(folder: Path, may_replace: bool) -> bool:
    if not folder.exists():
        return False
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; --out names a new or empty folder")
    if (folder / MANIFEST).exists():
        _manifest(folder)  # another program's model.json is never replaced
        if not may_replace:
            raise InputError(f"{folder} already holds a model; add --resume to go on or --overwrite to replace it")
        return True
    others = [name for name in os.listdir(folder) if name not in (LOCK, PARTIAL) and not TENSORS.fullmatch(name)]
    if others:
        raise InputError(f"{folder} holds {min(others)} and no model; --out names a new or empty folder")
    return False


@contextmanager
def claim(folder: Path, may_replace: bool) -> Iterator[bool]:
    """Makes the folder and keeps other runs out of it. Gives whether it holds a model."""
    _holds_model(folder, may_replace)  # first without the lock, whose file must not land in a folder that we refuse
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another run is training into {folder}") from error
    with lock:
        yield _holds_model(folder, may_replace)
