"""A file of any format, as a stream of records."""

import json
import re
from collections.abc import Callable, Iterator
from io import BufferedIOBase

from tae_fast.classify.data.columns import Columns
from tae_fast.classify.data.layout import FORMATS, PREFIX, SUFFIXES, Layout, Record
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.parquet import read_parquet
from tae_fast.classify.data.tables import read_table
from tae_fast.classify.errors import InputError, SettingError

__all__ = ["FORMATS", "SUFFIXES", "Layout", "Record", "read_records"]

_FASTTEXT_LABEL = re.compile(rf"{PREFIX}(?<!\S{PREFIX})(\S*)")  # at a word's start; a search for the prefix is quick
_CELL = r'(?=(.*[,;\t])?"?({})"?([,;\t]|\s*$))'
_FIRST_LINES = {"jsonl": r'\{.*"text"\s*:', "fasttext": PREFIX, "csv": _CELL.format("text") + _CELL.format("id|labels")}
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda name: None, strict=False)  # an id of 1.10 stays so


def _json_records(lines: Iterator[str], name: object, layout: Layout, labelled: bool) -> Iterator[Record]:
    where = f"{name}, line"
    by_keys: dict[tuple[str, ...], Columns] = {}
    first = None
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        try:
            values = _JSON.decode(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{where} {number}: not JSON ({cause}); JSONL has one whole object on each line"
            ) from error
        if not isinstance(values, dict):
            raise InputError(f"{where} {number}: not a JSON object; JSONL has one on each line")
        if not (columns := by_keys.get(keys := tuple(values))):
            columns = Columns.named(keys, layout, labelled, f"{where} {number}", "key")
            first = first or columns
            if columns.unless_flags and not first.unless_flags:  # this line has lost the key that the first had
                raise columns.unless_flags
            if len(by_keys) < 100:
                by_keys[keys] = columns
        record = columns.record(list(values.values()), number, where)
        # Prodigy saves a line for each question about a text, with the label asked about and the annotator's answer.
        answer = values.get("answer")
        if labelled and answer in ("accept", "reject", "ignore") and keys.index("answer") not in columns.labels:
            if answer == "ignore":
                continue
            record = Record(number, record.text, record.labels if answer == "accept" else [], id="Prodigy")
        yield record


def _fasttext_records(lines: Iterator[str], labelled: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not labelled:  # spaces stand for the labels, so that a place in the text is a place in the line
            yield Record(number, _FASTTEXT_LABEL.sub(lambda label: " " * len(label[0]), line.removesuffix("\r")))
        elif line.strip():
            parts = _FASTTEXT_LABEL.split(line)  # text, label, text, ...
            yield Record(number, " ".join(filter(None, map(str.strip, parts[::2]))), parts[1::2])


def _plain_records(lines: Iterator[str], name: object, layout: Layout) -> Iterator[Record]:
    """Any text reads as lines, so a table whose name does not tell would get an answer for each of its lines."""
    for option in filter(layout.changes, ("delimiter", "text_column", "id_column")):
        raise SettingError(f"{name} is read as plain lines, so {{}} needs {{}} csv, tsv or jsonl", option, "format")
    for number, line in enumerate(lines, 1):
        if number == 1 and not layout.format:
            for form, sign in _FIRST_LINES.items():
                if re.match(sign, line[:4096], re.IGNORECASE):
                    raise SettingError(f"{name} looks like {form}; give {{}} {form}, or lines if it is not", "format")
        yield Record(number, line.removesuffix("\r"))


def read_records(
    stream: BufferedIOBase, name: object, layout: Layout, labelled: bool, idle: Callable[[], None] = lambda: None
) -> Iterator[Record]:
    """Each record as soon as it has come. `idle` is called before each wait for more."""
    form = layout.format_of(name)
    if form == "parquet":
        return read_parquet(stream, name, layout, labelled)
    lines = read_lines(stream, name, layout.encoding, form not in ("lines", "fasttext"), idle)
    if form == "lines":
        return _plain_records(lines, name, layout)
    if form == "fasttext":
        return _fasttext_records(lines, labelled)
    return (_json_records if form == "jsonl" else read_table)(lines, name, layout, labelled)
