"""A Parquet file, a few rows at a time and only in the wanted columns."""

from collections.abc import Iterator
from io import BufferedIOBase

from tae_fast.classify.data.columns import Columns
from tae_fast.classify.data.labels import is_missing
from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.lines import CHUNK, LONGEST_RECORD, too_long
from tae_fast.classify.errors import InputError

ROWS_AT_ONCE = 256


def read_parquet(stream: BufferedIOBase, name: object, layout: Layout, labelled: bool) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: Parquet needs the `parquet` extra; `pip install pyarrow` completes it") from error
    if not stream.seekable():
        raise InputError(f"{name} is a pipe, but Parquet is read from its end; give the file's name")
    where, number = f"{name}, row", 0
    try:
        file = parquet.ParquetFile(stream, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True)
        columns = Columns.named(file.schema_arrow.names, layout, labelled, name)
        wanted = {at: columns.names[at] for at in (*columns.texts, *columns.labels, columns.id) if at is not None}
        for batch in file.iter_batches(ROWS_AT_ONCE, columns=list(wanted.values()), use_threads=False):
            for values in zip(*(batch.column(column).to_pylist() for column in wanted.values()), strict=True):
                number += 1
                record = columns.record(dict(zip(wanted, values, strict=True)), number, where)
                if len(record.text) > LONGEST_RECORD:
                    raise too_long(name, number, "row")
                yield record._replace(id=None) if record.id is not None and is_missing(record.id) else record
    except (ArrowException, OSError, UnicodeError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is damaged, cut short or not Parquet ({cause})") from error
