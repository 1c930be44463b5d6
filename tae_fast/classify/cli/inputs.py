"""The texts that `predict` and `explain` read, from a file, a folder or standard input."""

import os
import re
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

from tae_fast.classify.data.layout import Layout, Record, format_by_name
from tae_fast.classify.data.lines import LONGEST_RECORD, too_long
from tae_fast.classify.data.records import read_path, read_records
from tae_fast.classify.data.sources import is_corpus_folder, text_file
from tae_fast.classify.errors import InputError, SettingError

STANDARD_INPUT = "-"
MAX_BATCH_TEXTS = 4096  # Larger batches are predicted no faster.
MAX_BATCH_CHARACTERS = 1 << 23  # This bounds the memory that a batch of long texts takes.
REFILL_SECONDS = 0.001  # A program that writes without pause fills an empty pipe again in this time.

_FILE_NAME = re.compile(r"(?:\.{0,2}|~)[/\\]\S*|\S+\.(?:txt|text|md|html?|gz)", re.IGNORECASE)


class Input(NamedTuple):
    """An open input. Standard input has no `path`, and a folder of Parquet's parts has no `stream`."""

    path: Path | None
    stream: BufferedIOBase | None
    layout: Layout

    @property
    def name(self) -> str:
        return str(self.path or "standard input")

    def records(self, idle: Callable[[], None] = lambda: None) -> Iterator[Record]:
        """Yields each record as soon as it has come. `idle` is called before each wait for more."""
        if self.stream is None:
            return read_path(Path(self.name), self.layout, labelled=False)
        return read_records(self.stream, self.name, self.layout, labelled=False, idle=idle)


@contextmanager
def open_input(argument: str, layout: Layout) -> Iterator[Input]:
    """Opens the file or folder of this name, or for "-" standard input. A corpus folder gives its test texts."""
    if argument == STANDARD_INPUT:
        if sys.stdin is None:
            raise InputError("standard input is closed")
        yield Input(None, cast(BufferedIOBase, sys.stdin.buffer), layout)
        return
    path = Path(argument)
    if is_corpus_folder(path, layout):
        path, layout = text_file(path, "test"), replace(layout, format="lines")
    if path.is_dir():
        yield Input(path, None, layout)
        return
    with path.open("rb") as stream:
        yield Input(path, stream, layout)


def _has_more(stream: BufferedIOBase | None) -> bool:
    """Whether reading would go on without a wait."""
    try:
        return stream is None or bool(select.select([stream], [], [], REFILL_SECONDS)[0])
    except (OSError, ValueError):  # On Windows, only a socket can tell.
        return False


def read_in_batches(source: Input, answer: Callable[[list[Record]], None]) -> None:
    """Calls `answer` on all the records, in order. If one is bad, those before it are still answered.

    The batches are large, but no record waits in one for input that has not come.
    """
    waiting: list[Record] = []
    characters = 0

    def flush() -> None:
        nonlocal waiting, characters
        batch, waiting, characters = waiting, [], 0
        if batch:
            answer(batch)

    def flush_before_a_wait() -> None:
        if waiting and not _has_more(source.stream):
            flush()

    try:
        for record in source.records(idle=flush_before_a_wait):
            waiting.append(record)
            characters += len(record.text)
            if len(waiting) == MAX_BATCH_TEXTS or characters >= MAX_BATCH_CHARACTERS:
                flush()
    except InputError:
        flush()
        raise
    flush()


def names_an_input(argument: str) -> bool:
    """Whether the argument of `explain` stands for a file, and is not itself the text.

    What looks like a file's name counts even if there is no such file, so that a mistyped name gets an error.
    """
    if argument == STANDARD_INPUT or (os.path.exists(argument) and not os.path.isdir(argument)):
        return True
    is_one_word = len(argument.split()) == 1 and "://" not in argument
    return is_one_word and bool(_FILE_NAME.fullmatch(argument) or format_by_name(argument) or _is_subfolder(argument))


def _is_subfolder(argument: str) -> bool:
    """A plain word such as "docs" is a text, even if a folder has that name."""
    return os.sep in argument and os.path.isdir(argument)


def read_one_text(source: Input, number: int | None) -> str:
    """The text of the record with this `number`, counted from 1, or else of the only record.

    Without a number, a file of plain text is one document, however many lines it has.
    """
    records = source.records()
    if number is None and source.stream and not (source.layout.format or format_by_name(source.name)):
        lines, characters = [], 0
        for record in records:
            lines.append(record.text)
            characters += len(record.text) + 1
            if characters > LONGEST_RECORD + 1:
                raise too_long(source.name, 1)
        return "\n".join(lines)
    found = list(islice(records, 2) if number is None else islice(records, number - 1, number))
    if len(found) > 1:
        raise SettingError(f"{source.name} holds several documents; choose one with {{}}, counted from 1", "record")
    if not found:
        raise InputError(f"{source.name} holds {f'fewer than {number:,} documents' if number else 'no document'}")
    return found[0].text
