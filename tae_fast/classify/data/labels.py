"""Labels as programs hold them, and the one spelling of each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from numbers import Number
from typing import Any

from tae_fast.classify.data.words import INVISIBLE, compose
from tae_fast.classify.errors import InputError

_FLAGS = dict.fromkeys(["1", "1.0", "true"], True) | dict.fromkeys(["0", "0.0", "false", ""], False)
_SCORE = re.compile(r"-?1(\.0*)?|0(\.\d*)?|true|false", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?[1-9][0-9]*|0)(?:\.0)?")  # as pandas saves one; the codes 038.0 and 250.00 are none
_HALF = re.compile("[\ud800-\udfff]")


def is_missing(value: object) -> bool:
    """None, and what pandas puts in an empty cell."""
    return value is None or (isinstance(value, Number) and value != value) or type(value).__name__ == "NAType"


def as_cell(value: Any) -> str | list[str] | None:
    """A string, which is still to be split, or else the labels in a value. None if it holds something else."""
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
            labels.append(str(int(item) if isinstance(item, float) and item.is_integer() else item))
    return labels


def as_flag(value: object) -> bool | None:
    """A value in a label's column of 0 and 1. None if it is neither."""
    return _FLAGS.get("" if not isinstance(value, str) and is_missing(value) else str(value).lower())


def is_matrix(documents: Sequence[list[str]]) -> bool:
    """Whether the lists have an entry for each label, such as [0, 1, 1, 0], and so name none."""
    lengths = set(map(len, documents)) - {0}
    return len(lengths) == 1 and lengths != {1} and all(map(_SCORE.fullmatch, chain.from_iterable(documents)))


def unify(documents: Sequence[Iterable[str]], known: Collection[str] = (), keep_case: bool = False) -> list[list[str]]:
    """Each document's labels, sorted and with no repeats. `known` is the labels of the model or the training set.

    Spellings that differ only in letter case, Unicode's forms, white space, invisible characters or a whole number's
    ".0" become one: the known one, or else the commonest.
    """

    def identity(label: str) -> str:
        plain = " ".join((label if label.isascii() else compose(INVISIBLE.sub("", label))).split())
        if plain.endswith(".0") and _WHOLE_NUMBER.fullmatch(plain):
            return plain[:-2]
        return plain if keep_case else plain.casefold()

    counts = Counter(chain.from_iterable(documents))
    chosen = {label: label for label in known}
    new = {label: identity(label) for label in counts.keys() - chosen}
    spellings = {identity(label): label for label in known} if new else {}
    numbers = all(map(_WHOLE_NUMBER.fullmatch, counts))  # beside 401.9, the code 401.0 keeps its spelling
    for label in sorted(new, key=lambda label: (-counts[label], label != new[label], label)):
        if _HALF.search(label):
            raise InputError(f"the label {label[:80]!a} holds half of a character")
        spelling = new[label] if numbers else " ".join(compose(label, "NFC").split())
        chosen[label] = new[label] and spellings.setdefault(new[label], spelling)
    return [sorted({chosen[label] for label in labels} - {""}) for labels in documents]
