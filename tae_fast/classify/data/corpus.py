"""A folder in AttentionXML's layout: a document a line, and its labels on the same line of another file."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tae_fast.classify.errors import InputError
from tae_fast.classify.data.lines import read_lines


@dataclass(frozen=True)
class Corpus:
    texts: list[str]
    labels: list[list[str]]  # each document's, sorted, with no repeats

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in zip(self.texts, self.labels, strict=True):
            digest.update(json.dumps(document).encode())
        return digest.hexdigest()


def _files(folder: Path, split: str) -> tuple[Path, Path, Path]:
    return folder / f"{split}_raw_texts.txt", folder / f"{split}_texts.txt", folder / f"{split}_labels.txt"


def _read(path: Path) -> list[str]:
    with path.open("rb") as stream:
        return [line.strip() for line in read_lines(stream, path)]


def has_split(folder: Path, split: str) -> bool:
    return any(path.exists() for path in _files(folder, split))


def read_corpus(folder: Path, split: str) -> Corpus:
    """`split` is "train" or "test"."""
    raw, tokenized, label_file = _files(folder, split)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; DATA is one that holds {raw.name} and {label_file.name}")
    text_file = raw if raw.exists() else tokenized
    if not text_file.exists():
        raise InputError(f"{folder} holds neither {raw.name} nor {tokenized.name}")
    texts, labels = _read(text_file), [sorted(set(line.split())) for line in _read(label_file)]
    if len(texts) != len(labels):
        raise InputError(
            f"{text_file} has {len(texts):,} lines but {label_file} has {len(labels):,}; "
            "each document needs one line in both, even an empty one, and only a newline ends a line"
        )
    if not texts:
        raise InputError(f"{text_file} is empty")
    if not any(labels):
        raise InputError(f"{label_file} holds no label")
    return Corpus(texts, labels)
