"""A file of any format, as a stream of records."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.tables import DELIMITERS, Column, plain, read_table
from tae_fast.classify.errors import InputError, SettingError

FORMATS = "csv", "tsv", "tsv-unquoted", "jsonl", "fasttext", "lines"
SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S*)")
_CELL = r'(?=(.*[,;\t])?"?({})"?([,;\t]|\s*$))'
_FIRST_LINES = {"jsonl": r'\{.*"text"\s*:', "fasttext": PREFIX, "csv": _CELL.format("text") + _CELL.format("id|labels")}
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda name: None, strict=False)  # an id of 1.10 stays so


@dataclass(frozen=True)
class Layout:
    """How to read a file. What is None is taken from the file's name or content."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    text_column: str = "text"
    labels_column: str = "labels"
    id_column: str | None = None
    label_separator: str | None = None
    keep_label_case: bool = False

    def format_of(self, name: object) -> str:
        return self.format or SUFFIXES.get(Path(str(name)).suffix.lower(), "lines")


class Record(NamedTuple):
    line: int
    text: str
    labels: str | list[str] | None = None  # a cell that is still to be split, or a list; None where not asked for
    id: Any = None


def _member(record: dict[str, Any], column: Column, place: str) -> Any:
    if column.name in record:
        return record[column.name]
    matches = [key for key in record if plain(key) == plain(column.name)]
    if len(matches) > 1:
        raise InputError(f"{place}: more than one key is named {column.name!r}")
    if column.required and not matches:
        keys = ", ".join(repr(key[:30]) for key in list(record)[:12])
        raise SettingError(f"{place} has no key {column.name!r} among {keys}; give its name as {{}}", column.option)
    return record[matches[0]] if matches else None


def _json_records(lines: Iterator[str], name: object, columns: Sequence[Column], labelled: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        place = f"{name}, line {number}"
        try:
            record = _JSON.decode(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place}: not JSON ({cause}); JSONL has one whole object on each line") from error
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a JSON object; JSONL has one on each line")
        text, identifier = _member(record, columns[0], place), _member(record, columns[2], place)
        if isinstance(text, list | dict | bool):
            raise InputError(f"{place}: {columns[0].name!r} must be a string")
        labels = _member(record, columns[1], place) if labelled else None
        if labelled and not isinstance(labels, str):
            labels = [label for label in (labels if isinstance(labels, list) else [labels]) if label is not None]
            if any(isinstance(label, list | dict) for label in labels):
                raise InputError(f"{place}: {columns[1].name!r} must be a list of strings")
            labels = list(map(str, labels))
        yield Record(number, "" if text is None else str(text).strip(), labels, identifier)


def _plain_records(lines: Iterator[str], name: object, layout: Layout) -> Iterator[Record]:
    """Any text reads as lines, so a table whose name does not tell would get an answer for each of its lines."""
    for option in "delimiter", "text_column", "id_column":
        if getattr(layout, option) != getattr(Layout, option):
            raise SettingError(f"{name} is read as plain lines, so {{}} needs {{}} csv, tsv or jsonl", option, "format")
    for number, line in enumerate(lines, 1):
        if number == 1 and not layout.format:
            for form, sign in _FIRST_LINES.items():
                if re.match(sign, line[:4096], re.IGNORECASE):
                    raise SettingError(f"{name} looks like {form}; give {{}} {form}, or lines if it is not", "format")
        yield Record(number, line.strip())


def read_records(
    stream: BufferedIOBase, name: object, layout: Layout, labelled: bool, idle: Callable[[], None] = lambda: None
) -> Iterator[Record]:
    """Each record as soon as it has come. `idle` is called before each wait for more."""
    form = layout.format_of(name)
    lines = read_lines(stream, name, layout.encoding, form not in ("lines", "fasttext"), idle)
    columns = [
        Column("text_column", layout.text_column, True),
        Column("labels_column", layout.labels_column, labelled),
        Column("id_column", layout.id_column or "id", layout.id_column is not None),
    ]
    if form == "lines":
        yield from _plain_records(lines, name, layout)
    elif form == "fasttext":
        for number, line in enumerate(lines, 1):
            parts = _FASTTEXT_LABEL.split(line)  # text, label, text, ...
            if line.strip() or not labelled:
                yield Record(number, " ".join(filter(None, map(str.strip, parts[::2]))), parts[1::2])
    elif form == "jsonl":
        yield from _json_records(lines, name, columns, labelled)
    else:
        delimiters = layout.delimiter or (DELIMITERS if form == "csv" else "\t,;")
        for number, (text, labels, identifier) in read_table(lines, name, columns, delimiters, form != "tsv-unquoted"):
            yield Record(number, text or "", labels, identifier)
