"""Labels that were written as one string: a list is read, a separator is split on, and what is in doubt is refused.

Throughout, `places` maps each distinct cell to where it first stands, as in "a.csv, line 7", and `known` is the labels
of the model or of the training set.
"""

import ast
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from tae_fast.classify.data.labels import ADDRESS, MISSING_MARKS, as_cell
from tae_fast.classify.data.layout import FASTTEXT_PREFIX
from tae_fast.classify.errors import InputError, SettingError

NO_SEPARATOR = "none"  # Given as the separator, this makes each cell one label.
# These separators are recognised without being given. A comma comes last, since it is the most likely to be in a label.
SEPARATORS = {"|": "bars", ";": "semicolons", "\n": "line breaks", "\t": "tabs", ",": "commas"}

_IN_BRACKETS = re.compile(r"\[.*\]|\w*\(.*\)|\{.*\}|<.*>", re.DOTALL)
# Programs write quotes, adjoining brackets and prefixes around labels, and people do not write them in a label.
_PROGRAM_SYNTAX = re.compile(rf"""^['"].*['"]$|[\[({{]['"]|><|\]\[|{FASTTEXT_PREFIX}""", re.DOTALL)
_ARRAY_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[\d.]+)\s*,?""")
# Labels that each stand in their own angle brackets need no separator, and an address may hold any sign.
_TAG = re.compile(rf"<[^\s<>,;|]+>|{ADDRESS.pattern}")
_BETWEEN_TAGS = " \t\r\n,;|"
# The semicolon of a label that is escaped for HTML, such as "R&amp;D", separates nothing.
_ESCAPE = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);")
_BETWEEN_SEMICOLONS = re.compile(rf"(?:{_ESCAPE.pattern}|[^;])+")


def split(cell: str, separator: str) -> list[str]:
    """The cell's labels. The separator " " stands for any white space."""
    if separator == NO_SEPARATOR:
        parts = [cell]
    elif separator == ";" and "&" in cell:
        parts = _BETWEEN_SEMICOLONS.findall(cell)
    else:
        parts = cell.split(None if separator == " " else separator)
    return [label for part in parts if (label := part.strip())]


def _signs(cells: Iterable[str]) -> set[str]:
    """The characters in the cells, any of which may be a separator."""
    return set(_ESCAPE.sub("", "".join(cells)))


def _python_literal(source: str) -> object:
    """As `ast.literal_eval`, but a decimal item stays as it is written, since the code 250.00 is not 250."""
    literal, lines = ast.parse(source, mode="eval").body, source.encode().splitlines()
    for item in getattr(literal, "elts", ()):
        if isinstance(item, ast.Constant) and isinstance(item.value, float):
            written = lines[item.lineno - 1][item.col_offset : item.end_col_offset].decode()
            item.value = written.removesuffix(".")  # NumPy prints a whole number as "2.".
    return ast.literal_eval(literal)


def _read_lists(cells: Iterable[str]) -> dict[str, list[str]]:
    """The labels of those cells that are a list, tuple or set as JSON or Python writes it, or a row of `<tags>`."""
    lists = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of unknown escapes, and keeps them as they are.
        for cell in cells:
            if cell.startswith("<"):
                if not _TAG.sub("", cell).strip(_BETWEEN_TAGS):
                    lists[cell] = _TAG.findall(cell)
                continue
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                try:
                    value = json.loads(cell, parse_float=str)
                except ValueError:  # NumPy prints an array without commas, and Python would join its strings.
                    value = _python_literal(_ARRAY_ITEM.sub(r"\1,", cell) if cell[0] == "[" else cell)
                if isinstance(value, list | tuple | set) and isinstance(labels := as_cell(value), list):
                    lists[cell] = labels
    return lists


def _doubt_error(place: str, cell: str, *separators: str) -> SettingError:
    names = " or the ".join({**SEPARATORS, " ": "spaces"}.get(each, f"signs {each!r}") for each in separators)
    return SettingError(
        f"{place}: cannot tell whether the {names} in {cell[:80]!r} separate labels; "
        f"give the separator as {{}}, or {NO_SEPARATOR!r} if each cell is one label",
        "label_separator",
    )


def _syntax_error(place: str, cell: str) -> SettingError:
    return SettingError(
        f"{place}: the brackets, quotes or prefixes in {cell[:80]!r} would become part of the labels; write them as "
        f'a|b or ["a", "b"], or give {{}} what stands between them ({NO_SEPARATOR!r} if each cell is one label)',
        "label_separator",
    )


def _guess_separator(places: dict[str, str], known: Collection[str]) -> str:
    """The separator of cells that are not known labels. Raises an error where the cells leave it in doubt."""
    signs = _signs(places) - _signs(known)
    usual = [separator for separator in SEPARATORS if separator in signs]
    if len(usual) > 1:
        cell = max(places, key=lambda cell: sum(separator in cell for separator in usual))
        raise _doubt_error(places[cell], cell, *usual)
    if usual and usual != [","]:
        return usual[0]

    # A label may hold a comma or another sign too. But the items of a real list also come alone, or in other lists.
    standalone = {*places, *known}
    punctuation = sorted(sign for sign in signs - set("-_.'") if unicodedata.category(sign)[0] in "PSZ")
    for sign in usual or punctuation:
        lists = {cell: parts for cell in places if sign in cell and len(parts := split(cell, sign)) > 1}
        item_counts = Counter(chain(*map(set, lists.values())))
        # With a comma, a space or "#", one item that also stands alone suggests a list. Other signs need all items to.
        enough = any if sign in ", #" else all  # "sport/golf" beside "sport" is a path, and no list.
        likely_lists = [cell for cell, parts in lists.items() if enough(part in standalone for part in parts)]
        if sign == ",":
            likely_names = [cell for cell, parts in lists.items() if sum(item_counts[part] > 1 for part in parts) < 2]
            if 2 * len(set(likely_names) - set(likely_lists)) <= len(lists):
                return sign
            raise _doubt_error(places[likely_names[0]], likely_names[0], sign)
        few_items_in_many_lists = 0 < len(item_counts) <= len(lists)
        if likely_lists or few_items_in_many_lists:
            cell = next(iter(likely_lists or lists))
            raise _doubt_error(places[cell], cell, sign)
    return NO_SEPARATOR


def _find_joined(cells: Collection[str], known: Collection[str]) -> tuple[str, str] | None:
    """A cell in which known labels are joined by a sign that none of them holds, and that sign."""
    signs = _signs(cells) - _signs(known) if known else set()
    for sign in [each for each in SEPARATORS if each in signs] or [each for each in "# " if each in signs]:
        for cell in cells:
            if sign in cell and all(part in known for part in split(cell, sign)):
                return cell, sign
    return None


def _is_unbalanced(text: str) -> bool:
    return any(text.count(opening) != text.count(closing) for opening, closing in ("[]", "()", "{}", "<>"))


def _read_alike(
    places: dict[str, str], given: str | None, stored: str | None, known: Collection[str]
) -> tuple[dict[str, list[str]], str | None]:
    """`read_cells`, for cells that all have the same separator."""
    separator = given or stored
    # If training stored no separator, a sign that joins known labels in these cells can serve as one.
    if not given and stored in (None, NO_SEPARATOR) and (joined := _find_joined(places, known)):
        separator = joined[1] if joined[1] in SEPARATORS or not stored else stored
    labels_of = {cell: split(cell, separator or NO_SEPARATOR) for cell in places}
    if given == NO_SEPARATOR:
        return labels_of, given

    # A cell that has given only known labels is settled. Any other may be a list, or need a separator.
    folded = set(map(str.casefold, known))
    unsettled = [cell for cell in places if not folded.issuperset(map(str.casefold, labels_of[cell]))]
    bracketed = set(filter(_IN_BRACKETS.fullmatch, unsettled))
    lists = _read_lists(bracketed)
    plain = {cell: places[cell] for cell in unsettled if cell not in lists}
    if not given and not any(_IN_BRACKETS.fullmatch(label) or _PROGRAM_SYNTAX.search(label) for label in known):
        mostly_bracketed = 2 * len(bracketed) > len(places.keys() - {""})  # "(none)" among plain labels is a label.
        for cell, place in plain.items():
            if _PROGRAM_SYNTAX.search(cell) or (cell in bracketed and (mostly_bracketed or "," in cell)):
                raise _syntax_error(place, cell)
    if plain and not separator:
        separator = _guess_separator(plain, known)
        labels_of |= {cell: split(cell, separator) for cell in plain}

    # The separator must not cut brackets apart, as a comma would in "Drinks (tea, milk)".
    for cell in plain if separator == "," and not given else filter(bracketed.__contains__, plain):
        if any(map(_is_unbalanced, labels_of[cell])) and not _is_unbalanced(cell):
            raise _syntax_error(places[cell], cell)
    if stored and not given:
        unknown = {label: place for cell, place in plain.items() for label in labels_of[cell] if label not in known}
        if joined := _find_joined(unknown, known):  # This file has another separator than the training set.
            raise _doubt_error(unknown[joined[0]], *joined)
    return labels_of | lists, separator


def _group_by_separator(files: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    """Pools the files' `places`, except that files which each show a different separator stay apart."""
    shown = [_signs(cell for cell in file if not _IN_BRACKETS.fullmatch(cell)) & SEPARATORS.keys() for file in files]
    separators = [each for each in SEPARATORS if {each} in shown]
    if len(separators) < 2 or any(len(signs) > 1 for signs in shown):
        shown = [set() for _ in files]
    groups: list[dict[str, str]] = [{} for _ in range(max(1, len(separators)))]
    for file, signs in zip(files, shown, strict=True):
        group = groups[separators.index(min(signs)) if signs else 0]
        for cell, place in file.items():
            group.setdefault(cell, place)
    return list(filter(None, groups))


def read_cells(
    files: Sequence[dict[str, str]], given: str | None, stored: str | None, known: Collection[str]
) -> tuple[dict[str, list[str]], str | None]:
    """The labels in each cell, and the separator for later files, which is None if no cell needed one.

    Args:
        files: The `places` of each file.
        given: The user's separator, if any.
        stored: The training set's separator, if any.
        known: The labels of the model or of the training set.
    """
    # A mark of a missing value is never split, and its signs must not be taken for separators.
    labels_of = {mark: [mark] for mark in MISSING_MARKS}
    files = [{cell: place for cell, place in file.items() if cell not in MISSING_MARKS} for file in files]
    first, *others = _group_by_separator(files) or [{}]
    found, separator = _read_alike(first, given, stored, known)
    labels_of |= found
    for places in others:
        labels_so_far = dict.fromkeys(chain(known, *labels_of.values()))
        labels_of |= _read_alike(places, given, None, labels_so_far)[0]
    return labels_of, separator


def check_spaced_labels(documents: Sequence[list[str]], place: Callable[[int], str], known: Collection[str]) -> None:
    """Refuses labels that were split at spaces, if they look like a list of another kind.

    `Austin,_Texas` and `<http://example.org/a,b>` are labels, but `rain,`, `rain,fog` and `['rain'` are parts of lists.
    `place` says where the document of an index stands.
    """
    labels = set(chain.from_iterable(documents))
    doubtful = {label for label in labels if label not in known and not _TAG.fullmatch(label)}
    one_each = all(len(document) <= 1 for document in documents)
    suspects = {label: FASTTEXT_PREFIX for label in doubtful if FASTTEXT_PREFIX in label[1:]}
    for separator in ",;|":
        if lists := {label: label.split(separator) for label in doubtful if separator in label}:
            counts = Counter(chain(labels, known, *lists.values()))
            for label, parts in lists.items():
                if not all(parts) or all(counts[part] > 1 for part in parts) or (one_each and "_" not in label):
                    suspects[label] = separator

    if all(_IN_BRACKETS.fullmatch(" ".join(document)) for document in documents if document):
        for index, document in enumerate(documents):
            for label in filter(doubtful.__contains__, document):
                if label in suspects or _is_unbalanced(label) or _PROGRAM_SYNTAX.search(label):
                    line = " ".join(document)[:80]
                    raise InputError(f"{place(index)}: {line!r} is in brackets; put only spaces between labels")
    for index, document in enumerate(documents if suspects else []):
        for label in filter(suspects.__contains__, document):
            separator = suspects[label]
            raise SettingError(
                f"{place(index)}: the label {label[:80]!r} looks like part of a list with "
                f"{SEPARATORS.get(separator, 'prefixes')}; give {{}} {separator!r} if it is, or ' ' if they belong to "
                "the labels",
                "label_separator",
            )
