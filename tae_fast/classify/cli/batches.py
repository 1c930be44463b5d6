"""Streaming: records go to the model in large batches, but none waits for input that has not come."""

import select
from collections.abc import Callable
from io import BufferedIOBase

from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.records import read_records
from tae_fast.classify.errors import InputError

TEXTS_AT_ONCE = 4096
CHARACTERS_AT_ONCE = 1 << 23
MOMENT = 0.001  # seconds, in which a program that writes without pause fills the pipe again


def _has_more(stream: BufferedIOBase) -> bool:
    try:
        return bool(select.select([stream], [], [], MOMENT)[0])
    except (OSError, ValueError):  # on Windows, only a socket can tell
        return False


def read_in_batches(
    stream: BufferedIOBase, name: object, layout: Layout, answer: Callable[[list[Record]], None]
) -> None:
    """Calls `answer` on all the records, in order. If one is bad, those before it are still answered."""
    waiting: list[Record] = []
    size = 0

    def flush() -> None:
        nonlocal waiting, size
        batch, waiting, size = waiting, [], 0
        if batch:
            answer(batch)

    def before_reading() -> None:
        if waiting and not _has_more(stream):
            flush()

    try:
        for record in read_records(stream, name, layout, labelled=False, idle=before_reading):
            waiting.append(record)
            size += len(record.text)
            if len(waiting) == TEXTS_AT_ONCE or size >= CHARACTERS_AT_ONCE:
                flush()
    except InputError:
        flush()
        raise
    flush()
