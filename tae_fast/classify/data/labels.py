"""Labels as people write them, to one clean list for each document.

`known` is the labels of the model or the training set, which settle how the labels of a later file are meant.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from tae_fast.classify.data.words import INVISIBLE, compose
from tae_fast.classify.errors import InputError, SettingError

WHOLE = "none"  # as a separator: a cell is one label
MARKS = {"|": "bars", ";": "semicolons", ",": "commas", "\n": "line breaks", "\t": "tabs"}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED}|-?\d+\b)[\s,]*)*\]")  # as pandas writes a list or an array
_ITEM = re.compile(rf"{_QUOTED}|-?\d+")


def split(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == WHOLE else cell.split(None if separator == " " else separator)
    return [label for part in parts if (label := part.strip())]


def _doubt(place: str, cell: str, marks: str) -> SettingError:
    return SettingError(
        f"{place}: cannot tell whether the {marks} in {cell[:80]!r} separate labels; "
        f"give the separator as {{}}, or {WHOLE!r} if each cell is one label",
        "label_separator",
    )


def _separator(places: dict[str, str], known: Collection[str]) -> str:
    """`places` holds each distinct cell, with where it first stands."""
    cells = [cell for cell in places if cell and cell not in known]
    inside_labels = set("".join(known))
    examples = {
        mark: example
        for mark in MARKS
        if mark not in inside_labels and (example := next((cell for cell in cells if mark in cell), None))
    }
    if len(examples) > 1:
        cell = max(examples.values(), key=lambda cell: sum(mark in cell for mark in examples))
        raise _doubt(places[cell], cell, " or the ".join(MARKS[mark] for mark in examples))
    if "," in examples:  # names hold commas too, but the items of real lists turn up in other company
        seen = Counter(chain(known, (part for cell in cells for part in set(split(cell, ",")))))
        lists = [cell for cell in cells if "," in cell]
        alone = [cell for cell in lists if sum(seen[part] > 1 for part in split(cell, ",")) < 2 - bool(known)]
        alone = [cell for cell in alone if not any(part in places for part in split(cell, ","))]
        if 2 * len(alone) > len(lists):
            raise _doubt(places[alone[0]], alone[0], "commas")
    if examples:
        return next(iter(examples))
    spaced = [cell for cell in cells if " " in cell]
    if not spaced or " " in inside_labels:
        return WHOLE
    if known:
        return " " if any(word in known for cell in spaced for word in cell.split()) else WHOLE
    for cell in spaced:
        if any(word in places for word in cell.split()):
            raise _doubt(places[cell], cell, "spaces")
    if len(spaced) >= len({word for cell in spaced for word in cell.split()}):  # a few words in many combinations
        raise _doubt(places[spaced[0]], spaced[0], "spaces")
    return WHOLE


def _item(literal: str) -> str:
    try:
        return str(json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        return literal.strip("\"'")


def from_cells(places: dict[str, str], separator: str | None, known: Collection[str]) -> dict[str, list[str]]:
    """The labels in each cell of a column. `places` holds each distinct cell, stripped, with where it first stands."""
    if separator != WHOLE and all(_LIST.fullmatch(cell) for cell in places if cell):
        return {cell: [_item(literal) for literal in _ITEM.findall(cell)] for cell in places}
    separator = separator or _separator(places, known)
    return {cell: split(cell, separator) for cell in places}


def refuse_marks(documents: Sequence[list[str]], places: Iterable[str], known: Collection[str]) -> None:
    """For labels with spaces between: `Austin,_Texas` is a label, but `rain,` and `rain,fog` are lists."""
    labels = set(chain.from_iterable(documents))
    one_each = all(len(document) <= 1 for document in documents)
    suspects = {}
    for mark in ",;|":
        marked = {label: label.split(mark) for label in labels if mark in label and label not in known}
        seen = Counter(chain(labels, known, *marked.values()))
        for label, parts in marked.items():
            if not all(parts) or all(seen[part] > 1 for part in parts) or (one_each and "_" not in label):
                suspects[label] = mark
    if not suspects:
        return
    for place, document in zip(places, documents, strict=True):
        for label in filter(suspects.__contains__, document):
            raise SettingError(
                f"{place}: the label {label[:80]!r} looks like part of a list with {MARKS[suspects[label]]}; "
                f"give {{}} {suspects[label]!r} if it is, or ' ' if they belong to the labels",
                "label_separator",
            )


def unify(documents: Sequence[Iterable[str]], known: Collection[str] = (), keep_case: bool = False) -> list[list[str]]:
    """Each document's labels, sorted and with no repeats.

    Spellings that differ only in letter case, Unicode's forms, white space or invisible characters become one: the
    known one, or else the commonest.
    """

    def identity(label: str) -> str:
        plain = " ".join((label if label.isascii() else compose(INVISIBLE.sub("", label))).split())
        return plain if keep_case else plain.casefold()

    spellings = {identity(label): label for label in known}
    chosen = {label: label for label in known}
    counts = Counter(chain.from_iterable(documents))
    for label in sorted(counts.keys() - chosen, key=lambda label: (-counts[label], label != identity(label), label)):
        if re.search("[\ud800-\udfff]", label):
            raise InputError(f"the label {label[:80]!a} holds half of a character")
        chosen[label] = identity(label) and spellings.setdefault(
            identity(label), " ".join(compose(label, "NFC").split())
        )
    return [sorted({chosen[label] for label in labels} - {""}) for labels in documents]
