"""Which of a file's columns hold the text, the labels and the id. The keys of JSONL count as columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tae_fast.classify.data.labels import as_cell, as_flag, is_missing
from tae_fast.classify.data.layout import Layout, Record
from tae_fast.classify.data.words import normalize
from tae_fast.classify.errors import InputError, SettingError

_PANDAS_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # pandas saves its row numbers under these names.


def column_key(name: str) -> str:
    """The form in which column names are compared: without regard to letter case and white space."""
    return " ".join(normalize(name).split())


def missing_column(
    place: object, wanted: str, names: Sequence[str], option: str, noun: str, hint: str = ""
) -> SettingError:
    """The error for a file whose columns, `names`, lack the one that `option` asks for.

    `noun` is "column" or "key", as the format calls it, and `hint` is added to the advice.
    """
    shown = ", ".join(repr(name[:30]) for name in names[:12])
    if option == "labels_column":
        hint += ", once for each label if each has a column of 0 and 1"
    return SettingError(f"{place} has no {noun} {wanted!r} among {shown}; give its name as {{}}{hint}", option)


@dataclass(frozen=True)
class Columns:
    """The positions of the text, the labels and the id in a row.

    Attributes:
        names: The names of all the row's columns.
        texts: The columns that are joined to make the text.
        labels: Empty if no labels are wanted, one column that holds them, or a column of 0 and 1 for each label.
        id: The column of the id, if there is one.
        error_unless_flags: Set where no column of labels was found, so that the spare columns are assumed to hold
            0 and 1. It is the error to raise if they hold anything else.
    """

    names: Sequence[str]
    texts: list[int]
    labels: list[int]
    id: int | None
    error_unless_flags: SettingError | None = None

    @classmethod
    def named(
        cls, names: Sequence[str], layout: Layout, labelled: bool, place: object, noun: str = "column"
    ) -> "Columns":
        """Finds the layout's columns among `names`. `place` and `noun` are for error messages."""
        keys = list(map(column_key, names))

        def find(wanted: str, option: str | None) -> int | None:
            """The column's position. It may be absent only if no `option` asks for it."""
            wanted_key = column_key(wanted)
            matches = [position for position, key in enumerate(keys) if key == wanted_key]
            if len(matches) > 1:
                matches = [position for position in matches if names[position] == wanted]
                if len(matches) != 1:
                    raise InputError(f"{place}: more than one {noun} is named {wanted!r}")
            if option and not matches:
                raise missing_column(place, wanted, names, option, noun)
            return matches[0] if matches else None

        def find_all(option: str) -> list[Any]:
            return [find(wanted, option) for wanted in layout.columns(option)]

        texts = find_all("text_column")
        identifier = find(layout.id_column, "id_column") if layout.id_column else find("id", None)
        used = {*texts, identifier}
        spare = [at for at, name in enumerate(names) if at not in used and not _PANDAS_INDEX.fullmatch(name)]
        has_labels = layout.is_given("labels_column") or "labels" in keys or "label" in keys
        if labelled and not has_labels and len(spare) > 1:
            return cls(names, texts, spare, identifier, missing_column(place, "labels", names, "labels_column", noun))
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
        """Whether `value`, from the column of 0 and 1 at position `at`, gives the row that column's label."""
        if (flag := as_flag(value)) is not None:
            return flag
        cause = f"{where} {number}: {self.names[at]!r} holds {str(value)[:30]!r}, not 0 or 1"
        if self.error_unless_flags:
            raise SettingError(f"{cause}, and {self.error_unless_flags.args[0]}", "labels_column")
        raise SettingError(f"{cause}; each of several {{}} names the column of one label", "labels_column")
