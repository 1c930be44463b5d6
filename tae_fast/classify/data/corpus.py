"""Labelled documents, from files, corpus folders or Python's sequences.

Throughout, `known` is the labels of the model or of the training set, by whose spelling new documents are read.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tae_fast.classify.data.cells import NO_SEPARATOR, check_spaced_labels, read_cells, split
from tae_fast.classify.data.labels import MISSING_MARKS, as_cell, as_flag, is_matrix, is_missing, unify
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.sources import Source, read_sources
from tae_fast.classify.errors import InputError, SettingError

# A stored rule is one of these prefixes and then a separator. The rule of a table's cells says nothing of the lines of
# a corpus folder or of fastText, where spaces are the default.
CELL_RULE = "cells:"
LINE_RULE = "lines:"
# Some programs write these for a missing value, but they are too often real labels to be dropped.
DOUBTFUL_MARKS = "None", "-", "?", "."
_ABBREVIATION = re.compile(r"[A-Z]{2,5}")


@dataclass(frozen=True)
class Corpus:
    """Documents and their labels.

    Attributes:
        texts: Each document's text.
        labels: Each document's labels, sorted and with no repeats.
        rule: How the labels were split. It is the `stored_rule` by which later files are read.
        unmerged: The rows, if some were merged into one document. A run of release 0.2.0 must resume on those.
        missing_marks: How many documents had each mark of a missing value, such as "NA", in place of labels.
    """

    texts: list[str]
    labels: list[list[str]]
    rule: str | None = field(default=None, compare=False)
    unmerged: "Corpus | None" = field(default=None, compare=False)
    missing_marks: Mapping[str, int] = field(default_factory=dict, compare=False)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in zip(self.texts, self.labels, strict=True):
            digest.update(json.dumps(document).encode())
        return digest.hexdigest()

    def label_set(self) -> dict[str, None]:
        """The labels as an ordered set."""
        return dict.fromkeys(chain.from_iterable(self.labels))

    def without_blanks(self) -> "Corpus":
        """A document with neither text nor labels is an empty row, which only some formats can hold."""
        return self.select([index for index, text in enumerate(self.texts) if text or self.labels[index]])

    def select(self, indices: Sequence[int]) -> "Corpus":
        return replace(self, texts=[self.texts[at] for at in indices], labels=[self.labels[at] for at in indices])

    def remarks(self, kind: str) -> list[str]:
        """Lines that tell the user about missing labels. `kind` says which documents these are, such as "training"."""
        documents, remarks = self.without_blanks().labels, []
        if unlabelled := documents.count([]):
            remarks.append(f"{unlabelled:,} of {len(documents):,} {kind} documents have no label")
        for mark, count in self.missing_marks.items():
            remarks.append(
                f"'{mark}' is read as a missing value in {count:,} {kind} documents; "
                f"the label separator {NO_SEPARATOR!r} keeps it as a label"
            )
        labels = self.label_set()
        for mark in sorted(filter(labels.__contains__, (*MISSING_MARKS, *DOUBTFUL_MARKS))):
            count = sum(mark in document for document in documents)
            remarks.append(f"'{mark}' is read as a label of {count:,} {kind} documents; if it means none, delete it")
        return remarks

    def require_known(self, known: Collection[str], name: object) -> None:
        """Refuses to score on these documents if every score would be 0, which says nothing of the model."""
        if (labels := self.label_set()).keys().isdisjoint(known):
            ours, theirs = (", ".join(repr(label[:30]) for label in islice(each, 3)) for each in (labels, known))
            raise SettingError(
                f"{name} has no label that the model knows: it has such as {ours}, and the model such as {theirs}; "
                "check the column and the {}",
                "label_separator",
            )

    def require_contrast(self, name: object) -> None:
        """Refuses to train on these documents if none lacks the only label, since a model learns from the contrast."""
        if len(labels := self.label_set()) == 1 and all(self.without_blanks().labels):
            raise InputError(
                f"every document in {name} has the one label {next(iter(labels))[:80]!r}, so there is nothing to "
                "learn; check the column of labels, or add documents without that label"
            )


def _stored_separator(layout: Layout, prefix: str) -> str | None:
    rule = layout.stored_rule
    return rule.removeprefix(prefix) if rule and rule.startswith(prefix) else None


def _first_places(source: Source) -> dict[str, str]:
    """Where each distinct cell that is still to be split first stands."""
    places: dict[str, str] = {}
    for index, cell in enumerate(source.cells):
        if isinstance(cell, str) and cell.strip() not in places:
            places[cell.strip()] = source.place(index)
    return places


def _split_spaced(
    source: Source, separator: str | None, known: Collection[str], beside_tables: bool
) -> list[list[str]]:
    """The labels of a corpus folder's lines, or of fastText's. Without a `separator`, spaces stand between them."""
    lines = [[cell] if isinstance(cell, str) else cell for cell in source.cells]
    if separator and beside_tables and not any(separator in part for line in lines for part in line):
        separator = None  # It was meant for the tables.
    documents = [[label for part in line for label in split(part, separator or " ")] for line in lines]
    if not separator:
        check_spaced_labels(documents, source.place, known)
    return documents


def _split_cells(
    sources: Sequence[Source], layout: Layout, known: Collection[str]
) -> tuple[list[list[str]], str | None]:
    """Each document's labels as they are spelled in the sources, and the rule by which they were split."""
    tables = [source for source in sources if not source.spaced]
    line_separator = layout.label_separator or _stored_separator(layout, LINE_RULE)
    rule = LINE_RULE + line_separator if line_separator and len(tables) < len(sources) else None
    labels_of: dict[str, list[str]] = {}
    if any(places := list(map(_first_places, tables))):
        labels_of, separator = read_cells(places, layout.label_separator, _stored_separator(layout, CELL_RULE), known)
        rule = CELL_RULE + separator if separator else rule
    documents = []
    for source in sources:
        if source.spaced:
            found = _split_spaced(source, line_separator, known, beside_tables=bool(tables))
        else:
            found = [labels_of[cell.strip()] if isinstance(cell, str) else cell for cell in source.cells]
        if is_matrix(found):
            raise InputError(
                f"{source.name} holds what looks like a matrix of 0 and 1, which does not name them; give a list of "
                "each document's labels, or a column for each label under its name"
            )
        documents += found
    return documents, rule


def _find_missing(sources: Sequence[Source], documents: list[list[str]], known: Collection[str]) -> dict[int, str]:
    """The indices of the documents that have a mark of a missing value in place of labels, each with its mark.

    A mark is a real label if the model knows it or if it is the item of a list. One that is a word, as "null" is, is
    also real wherever it stands if some document has it beside other labels.
    """
    cells = ((cell, source.spaced) for source in sources for cell in source.cells)
    marked = {
        index: labels[0]
        for index, (labels, (cell, spaced)) in enumerate(zip(documents, cells, strict=True))
        if len(labels) == 1 and labels[0] in MISSING_MARKS
        if spaced or (isinstance(cell, str) and cell.strip() == labels[0])
    }
    if not marked:
        return marked
    others = {label for index, labels in enumerate(documents) if index not in marked for label in labels}
    real = {mark for mark in MISSING_MARKS if mark in known or (mark in others and mark.isalpha())}
    if 2 * sum(1 for label in others if _ABBREVIATION.fullmatch(label)) > len(others):
        real.add("NA")  # Beside "EU" and "APAC" it is North America, and beside "ZA" Namibia.
    return {index: mark for index, mark in marked.items() if mark not in real}


def _merge_rows(corpus: Corpus, ids: Iterable[Any]) -> Corpus:
    """Rows that repeat an id and its text with other labels are one document. Apart, each would deny the others."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index, identifier in enumerate(ids):
        if identifier not in (None, ""):
            groups.setdefault((str(identifier), corpus.texts[index]), []).append(index)
    labels, dropped = list(corpus.labels), set()
    for first, *rest in groups.values():
        if any(labels[index] != labels[first] for index in rest):
            labels[first] = sorted({label for index in (first, *rest) for label in labels[index]})
            dropped.update(rest)
    if not dropped:
        return corpus
    kept = [index for index in range(len(labels)) if index not in dropped]
    return replace(corpus, labels=labels, unmerged=corpus).select(kept)


def _concatenate(sources: Sequence[Source], layout: Layout, known: Collection[str]) -> Corpus:
    """One corpus of the sources' documents. All that is judged from the labels is judged on all of them together."""
    name = " + ".join(str(source.name) for source in sources)
    texts = [text for source in sources for text in source.texts]
    if not texts:
        raise InputError(f"{name} holds no document")
    documents, rule = _split_cells(sources, layout, known)
    missing = {} if layout.label_separator == NO_SEPARATOR else _find_missing(sources, documents, known)
    for index in missing:
        documents[index] = []
    labels = unify(documents, known, layout.keep_label_case)
    if not any(labels):
        raise InputError(f"{name} holds no label")
    corpus = Corpus(texts, labels, rule or layout.stored_rule, missing_marks=Counter(missing.values()))
    return _merge_rows(corpus, chain.from_iterable(source.ids or [None] * len(source.texts) for source in sources))


def read_corpus(
    paths: Path | Sequence[Path], split: str = "train", layout: Layout | None = None, known: Collection[str] = ()
) -> Corpus:
    """The documents of one or several files and folders, in order. `split` picks a folder's "train" or "test" files."""
    layout = layout or Layout()
    sources = read_sources([paths] if isinstance(paths, Path) else paths, split, layout)
    return _concatenate(sources, layout, dict.fromkeys(known))


def _as_list(values: Any, name: str) -> list[Any]:
    """The items of the argument `name`, which must be a list, an array or a DataFrame's column."""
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
    column = texts if type(texts) is list else _as_list(texts, "texts")
    for index, text in enumerate(column):
        if not isinstance(text, str) and not is_missing(text):
            raise TypeError(f"texts[{index}] must be a string, not {type(text).__name__}")
    return [text if isinstance(text, str) else "" for text in column]


def _labels_from_flags(table: Any) -> list[list[str]]:
    """Each row's labels, from a DataFrame with a column of 0 and 1 for each label."""
    documents: list[list[str]] = [[] for _ in range(len(table))]
    for name in table.columns:
        for labels, value in zip(documents, _as_list(table[name], f"labels[{name!r}]"), strict=True):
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
    stripped = [text.strip() for text in as_texts(texts)]
    column = _labels_from_flags(labels) if hasattr(labels, "columns") else _as_list(labels, "labels")
    if len(stripped) != len(column):
        raise InputError(f"there are {len(stripped):,} texts but labels for {len(column):,}")
    cells = list(map(as_cell, column))
    if None in cells:
        index = cells.index(None)
        raise TypeError(f"labels[{index}] must hold strings or numbers, not {repr(column[index])[:80]}")
    source = Source("labels", stripped, cells, "labels[{}]".format)
    return _concatenate([source], layout or Layout(), dict.fromkeys(known))
