"""Labels as programs hold them, and the choice of one spelling for each label."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from tae_fast.classify.data.words import drop_invisible, unicode_form
from tae_fast.classify.errors import InputError

# R, pandas, databases and spreadsheets write these in place of a value that is missing.
MISSING_MARKS = frozenset(
    [
        *("NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "\\N", "(null)", "[NULL]"),
        *("#N/A", "#NA", "#NULL!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#DIV/0!"),
        *("#NV", "#N/D", "#N/B"),  # Excel writes #N/A so in German, in Spanish and Italian, and in Dutch.
    ]
)
# An address is a URI in angle brackets, as RDF and Annif write the ids of subjects.
ADDRESS = re.compile(r"<[A-Za-z][\w+.-]*:[^\s<>]+>")

_FLAGS = dict.fromkeys(["1", "1.0", "true"], True) | dict.fromkeys(["0", "0.0", "false", ""], False)
_MATRIX_ENTRY = re.compile(r"-?1(\.0*)?|0(\.\d*)?|true|false", re.IGNORECASE)
# pandas saves the number 2 as "2" or "2.0". It never writes "038.0" or "250.00", so those are codes and do not match.
_WHOLE_NUMBER = re.compile(r"(-?[1-9][0-9]*|0)(?:\.0)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_FLOAT32_LENGTH = 10  # Nine digits and a point are enough to write any float32.


def is_missing(value: object) -> bool:
    """Whether it is None, or what pandas puts in an empty cell."""
    return value is None or (isinstance(value, Number) and value != value) or type(value).__name__ == "NAType"


def as_written(number: float) -> float:
    """Undoes the widening of a float32, which turns 401.9 into 401.8999938964844. Other numbers stay as they are."""
    if len(str(number)) <= _FLOAT32_LENGTH or number.is_integer():
        return number
    narrow = np.float32(number)
    return float(str(narrow)) if float(narrow) == number else number


def _number_as_label(number: Any) -> str:
    if not isinstance(number, float | np.floating):
        return str(number)
    number = float(number)
    return str(int(number) if number.is_integer() else as_written(number))


def as_cell(value: Any) -> str | list[str] | None:
    """A string as it is, since it is still to be split, or else the labels in `value`. None if it holds no such."""
    if isinstance(value, str):
        return value
    items = value.tolist() if hasattr(value, "tolist") else value
    labels = []
    for item in items if isinstance(items, list | tuple | set | frozenset | range) else [items]:
        if isinstance(item, str):
            labels.append(str(item))
        elif not is_missing(item):
            if not isinstance(item, Number):
                return None
            labels.append(_number_as_label(item))
    return labels


def as_flag(value: object) -> bool | None:
    """Reads a cell of a label's column of 0 and 1. A missing value counts as 0, and any other value gives None."""
    missing = value in MISSING_MARKS if isinstance(value, str) else is_missing(value)
    return False if missing else _FLAGS.get(str(value).lower())


def is_matrix(documents: Sequence[list[str]]) -> bool:
    """Whether the documents' lists have an entry for each label, such as [0, 1, 1, 0], and so name no label."""
    lengths = set(map(len, documents)) - {0}
    return len(lengths) == 1 and lengths != {1} and all(map(_MATRIX_ENTRY.fullmatch, chain.from_iterable(documents)))


def _label_key(label: str, keep_case: bool) -> str:
    """The form that all the spellings of a label share."""
    key = " ".join((label if label.isascii() else unicode_form(drop_invisible(label))).split())
    if key.endswith(".0") and _WHOLE_NUMBER.fullmatch(key):
        return key[:-2]
    if key.endswith(">") and ADDRESS.fullmatch(key):
        key = key[1:-1]
    return key if keep_case else key.casefold()


def choose_spellings(counts: Counter[str], known: Collection[str] = (), keep_case: bool = False) -> dict[str, str]:
    """Maps each spelling in `counts` to its label, or to "" if it is blank.

    Spellings are one label if they differ only in letter case, Unicode's forms, white space, invisible characters,
    a whole number's ".0" or the brackets around an address. That label is spelled as in `known`, the labels of the
    model or the training set, or else in the commonest way.
    """
    chosen = {label: label for label in known}
    keys = {label: _label_key(label, keep_case) for label in counts if label not in chosen}
    if not keys:
        return chosen
    if _SURROGATE.search("".join(keys)):
        raise InputError(f"the label {next(filter(_SURROGATE.search, keys))[:80]!a} holds half of a character")
    by_key = {_label_key(label, keep_case): label for label in known}
    all_numbers = all(map(_WHOLE_NUMBER.fullmatch, counts))  # Beside 401.9, the code 401.0 keeps its spelling.
    if len(set(keys.values())) < len(keys):  # Some spellings compete, and the first in this order wins.
        keys = dict(sorted(keys.items(), key=lambda pair: (-counts[pair[0]], pair[0] != pair[1], pair[0])))
    for label, key in keys.items():
        spelling = key if all_numbers or label == key else " ".join(unicode_form(label, "NFC").split())
        chosen[label] = key and by_key.setdefault(key, spelling)
    return chosen


def unify(documents: Sequence[Iterable[str]], known: Collection[str] = (), keep_case: bool = False) -> list[list[str]]:
    """Each document's labels as `choose_spellings` spells them, sorted and with no repeats."""
    chosen = choose_spellings(Counter(chain.from_iterable(documents)), known, keep_case)
    return [sorted({chosen[label] for label in labels} - {""}) for labels in documents]
