"""What labels are called: a table of ids and names, or Python's mapping, matched to a corpus's labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from tae_fast.classify.data.labels import MISSING_MARKS, as_cell, choose_spellings
from tae_fast.classify.data.layout import Layout, Record, format_by_name
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.records import read_path
from tae_fast.classify.data.tables import read_table
from tae_fast.classify.data.words import drop_invisible
from tae_fast.classify.errors import InputError, SettingError

LabelNames = Mapping[Any, Any] | str | PathLike[str]  # This maps a label to a name or to several, or it is a file.

# Annif's subject file has no header. A line is a URI, a tab and a name, and it may go on with a tab and a notation.
_ANNIF_START = re.compile(r'\s*"?(<[^\s<>]+>|[A-Za-z][\w+.-]*:[^\s"]+)"? *\t')
_ANNIF_ROW = re.compile(r'([^\t]*)\t("[^"]*"|[^\t]*)(?:\t.*)?')
# In a TSV of two columns no cell holds a line break, so a stray quote is part of a name.
_TWO_CELLS = re.compile(r"([^\t]*)\t([^\t]*)")
# "NA" and "null" are real names of things, but nothing is called "\N" or "#N/A".
_NO_NAME = {"", *(mark for mark in MISSING_MARKS if not mark[0].isalpha())}


def _records(path: Path, encoding: str) -> Iterator[Record]:
    """The file's rows, read as if it were a corpus: a record's text is the id, and its labels are the names."""
    layout = Layout(format_by_name(path), encoding, text_column="id", labels_column="name")
    if layout.format in ("jsonl", "parquet") or path.is_dir():
        yield from read_path(path, layout, labelled=True)
        return
    with path.open("rb") as stream:
        lines = read_lines(stream, path, encoding, any_end=True)
        head = []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        whole_row = _TWO_CELLS
        if head and _ANNIF_START.match(head[-1]):
            layout, whole_row = replace(layout, delimiter="\t", text_column="1", labels_column="2"), _ANNIF_ROW
        yield from read_table(chain(head, lines), path, layout, labelled=True, whole_row=whole_row)


def _tidy(names: str | list[str]) -> list[str] | None:
    """The names with single spaces between their words. None if there is no name, or if one is empty."""
    tidy = [" ".join(names.split())] if isinstance(names, str) else [" ".join(name.split()) for name in names]
    for name in tidy:
        if name in _NO_NAME or not (name.isprintable() or drop_invisible(name).strip()):
            return None
    return tidy or None


def _from_file(path: Path, encoding: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    try:
        for line, label, cell, _ in _records(path, encoding):
            label, names = label.strip(), _tidy(cell or "")
            if not names or label in _NO_NAME:
                unit = "row" if format_by_name(path) == "parquet" else "line"
                cause = "the id is empty" if label in _NO_NAME else f"the name of {label[:80]!r} is empty"
                raise InputError(f"{path}, {unit} {line}: {cause}")
            if label in found:
                found[label] += names
            else:
                found[label] = names
    except SettingError as error:
        if "encoding" in error.args[1:]:
            raise
        # The reader advises options such as `text_column`, which are for the documents and do not apply to this file.
        cause = str(error).rpartition("; ")[0] or str(error)
        raise InputError(f"{cause}; label names are a table with the columns 'id' and 'name'") from error
    return found


def _from_mapping(mapping: Any) -> dict[str, list[str]]:
    if not hasattr(mapping, "items") or hasattr(mapping, "columns"):
        raise TypeError(f"label_names must map each label to a name or a list of names, not {type(mapping).__name__}")
    found: dict[str, list[str]] = {}
    for key, value in mapping.items():
        labels = [key] if isinstance(key, str) else as_cell(key)
        if not labels or len(labels) > 1 or not labels[0].strip():
            raise InputError(f"label_names has the key {key!r}, which is not a label")
        cell = as_cell(sorted(value) if isinstance(value, set | frozenset) else value)
        if cell is None:
            raise TypeError(f"label_names[{key!r}] must be a name or a list of names, not {repr(value)[:80]}")
        if not (names := _tidy(cell)):
            raise InputError(f"label_names: the name of {labels[0][:80]!r} is empty")
        found.setdefault(str(labels[0]), []).extend(names)
    return found


def _is_bracketed(label: str) -> bool:
    return label[0] == "<" and label[-1] == ">"


def match_ids(ids: Collection[str], labels: Collection[str], keep_case: bool) -> list[str]:
    """For each id, the corpus's label that it stands for, or else the spelling of a new label."""
    # New labels get angle brackets only if the corpus has them, so that all the labels of an answer look alike.
    bracketed = 2 * sum(map(_is_bracketed, labels)) > len(labels)
    spellings = [
        each if _is_bracketed(each) == bracketed or each in labels else f"<{each}>" if bracketed else each[1:-1]
        for each in ids
    ]
    chosen = choose_spellings(Counter(spellings), labels, keep_case)
    for each in ids:  # A vocabulary that lists both 401 and 401.0 has two codes there, and not one number twice.
        if each.endswith(".0") and each[:-2] in ids:
            chosen[each], chosen[each[:-2]] = each, each[:-2]
    return list(map(chosen.__getitem__, spellings))


def read_names(source: LabelNames, labels: Collection[str], layout: Layout | None = None) -> dict[str, list[str]]:
    """Each named label's names, in the order of `source` and with no repeats. The first name is the one to show.

    `labels` are the corpus's labels, whose spelling an id takes. Other ids are labels that have no document.
    Of `layout`, only `encoding` and `keep_label_case` apply.
    """
    layout, labels = layout or Layout(), dict.fromkeys(labels)
    if isinstance(source, str | PathLike):
        place, by_id = str(source), _from_file(Path(source), layout.encoding)
    else:
        place, by_id = "label_names", _from_mapping(source)
    if not by_id:
        raise InputError(f"{place} holds no name")
    by_label: dict[str, list[str]] = {}
    for (each, names), label in zip(by_id.items(), match_ids(by_id, labels, layout.keep_label_case), strict=True):
        if not label:
            raise InputError(f"{place}: the id {each!a} is blank")
        if label in by_label:
            names = by_label[label] + names
        by_label[label] = list(dict.fromkeys(names)) if len(names) > 1 else names
    if by_label.keys().isdisjoint(labels):
        ids, examples = (", ".join(repr(label[:60]) for label in islice(each, 3)) for each in (by_id, labels))
        raise InputError(
            f"{place} names none of the corpus's labels: its ids are such as {ids}, and the labels such as {examples}"
        )
    return by_label
