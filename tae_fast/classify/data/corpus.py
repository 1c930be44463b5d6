"""Labelled documents, from a file, a folder in AttentionXML's layout or Python's sequences."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from tae_fast.classify.data import labels as labelling
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.records import PREFIX, Layout, read_records
from tae_fast.classify.errors import InputError, SettingError


@dataclass(frozen=True)
class Corpus:
    texts: list[str]
    labels: list[list[str]]  # each document's, sorted, with no repeats

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in zip(self.texts, self.labels, strict=True):
            digest.update(json.dumps(document).encode())
        return digest.hexdigest()

    def label_set(self) -> dict[str, None]:
        """The labels as an ordered set."""
        return dict.fromkeys(label for labels in self.labels for label in labels)

    def without_blanks(self) -> "Corpus":
        """A document with neither text nor labels is an empty row, which only some formats can hold."""
        kept = [index for index, text in enumerate(self.texts) if text or self.labels[index]]
        return Corpus([self.texts[index] for index in kept], [self.labels[index] for index in kept])


def _corpus(
    name: object,
    texts: list[str],
    cells: Sequence[str | list[str]],
    place: Callable[[int], str],
    layout: Layout,
    known: Collection[str],
) -> Corpus:
    if not texts:
        raise InputError(f"{name} holds no document")
    places: dict[str, str] = {}
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and cell.strip() not in places:
            places[cell.strip()] = place(index)
    lists = labelling.from_cells(places, layout.label_separator, known)
    documents = [lists[cell.strip()] if isinstance(cell, str) else cell for cell in cells]
    labels = labelling.unify(documents, known, layout.keep_label_case)
    if not any(labels):
        raise InputError(f"{name} holds no label")
    return Corpus(texts, labels)


def _files(folder: Path, split: str) -> tuple[Path, Path, Path]:
    return folder / f"{split}_raw_texts.txt", folder / f"{split}_texts.txt", folder / f"{split}_labels.txt"


def has_split(folder: Path, split: str) -> bool:
    return folder.is_dir() and any(path.exists() for path in _files(folder, split))


def text_file(folder: Path, split: str) -> Path:
    raw, tokenized, _ = _files(folder, split)
    if not raw.exists() and not tokenized.exists():
        raise InputError(f"{folder} holds neither {raw.name} nor {tokenized.name}")
    return raw if raw.exists() else tokenized


def _read_folder(folder: Path, split: str, layout: Layout, known: Collection[str]) -> Corpus:
    def read(path: Path) -> list[str]:
        with path.open("rb") as stream:
            return [line.strip() for line in read_lines(stream, path, layout.encoding)]

    def place(index: int) -> str:
        return f"{label_path}, line {index + 1}"

    text_path, label_path = text_file(folder, split), _files(folder, split)[2]
    texts, labels = read(text_path), [labelling.split(line, layout.label_separator or " ") for line in read(label_path)]
    if len(texts) != len(labels):
        raise InputError(
            f"{text_path} has {len(texts):,} lines but {label_path} has {len(labels):,}; "
            "each document needs one line in both, even an empty one"
        )
    if not texts:
        raise InputError(f"{text_path} is empty")
    if not layout.label_separator:
        labelling.refuse_marks(labels, map(place, range(len(labels))), known)
    return _corpus(label_path, texts, labels, place, layout, known)


def read_corpus(path: Path, split: str = "train", layout: Layout | None = None, known: Collection[str] = ()) -> Corpus:
    """A file, or a folder's "train" or "test" files. `known` is the labels of the model or of the training set."""
    layout = layout or Layout()
    if path.is_dir():
        return _read_folder(path, split, layout, known)
    with path.open("rb") as stream:
        if layout.format_of(path) == "lines":
            raise SettingError(
                f"cannot tell where the labels are in {path}; save it as .csv, .tsv or .jsonl, or give its {{}} "
                f"(fasttext for lines with {PREFIX})",
                "format",
            )
        records = list(read_records(stream, path, layout, labelled=True))

    def place(index: int) -> str:
        return f"{path}, line {records[index].line}"

    cells: list[Any] = [record.labels for record in records]
    if layout.format == "fasttext" and layout.label_separator:
        cells = [[part for label in cell for part in labelling.split(label, layout.label_separator)] for cell in cells]
    elif layout.format == "fasttext":
        labelling.refuse_marks(cells, map(place, range(len(cells))), known)
    return _corpus(path, [record.text for record in records], cells, place, layout, known)


def _is_missing(value: object) -> bool:
    """None, and what pandas puts in an empty cell."""
    return value is None or (isinstance(value, Real) and value != value) or type(value).__name__ == "NAType"


def _column(values: Any, name: str) -> list[Any]:
    if (
        isinstance(values, str | bytes | Mapping | set)
        or hasattr(values, "columns")
        or not isinstance(values, Iterable)
    ):
        raise TypeError(
            f"{name} must be a list or a column with an item for each document, not {type(values).__name__}"
        )
    return values.tolist() if hasattr(values, "tolist") else list(values)


def as_texts(texts: Iterable[str]) -> list[str]:
    """A missing value is an empty document."""
    column = _column(texts, "texts")
    for index, text in enumerate(column):
        if not isinstance(text, str) and not _is_missing(text):
            raise TypeError(f"texts[{index}] must be a string, not {type(text).__name__}")
    return [text.strip() if isinstance(text, str) else "" for text in column]


def _label(value: object, index: int) -> str:
    if not isinstance(value, str | Real):
        raise TypeError(f"labels[{index}] must hold strings or numbers, not {type(value).__name__}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)  # pandas makes 7 into 7.0


def as_corpus(
    texts: Iterable[str], labels: Iterable[Any], layout: Layout | None = None, known: Collection[str] = ()
) -> Corpus:
    """Each item of `labels` is a list of labels, one label, or a string that is split as a table's cell is."""
    documents, column = as_texts(texts), _column(labels, "labels")
    if len(documents) != len(column):
        raise InputError(f"there are {len(documents):,} texts but labels for {len(column):,}")
    cells: list[str | list[str]] = []
    for index, cell in enumerate(column):
        if isinstance(cell, str):
            cells.append(cell)
            continue
        items = cell.tolist() if hasattr(cell, "tolist") else cell
        items = items if isinstance(items, list | tuple | set | frozenset | range) else [items]
        cells.append([_label(item, index) for item in items if not _is_missing(item)])
    if len(set(map(len, cells))) == 1 and len(cells[0]) > 1 and not isinstance(cells[0], str):
        names = {label for cell in cells for label in cell}
        if names <= {"0", "1"} or names <= {"True", "False"}:
            raise InputError("labels looks like a matrix of 0 and 1; give a list of each document's labels")
    return _corpus("labels", documents, cells, "labels[{}]".format, layout or Layout(), known)
