"""What `predict` writes."""

import csv
import io
import json
from datetime import date
from types import SimpleNamespace

import pytest

from tae_fast.classify.classifier import Explained, Prediction
from tae_fast.classify.cli import writers
from tae_fast.classify.cli.writers import MAX_CELL_LENGTH, JsonLinesWriter, TableWriter, escape_formulas
from tae_fast.classify.data.layout import Record
from tae_fast.classify.errors import InputError

PLAIN = Prediction(["a", 'b"'], [0.75, 0.5])
SPANS = [{"text": "=1|2", "start": 0, "end": 4, "weight": 0.5}, {"text": "雪", "start": 5, "end": 6, "weight": 0.25}]
EXPLAINED = Explained(*PLAIN, [SPANS, []])
RECORD = Record(1, "=1|2 雪", None, date(2020, 1, 2))


def classifier(**names):
    """As much of one as a writer reads."""
    return SimpleNamespace(labels=PLAIN.labels, label_names=names, name_of=lambda label: names.get(label, [label])[0])


def table(records, predictions, evidence=False, **names):
    writer = TableWriter(out := io.StringIO(), classifier(**names), ",", evidence)
    writer.write(records, predictions)
    return list(csv.DictReader(io.StringIO(out.getvalue()[1:]))), writer.remarks()


def test_json_lines_hold_evidence_only_where_there_is_some():
    JsonLinesWriter(out := io.StringIO(), classifier()).write([RECORD] * 2, [PLAIN, EXPLAINED])
    plain = {"id": "2020-01-02", **PLAIN._asdict()}
    assert list(map(json.loads, out.getvalue().splitlines())) == [plain, {**plain, "evidence": EXPLAINED.evidence}]


def test_a_table_s_evidence_holds_no_formula_and_is_in_the_order_of_the_labels():
    [row], remarks = table([RECORD], [EXPLAINED], evidence=True)
    assert (row["labels"], row["evidence"], remarks) == ('a|b"', "'=1 2, 雪|", [])


def test_names_stand_beside_their_labels():
    names = {"a": ["=Art|é", "Kunst;"]}
    JsonLinesWriter(out := io.StringIO(), classifier(**names)).write([RECORD], [PLAIN])
    assert json.loads(out.getvalue())["names"] == ["=Art|é", 'b"']
    [row], _ = table([RECORD], [PLAIN], **names)
    assert list(row.items())[2:] == [("labels", 'a;b"'), ("names", "'=Art|é;b\""), ("scores", "0.75;0.5")]


@pytest.mark.parametrize("glyph", ["a", "😀", "👍🏽", "e\u0301\u0316", "🇩🇪"])
def test_a_text_too_long_for_a_cell_is_cut_between_glyphs_and_reported(glyph):
    fitting = MAX_CELL_LENGTH // (len(glyph.encode("utf-16-le")) // 2)
    (whole, cut), [remark] = table([Record(1, glyph * fitting), Record(2, glyph * (fitting + 1))], [PLAIN] * 2)
    assert whole["text"] == glyph * fitting
    assert cut["text"].replace(glyph, "") == " [cut]" and cut["labels"] == whole["labels"]
    assert MAX_CELL_LENGTH - 4 < len(cut["text"].encode("utf-16-le")) // 2 <= MAX_CELL_LENGTH
    assert remark.startswith("1 of 2 texts are longer")


def test_the_apostrophes_count_toward_a_cell_s_length():
    [row], _ = table([Record(1, ",=" * 16_000)], [PLAIN])
    assert len(row["text"]) == MAX_CELL_LENGTH


def test_an_answer_too_long_for_a_cell_is_refused():
    with pytest.raises(InputError, match=r"answer 1 .* 'scores' .* lower top_k"):
        table([RECORD], [Prediction(["a"] * 4000, [0.123456] * 4000)])


def test_more_rows_than_a_spreadsheet_loads_are_reported(monkeypatch):
    monkeypatch.setattr(writers, "MAX_SHEET_ROWS", 3)
    assert table([RECORD] * 2, [PLAIN] * 2)[1] == []
    assert table([RECORD] * 3, [PLAIN] * 3)[1] == ["a spreadsheet will load only 2 of these 3 answers"]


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
    assert escape_formulas(cell) == expected


def test_a_million_line_breaks_are_written():
    """In quadratic time, this would take hours."""
    text = "rain" + "\n" * 1_000_000 + "fog"
    assert escape_formulas(text) == text
