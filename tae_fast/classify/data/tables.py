"""A table as a spreadsheet saves it: finding its delimiter and header, and reading the wanted columns."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from tae_fast.classify.data.lines import LONGEST_RECORD, too_long
from tae_fast.classify.data.words import normalize
from tae_fast.classify.errors import InputError, SettingError

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that no text holds
HEAD = 30  # the lines in which to look for the header, or from which to judge the delimiter


class Column(NamedTuple):
    option: str  # the option that names it
    name: str  # or its position, from 1
    required: bool


def plain(name: str) -> str:
    """What column names are compared by."""
    return " ".join(normalize(name).split())


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _glance(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if _filled(row)]
    except csv.Error:
        return []


def _find_header(
    lines: Iterator[str], name: object, columns: Sequence[Column], delimiters: str
) -> tuple[int, str, str] | None:
    """The number of lines above the header, its line and its delimiter. None for an empty file."""
    widest: list[str] = []
    above = 0  # the values in the line before
    for skipped, line in enumerate(islice(lines, HEAD)):
        readings = [(row, delimiter) for delimiter in delimiters for row in _glance([line], delimiter)]
        readings.sort(key=lambda reading: -len(reading[0]))
        for row, delimiter in readings:
            names = set(map(plain, row)) - {""}
            found = [column for column in columns if plain(column.name) in names]
            # A lone match under a full row is a value that happens to be spelled like the column.
            if all(column in found for column in columns if column.required) and (len(found) > 1 or above < len(names)):
                return skipped, line, delimiter if len(row) > 1 else ONE_COLUMN
        values = [cell.strip() for cell in readings[0][0] if cell.strip()] if readings else []
        above = len(values)
        if above > len(widest) and (len(widest) < 2 or skipped < 5):
            widest = values
    if not widest:
        return None
    required = [column for column in columns if column.required]
    missing = next((column for column in required if plain(column.name) not in map(plain, widest)), required[0])
    shown = ", ".join(repr(cell[:30]) for cell in widest[:12])
    raise SettingError(
        f"{name} has no column {missing.name!r} among {shown}; "
        "give its name as {}, or its position if the file has no header",
        missing.option,
    )


def _find_delimiter(head: list[str], name: object, delimiters: str, width: int) -> str:
    """With no header to go by: the one that gives every row the same number of cells, `width` or more."""
    samples = {delimiter: _glance(head, delimiter) for delimiter in delimiters}
    if len(head) == HEAD:  # the last row may be cut short
        samples = {delimiter: rows[:-1] or rows for delimiter, rows in samples.items()}
    present = [delimiter for delimiter, rows in samples.items() if rows and len(rows[0]) >= max(2, width)]
    even = [delimiter for delimiter in present if len(set(map(len, samples[delimiter]))) == 1] or present
    if len(even) > 1 and "\t" not in even:
        choices = " or ".join(map(repr, even))
        raise SettingError(f"{name}: cannot tell whether {choices} separates the columns; give {{}}", "delimiter")
    return "\t" if "\t" in even else even[0] if even else delimiters[0]


def _rows(
    lines: Iterable[str], name: object, done: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line. `done` lines precede `lines`."""
    start, size = done + 1, 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if size > LONGEST_RECORD:
                raise InputError(f"{too_long(name, start)}; is a quote left open there?")
            yield line + "\n"

    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(limited(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start, cells
            start, size = done + reader.line_num + 1, 0
    except csv.Error as error:
        message = f"{name}, line {start}: a cell opens with a quote and does not end with one ({error})"
        if delimiter == "\t":
            raise SettingError(f"{message}; if quotes are plain text here, give {{}} tsv-unquoted", "format") from error
        raise InputError(message) from error


def _position(header: list[str], column: Column, place: str) -> int | None:
    matches = [index for index, cell in enumerate(header) if plain(cell) == plain(column.name)]
    if len(matches) > 1:
        matches = [index for index in matches if header[index] == column.name]
        if len(matches) != 1:
            raise InputError(f"{place}: more than one column is named {column.name!r}")
    if column.required and not matches:
        raise SettingError(f"{place}: there is no column {column.name!r}; check {{}}", column.option)
    return matches[0] if matches else None


def read_table(
    lines: Iterator[str], name: object, columns: Sequence[Column], delimiters: str = DELIMITERS, quoted: bool = True
) -> Iterator[tuple[int, list[str | None]]]:
    """For each row, its line and its cells in `columns`. A column that is absent and not required gives None."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = (line.replace("\0", " ") for line in lines)  # before Python 3.11, csv refuses a NUL
    numbered = [column for column in columns if column.name.isdecimal()]
    if numbered:
        if named := [column for column in columns if column.required and column not in numbered]:
            template = "{} is a position, so the file has no header and {} must be a position too"
            raise SettingError(template, numbered[0].option, named[0].option)
        head = list(islice(lines, HEAD if len(delimiters) > 1 else 0))
        last = max(int(column.name) for column in numbered)
        rows = _rows(chain(head, lines), name, 0, _find_delimiter(head, name, delimiters, last), quoted)
    elif found := _find_header(lines, name, columns, delimiters):
        skipped, line, delimiter = found
        rows = _rows(chain([line], lines), name, skipped, delimiter, quoted)
    else:
        rows = _rows(lines, name, HEAD, delimiters[0], quoted)
        if next(rows, None):
            raise InputError(f"{name} has no header in its first {HEAD} lines")
    top, first = next(rows, (0, []))
    if not first:
        return
    if numbered:
        positions = [int(column.name) - 1 if column in numbered else None for column in columns]
        for column in numbered:
            if not 1 <= int(column.name) <= len(first):
                template = f"{name}, line {top} has columns 1 to {len(first)}, but {{}} is {column.name}"
                raise SettingError(template, column.option)
        width = max(_filled(first), last)
        header = first if plain(first[int(numbered[0].name) - 1]) == "text" else None
        rows = chain([(top, first)], rows)
    else:
        positions = [_position(first, column, f"{name}, line {top}") for column in columns]
        width, header = _filled(first), first if len(first) > 1 else None
    for number, row in rows:
        if len(row) < width or (len(row) > len(first) and any(row[width:])):
            raise InputError(
                f"{name}, line {number}: expected {len(first)} cells, as on line {top}, not {len(row)}; "
                "a cell that holds the delimiter or a line break needs quotes"
            )
        if row != header:  # joined files repeat it
            yield number, [None if position is None else row[position] for position in positions]
