"""A table as a spreadsheet saves it: finding its delimiter and header, and reading the wanted columns."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from tae_fast.classify.data.columns import Columns, absent, plain
from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.lines import LONGEST_RECORD, too_long
from tae_fast.classify.errors import InputError, SettingError

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that no text holds
HEAD = 30  # the lines in which to look for the header, or from which to judge the delimiter


class Row(NamedTuple):
    line: int  # its first
    cells: list[str]  # stripped
    padded: list[str]  # the same as the reader gave them
    source: list[str]  # its lines


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _glance(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if _filled(row)]
    except csv.Error:
        return []


def _find_header(
    lines: Iterator[str], name: object, layout: Layout, wanted: Sequence[tuple[str, str]], delimiters: str
) -> tuple[int, str, str] | None:
    """The number of lines above the header, its line and its delimiter. None for an empty file."""
    required = {plain(column) for _, column in wanted}
    expected = {*required, "labels", "id"}
    replaceable = set() if layout.changes("labels_column") else {"labels"}  # by two or more columns of 0 and 1
    widest: list[str] = []
    above = 0  # the values in the line before
    for skipped, line in enumerate(islice(lines, HEAD)):
        readings = [(row, delimiter) for delimiter in delimiters for row in _glance([line], delimiter)]
        readings.sort(key=lambda reading: -len(reading[0]))
        for row, delimiter in readings:
            names = set(map(plain, row)) - {""}
            complete = required <= names or (required - replaceable <= names and len(names) > len(required))
            # A lone match under a full row is a value that happens to be spelled like the column.
            if complete and (len(expected & names) > 1 or above < len(names)):
                return skipped, line, delimiter if len(row) > 1 else ONE_COLUMN
        values = [cell.strip() for cell in readings[0][0] if cell.strip()] if readings else []
        above = len(values)
        if above > len(widest) and (len(widest) < 2 or skipped < 5):
            widest = values
    if not widest:
        return None
    option, column = next((pair for pair in wanted if plain(pair[1]) not in map(plain, widest)), wanted[0])
    raise absent(name, column, widest, option, "column", " (or its position, if the file has no header)")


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


def _are_rows(source: Sequence[str], width: int) -> bool:
    """Whether each line of a row could be a whole row of a TSV. Indented lines of a text could not."""
    lines = [line for line in source if line.strip()]
    return all(line.count("\t") == width - 1 for line in lines) and any(line[0] != "\t" for line in lines[1:])


def _quoting(layout: Layout) -> Any:
    return csv.QUOTE_NONE if layout.format == "tsv-unquoted" else csv.QUOTE_MINIMAL


def _rows(lines: Iterable[str], name: object, done: int, delimiter: str, layout: Layout) -> Iterator[Row]:
    """The rows from the first that is not empty. `done` lines precede `lines`."""
    start, size, width = done + 1, 0, 0
    source: list[str] = []

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if size > LONGEST_RECORD:
                raise InputError(f"{too_long(name, start)}; is a quote left open there?")
            source.append(line + "\n")
            yield source[-1]

    reader = csv.reader(limited(), delimiter=delimiter, quoting=_quoting(layout), skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            width = width or (len(cells) if any(cells) else 0)
            if len(source) > 1 < width and delimiter == "\t" and layout.format != "csv" and _are_rows(source, width):
                raise SettingError(
                    f"{name}, line {start}: quotes make one cell of {len(source):,} lines that look like rows; "
                    "give {} tsv-unquoted if quotes are plain text here, or csv if they do enclose cells",
                    "format",
                )
            if width:
                yield Row(start, cells, row, source)
            start, size, source = done + reader.line_num + 1, 0, []
    except csv.Error as error:
        message = f"{name}, line {start}: a cell opens with a quote and does not end with one ({error})"
        if delimiter == "\t":
            raise SettingError(f"{message}; if quotes are plain text here, give {{}} tsv-unquoted", "format") from error
        raise InputError(message) from error


def _as_written(row: Row, positions: Sequence[int], delimiter: str, layout: Layout) -> list[str]:
    """The cells, with the white space around those at `positions`."""
    cells = list(row.cells)
    for at in positions:
        cells[at] = row.padded[at]
        if " " + cells[at][:20] in "".join(row.source):  # the reader skips spaces, so that a quote may follow them
            whole = next(csv.reader(row.source, delimiter=delimiter, quoting=_quoting(layout)))
            if len(whole) == len(cells) and whole[at].lstrip(" ") == cells[at]:
                cells[at] = whole[at]
    return cells


def _below_title(first: Row, rows: Iterator[Row], name: object, columns: Columns) -> Iterator[Row]:
    """With no header to go by, a title is a lone cell above rows that all have more."""
    head = [first, *islice(rows, HEAD if _filled(first.cells) == 1 < len(first.cells) else 0)]
    sizes = [_filled(row.cells) for row in head]
    top = sizes.index(max(sizes))
    if top and 1 not in sizes[top:]:
        if 0 in sizes[:top]:
            top = max(index for index in range(top) if not sizes[index]) + 1
        elif not columns.labels or any(at < max(sizes[:top]) for at in columns.texts):
            raise InputError(
                f"{name}, line {first.line}: cannot tell whether {first.cells[0][:80]!r} is a title or a record; "
                "put an empty row below a title, or else give the table a header"
            )
        head = head[top:]
    return chain(head, rows)


def _numbered(first: Row, name: object, wanted: Sequence[tuple[str, str]]) -> Columns:
    positions: dict[str, list[int]] = {"text_column": [], "labels_column": [], "id_column": []}
    for option, column in wanted:
        if not 1 <= int(column) <= len(first.cells):
            template = f"{name}, line {first.line} has columns 1 to {len(first.cells)}, but {{}} is {column}"
            raise SettingError(template, option)
        positions[option].append(int(column) - 1)
    texts, labels, identifier = positions.values()
    if len(labels) > 1:
        raise SettingError("columns of 0 and 1 need a header, which names the labels; give {} names", "labels_column")
    return Columns(first.cells, texts, labels, identifier[0] if identifier else None)


def read_table(lines: Iterator[str], name: object, layout: Layout, labelled: bool) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = (line.replace("\0", " ") for line in lines)  # before Python 3.11, csv refuses a NUL
    if labelled:  # the kind of line end must not change a corpus
        lines = (line.removesuffix("\r").replace("\r", "\n") for line in lines)
    delimiters = layout.delimiter or (DELIMITERS if layout.format_of(name) == "csv" else "\t,;")
    options = ["text_column", *["labels_column"] * labelled, "id_column"]
    wanted = [(option, column) for option in options for column in layout.names(option)]
    if numbered := [option for option, column in wanted if column.isdecimal()]:
        if named := [option for option, column in wanted if not column.isdecimal()]:
            template = "{} is a position, so the file has no header and {} must be a position too"
            raise SettingError(template, numbered[0], named[0])
        head = list(islice(lines, HEAD if len(delimiters) > 1 else 0))
        least = max(int(column) for _, column in wanted)
        skipped, delimiter = 0, _find_delimiter(head, name, delimiters, least)
    elif found := _find_header(lines, name, layout, wanted, delimiters):
        skipped, head, delimiter, least = found[0], [found[1]], found[2], 0
    elif next(_rows(lines, name, HEAD, delimiters[0], layout), None):
        raise InputError(f"{name} has no header in its first {HEAD} lines")
    else:
        return
    rows = _rows(chain(head, lines), name, skipped, delimiter, layout)
    if not (first := next(rows, None)):
        return
    if numbered:
        columns = _numbered(first, name, wanted)
        first = next(rows := _below_title(first, rows, name, columns))
        header = first.cells if plain("".join(first.cells[columns.texts[0] :][:1])) == "text" else None
        rows = chain([] if header else [first], rows)
    else:
        columns = Columns.named(first.cells, layout, labelled, f"{name}, line {first.line}")
        header = first.cells
    width, where = max(_filled(first.cells), least), f"{name}, line"
    alone = not labelled and (width if header else len(first.cells)) == 1
    last = first.line if header else 0  # the last line of the last record
    for row in rows:
        if not any(row.cells) and not (alone and '"' in row.source[0]):
            continue
        if alone:  # an empty line between records is an empty text, or the answers after it would shift
            yield from (Record(number, "") for number in range(last + 1, row.line))
            last = row.line + len(row.source) - 1
        if len(row.cells) < width or (len(row.cells) > len(first.cells) and any(row.cells[width:])):
            raise InputError(
                f"{where} {row.line}: expected {len(first.cells)} cells, as on line {first.line}, "
                f"not {len(row.cells)}; a cell that holds the delimiter or a line break needs quotes"
            )
        if alone or row.cells != header:  # joined files repeat it
            cells = row.cells if labelled else _as_written(row, columns.texts, delimiter, layout)
            yield columns.record(cells, row.line, where)
