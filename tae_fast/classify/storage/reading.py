"""Reading a model folder of any version."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy

from tae_fast.classify.errors import InputError, SettingError, is_out_of_memory
from tae_fast.classify.scoring.name_index import NameIndex
from tae_fast.classify.storage.format import (
    FORMAT,
    MANIFEST,
    NAME_INDEX,
    TENSORS,
    VERSION,
    Description,
    from_manifest,
    tensor_name,
)
from tae_fast.classify.storage.migrations import MIGRATIONS, ROW_ORDER, Manifest
from tae_fast.extension import BackendUnavailable

Built = TypeVar("Built")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Reports what goes wrong in this block as a fault of the manifest at `path`, unless it has another known cause."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError, OverflowError) as error:
        names_a_file = isinstance(error, InputError) and str(path.parent) in str(error)
        about_device = isinstance(error, SettingError) and error.args[1:] == ("device",)
        if names_a_file or about_device or isinstance(error, BackendUnavailable) or is_out_of_memory(error):
            raise
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is damaged or does not fit its weights ({' '.join(cause.split())})") from error


def read_manifest(path: Path) -> Manifest:
    """The manifest at `path`, in the form of the current version."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a model folder: it has no {path.name}")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path} does not describe a tae_fast model")
    if type(version := manifest.get("version")) is not int or not 1 <= version <= VERSION:
        raise InputError(f"{path} has version {version!r}, and this tae_fast reads 1 to {VERSION}; upgrade it")
    manifest.pop(ROW_ORDER, None)
    if "plan" not in manifest:  # A run in its first epoch has only a plan, which is the same in every version.
        with blaming(path):
            for old in range(version, VERSION):
                manifest |= MIGRATIONS[old](manifest)
    return manifest


def read_tensors(folder: Path, manifest: Manifest, kind: str) -> dict[str, np.ndarray]:
    """`kind` is "weights" or "resume". The arrays are copies, so nothing depends on the file later."""
    if not TENSORS.fullmatch(manifest[kind]):
        raise ValueError(f"{manifest[kind]!r} is not the name of a tensor file")
    path = folder / manifest[kind]
    if tensor_name(kind, path) != path.name:
        raise InputError(f"{path} is damaged: its content does not match the checksum in its name")
    arrays = safetensors.numpy.load_file(path)
    if order := manifest.get(ROW_ORDER):
        for name, array in arrays.items():
            if name.startswith("embedding.weight") and array.ndim:  # The optimizer's state has a row for each too.
                if len(array) != len(order):
                    raise ValueError(f"its words need {len(order):,} vectors, but there are {len(array):,}")
                arrays[name] = array[order]
    return arrays


def read_model(folder: Path, manifest: Manifest) -> tuple[Description, dict[str, np.ndarray]]:
    """The model's description, and its network's state dict. Call it under `blaming`."""
    model, weights = from_manifest(manifest), read_tensors(folder, manifest, "weights")
    if arrays := {key.removeprefix(NAME_INDEX): weights.pop(key) for key in [*weights] if key.startswith(NAME_INDEX)}:
        model = model._replace(name_index=NameIndex.of(arrays, len(model.label_counts), len(model.labels())))
    return model, weights


def read(folder: Path, build: Callable[[Description, dict[str, np.ndarray]], Built]) -> Built:
    """What `build` makes of the folder's model and its weights. This is safe while a run saves into the folder."""
    path = folder / MANIFEST
    while True:
        manifest = read_manifest(path)
        try:
            with blaming(path):
                return build(*read_model(folder, manifest))
        except (FileNotFoundError, InputError):
            # A newer save may have removed the file. The names are compared as text, since NaN would differ for ever.
            if str(read_manifest(path).get("weights")) == str(manifest.get("weights")):
                raise
