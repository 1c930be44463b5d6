"""Which of a file's named values are the text, the labels and the id: the same for tables, JSONL and Parquet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tae_fast.classify.data.labels import as_cell, as_flag, is_missing
from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.words import normalize
from tae_fast.classify.errors import InputError, SettingError

_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # the names under which pandas saves its row numbers


def plain(name: str) -> str:
    """What column names are compared by."""
    return " ".join(normalize(name).split())


def absent(place: object, wanted: str, names: Sequence[str], option: str, noun: str, more: str = "") -> SettingError:
    shown = ", ".join(repr(name[:30]) for name in names[:12])
    if option == "labels_column":
        more += ", once for each label if each has a column of 0 and 1"
    return SettingError(f"{place} has no {noun} {wanted!r} among {shown}; give its name as {{}}{more}", option)


@dataclass(frozen=True)
class Columns:
    """Positions in a row."""

    names: Sequence[str]
    texts: list[int]
    labels: list[int]  # none if they are not asked for, one that holds them, or one of 0 and 1 for each label
    id: int | None
    unless_flags: SettingError | None = None  # to raise if `labels` was not given, and proves to hold other values

    @classmethod
    def named(
        cls, names: Sequence[str], layout: Layout, labelled: bool, place: object, noun: str = "column"
    ) -> "Columns":
        """With no column "labels", all the columns that have no other use must be of 0 and 1."""
        plain_names = list(map(plain, names))

        def find(wanted: str, option: str | None) -> int | None:
            key = plain(wanted)
            matches = [index for index, name in enumerate(plain_names) if name == key]
            if len(matches) > 1 and len(matches := [index for index in matches if names[index] == wanted]) != 1:
                raise InputError(f"{place}: more than one {noun} is named {wanted!r}")
            if option and not matches:
                raise absent(place, wanted, names, option, noun)
            return matches[0] if matches else None

        def find_all(option: str) -> list[Any]:
            return [find(wanted, option) for wanted in layout.names(option)]

        texts, identifier = find_all("text_column"), find(layout.id_column or "id", layout.id_column and "id_column")
        rest = [at for at, name in enumerate(names) if at not in (*texts, identifier) and not _INDEX.fullmatch(name)]
        has_labels = layout.changes("labels_column") or "labels" in plain_names or "label" in plain_names
        if labelled and not has_labels and len(rest) > 1:
            return cls(names, texts, rest, identifier, absent(place, "labels", names, "labels_column", noun))
        return cls(names, texts, find_all("labels_column") if labelled else [], identifier)

    def record(self, row: Sequence[Any] | dict[int, Any], number: int, where: str) -> Record:
        """`where` and `number` are the row's place, such as "a.csv, line" and 7."""
        texts = []
        for at in self.texts:
            if not isinstance(text := row[at], str):
                if isinstance(text, list | dict | bool | bytes):
                    raise InputError(f"{where} {number}: {self.names[at]!r} must be a string")
                text = "" if is_missing(text) else str(text)
            texts.append(text)
        labels: str | list[str] | None = None
        if len(self.labels) > 1:
            labels = [self.names[at] for at in self.labels if self._is_set(row[at], at, number, where)]
        elif self.labels and (labels := as_cell(row[self.labels[0]])) is None:
            raise InputError(f"{where} {number}: {self.names[self.labels[0]]!r} must be a list of strings")
        return Record(number, "\n".join(texts), labels, None if self.id is None else row[self.id])

    def _is_set(self, value: object, at: int, number: int, where: str) -> bool:
        if (flag := as_flag(value)) is not None:
            return flag
        cause = f"{where} {number}: {self.names[at]!r} holds {str(value)[:30]!r}, not 0 or 1"
        if self.unless_flags:
            raise SettingError(f"{cause}, and {self.unless_flags.args[0]}", "labels_column")
        raise SettingError(f"{cause}; each of several {{}} names the column of one label", "labels_column")
