"""Where a training run keeps its best epoch: in memory, or in a model folder.

A save writes its tensor files first and then replaces a manifest in one step, so whenever the process dies, the folder
holds the last whole save. Every manifest is first written as `next.json` and then moved over `model.json`. A run that
is to replace a model leaves out that move until it has finished.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from tae_fast.classify import disk, folder
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.folder import MANIFEST, NEXT, TENSORS, Manifest, Stored
from tae_fast.classify.training.loop import Trainer

PLOT = "convergence.png"
LOCK = ".tae-fast.lock"
PARTIAL = ".tae-fast.partial"  # a folder for files that are being written


class Keeper:
    """Keeps the best epoch in memory, and nothing to resume from."""

    def begin(self, plan: Mapping[str, Any]) -> None:
        """A new run starts. `plan` is what starting it again would take."""

    def save(self, trainer: Trainer) -> None:
        """An epoch has ended."""
        if trainer.run.best_epoch == len(trainer.run.history):
            weights = trainer.classifier.network.state_dict()
            self._best = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    def best(self) -> dict[str, Tensor]:
        return self._best

    def fail(self) -> None:
        """The run has ended in an error."""

    def finish(self, stored: Stored) -> None:
        """The run has ended, and `stored` has its best epoch and threshold."""


def latest(path: Path) -> Path | None:
    """The manifest of the last run that began in the folder `path`."""
    return next((path / name for name in (NEXT, MANIFEST) if (path / name).exists()), None)


def known_labels(path: Path) -> list[str]:
    """The labels of that run, if it has saved any. Resuming reads the corpus by them."""
    if not (manifest := latest(path)):
        return []
    with folder.blaming(manifest):
        return folder.names({"labels": [], **folder.read_manifest(manifest)}, "labels")


def _manifests(path: Path) -> list[Manifest]:
    return [folder.read_manifest(path / name) for name in (MANIFEST, NEXT) if (path / name).exists()]


class FolderKeeper(Keeper):
    """Made by `claim`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.replacing = (path / MANIFEST).exists() and (path / NEXT).exists()  # another run's model waits for the end
        self._files: dict[str, Any] = {"weights": None, "resume": None}

    def go_on_from(self, manifest: Manifest) -> None:
        self._files = {kind: manifest[kind] for kind in self._files}

    def _write(self, name: str, content: bytes) -> None:
        (self.path / PARTIAL / name).write_bytes(content)
        disk.move(self.path / PARTIAL / name, self.path / name)

    def write_tensors(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        partial = self.path / PARTIAL / kind
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes its files private, whatever the umask
        try:
            safetensors.torch.save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {self.path}: {error}") from error
        partial.chmod(mode)
        self._files[kind] = folder.tensor_name(kind, partial)
        disk.move(partial, self.path / self._files[kind])

    def _record(self, manifest: Manifest, publish: bool) -> None:
        self._write(NEXT, json.dumps(manifest, ensure_ascii="plan" in manifest, indent=1).encode() + b"\n")
        if publish:
            (self.path / PLOT).unlink(missing_ok=True)
            disk.move(self.path / NEXT, self.path / MANIFEST)
        self._remove_unnamed_tensors()

    def _remove_unnamed_tensors(self) -> None:
        current = [manifest.get(kind) for manifest in _manifests(self.path) for kind in self._files]
        for name in os.listdir(self.path):
            if TENSORS.fullmatch(name) and name not in current:
                (self.path / name).unlink()

    def begin(self, plan: Mapping[str, Any]) -> None:
        self.replacing = (self.path / MANIFEST).exists()
        self._record({"format": folder.FORMAT, "version": folder.VERSION, "plan": plan}, publish=False)

    def save(self, trainer: Trainer) -> None:
        if trainer.run.best_epoch == len(trainer.run.history):
            self.write_tensors("weights", trainer.classifier.network.state_dict())
        self.write_tensors("resume", trainer.state())
        self._record(folder.describe(Stored(trainer.classifier, trainer.run, None), **self._files), not self.replacing)

    def best(self) -> dict[str, Tensor]:
        return folder.read_tensors(self.path, self._files, "weights")

    def fail(self) -> None:
        """A plan that failed is withdrawn, so that resuming means the folder's model again."""
        if (self.path / NEXT).exists() and "plan" in folder.read_manifest(self.path / NEXT):
            (self.path / NEXT).unlink()
            self._remove_unnamed_tensors()

    def finish(self, stored: Stored) -> None:
        from tae_fast.classify.training.plot import convergence  # matplotlib is slow to import

        self._record(folder.describe(stored, **self._files), publish=True)
        self._write(PLOT, convergence(stored.classifier.settings.title, stored.run))


def _check(path: Path, may_replace: bool, remedies: tuple[str, ...]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file; a model needs a new or empty folder")
    manifests = _manifests(path)  # this refuses another program's files of those names
    if not may_replace and any("plan" not in manifest for manifest in manifests):
        advice = "{} to go on or {} to replace it" if len(remedies) == 2 else "{} to replace it"
        raise SettingError(f"{path} already holds a model; add {advice}", *remedies)
    if not manifests and (others := set(os.listdir(path)) - {LOCK, PARTIAL}):
        raise InputError(f"{path} holds {min(others)} and no {MANIFEST}; a model needs a new or empty folder")


@contextmanager
def claim(path: Path, may_replace: bool, remedies: tuple[str, ...] = ("resume", "overwrite")) -> Iterator[FolderKeeper]:
    """Makes the folder and keeps other writers out of it."""
    _check(path, may_replace, remedies)  # first without the lock, whose file must not land in a folder that we refuse
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another run is writing to {path}") from error
    with lock:
        _check(path, may_replace, remedies)
        if (path / PARTIAL).is_file():  # version 1 wrote through a file of this name
            (path / PARTIAL).unlink()
        (path / PARTIAL).mkdir(exist_ok=True)
        try:
            yield FolderKeeper(path)
        finally:
            shutil.rmtree(path / PARTIAL, ignore_errors=True)


def save(path: Path, stored: Stored, overwrite: bool) -> None:
    """A finished model, with nothing to resume from."""
    with claim(path, overwrite, ("overwrite",)) as keeper:
        if not latest(path):  # so that a kill leaves no tensor file without a manifest
            keeper.begin({})
        keeper.write_tensors("weights", stored.classifier.network.state_dict())
        keeper.finish(stored)
