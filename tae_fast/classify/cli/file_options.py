"""The options that say how a file is read. Each is named as its field of `Layout`."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from typing import Any

from tae_fast.classify.data.layout import FORMATS


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise ArgumentTypeError(f"{name!r} is not an encoding of text; try utf-16 or cp1252") from None
    return name


def _separator(text: str) -> str:
    """A tab and a newline are hard to type in a shell, so they may be written with a backslash."""
    if not text:
        raise ArgumentTypeError("expected a separator, not ''")
    return {"\\t": "\t", "\\n": "\n"}.get(text, text)


def _delimiter(text: str) -> str:
    if len(delimiter := _separator(text)) != 1 or delimiter in ' "\r\n':
        raise ArgumentTypeError(f"expected one character such as ';' or '\\t', not {text!r}")
    return delimiter


def add_file_options(command: ArgumentParser, labelled: bool = True) -> None:
    """Adds the options to a command. Those on labels are left out unless it is `labelled`."""
    group = command.add_argument_group("reading files", argument_default=SUPPRESS)
    add, column = group.add_argument, "by name, or by position from 1 where there is no header"
    several: dict[str, Any] = {"action": "append", "metavar": "COLUMN"}
    add("--format", choices=FORMATS, help="(default: by the file's name, before any .gz)")
    add("--encoding", type=_encoding, metavar="NAME", help="(default: utf-8)")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between a table's columns (default: as in its header)")
    add("--text-column", **several, help=f"{column}; repeat it to read several (default: text)")
    add("--id-column", metavar="COLUMN", help="(default: id, if there is one)")
    if not labelled:
        return
    add("--labels-column", **several, help="repeat it for a column of 0 and 1 for each label (default: labels)")
    add(
        "--label-separator",
        type=_separator,
        metavar="TEXT",
        help="between a cell's labels, or none for one label a cell (default: as in training)",
    )
    add("--keep-label-case", action="store_true", help="tell labels apart that differ only in letter case")
