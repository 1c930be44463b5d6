"""Predictions as lines of JSON, or as a table for a spreadsheet.

A prediction begins with `(labels, scores)`. Its `evidence`, if it has any, holds for each label a list of
`{"text", "start", "end", "weight"}`.
"""

import csv
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, TextIO

from tae_fast.classify.data.layout import Record

# A spreadsheet may begin a formula at a cell's start, also if it splits on another delimiter than ours.
_BREAK = re.compile(r"[,;\t\r\n]")
# A sign and the blank stretch before it. A stretch is tried only from its start, or the time would be quadratic.
_FORMULA = re.compile(r"""[,;\s"](?<![\s"][\s"])[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20]""")
_NUMBER = re.compile(r"[-+]?[0-9.]+")
_json = json.JSONEncoder(default=str).encode  # an id in Parquet may be a date or a decimal


class JsonLines:
    def __init__(self, stream: TextIO, labels: Collection[str]) -> None:
        self.stream = stream
        self.quoted = {label: _json(label) for label in labels}

    def write(self, records: Sequence[Record], predictions: Sequence[Any]) -> None:
        lines = []
        for record, prediction in zip(records, predictions, strict=True):
            (labels, scores), evidence = prediction[:2], getattr(prediction, "evidence", None)
            start = "{" if record.id is None else f'{{"id": {_json(record.id)}, '
            end = "}" if evidence is None else f', "evidence": {_json(evidence)}}}'
            names, figures = map(self.quoted.__getitem__, labels), map("{:.6}".format, scores)
            lines.append(f'{start}"labels": [{", ".join(names)}], "scores": [{", ".join(figures)}]{end}\n')
        self.stream.write("".join(lines))


def inert(cell: str) -> str:
    """An apostrophe tells a spreadsheet that what follows is text."""
    if _NUMBER.fullmatch(cell):
        return cell
    return _FORMULA.sub(lambda found: _BREAK.sub(r"\g<0>'", found[0]), "," + cell.replace("\0", " "))[1:]


class Table:
    def __init__(self, stream: TextIO, labels: Collection[str], delimiter: str, evidence: bool = False) -> None:
        used = set("".join(labels))
        self.separator = next(mark for mark in "|;\n" if mark not in used or mark == "\n")
        self.evidence = evidence
        stream.write("\ufeff")  # Excel takes a file for UTF-8 only by this mark
        self.writer = csv.writer(stream, delimiter=delimiter)
        self.writer.writerow(["id", "text", "labels", "scores", *["evidence"] * evidence])

    def write(self, records: Sequence[Record], predictions: Sequence[Any]) -> None:
        join = self.separator.join
        for record, prediction in zip(records, predictions, strict=True):
            labels, scores = prediction[:2]
            texts = "" if record.id is None else str(record.id), record.text.strip(), join(labels)
            row = [*map(inert, texts), join(map("{:.6}".format, scores))]
            if self.evidence:
                words = (", ".join(each["text"] for each in found) for found in prediction.evidence)
                row.append(inert(join(each.replace(self.separator, " ") for each in words)))
            self.writer.writerow(row)
