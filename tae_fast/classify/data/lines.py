"""Bytes to lines of text."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase

from tae_fast.classify.data.layout import GZIP_SUFFIXES
from tae_fast.classify.errors import InputError, SettingError

LONGEST_RECORD = 1 << 24  # This limit on a record's characters is five times the length of "War and Peace".
CHUNK_BYTES = 1 << 20  # A file is read in chunks of at most this size.
# This matches a carriage return that is no part of "\r\n", nor of "\r\r\n", which Python's csv often writes on Windows.
_LONE_RETURN = re.compile(r"\r(?!\r?\n)")


def too_long(name: object, number: int, unit: str = "line") -> InputError:
    return InputError(f"{name}, {unit} {number}: a record may have at most {LONGEST_RECORD:,} characters")


def _decode(stream: BufferedIOBase, name: object, encoding: str, idle: Callable[[], None]) -> Iterator[str]:
    """The text, chunk by chunk. A byte that does not decode comes as a surrogate, so that its line can be named."""
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    if str(name).lower().endswith(GZIP_SUFFIXES):
        stream = gzip.GzipFile(fileobj=stream, mode="rb")
    in_first_line = True
    while True:
        idle()
        try:
            chunk = stream.read1(CHUNK_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name} is damaged, cut short or not gzipped ({error})") from error
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            raise SettingError(f"{name} is not {encoding} text ({error}); check {{}}", "encoding") from error
        # UTF-16 can pass for UTF-8, but puts a NUL beside each line end. A stray NUL does no harm.
        head = text[: text.index("\n") + 2 if "\n" in text else None]
        if in_first_line and "\0" in head and 2 * text.count("\0") >= text.count("\n"):
            raise SettingError(
                f"{name} begins with NUL bytes: either it is not text at all, as a workbook or an archive is not, "
                "or it is UTF-16, which needs {} utf-16",
                "encoding",
            )
        in_first_line = in_first_line and "\n" not in text
        yield text
        if not chunk:
            return


def _split(chunks: Iterator[str], any_end: bool) -> Iterator[str]:
    """Chunks of text to lines. A line that grows past the limit is yielded unfinished, and ends the reading."""
    unfinished: list[str] = []  # These are the pieces of the current line, which have `size` characters in all.
    size, held_returns, has_newline = 0, "", False
    for text in chunks:
        if not (any_end or has_newline or "\n" in text) and size + len(text) > LONGEST_RECORD:
            # No newline has come in a whole record's length, so the file's lines may end in carriage returns.
            any_end, text, unfinished, size = True, "".join([*unfinished, text]), [], 0
        if any_end and text:  # Carriage returns at the end of a chunk are held back, since a newline may follow.
            text = held_returns + text
            end = len(text.removesuffix("\r").removesuffix("\r"))
            text, held_returns = _LONE_RETURN.sub("\n", text)[:end], text[end:]
        *finished, rest = text.split("\n")
        if finished:
            finished[0] = "".join([*unfinished, finished[0]])
            unfinished, size, has_newline = [], 0, True
            yield from finished
        unfinished.append(rest)
        size += len(rest)
        if size > LONGEST_RECORD:
            break
    if rest := "".join(unfinished) + held_returns:
        yield from [rest] if has_newline and not held_returns else rest.removesuffix("\r").split("\r")


def read_lines(
    stream: BufferedIOBase,
    name: object,
    encoding: str = "utf-8",
    any_end: bool = False,
    idle: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """The lines without their newlines, each as soon as it has come. `idle` is called before each wait for more.

    A lone carriage return ends a line with `any_end`, and in a file that has no newline. Elsewhere it is white space,
    as is one before a newline. A file whose `name` ends in .gz is unpacked as it is read.
    """
    for number, line in enumerate(_split(_decode(stream, name, encoding, idle), any_end), 1):
        if len(line) > LONGEST_RECORD:
            raise too_long(name, number)
        if not line.isascii():
            try:
                line.encode()
            except UnicodeEncodeError as error:
                raise SettingError(
                    f"{name}, line {number}: not {encoding.upper()} (byte 0x{ord(line[error.start]) & 255:02x}); "
                    "if this is text, save it as UTF-8 or give its {}, such as cp1252",
                    "encoding",
                ) from error
            line = line.removeprefix("\ufeff")  # Any line may begin with a byte-order mark, since people join files.
        yield line
