"""A table as a spreadsheet saves it: finding its delimiter and header, and reading the wanted columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from tae_fast.classify.data.columns import Columns, column_key, missing_column
from tae_fast.classify.data.labels import ADDRESS
from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.lines import LONGEST_RECORD, too_long
from tae_fast.classify.errors import InputError, SettingError

CSV_DELIMITERS = ",;\t|"
TSV_DELIMITERS = "\t,;"
NO_DELIMITER = "\x1f"  # No text holds this character, so a table of one column is read with it as the delimiter.
HEAD_LINES = 30  # The header is looked for, or else the delimiter is judged, in so many lines.
TITLE_LINES = 5  # An error about a missing column shows the widest of so many lines as the likely header.

# A line of Annif's corpus is a text, a tab, and addresses with spaces or tabs between. Its quotes are plain text.
_ANNIF_ROW = re.compile(rf"([^\t]*)\t((?:\s*{ADDRESS.pattern})*)\s*")
_QUOTED_CELL = re.compile(r'\s*"[^"]*(?:""[^"]*)*"\r?')

Wanted = Sequence[tuple[str, str]]  # These are pairs of an option, such as "text_column", and a column that it names.


class Row(NamedTuple):
    line: int  # This is the number of the row's first line.
    cells: list[str]
    unstripped_cells: list[str]
    source_lines: list[str]


def _filled_width(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _try_delimiter(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    """The rows that are not empty, or none at all if the lines cannot be read with this delimiter."""
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if _filled_width(row)]
    except csv.Error:
        return []


def _find_header(
    lines: Iterator[str], name: object, layout: Layout, wanted: Wanted, delimiters: str
) -> tuple[int, str, str] | None:
    """The number of lines above the header, the header's line and its delimiter. None if the lines are empty."""
    required = {column_key(column) for _, column in wanted}
    expected = {*required, "labels", "id"}
    # Two or more columns of 0 and 1 may stand in place of the column "labels".
    replaceable = set() if layout.is_given("labels_column") else {"labels"}
    likely_header: list[str] = []
    values_above = 0
    for skipped, line in enumerate(islice(lines, HEAD_LINES)):
        readings = [(row, delimiter) for delimiter in delimiters for row in _try_delimiter([line], delimiter)]
        readings.sort(key=lambda reading: -len(reading[0]))
        for row, delimiter in readings:
            names = set(map(column_key, row)) - {""}
            complete = required <= names or (required - replaceable <= names and len(names) > len(required))
            # A lone match under a full row is a value that happens to be spelled like the column.
            if complete and (len(expected & names) > 1 or values_above < len(names)):
                return skipped, line, delimiter if len(row) > 1 else NO_DELIMITER
        values = [cell.strip() for cell in readings[0][0] if cell.strip()] if readings else []
        values_above = len(values)
        if len(values) > len(likely_header) and (len(likely_header) < 2 or skipped < TITLE_LINES):
            likely_header = values
    if not likely_header:
        return None
    present = set(map(column_key, likely_header))
    option, column = next((pair for pair in wanted if column_key(pair[1]) not in present), wanted[0])
    raise missing_column(name, column, likely_header, option, "column", " (or its position, if the file has no header)")


def _find_delimiter(head: list[str], name: object, delimiters: str, width: int) -> str:
    """For a table without a header: the delimiter that gives every row the same number of cells, `width` or more."""
    samples = {delimiter: _try_delimiter(head, delimiter) for delimiter in delimiters}
    if len(head) == HEAD_LINES:  # The last row may be cut short.
        samples = {delimiter: rows[:-1] or rows for delimiter, rows in samples.items()}
    present = [delimiter for delimiter, rows in samples.items() if rows and len(rows[0]) >= max(2, width)]
    even = [delimiter for delimiter in present if len(set(map(len, samples[delimiter]))) == 1] or present
    if len(even) > 1 and "\t" not in even:
        choices = " or ".join(map(repr, even))
        raise SettingError(f"{name}: cannot tell whether {choices} separates the columns; give {{}}", "delimiter")
    return "\t" if "\t" in even else even[0] if even else delimiters[0]


def _has_addresses(line: str) -> bool:
    """Whether the line is a document of Annif's corpus, with at least one label."""
    found = _ANNIF_ROW.fullmatch(line)
    return bool(found and found[2])


def _look_like_rows(lines: Sequence[str], width: int) -> bool:
    """Whether each line of one quoted row could be a whole row of a TSV. Indented lines of a text could not."""
    filled = [line for line in lines if line.strip()]
    return all(line.count("\t") == width - 1 for line in filled) and any(line[0] != "\t" for line in filled[1:])


def _quoting(layout: Layout) -> Any:
    return csv.QUOTE_NONE if layout.format == "tsv-unquoted" else csv.QUOTE_MINIMAL


def _escape_quotes(cell: str) -> str:
    """Encloses a cell that only begins with a quote, such as `"Hi" he said`, so that it is read as it stands."""
    if not cell.lstrip(" ").startswith('"') or _QUOTED_CELL.fullmatch(cell):
        return cell
    return '"' + cell.replace('"', '""') + '"'


def _rows(
    lines: Iterable[str],
    name: object,
    lines_before: int,
    delimiter: str,
    layout: Layout,
    whole_row: re.Pattern[str] | None = None,
) -> Iterator[Row]:
    """The rows, from the first that is not empty. `whole_row` is as in `read_table`."""
    start, size, width = lines_before + 1, 0, 0
    source: list[str] = []

    def feed() -> Iterator[str]:
        """Gives the CSV reader its lines, and collects those of the current row in `source`."""
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if size > LONGEST_RECORD:
                raise InputError(f"{too_long(name, start)}; is a quote left open there?")
            may_be_misread = not source and ('"' in line or line.count("\t") > 1)
            if whole_row and may_be_misread and (found := whole_row.fullmatch(line)):
                cells = [cell.replace("\t", " ") for cell in found.groups()]
                line = "\t".join(cells if _quoting(layout) == csv.QUOTE_NONE else map(_escape_quotes, cells))
            source.append(line + "\n")
            yield source[-1]

    reader = csv.reader(feed(), delimiter=delimiter, quoting=_quoting(layout), skipinitialspace=True, strict=True)
    is_tsv = delimiter == "\t" and layout.format != "csv"
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            width = width or (len(cells) if any(cells) else 0)
            if len(source) > 1 and width > 1 and is_tsv and _look_like_rows(source, width):
                raise SettingError(
                    f"{name}, line {start}: quotes make one cell of {len(source):,} lines that look like rows; "
                    "give {} tsv-unquoted if quotes are plain text here, or csv if they do enclose cells",
                    "format",
                )
            if width:
                yield Row(start, cells, row, source)
            start, size, source = lines_before + reader.line_num + 1, 0, []
    except csv.Error as error:
        message = f"{name}, line {start}: a cell opens with a quote and does not end with one ({error})"
        if delimiter == "\t":
            raise SettingError(f"{message}; if quotes are plain text here, give {{}} tsv-unquoted", "format") from error
        raise InputError(message) from error


def _with_white_space(row: Row, positions: Sequence[int], delimiter: str, layout: Layout) -> list[str]:
    """The row's cells, where those at `positions` keep the white space around them."""
    cells = list(row.cells)
    for at in positions:
        cells[at] = row.unstripped_cells[at]
        # The reader skips the spaces that begin a cell, so that a quote may follow them. A second reading keeps them.
        if " " + cells[at][:20] in "".join(row.source_lines):
            whole = next(csv.reader(row.source_lines, delimiter=delimiter, quoting=_quoting(layout)))
            if len(whole) == len(cells) and whole[at].lstrip(" ") == cells[at]:
                cells[at] = whole[at]
    return cells


def _skip_title(first: Row, rest: Iterator[Row], name: object, columns: Columns) -> Iterator[Row]:
    """The rows of a table without a header. There, a title is a lone cell above rows that all have more."""
    may_be_title = _filled_width(first.cells) == 1 and len(first.cells) > 1
    head = [first, *islice(rest, HEAD_LINES if may_be_title else 0)]
    widths = [_filled_width(row.cells) for row in head]
    top = widths.index(max(widths))
    if top and 1 not in widths[top:]:
        if 0 in widths[:top]:
            top = max(index for index in range(top) if not widths[index]) + 1
        elif not columns.labels or any(at < max(widths[:top]) for at in columns.texts):
            raise InputError(
                f"{name}, line {first.line}: cannot tell whether {first.cells[0][:80]!r} is a title or a record; "
                "put an empty row below a title, or else give the table a header"
            )
        head = head[top:]
    return chain(head, rest)


def _columns_by_position(first: Row, name: object, wanted: Wanted) -> Columns:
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


def _header_despite_positions(first: Row, name: object, columns: Columns) -> list[str] | None:
    """The first row's cells if it is a header after all, though the columns were given by position."""
    keys = [column_key(cell[:30]) for cell in first.cells]
    if keys[columns.texts[0] :][:1] == ["text"]:
        return first.cells
    if "text" in keys and "labels" in keys:
        raise SettingError(f"{name}, line {first.line} is a header, so {{}} must name its column", "text_column")
    return None


def _wanted(layout: Layout, labelled: bool) -> Wanted:
    options = ["text_column", "labels_column", "id_column"] if labelled else ["text_column", "id_column"]
    return [(option, column) for option in options for column in layout.columns(option)]


def _are_positions(wanted: Wanted) -> bool:
    by_position = [option for option, column in wanted if column.isdecimal()]
    by_name = [option for option, column in wanted if not column.isdecimal()]
    if by_position and by_name:
        template = "{} is a position, so the file has no header and {} must be a position too"
        raise SettingError(template, by_position[0], by_name[0])
    return bool(by_position)


def read_table(
    lines: Iterator[str], name: object, layout: Layout, labelled: bool, whole_row: re.Pattern[str] | None = None
) -> Iterator[Record]:
    """The records in the lines of the CSV or TSV file `name`. They have labels only if `labelled`.

    In a TSV, a line that matches `whole_row` is a row by itself, whatever quotes it holds, and the pattern's groups
    are its cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = (line.replace("\0", " ") for line in lines)  # Before Python 3.11, the CSV reader refuses a NUL.
    if labelled:  # The kind of line end must not change a corpus.
        lines = (line.removesuffix("\r").replace("\r", "\n") for line in lines)
    delimiters = layout.delimiter or (CSV_DELIMITERS if layout.format_of(name) == "csv" else TSV_DELIMITERS)

    head = list(islice(lines, 1))
    columns_given = any(map(layout.is_given, ("text_column", "labels_column", "id_column")))
    if not columns_given and any(map(_has_addresses, head)):
        layout = replace(layout, text_column="1", labels_column="2")
    wanted = _wanted(layout, labelled)
    lines_before = least_width = 0
    if by_position := _are_positions(wanted):
        head += islice(lines, HEAD_LINES - 1 if len(delimiters) > 1 else 0)
        least_width = max(int(column) for _, column in wanted)
        if "\t" in delimiters and least_width <= 2 and any(map(_has_addresses, head)):
            delimiter, whole_row = "\t", whole_row or _ANNIF_ROW
        else:
            delimiter = _find_delimiter(head, name, delimiters, least_width)
    elif found := _find_header(chain(head, lines), name, layout, wanted, delimiters):
        lines_before, header_line, delimiter = found
        head = [header_line]
    elif next(_rows(lines, name, HEAD_LINES, delimiters[0], layout), None):
        raise InputError(f"{name} has no header in its first {HEAD_LINES} lines")
    else:
        return

    rows = _rows(chain(head, lines), name, lines_before, delimiter, layout, whole_row if delimiter == "\t" else None)
    if not (first := next(rows, None)):
        return
    if by_position:
        columns = _columns_by_position(first, name, wanted)
        rows = _skip_title(first, rows, name, columns)
        first = next(rows)
        if not (header := _header_despite_positions(first, name, columns)):
            rows = chain([first], rows)
    else:
        columns = Columns.named(first.cells, layout, labelled, f"{name}, line {first.line}")
        header = first.cells

    width, where = max(_filled_width(first.cells), least_width), f"{name}, line"
    one_column = not labelled and (width if header else len(first.cells)) == 1
    last_line = first.line if header else 0
    for row in rows:
        cells = row.cells
        if not any(cells) and not (one_column and '"' in row.source_lines[0]):
            continue
        if one_column:  # An empty line between records is an empty text, or the answers after it would shift.
            yield from (Record(number, "") for number in range(last_line + 1, row.line))
            last_line = row.line + len(row.source_lines) - 1
        if len(cells) < width or (len(cells) > len(first.cells) and any(cells[width:])):
            raise InputError(
                f"{where} {row.line}: expected {len(first.cells)} cells, as on line {first.line}, "
                f"not {len(cells)}; a cell that holds the delimiter or a line break needs quotes"
            )
        if one_column or cells != header:  # Files that were joined repeat their header.
            if not labelled:
                cells = _with_white_space(row, columns.texts, delimiter, layout)
            yield columns.record(cells, row.line, where)
