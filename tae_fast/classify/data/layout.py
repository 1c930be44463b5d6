"""The options that say how a file is read, and the record that reading gives for each of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

FORMATS = "csv", "tsv", "tsv-unquoted", "jsonl", "parquet", "fasttext", "lines"
SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".parq": "parquet",
    ".pq": "parquet",
}
GZIP_SUFFIXES = ".gz", ".gzip"
# Parquet is compressed within the file, and people note the method in its name, as in "a.parquet.snappy".
COMPRESSION_SUFFIXES = (*GZIP_SUFFIXES, ".snappy", ".zstd", ".zst", ".brotli", ".br", ".lz4")
FASTTEXT_PREFIX = "__label__"


def format_by_name(name: object) -> str | None:
    """The format that a file's suffix stands for, if any."""
    path = PurePath(str(name).lower())
    if path.suffix not in COMPRESSION_SUFFIXES:
        return SUFFIXES.get(path.suffix)
    inner = SUFFIXES.get(PurePath(path.stem).suffix)
    return inner if inner == "parquet" or path.suffix in GZIP_SUFFIXES else None


@dataclass(frozen=True)
class Layout:
    """How a file is read. An option that is None is inferred from the file's name or content."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    text_column: str | Sequence[str] = "text"  # Several columns are joined by newlines.
    labels_column: str | Sequence[str] = "labels"  # Several columns hold 0 and 1, and their names are the labels.
    id_column: str | None = None
    label_separator: str | None = None
    keep_label_case: bool = False
    stored_rule: str | None = None  # This is the training set's `Corpus.rule`. A `label_separator` overrides it.

    def format_of(self, name: object) -> str:
        return self.format or format_by_name(name) or "lines"

    def columns(self, option: str) -> list[str]:
        """The columns that an option such as "text_column" asks for, which may be none, one or several."""
        value = getattr(self, option)
        return [value] if isinstance(value, str) else list(dict.fromkeys(value or ()))

    def is_given(self, option: str) -> bool:
        """Whether an option differs from its default."""
        return self.columns(option) != Layout().columns(option)


class Record(NamedTuple):
    """One document of a file.

    Attributes:
        line: The number of its first line, or in Parquet of its row.
        text: The text as it was written, so that a position in it is a position in the user's text.
        labels: A cell that is still to be split, or a list. It is None if no labels were asked for.
        id: The id as it was written, if there is one.
    """

    line: int
    text: str
    labels: str | list[str] | None = None
    id: Any = None
