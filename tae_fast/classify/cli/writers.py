"""What `predict` writes: lines of JSON, or a table for a spreadsheet."""

import csv
import re
from collections.abc import Sequence
from typing import Any, TextIO

from tae_fast.classify.answers import format_score, json_answer
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.layout import Record
from tae_fast.classify.data.words import whole_glyphs
from tae_fast.classify.errors import SettingError

MAX_CELL_LENGTH = 32_767  # Excel spills the rest of a longer cell into new rows. It counts in UTF-16's units.
MAX_SHEET_ROWS = 1 << 20  # Excel and LibreOffice load no more rows than this.
CUT_MARK = " [cut]"

# A spreadsheet begins a new cell after any of these, if it splits on another delimiter than ours.
_CELL_BREAK = re.compile(r"[,;\t\r\n]")
# This matches a sign that begins a formula, with the break, spaces and quotes before it. The look-behind tries a blank
# stretch only from its start, without which the time would be quadratic.
_FORMULA = re.compile(r"""[,;\s"](?<![\s"][\s"])[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20]""")
_NUMBER = re.compile(r"[-+]?[0-9.]+")


def escape_formulas(cell: str) -> str:
    """Puts an apostrophe wherever a formula could begin. It tells a spreadsheet that what follows is text."""
    if _NUMBER.fullmatch(cell):
        return cell
    # A comma is put in front for the search, so that the cell's own start counts as a break too.
    return _FORMULA.sub(lambda found: _CELL_BREAK.sub(r"\g<0>'", found[0]), "," + cell.replace("\0", " "))[1:]


def _fits(cell: str) -> bool:
    return 2 * len(cell) <= MAX_CELL_LENGTH or len(cell.encode("utf-16-le", "replace")) <= 2 * MAX_CELL_LENGTH


def _cut(cell: str) -> str:
    """As many whole glyphs as fit into a cell with `CUT_MARK`, and that mark."""
    room = MAX_CELL_LENGTH - len(CUT_MARK)
    end = len(cell[:room].encode("utf-16-le", "replace")[: 2 * room].decode("utf-16-le", "ignore"))
    [(end, _)] = whole_glyphs(
        cell[: end + 2], [(end, end + 1)]
    )  # The cut moves to the start of the glyph that it hits.
    return cell[:end] + CUT_MARK


class JsonLinesWriter:
    def __init__(self, stream: TextIO, classifier: Classifier) -> None:
        self.stream, self.classifier = stream, classifier

    def write(self, records: Sequence[Record], predictions: Sequence[Any]) -> None:
        pairs = zip(records, predictions, strict=True)
        self.stream.write("".join([json_answer(each, self.classifier, record.id) + "\n" for record, each in pairs]))

    def remarks(self) -> list[str]:
        return []


class TableWriter:
    """Writes a header, and then a row for each record. `evidence` says whether the predictions will have any."""

    def __init__(self, stream: TextIO, classifier: Classifier, delimiter: str, evidence: bool = False) -> None:
        self.classifier, self.rows, self.cut_texts = classifier, 0, 0
        signs = set("".join([*classifier.labels, *(names[0] for names in classifier.label_names.values())]))
        self.separator = next((sign for sign in "|;" if sign not in signs), "\n")
        self.header = ["id", "text", "labels", "names", "scores", "evidence"]
        if not classifier.label_names:
            self.header.remove("names")
        if not evidence:
            self.header.remove("evidence")
        stream.write("\ufeff")  # Excel takes a file for UTF-8 only by this mark.
        self.writer = csv.DictWriter(stream, self.header, delimiter=delimiter)
        self.writer.writeheader()

    def _row(self, record: Record, prediction: Any) -> dict[str, str]:
        join = self.separator.join
        row = {
            "id": "" if record.id is None else str(record.id),
            "text": record.text.strip(),
            "labels": join(prediction.labels),
            "scores": join(map(format_score, prediction.scores)),
        }
        if "names" in self.header:
            row["names"] = join(map(self.classifier.name_of, prediction.labels))
        if "evidence" in self.header:
            words = (", ".join(span["text"] for span in spans) for spans in prediction.evidence)
            row["evidence"] = join(each.replace(self.separator, " ") for each in words)
        return {column: escape_formulas(cell) for column, cell in row.items()}

    def write(self, records: Sequence[Record], predictions: Sequence[Any]) -> None:
        for record, prediction in zip(records, predictions, strict=True):
            row = self._row(record, prediction)
            self.rows += 1
            if not _fits(row["text"]):  # The text is only a copy of the input, so it may be cut.
                row["text"] = _cut(row["text"])
                self.cut_texts += 1
            for column, cell in row.items():
                if not _fits(cell):
                    raise SettingError(
                        f"answer {self.rows:,} has more in its column {column!r} than the {MAX_CELL_LENGTH:,} "
                        "characters of a spreadsheet's cell; lower {}, or give {} a .jsonl file",
                        "top_k",
                        "out",
                    )
            self.writer.writerow(row)

    def remarks(self) -> list[str]:
        """Lines that tell the user what a spreadsheet will not show."""
        remarks = []
        if self.cut_texts:
            remarks.append(
                f"{self.cut_texts:,} of {self.rows:,} texts are longer than the {MAX_CELL_LENGTH:,} characters of a "
                f"spreadsheet's cell; their copies in the table end in{CUT_MARK}, which changes no label"
            )
        if self.rows >= MAX_SHEET_ROWS:
            remarks.append(f"a spreadsheet will load only {MAX_SHEET_ROWS - 1:,} of these {self.rows:,} answers")
        return remarks
