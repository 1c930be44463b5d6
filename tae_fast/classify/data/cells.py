"""Labels that were written as one string: a literal is read, a separator is split on, and the rest is refused.

`places` holds each distinct cell with where it first stands. `known` is the labels of the model or the training set.
"""

import ast
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from tae_fast.classify.data.labels import as_cell
from tae_fast.classify.data.layout import PREFIX
from tae_fast.classify.errors import InputError, SettingError

WHOLE = "none"  # as a separator: a cell is one label
MARKS = {"|": "bars", ";": "semicolons", ",": "commas", "\n": "line breaks", "\t": "tabs"}
_WRAPPED = re.compile(r"\[.*\]|\w*\(.*\)|\{.*\}|<.*>", re.DOTALL)
_CODE = re.compile(rf"""^['"].*['"]$|[\[({{]['"]|><|\]\[|{PREFIX}""", re.DOTALL)  # what programs write, and people not
_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[\d.]+)\s*,?""")


def split(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == WHOLE else cell.split(None if separator == " " else separator)
    return [label for part in parts if (label := part.strip())]


def _literals(cells: Iterable[str]) -> dict[str, list[str]]:
    """The labels in those cells that are a list, tuple or set as JSON or Python writes it."""
    literals = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd escapes, which Python keeps as they are
        for cell in cells:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                try:
                    value = json.loads(cell, parse_float=str)
                except ValueError:  # NumPy prints no commas, without which Python would join the strings
                    value = ast.literal_eval(_ITEM.sub(r"\1,", cell) if cell[0] == "[" else cell)
                if isinstance(value, list | tuple | set) and isinstance(labels := as_cell(value), list):
                    literals[cell] = labels
    return literals


def _doubt(place: str, cell: str, *marks: str) -> SettingError:
    names = " or the ".join({**MARKS, " ": "spaces"}.get(mark, f"signs {mark!r}") for mark in marks)
    return SettingError(
        f"{place}: cannot tell whether the {names} in {cell[:80]!r} separate labels; "
        f"give the separator as {{}}, or {WHOLE!r} if each cell is one label",
        "label_separator",
    )


def _unreadable(place: str, cell: str) -> SettingError:
    return SettingError(
        f"{place}: the brackets, quotes or prefixes in {cell[:80]!r} would become part of the labels; write them as "
        f'a|b or ["a", "b"], or give {{}} what stands between them ({WHOLE!r} if each cell is one label)',
        "label_separator",
    )


def _guess(places: dict[str, str], known: Collection[str]) -> str:
    """The separator of cells that are not labels of the model."""
    signs = set("".join(places)) - set("".join(known))
    alone = {*places, *known}
    if len(marks := [mark for mark in MARKS if mark in signs]) > 1:
        cell = max(places, key=lambda cell: sum(mark in cell for mark in marks))
        raise _doubt(places[cell], cell, *marks)
    if marks and marks != [","]:
        return marks[0]
    # Names hold commas and other signs too, but the items of real lists turn up in other company.
    for mark in marks or sorted(sign for sign in signs - set("-_.'") if unicodedata.category(sign)[0] in "PSZ"):
        lists = {cell: parts for cell in places if mark in cell and len(parts := split(cell, mark)) > 1}
        seen = Counter(chain(*map(set, lists.values())))
        enough = any if mark in ", #" else all  # "sport/golf" beside "sport" is a path
        listed = [cell for cell, parts in lists.items() if enough(part in alone for part in parts)]
        if mark == ",":
            names = [cell for cell, parts in lists.items() if sum(seen[part] > 1 for part in parts) < 2]
            if 2 * len(set(names) - set(listed)) <= len(lists):
                return mark
            raise _doubt(places[names[0]], names[0], mark)
        if listed or len(lists) >= len(seen) > 0:  # or a few words in many combinations
            cell = next(iter(listed or lists))
            raise _doubt(places[cell], cell, mark)
    return WHOLE


def _joined(cells: Collection[str], known: Collection[str]) -> tuple[str, str] | None:
    """A cell that is nothing but known labels and a mark which none of them holds, and that mark."""
    signs = set("".join(cells)) - set("".join(known))
    marks = [mark for mark in MARKS if mark in signs] or [mark for mark in "# " if mark in signs]
    pairs = ((cell, mark) for mark in marks if known for cell in cells if mark in cell)
    return next(((cell, mark) for cell, mark in pairs if all(part in known for part in split(cell, mark))), None)


def _is_cut(text: str) -> bool:
    return any(text.count(opening) != text.count(closing) for opening, closing in ("[]", "()", "{}", "<>"))


def read_cells(
    places: dict[str, str], given: str | None, stored: str | None, known: Collection[str]
) -> tuple[dict[str, list[str]], str | None]:
    """The labels in each cell, and the separator by which they were read: None if no cell needed one."""
    separator = given or stored
    # Training has shown no separator if each of its cells was one label, or if its release stored no rule.
    if not given and stored in (None, WHOLE) and (joined := _joined(places, known)):
        separator = joined[1] if joined[1] in MARKS or not stored else stored
    lists = {cell: split(cell, separator or WHOLE) for cell in places}
    if given == WHOLE:
        return lists, given
    settled = set(map(str.casefold, known))
    new = [cell for cell in places if not settled.issuperset(map(str.casefold, lists[cell]))]
    wrapped = set(filter(_WRAPPED.fullmatch, new))
    literals = _literals(wrapped)
    rest = {cell: places[cell] for cell in new if cell not in literals}
    if not given and not any(_WRAPPED.fullmatch(label) or _CODE.search(label) for label in known):
        usual = 2 * len(wrapped) > len(places.keys() - {""})  # "(none)" among plain labels is a label
        for cell, place in rest.items():
            if _CODE.search(cell) or (cell in wrapped and (usual or "," in cell)):
                raise _unreadable(place, cell)
    if rest and not separator:
        separator = _guess(rest, known)
        lists |= {cell: split(cell, separator) for cell in rest}
    for cell in rest if separator == "," and not given else filter(wrapped.__contains__, rest):
        if any(map(_is_cut, lists[cell])) and not _is_cut(cell):  # as "Drinks (tea, milk)" would be
            raise _unreadable(places[cell], cell)
    if stored and not given:
        unknown = {label: place for cell, place in rest.items() for label in lists[cell] if label not in known}
        if joined := _joined(unknown, known):  # this file is written in another way than the training set
            raise _doubt(unknown[joined[0]], *joined)
    return lists | literals, separator


def refuse_marks(documents: Sequence[list[str]], places: Iterable[str], known: Collection[str]) -> None:
    """For labels with spaces between: `Austin,_Texas` is a label, but `rain,` and `rain,fog` are lists."""
    labels = set(chain.from_iterable(documents))
    one_each = all(len(document) <= 1 for document in documents)
    suspects = {label: PREFIX for label in labels if PREFIX in label[1:] and label not in known}
    for mark in ",;|":
        if marked := {label: label.split(mark) for label in labels if mark in label and label not in known}:
            seen = Counter(chain(labels, known, *marked.values()))
            for label, parts in marked.items():
                if not all(parts) or all(seen[part] > 1 for part in parts) or (one_each and "_" not in label):
                    suspects[label] = mark
    wrapped = all(_WRAPPED.fullmatch(" ".join(each)) and each[0] not in known for each in documents if each)
    for place, document in zip(places, documents, strict=True) if suspects or wrapped else ():
        if wrapped and document:
            raise InputError(f"{place}: {' '.join(document)[:80]!r} is in brackets; put only spaces between labels")
        for label in filter(suspects.__contains__, document):
            mark = suspects[label]
            raise SettingError(
                f"{place}: the label {label[:80]!r} looks like part of a list with {MARKS.get(mark, 'prefixes')}; "
                f"give {{}} {mark!r} if it is, or ' ' if they belong to the labels",
                "label_separator",
            )
