"""A Parquet file or a folder of its parts, read a few rows at a time and only in the wanted columns."""

import gzip
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BufferedIOBase
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from tae_fast.classify.data.columns import Columns, column_key
from tae_fast.classify.data.labels import as_written, is_missing
from tae_fast.classify.data.layout import Layout, Record, format_by_name
from tae_fast.classify.data.lines import CHUNK_BYTES, LONGEST_RECORD, too_long
from tae_fast.classify.errors import InputError

MAX_BATCH_ROWS = 256  # Larger batches are read no faster.
MAX_BATCH_BYTES = 1 << 28  # A batch of several rows unpacks to no more than this, however long its rows turn out to be.
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"  # A partition's folder has this in its name in place of a missing value.
UNNAMED_INDEX = "__index_level_0__"  # pandas stores an index that has no name under this one.

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")


class Part(NamedTuple):
    """What a folder of parts adds to one of its files."""

    rows_before: int  # The earlier files have so many rows.
    constants: Mapping[str, Any]  # These are more columns, each with one value for all the file's rows.


@contextmanager
def _without_outer_gzip(stream: BufferedIOBase) -> Iterator[Any]:
    """A name such as "a.parquet.gz" may stand for compression within the file, or around it. This undoes the second."""
    is_gzipped = stream.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    stream.seek(0)
    if not is_gzipped:
        yield stream
        return
    with gzip.GzipFile(fileobj=stream) as packed, tempfile.TemporaryFile() as unpacked:
        if packed.peek(len(PARQUET_MAGIC)).startswith(PARQUET_MAGIC):
            shutil.copyfileobj(packed, unpacked)
        yield unpacked


def _pandas_index(file: Any, rows_before: int) -> tuple[str | None, range | None]:
    """The name of a DataFrame's index if it can serve as an id, and its values if no column holds them.

    pandas stores evenly spaced numbers in the metadata alone. Plain row numbers without a name are no ids, whether
    they count from 0 or go on from the `rows_before` in a table's earlier parts.
    """
    with suppress(LookupError, TypeError, ValueError):  # The file has no such metadata, or an index of several levels.
        [index] = json.loads(file.schema_arrow.metadata[b"pandas"])["index_columns"]
        if isinstance(index, str):
            return (index if index in file.schema_arrow.names else None), None
        values, rows = range(index["start"], index["stop"], index["step"]), file.metadata.num_rows
        are_row_numbers = index["name"] is None and values.step == 1 and values.start in (0, rows_before)
        # A file that was cut from a larger table keeps that table's metadata, and then the lengths differ.
        if len(values) == rows and not are_row_numbers:
            return UNNAMED_INDEX if index["name"] is None else str(index["name"]), values
    return None, None


def _find_columns(names: list[str], index: str | None, layout: Layout, labelled: bool, place: object) -> Columns:
    """The `index` column is the id, unless there is another id or the index has another use."""
    has_id = layout.id_column or "id" in map(column_key, names)
    other_uses = map(column_key, layout.columns("text_column") + layout.columns("labels_column"))
    if index and not has_id and column_key(index) not in other_uses:
        layout = replace(layout, id_column=index)
    return Columns.named(names, layout, labelled, place)


def _batch_rows(group: Any, wanted: list[str], name: object, first_row: int) -> int:
    """How many rows of a row group may be unpacked at once, judged by its metadata.

    Parquet stores a repeated value only once, so each row may be as long as all of the group's columns together.
    """
    chunks = map(group.column, range(group.num_columns))
    prefixes = tuple(f"{column}." for column in wanted)
    size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
    if size > max(MAX_BATCH_BYTES, group.num_rows * LONGEST_RECORD):
        raise InputError(
            f"{too_long(name, first_row, 'row')}, and the {group.num_rows:,} from here on unpack to {size:,} bytes"
        )
    return max(1, min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // max(size, 1)))


def _values(array: Any, column: str, name: object, first_row: int) -> Iterator[Any]:
    """An Arrow array's values in Python, which has no date beyond the year 9999, for example."""
    try:
        yield from array.to_pylist()
    except (OverflowError, ValueError):
        for number, scalar in enumerate(array, first_row):  # The rows before the bad one are still read.
            try:
                yield scalar.as_py()
            except (OverflowError, ValueError) as error:
                raise InputError(
                    f"{name}, row {number}: {column!r} holds a {array.type} that cannot be read ({error}); "
                    "mend it, or store that column as strings"
                ) from error


def _stored_rows(file: Any, wanted: list[str], name: object) -> Iterator[tuple[Any, ...]]:
    """Each row's values in the `wanted` columns."""
    first_row = 1
    for group in range(file.num_row_groups):
        rows = _batch_rows(file.metadata.row_group(group), wanted, name, first_row)
        for batch in file.iter_batches(rows, row_groups=[group], columns=wanted, use_threads=False):
            yield from zip(*(_values(batch.column(each), each, name, first_row) for each in wanted), strict=True)
            first_row += batch.num_rows


def _records(file: Any, name: object, layout: Layout, labelled: bool, part: Part) -> Iterator[Record]:
    stored_names, where = file.schema_arrow.names, f"{name}, row"
    index, index_values = _pandas_index(file, part.rows_before)
    implied: dict[str, Iterable[Any]] = {column: repeat(value) for column, value in part.constants.items()}
    if index and index_values is not None:
        implied[index] = index_values
    names = stored_names + [column for column in implied if column not in stored_names]
    columns = _find_columns(names, index, layout, labelled, name)

    wanted = {at for at in (*columns.texts, *columns.labels, columns.id) if at is not None}
    stored = [at for at in wanted if at < len(stored_names)]
    others = {at: iter(implied[names[at]]) for at in wanted.difference(stored)}
    for number, values in enumerate(_stored_rows(file, [names[at] for at in stored], name), 1):
        row = dict(zip(stored, values, strict=True))
        for at, column in others.items():
            row[at] = next(column)
        record = columns.record(row, number, where)
        if sum(len(value) for value in row.values() if isinstance(value, str)) > LONGEST_RECORD:
            raise too_long(name, number, "row")
        if isinstance(record.id, float):
            record = record._replace(id=None if is_missing(record.id) else as_written(record.id))
        yield record


def read_parquet(
    stream: BufferedIOBase, name: object, layout: Layout, labelled: bool, part: Part | None = None
) -> Iterator[Record]:
    """The records of the Parquet file `name`. It is a whole table unless it is given as a `part`."""
    try:
        from pyarrow import ArrowException, parquet
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: Parquet needs the `parquet` extra; `pip install pyarrow` completes it") from error
    if not stream.seekable():
        raise InputError(f"{name} is a pipe, but Parquet is read from its end; give the file's name")
    try:
        with _without_outer_gzip(stream) as source:
            file = parquet.ParquetFile(
                source, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            yield from _records(file, name, layout, labelled, part or Part(0, {}))
    except (ArrowException, OSError, EOFError, zlib.error, UnicodeError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is damaged, cut short or not Parquet ({cause})") from error


def find_parts(folder: Path, layout: Layout) -> list[Path]:
    """The Parquet files into which Spark, Dask or pandas has cut one table, in order. Other folders have none.

    A part lies in the folder itself, or in the folder of a partition, which is named as "column=value".
    """
    is_named_parquet = layout.format_of(folder) == "parquet"  # Hive's parts have no suffix.
    parts = []
    for parent, subfolders, files in os.walk(folder):
        subfolders[:] = [name for name in subfolders if "=" in name and not name.startswith(".")]
        for name in files:
            is_part = format_by_name(name) == "parquet" or (is_named_parquet and "." not in name)
            if is_part and not name.startswith((".", "_")):  # Those are checksums, and marks such as _SUCCESS.
                parts.append(Path(parent, name))
    # Numbers are padded for the sorting, so that part 2 comes before part 10.
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))


def read_parts(folder: Path, layout: Layout, labelled: bool) -> Iterator[Record]:
    """The records of all the parts in a folder. Their rows are numbered through the whole table."""
    if not (parts := find_parts(folder, layout)):
        raise InputError(f"{folder} is a folder that holds no Parquet file")
    names = [str(part.relative_to(folder)) for part in parts]
    by_split = {split: name for name in names for split in _SPLIT_NAME.findall(name.lower())}
    if len(set(by_split.values())) > 1:  # Read as one table, the test documents would be learned.
        examples = " and ".join(sorted(set(by_split.values())))
        raise InputError(f"{folder} holds several data sets, as in {examples}; name the files that you mean")
    number = 0
    for path in parts:
        partitions = (name.split("=", 1) for name in path.relative_to(folder).parts[:-1])
        constants = {unquote(column): None if value == HIVE_NULL else unquote(value) for column, value in partitions}
        with path.open("rb") as stream:
            for record in read_parquet(stream, path, layout, labelled, Part(number, constants)):
                number += 1
                yield record._replace(line=number)
