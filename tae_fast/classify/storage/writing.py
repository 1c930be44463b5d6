"""Writing a model folder.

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

import numpy as np
import safetensors.numpy

from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.storage import disk, plot
from tae_fast.classify.storage.format import (
    FORMAT,
    MANIFEST,
    NAME_INDEX,
    NEXT,
    TENSORS,
    VERSION,
    Description,
    tensor_name,
    to_manifest,
)
from tae_fast.classify.storage.migrations import Manifest
from tae_fast.classify.storage.reading import read_manifest

PLOT = "convergence.png"
LOCK = ".tae-fast.lock"
PARTIAL = ".tae-fast.writing"  # Files are written in this folder, and moved out of it once they are whole.
FAILED = ".tae-fast.failed"  # This marks a run that was to replace the model, and failed in its first epoch.


def latest(path: Path) -> Path | None:
    """The manifest of the last run that began in the folder `path`."""
    return next((path / name for name in (NEXT, MANIFEST) if (path / name).exists()), None)


def _manifests(path: Path) -> list[Manifest]:
    return [read_manifest(path / name) for name in (MANIFEST, NEXT) if (path / name).exists()]


class Writer:
    """Writes into a folder that `claim` has locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # While this is true, the folder's model is another run's, and stays until this run has finished.
        self.replacing = (path / MANIFEST).exists() and (path / NEXT).exists()
        self.files: dict[str, Any] = {"weights": None, "resume": None}

    def _write(self, name: str, content: bytes) -> None:
        (self.path / PARTIAL / name).write_bytes(content)
        disk.move(self.path / PARTIAL / name, self.path / name)

    def _record(self, manifest: Manifest, publish: bool) -> None:
        lines = (f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in manifest.items())
        self._write(NEXT, ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace"))
        if publish:
            (self.path / PLOT).unlink(missing_ok=True)
            disk.move(self.path / NEXT, self.path / MANIFEST)
        self._remove_unnamed_tensors()

    def _remove_unnamed_tensors(self) -> None:
        current = [manifest.get(kind) for manifest in _manifests(self.path) for kind in self.files]
        for name in os.listdir(self.path):
            if TENSORS.fullmatch(name) and name not in current:
                (self.path / name).unlink()

    def begin(self, plan: Mapping[str, Any]) -> None:
        """A new run starts. `plan` is what starting it again would take."""
        self.replacing = (self.path / MANIFEST).exists()
        self._record({"format": FORMAT, "version": VERSION, "plan": plan}, publish=False)
        (self.path / FAILED).unlink(missing_ok=True)

    def add(self, kind: str, tensors: Mapping[str, np.ndarray]) -> None:
        """Writes the "weights" or the "resume" file that the next manifest is to name."""
        partial = self.path / PARTIAL / kind
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes its files private, whatever the umask
        try:
            safetensors.numpy.save_file(dict(tensors), partial)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {self.path}: {error}") from error
        partial.chmod(mode)
        self.files[kind] = tensor_name(kind, partial)
        disk.move(partial, self.path / self.files[kind])

    def record(self, model: Description) -> None:
        """Saves the manifest of a run that goes on. It names the files that were last added."""
        self._record(to_manifest(model, **self.files), publish=not self.replacing)

    def finish(self, model: Description, weights: Mapping[str, np.ndarray]) -> None:
        """Saves the finished model, and makes it the folder's."""
        index = model.name_index._asdict() if model.name_index else {}
        self.add("weights", {**weights, **{NAME_INDEX + name: array for name, array in index.items()}})
        self._record(to_manifest(model, **self.files), publish=True)
        if picture := plot.convergence(model.settings.title, model.run):
            self._write(PLOT, picture)
        (self.path / FAILED).unlink(missing_ok=True)

    def fail(self) -> None:
        """Withdraws the plan of a run that failed in its first epoch.

        If the folder has an older model, a mark stays. Otherwise resuming would report that model as this run's result.
        """
        if (self.path / NEXT).exists() and "plan" in read_manifest(self.path / NEXT):
            if self.replacing:
                disk.move(self.path / NEXT, self.path / FAILED)
            (self.path / NEXT).unlink(missing_ok=True)
            self._remove_unnamed_tensors()


def _check(path: Path, may_replace: bool, remedies: tuple[str, ...]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file; a model needs a new or empty folder")
    manifests = _manifests(path)  # This refuses another program's files of the same names.
    if not may_replace and any("plan" not in manifest for manifest in manifests):
        advice = "{} to go on or {} to replace it" if len(remedies) == 2 else "{} to replace it"
        raise SettingError(f"{path} already holds a model; add {advice}", *remedies)
    if not manifests and (others := [name for name in os.listdir(path) if not name.startswith(".tae-fast.")]):
        raise InputError(f"{path} holds {min(others)} and no {MANIFEST}; a model needs a new or empty folder")


@contextmanager
def claim(path: Path, may_replace: bool, remedies: tuple[str, ...] = ("resume", "overwrite")) -> Iterator[Writer]:
    """Makes the folder and keeps other writers out of it.

    A folder that holds a model is refused unless `may_replace`. The error then advises the options in `remedies`.
    """
    from filelock import FileLock, Timeout  # It imports asyncio, which would slow a process that only predicts.

    _check(path, may_replace, remedies)  # The lock's file must not land in a folder that is refused, so check first.
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"another run is writing to {path}") from error
    with lock:
        _check(path, may_replace, remedies)
        (path / PARTIAL).mkdir(exist_ok=True)
        try:
            yield Writer(path)
        finally:
            shutil.rmtree(path / PARTIAL, ignore_errors=True)


def save(path: Path, model: Description, weights: Mapping[str, np.ndarray], overwrite: bool) -> None:
    """Writes a finished model, with nothing to resume from."""
    with claim(path, overwrite, ("overwrite",)) as writer:
        if not latest(path):  # A kill must not leave a tensor file without a manifest.
            writer.begin({})
        writer.finish(model, weights)
