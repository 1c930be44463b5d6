"""Predictions as lines of JSON, or as a table for a spreadsheet."""

import csv
import json
import re
from collections.abc import Collection, Sequence
from typing import TextIO

from tae_fast.classify.classifier import Prediction
from tae_fast.classify.data.records import Record

# Where a spreadsheet may begin a formula: at a cell's start, also if it splits on another delimiter than ours.
_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20])""")
_NUMBER = re.compile(r"[-+]?[0-9.]+")


class JsonLines:
    def __init__(self, stream: TextIO, labels: Collection[str]) -> None:
        self.stream = stream
        self.quoted = {label: json.dumps(label) for label in labels}

    def write(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> None:
        lines = []
        for record, (labels, scores) in zip(records, predictions, strict=True):
            start = "{" if record.id is None else f'{{"id": {json.dumps(record.id)}, '
            names, figures = map(self.quoted.__getitem__, labels), map("{:.6}".format, scores)
            lines.append(f'{start}"labels": [{", ".join(names)}], "scores": [{", ".join(figures)}]}}\n')
        self.stream.write("".join(lines))


def inert(cell: str) -> str:
    """An apostrophe tells a spreadsheet that what follows is text."""
    return cell if _NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell.replace("\0", " "))


class Table:
    def __init__(self, stream: TextIO, labels: Collection[str], delimiter: str) -> None:
        used = set("".join(labels))
        self.separator = next(mark for mark in "|;\n" if mark not in used or mark == "\n")
        stream.write("\ufeff")  # Excel takes a file for UTF-8 only by this mark
        self.writer = csv.writer(stream, delimiter=delimiter)
        self.writer.writerow(["id", "text", "labels", "scores"])

    def write(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> None:
        for record, (labels, scores) in zip(records, predictions, strict=True):
            texts = "" if record.id is None else str(record.id), record.text, self.separator.join(labels)
            self.writer.writerow([*map(inert, texts), self.separator.join(map("{:.6}".format, scores))])
