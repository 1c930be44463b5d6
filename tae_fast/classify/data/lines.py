"""Bytes to lines of text."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase

from tae_fast.classify.errors import InputError, SettingError

LONGEST_RECORD = 1 << 24  # characters; five times as many as "War and Peace" has
CHUNK = 1 << 20
_LONE_RETURN = re.compile(r"\r(?!\r?\n)")  # Python's csv on Windows often ends a line with two returns and a newline


def too_long(name: object, number: int, unit: str = "line") -> InputError:
    return InputError(f"{name}, {unit} {number}: a record may have at most {LONGEST_RECORD:,} characters")


def _text(stream: BufferedIOBase, name: object, encoding: str, idle: Callable[[], None]) -> Iterator[str]:
    """The text as it arrives. A byte that does not decode comes as a surrogate, so that its line can be named."""
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    if str(name).lower().endswith(".gz"):
        stream = gzip.GzipFile(fileobj=stream, mode="rb")
    at_start = True
    while True:
        idle()
        try:
            chunk = stream.read1(CHUNK)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name} is damaged, cut short or not gzipped ({error})") from error
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            raise SettingError(f"{name} is not {encoding} text ({error}); check {{}}", "encoding") from error
        # UTF-16 can pass for UTF-8, but puts a NUL beside each line end. A stray NUL does no harm.
        head = text[: text.index("\n") + 2 if "\n" in text else None]
        if at_start and "\0" in head and 2 * text.count("\0") >= text.count("\n"):
            raise SettingError(
                f"{name} begins with NUL bytes: either it is not text at all, as a workbook or an archive is not, "
                "or it is UTF-16, which needs {} utf-16",
                "encoding",
            )
        at_start = at_start and "\n" not in text
        yield text
        if not chunk:
            return


def _split(texts: Iterator[str], any_end: bool) -> Iterator[str]:
    """A line that has grown too long comes unfinished, and ends the reading."""
    unfinished: list[str] = []
    size, held, has_newline = 0, "", False
    for text in texts:
        if not (any_end or has_newline or "\n" in text) and size + len(text) > LONGEST_RECORD:
            any_end, text, unfinished, size = True, "".join([*unfinished, text]), [], 0
        if any_end and text:  # returns at the end wait for what follows them
            text = held + text
            end = len(text.removesuffix("\r").removesuffix("\r"))
            text, held = _LONE_RETURN.sub("\n", text)[:end], text[end:]
        *finished, rest = text.split("\n")
        if finished:
            finished[0] = "".join([*unfinished, finished[0]])
            unfinished, size, has_newline = [], 0, True
            yield from finished
        unfinished.append(rest)
        size += len(rest)
        if size > LONGEST_RECORD:
            break
    if rest := "".join(unfinished) + held:
        yield from [rest] if has_newline and not held else rest.removesuffix("\r").split("\r")


def read_lines(
    stream: BufferedIOBase,
    name: object,
    encoding: str = "utf-8",
    any_end: bool = False,
    idle: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """The lines without their newlines, each as soon as it has come. `idle` is called before each wait for more.

    A lone carriage return ends a line with `any_end`, and in a file that has no newline. Elsewhere it is white space,
    as is one before a newline. A file whose name ends in .gz is unpacked as it is read.
    """
    for number, line in enumerate(_split(_text(stream, name, encoding, idle), any_end), 1):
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
            line = line.removeprefix("\ufeff")  # on any line, since people join files
        yield line
