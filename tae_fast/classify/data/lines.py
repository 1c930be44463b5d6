"""Bytes to lines of text. Only a newline ends a line."""

from collections.abc import Iterator
from io import BufferedIOBase

from tae_fast.classify.errors import InputError


def _arrivals(stream: BufferedIOBase) -> Iterator[list[bytes]]:
    unfinished: list[bytes] = []
    while chunk := stream.read1(1 << 20):
        *finished, rest = chunk.split(b"\n")
        if finished:
            yield [b"".join([*unfinished, finished[0]]), *finished[1:]]
            unfinished = []
        unfinished.append(rest)
    if any(unfinished):
        yield [b"".join(unfinished)]


def read_blocks(stream: BufferedIOBase, name: object) -> Iterator[list[str]]:
    """The lines that have come so far, block by block: it never waits while it holds a whole line."""
    done = 0
    for arrived in _arrivals(stream):
        block: list[str] = []
        try:
            for line in arrived:
                block.append(line.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            yield block
            cause = f"{error.reason}: 0x{error.object[error.start]:02x}"
            raise InputError(f"{name}, line {done + len(block) + 1}: not UTF-8 ({cause}); save it as UTF-8") from error
        done += len(block)
        yield block


def read_lines(stream: BufferedIOBase, name: object) -> Iterator[str]:
    for block in read_blocks(stream, name):
        yield from block
