"""What `predict` writes."""

import csv
import io
import json
from datetime import date

import pytest

from tae_fast.classify.cli.answers import JsonLines, Table, inert
from tae_fast.classify.data.layout import Record


class Explained(tuple):
    evidence = (
        [{"text": "=1|2", "start": 0, "end": 4, "weight": 0.5}, {"text": "雪", "start": 5, "end": 6, "weight": 0.25}],
        [],
    )


PLAIN = ["a", 'b"'], [0.75, 0.5]
RECORD = Record(1, "=1|2 雪", None, date(2020, 1, 2))


def test_json_lines_hold_evidence_only_where_there_is_some():
    JsonLines(out := io.StringIO(), PLAIN[0]).write([RECORD] * 2, [PLAIN, Explained(PLAIN)])
    plain = {"id": "2020-01-02", "labels": PLAIN[0], "scores": PLAIN[1]}
    assert list(map(json.loads, out.getvalue().splitlines())) == [plain, {**plain, "evidence": [*Explained.evidence]}]


def test_a_table_s_evidence_is_inert_and_in_the_order_of_the_labels():
    Table(out := io.StringIO(), PLAIN[0], ",", evidence=True).write([RECORD], [Explained(PLAIN)])
    [row] = csv.DictReader(io.StringIO(out.getvalue()))
    assert (row["labels"], row["evidence"]) == ('a|b"', "'=1 2, 雪|")


@pytest.mark.parametrize(
    "cell, expected",
    [
        (' "=1', "' \"=1"),
        ("a \r\n\t-b", "a \r'\n'\t'-b"),
        ("a,,+b;@c", "a,,'+b;'@c"),
        ("a - b=c", "a - b=c"),
        ("-7", "-7"),
    ],
)
def test_an_apostrophe_stands_wherever_a_formula_could_begin(cell, expected):
    assert inert(cell) == expected


def test_a_million_line_breaks_are_written():
    """In quadratic time, this would take hours."""
    text = "rain" + "\n" * 1_000_000 + "fog"
    assert inert(text) == text
