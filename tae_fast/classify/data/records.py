"""A file of any format, as a stream of records."""

import json
import re
from collections.abc import Callable, Iterator
from io import BufferedIOBase
from itertools import chain, islice
from pathlib import Path

from tae_fast.classify.data.columns import Columns
from tae_fast.classify.data.layout import FASTTEXT_PREFIX, Layout, Record
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.parquet import read_parquet, read_parts
from tae_fast.classify.data.tables import read_table
from tae_fast.classify.errors import InputError, SettingError

MAX_KEY_ORDERS = 100  # JSONL's columns are found once for each order of keys, and so many orders are remembered.

# The prefix must start a word. The look-behind follows it, since a pattern that begins with a literal is found faster.
_FASTTEXT_LABEL = re.compile(rf"{FASTTEXT_PREFIX}(?<!\S{FASTTEXT_PREFIX})(\S*)")
_HAS_CELL = r'(?=(.*[,;\t])?"?({})"?([,;\t]|\s*$))'
# A file that is to be read as plain lines is refused if its first line matches one of these other formats.
_FIRST_LINES = {
    "jsonl": r'\{.*"text"\s*:',
    "fasttext": FASTTEXT_PREFIX,
    "csv": _HAS_CELL.format("text") + _HAS_CELL.format("id|labels"),
}
# Floats are kept as strings, so that an id of 1.10 keeps its last digit. NaN is a missing value.
_JSON = json.JSONDecoder(parse_float=str, parse_constant=lambda name: None, strict=False)


def _json_records(lines: Iterator[str], name: object, layout: Layout, labelled: bool) -> Iterator[Record]:
    where = f"{name}, line"
    columns_by_keys: dict[tuple[str, ...], Columns] = {}
    first_columns = None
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
        keys = tuple(values)
        if not (columns := columns_by_keys.get(keys)):
            columns = Columns.named(keys, layout, labelled, f"{where} {number}", "key")
            first_columns = first_columns or columns
            if columns.error_unless_flags and not first_columns.error_unless_flags:
                raise columns.error_unless_flags  # This line lacks the key of the labels, which the first line had.
            if len(columns_by_keys) < MAX_KEY_ORDERS:
                columns_by_keys[keys] = columns
        record = columns.record(list(values.values()), number, where)
        # Prodigy saves a line for each question about a text, with the label asked about and the annotator's answer.
        answer = values.get("answer")
        if labelled and answer in ("accept", "reject", "ignore") and keys.index("answer") not in columns.labels:
            if answer == "ignore":
                continue
            # All these lines get one id, so that those about the same text are merged into one document.
            record = Record(number, record.text, record.labels if answer == "accept" else [], id="Prodigy")
        yield record


def _fasttext_records(lines: Iterator[str], labelled: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not labelled:  # Spaces stand for the labels, so that a position in the text is a position in the line.
            yield Record(number, _FASTTEXT_LABEL.sub(lambda label: " " * len(label[0]), line.removesuffix("\r")))
        elif line.strip():
            parts = _FASTTEXT_LABEL.split(line)  # Texts and labels alternate.
            yield Record(number, " ".join(filter(None, map(str.strip, parts[::2]))), parts[1::2])


def _labelled_lines(lines: Iterator[str], name: object, layout: Layout) -> Iterator[Record]:
    """fastText's files have no suffix of their own, so they are known by the labels in their first line."""
    head = list(islice(lines, 1))
    if layout.format or not any(map(_FASTTEXT_LABEL.search, head)):
        raise SettingError(
            f"cannot tell where the labels are in {name}; save it as .csv, .tsv, .jsonl or .parquet, or give its "
            f"{{}} (fasttext for lines with {FASTTEXT_PREFIX})",
            "format",
        )
    return _fasttext_records(chain(head, lines), labelled=True)


def _plain_records(lines: Iterator[str], name: object, layout: Layout) -> Iterator[Record]:
    """A text on each line. Any file reads so, which is why signs of another format are refused."""
    for option in filter(layout.is_given, ("delimiter", "text_column", "id_column")):
        raise SettingError(f"{name} is read as plain lines, so {{}} needs {{}} csv, tsv or jsonl", option, "format")
    for number, line in enumerate(lines, 1):
        if number == 1 and not layout.format:
            for form, pattern in _FIRST_LINES.items():
                if re.match(pattern, line[:4096], re.IGNORECASE):
                    raise SettingError(f"{name} looks like {form}; give {{}} {form}, or lines if it is not", "format")
        yield Record(number, line.removesuffix("\r"))


def read_records(
    stream: BufferedIOBase, name: object, layout: Layout, labelled: bool, idle: Callable[[], None] = lambda: None
) -> Iterator[Record]:
    """Yields each record as soon as it has come.

    Args:
        stream: The file's bytes.
        name: The file's name, which gives its format and stands in error messages.
        layout: How to read it.
        labelled: Whether the records must have labels. Otherwise their labels are ignored.
        idle: It is called before each wait for more bytes.
    """
    form = layout.format_of(name)
    if form == "parquet":
        return read_parquet(stream, name, layout, labelled)
    lines = read_lines(stream, name, layout.encoding, any_end=form not in ("lines", "fasttext"), idle=idle)
    if form == "lines":
        return _labelled_lines(lines, name, layout) if labelled else _plain_records(lines, name, layout)
    if form == "fasttext":
        return _fasttext_records(lines, labelled)
    return (_json_records if form == "jsonl" else read_table)(lines, name, layout, labelled)


def read_path(path: Path, layout: Layout, labelled: bool) -> Iterator[Record]:
    """The records of a file, or of a folder that holds a Parquet table in parts."""
    if path.is_dir():
        yield from read_parts(path, layout, labelled)
        return
    with path.open("rb") as stream:
        yield from read_records(stream, path, layout, labelled)
