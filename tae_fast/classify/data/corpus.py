"""Labelled documents, from a file, a folder in AttentionXML's layout or Python's sequences."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tae_fast.classify.data.cells import read_cells, refuse_marks, split
from tae_fast.classify.data.labels import as_cell, as_flag, is_matrix, is_missing, unify
from tae_fast.classify.data.layout import PREFIX, Layout, Record
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.records import read_records
from tae_fast.classify.errors import InputError, SettingError

# A rule is one of these and a separator. A table's rule says nothing of a folder, where spaces are the default.
CELLS, LINES = "cells:", "lines:"
Place = Callable[[int], str]


@dataclass(frozen=True)
class Corpus:
    texts: list[str]
    labels: list[list[str]]  # each document's, sorted, with no repeats
    rule: str | None = field(default=None, compare=False)  # how the labels were split: later files' `stored_rule`
    # If rows were merged into documents: the rows, on which a run of release 0.2.0 was trained and must resume.
    unmerged: "Corpus | None" = field(default=None, compare=False)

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
        return self._only([index for index, text in enumerate(self.texts) if text or self.labels[index]])

    def _only(self, kept: Sequence[int]) -> "Corpus":
        return replace(self, texts=[self.texts[at] for at in kept], labels=[self.labels[at] for at in kept])

    def require_known(self, known: Collection[str], name: object) -> None:
        """For scoring: every score would be 0, which says nothing of the model."""
        if (labels := self.label_set()).keys().isdisjoint(known):
            ours, theirs = (", ".join(repr(label[:30]) for label in islice(each, 3)) for each in (labels, known))
            raise SettingError(
                f"{name} has no label that the model knows: it has such as {ours}, and the model such as {theirs}; "
                "check the column and the {}",
                "label_separator",
            )

    def require_contrast(self, name: object) -> None:
        """For training: a model learns a label from the documents that lack it too."""
        if len(labels := self.label_set()) == 1 and all(self.without_blanks().labels):
            raise InputError(
                f"every document in {name} has the one label {next(iter(labels))[:80]!r}, so there is nothing to "
                "learn; check the column of labels, or add documents without that label"
            )


def _stored(layout: Layout, kind: str) -> str | None:
    return layout.stored_rule.removeprefix(kind) if layout.stored_rule and layout.stored_rule.startswith(kind) else None


def _corpus(
    name: object,
    texts: list[str],
    cells: Sequence[Any],
    place: Place,
    layout: Layout,
    known: Collection[str],
    rule: str | None = None,
) -> Corpus:
    """A cell is a string that is still to be split, or a list."""
    if not texts:
        raise InputError(f"{name} holds no document")
    places: dict[str, str] = {}
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and cell.strip() not in places:
            places[cell.strip()] = place(index)
    if places:
        lists, separator = read_cells(places, layout.label_separator, _stored(layout, CELLS), known)
        cells = [lists[cell.strip()] if isinstance(cell, str) else cell for cell in cells]
        rule = separator and CELLS + separator
    if is_matrix(cells):
        raise InputError(
            f"{name} holds what looks like a matrix of 0 and 1, which does not name them; give a list of each "
            "document's labels, or a column for each label under its name"
        )
    labels = unify(cells, known, layout.keep_label_case)
    if not any(labels):
        raise InputError(f"{name} holds no label")
    return Corpus(texts, labels, rule or layout.stored_rule)


def _files(folder: Path, part: str) -> list[Path]:
    """The raw texts, the tokenized texts and the labels, each gzipped if it is there only so."""
    paths = (folder / f"{part}_{kind}.txt" for kind in ("raw_texts", "texts", "labels"))
    return [packed if not path.exists() and (packed := Path(f"{path}.gz")).exists() else path for path in paths]


def has_split(folder: Path, split: str) -> bool:
    return folder.is_dir() and any(path.exists() for path in _files(folder, split))


def text_file(folder: Path, split: str) -> Path:
    raw, tokenized, _ = _files(folder, split)
    if not raw.exists() and not tokenized.exists():
        raise InputError(f"{folder} holds neither {raw.name} nor {tokenized.name}")
    return raw if raw.exists() else tokenized


def _read_folder(folder: Path, part: str, layout: Layout, known: Collection[str]) -> Corpus:
    def read(path: Path) -> list[str]:
        with path.open("rb") as stream:
            return [line.strip() for line in read_lines(stream, path, layout.encoding)]

    def place(index: int) -> str:
        return f"{label_path}, line {index + 1}"

    text_path, label_path = text_file(folder, part), _files(folder, part)[2]
    separator = layout.label_separator or _stored(layout, LINES)
    texts, labels = read(text_path), [split(line, separator or " ") for line in read(label_path)]
    if len(texts) != len(labels):
        raise InputError(
            f"{text_path} has {len(texts):,} lines but {label_path} has {len(labels):,}; "
            "each document needs one line in both, even an empty one"
        )
    if not texts:
        raise InputError(f"{text_path} is empty")
    if not separator:
        refuse_marks(labels, map(place, range(len(labels))), known)
    return _corpus(label_path, texts, labels, place, layout, known, separator and LINES + separator)


def _merged(corpus: Corpus, records: Sequence[Record]) -> Corpus:
    """Rows that repeat an id and its text with other labels are one document. Apart, each would deny the others."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, record in enumerate(records):
        if record.id not in (None, ""):
            groups.setdefault((str(record.id), corpus.texts[index]), []).append(index)
    labels, dropped = list(corpus.labels), set()
    for first, *rest in groups.values():
        if any(labels[index] != labels[first] for index in rest):
            labels[first] = sorted({label for index in (first, *rest) for label in labels[index]})
            dropped.update(rest)
    kept = [index for index in range(len(labels)) if index not in dropped]
    return replace(corpus, labels=labels, unmerged=corpus)._only(kept) if dropped else corpus


def _read_file(path: Path, layout: Layout, known: Collection[str]) -> Corpus:
    form = layout.format_of(path)
    with path.open("rb") as stream:
        if form == "lines":
            raise SettingError(
                f"cannot tell where the labels are in {path}; save it as .csv, .tsv, .jsonl or .parquet, or give its "
                f"{{}} (fasttext for lines with {PREFIX})",
                "format",
            )
        records = list(read_records(stream, path, layout, labelled=True))

    def place(index: int) -> str:
        return f"{path}, {'row' if form == 'parquet' else 'line'} {records[index].line}"

    cells: list[Any] = [record.labels for record in records]
    rule = None
    if form == "fasttext" and (separator := layout.label_separator or _stored(layout, LINES)):
        cells, rule = (
            [[part for label in cell for part in split(label, separator)] for cell in cells],
            LINES + separator,
        )
    elif form == "fasttext":
        refuse_marks(cells, map(place, range(len(cells))), known)
    texts = [record.text.strip() for record in records]
    return _merged(_corpus(path, texts, cells, place, layout, known, rule), records)


def read_corpus(path: Path, split: str = "train", layout: Layout | None = None, known: Collection[str] = ()) -> Corpus:
    """A file, or a folder's "train" or "test" files. `known` is the labels of the model or of the training set."""
    layout, known = layout or Layout(), dict.fromkeys(known)
    return _read_folder(path, split, layout, known) if path.is_dir() else _read_file(path, layout, known)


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
    """The texts as they are. A missing value is an empty document."""
    column = _column(texts, "texts")
    for index, text in enumerate(column):
        if not isinstance(text, str) and not is_missing(text):
            raise TypeError(f"texts[{index}] must be a string, not {type(text).__name__}")
    return [text if isinstance(text, str) else "" for text in column]


def _flagged(table: Any) -> list[list[str]]:
    """Each row's labels, from a DataFrame with a column of 0 and 1 for each."""
    documents: list[list[str]] = [[] for _ in range(len(table))]
    for name in table.columns:
        for labels, value in zip(documents, _column(table[name], f"labels[{name!r}]"), strict=True):
            if (flag := as_flag(value)) is None:
                raise InputError(
                    f"labels[{name!r}] holds {str(value)[:30]!r}; give one column of labels, or a DataFrame with "
                    "only a column of 0 and 1 for each label"
                )
            if flag:
                labels.append(str(name))
    return documents


def as_corpus(
    texts: Iterable[str], labels: Iterable[Any], layout: Layout | None = None, known: Collection[str] = ()
) -> Corpus:
    """Each item of `labels` is a list of labels, one label, or a string that is split as a table's cell is.

    `labels` may also be a DataFrame with a column of 0 and 1 for each label.
    """
    documents = [text.strip() for text in as_texts(texts)]
    column = _flagged(labels) if hasattr(labels, "columns") else _column(labels, "labels")
    if len(documents) != len(column):
        raise InputError(f"there are {len(documents):,} texts but labels for {len(column):,}")
    cells = list(map(as_cell, column))
    if None in cells:
        index = cells.index(None)
        raise TypeError(f"labels[{index}] must hold strings or numbers, not {repr(column[index])[:80]}")
    return _corpus("labels", documents, cells, "labels[{}]".format, layout or Layout(), dict.fromkeys(known))
