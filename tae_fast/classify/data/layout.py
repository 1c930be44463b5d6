"""How a file is to be read, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

FORMATS = "csv", "tsv", "tsv-unquoted", "jsonl", "parquet", "fasttext", "lines"
SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
PREFIX = "__label__"  # of fastText's labels


@dataclass(frozen=True)
class Layout:
    """What is None is taken from the file's name or content."""

    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    text_column: str | Sequence[str] = "text"  # several are joined by newlines
    labels_column: str | Sequence[str] = "labels"  # several hold 0 and 1, and their names are the labels
    id_column: str | None = None
    label_separator: str | None = None
    keep_label_case: bool = False
    stored_rule: str | None = None  # the `Corpus.rule` of the training set; `label_separator` overrides it

    def format_of(self, name: object) -> str:
        return self.format or SUFFIXES.get(PurePath(str(name).lower().removesuffix(".gz")).suffix, "lines")

    def names(self, option: str) -> list[str]:
        """What an option holds, which may be nothing, one name or several."""
        value = getattr(self, option)
        return [value] if isinstance(value, str) else list(dict.fromkeys(value or ()))

    def changes(self, option: str) -> bool:
        return self.names(option) != Layout().names(option)


class Record(NamedTuple):
    line: int  # in Parquet, the row
    text: str  # as it was written, so that a place in it is a place in the user's text
    labels: str | list[str] | None = None  # a cell that is still to be split, or a list; None where not asked for
    id: Any = None
