import csv
import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tae_fast.classify.data import lines
from tae_fast.classify.data.corpus import Corpus, as_corpus, read_corpus
from tae_fast.classify.data.records import Layout, read_records
from tae_fast.classify.errors import InputError


class Dribble(io.BytesIO):
    def read1(self, size):
        return super().read1(1)


def records(content, labelled=True, stream=io.BytesIO, **layout):
    content = content.encode() if isinstance(content, str) else content
    return [record[1:] for record in read_records(stream(content), "in.csv", Layout(**layout), labelled)]


def file_corpus(folder, name, content, known=(), **layout):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_corpus(folder / name, "train", Layout(**layout), known)


def folder_corpus(folder, texts, labels, name="train_raw_texts.txt", known=(), **layout):
    (folder / name).write_bytes(texts)
    (folder / "train_labels.txt").write_bytes(labels)
    return read_corpus(folder, "train", Layout(**layout), known)


def strings(but=""):
    characters = st.sampled_from("\"',;|\t \n\\=") | st.characters(exclude_categories=["Cs", "Cc", "Cf"])
    return st.text(characters.filter(lambda character: character not in but), max_size=12).map(str.strip)


seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
STREAMS = st.sampled_from([io.BytesIO, Dribble])


@seeded
@given(
    st.lists(st.tuples(strings(), strings(), strings().filter(bool)), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    NEWLINES,
    STREAMS,
)
def test_random_tables_read_back(rows, delimiter, quoting, newline, stream):
    def line(row):
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter, quoting=quoting).writerow(row)
        return out.getvalue().removesuffix("\r\n") + newline

    content = "".join(map(line, [("Text", "LABELS", "id"), *rows]))
    assert records(content.encode("utf-8-sig"), stream=stream) == rows


@seeded
@given(st.lists(st.tuples(strings(), st.lists(strings()), strings() | st.integers())), st.booleans(), NEWLINES, STREAMS)
def test_random_jsonl_reads_back(rows, escaped, newline, stream):
    objects = [dict(zip(["Text", "labels", "ID"], row, strict=True)) for row in rows]
    content = "".join(json.dumps(one, ensure_ascii=escaped) + newline for one in objects)
    assert records(content, stream=stream, format="jsonl") == rows


@seeded
@given(st.lists(st.tuples(strings("\n"), st.lists(st.text("ab-é雪_", min_size=1), min_size=1))), NEWLINES, STREAMS)
def test_random_fasttext_and_plain_lines_read_back(rows, newline, stream):
    content = "".join("".join(f"__label__{label} " for label in labels) + text + newline for text, labels in rows)
    assert records(content, stream=stream, format="fasttext") == [(*row, None) for row in rows]
    content = "".join(text + newline for text, _ in rows)
    assert records(content, False, stream, format="lines") == [(text, None, None) for text, _ in rows]


CLEAN = 'id,text,labels\n0042,"Rain, and\nfog",weather\n7,A goal,sport|team games\n'
ROWS = [("Rain, and\nfog", "weather", "0042"), ("A goal", "sport|team games", "7")]


@pytest.mark.parametrize(
    "content, layout",
    [
        ('id;text;labels\r\n0042;"Rain, and\r\nfog";weather\r\n7;A goal;sport|team games', {}),
        ("My texts,,\n,,\nExported,today,\n" + CLEAN + ",,\n\n  \n", {}),
        ("sep=,\n" + CLEAN, {}),
        ('Labels , Text ,notes,ID,\nweather, "Rain, and\nfog",x,0042,\n\nsport|team games , A goal,,7,\n', {}),
        (CLEAN.replace("\n7", "\n\ufeffid,text,labels\n7"), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (
            CLEAN.replace("id,text,labels", "Nr,Body,Tags"),
            {"text_column": "body", "labels_column": "tags", "id_column": "nr"},
        ),
        (CLEAN.removeprefix("id,text,labels\n"), {"text_column": "2", "labels_column": "3", "id_column": "1"}),
        (CLEAN, {"text_column": "2", "labels_column": "3", "id_column": "1"}),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(content, layout):
    assert records(content, **layout) == records(CLEAN) == ROWS


def test_tables_that_need_no_quotes():
    assert records("Text\none, two; three\ntext\n", False) == [("one, two; three", None, None), ("text", None, None)]
    assert records("one, two;a\nthree;b\n", text_column="1", labels_column="2")[0] == ("one, two", "a", None)
    assert records('text\tlabels\n"Hi" he said\ta\n', format="tsv-unquoted") == [('"Hi" he said', "a", None)]


@pytest.mark.parametrize(
    "content, layout, message",
    [
        ("body,tags\na,b\n", {}, "no column 'text' among 'body', 'tags'.*text_column"),
        ("text,tags\na,b\n", {}, "no column 'labels'.*labels_column"),
        (CLEAN, {"id_column": "key"}, "no column 'key'.*id_column"),
        ("text,labels,text\na,b,c\n", {}, "line 1: more than one column is named 'text'"),
        (CLEAN + "8,one, two,sport\n", {}, "line 5: expected 3 cells, as on line 1, not 4"),
        (CLEAN + "8,one\ntwo,sport\n", {}, "line 5: expected 3 cells"),
        ("Title\n" + CLEAN + '8,"open,sport\n9,b,c\n', {}, "line 6: a cell opens with a quote"),
        ('text\tlabels\n"Hi" he said\ta\n', {}, "line 2: .*format tsv-unquoted"),
        ("a,b\n", {"text_column": "1"}, "labels_column must be a position too"),
        ("a,b\n", {"text_column": "1", "labels_column": "3"}, "columns 1 to 2, but labels_column is 3"),
        ("a,b;c\n", {"text_column": "1", "labels_column": "2"}, "',' or ';'.*delimiter"),
        (CLEAN.encode() + b"8,caf\xe9,a\n", {}, r"line 5: not UTF-8 \(byte 0xe9\).*encoding"),
        (CLEAN.encode("utf-16-le"), {}, "UTF-16"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "not text at all"),
        ("text,labels\n", {}, "holds no document"),
        ("", {}, "holds no document"),
        ("text,labels\na,\n", {}, "holds no label"),
        ('{"text": "a", "labels": []}\n{"text": \n', {"format": "jsonl"}, "line 2: not JSON"),
        ("[" * 100_000, {"format": "jsonl"}, "line 1: not JSON"),
        ('[{"text": "a"}]', {"format": "jsonl"}, "line 1: not a JSON object"),
        ('{"text": "a"}', {"format": "jsonl"}, "line 1 has no key 'labels' among 'text'"),
        ('{"text": ["a"], "labels": []}', {"format": "jsonl"}, "'text' must be a string"),
        ('{"text": "a", "labels": {"b": 1}}', {"format": "jsonl"}, "'labels' must be a list"),
        ('{"text": "a", "labels": ["\\ud83d"]}', {"format": "jsonl"}, "half of a character"),
        ("__label__a, __label__b rain\n", {"format": "fasttext"}, "line 1: the label 'a,'.*commas"),
        ("__label__a rain\n", {"format": "lines"}, "format .fasttext"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, layout, message):
    with pytest.raises(InputError, match=message):
        file_corpus(tmp_path, "in.csv", content, **layout)


@pytest.mark.parametrize(
    "content, form", [(CLEAN, "csv"), ('{"id": 1, "text": "a"}', "jsonl"), ("__label__a rain", "fasttext")]
)
def test_records_from_a_pipe_are_not_taken_for_plain_lines(content, form):
    def read(text, **layout):
        return list(read_records(io.BytesIO(text.encode()), "pipe", Layout(**layout), False))

    with pytest.raises(InputError, match=f"looks like {form}; give format {form}"):
        read(content)
    with pytest.raises(InputError, match="text_column needs format"):
        read(content, text_column="body")
    assert len(read(content, format="lines")) == len(content.splitlines())
    assert len(read("Call, text, or write\n" + content)) == 1 + len(content.splitlines())


def test_a_value_is_not_taken_for_the_header():
    with pytest.raises(InputError, match="no column 'text' among 'body', 'kind'"):
        records("body,kind\nhello,text\nbye,image\n", False)


@pytest.mark.parametrize("form, start, filler", [("lines", b"", b"x"), ("csv", b'text\n"', b"x" * 1023 + b"\n")])
def test_an_endless_record_is_refused_at_the_limit(form, start, filler):
    stream = io.BytesIO(start + filler * (2 * lines.LONGEST_RECORD // len(filler)))
    with pytest.raises(InputError, match="at most 16,777,216 characters"):
        list(read_records(stream, "in", Layout(form), False))
    assert stream.tell() <= lines.LONGEST_RECORD + 2 * lines.CHUNK


def test_long_records_and_long_files_of_carriage_returns_are_read():
    assert records("text\n" + "x" * 1_000_000, False) == [("x" * 1_000_000, None, None)]
    assert len(records((b"x" * 9999 + b"\r") * 2000, False, format="lines")) == 2000


def test_a_record_comes_before_anything_beyond_it_is_read():
    stream = Dribble('\ufefftext\n"é\n世"\nlast'.encode())
    assert next(read_records(stream, "pipe", Layout("csv"), False)).text == "é\n世"
    assert stream.read() == b"last"


@pytest.mark.parametrize(
    "cells, options, expected",
    [
        (["a|b c", "d", ""], {}, [["a", "b c"], ["d"], []]),
        (["b; a;", "a"], {}, [["a", "b"], ["a"]]),
        (["a, b", "b"], {}, [["a", "b"], ["b"]]),
        (["world news", "sports news", "tech"], {}, [["world news"], ["sports news"], ["tech"]]),
        (["['a', \"it's, so\"]", "['a' 'b']", "[]", "[1, 2]"], {}, [["a", "it's, so"], ["a", "b"], [], ["1", "2"]]),
        (["a b", "b"], {"label_separator": " "}, [["a", "b"], ["b"]]),
        (["a, b", "b"], {"label_separator": "none"}, [["a, b"], ["b"]]),
        (["Lee, Ann|b"], {"label_separator": "|"}, [["Lee, Ann", "b"]]),
        (["Lee, Bo|b"], {"known": ["Lee, Ann"]}, [["Lee, Bo", "b"]]),
        (["a, new"], {"known": ["a"]}, [["a", "new"]]),
        (["a new"], {"known": ["a"]}, [["a", "new"]]),
        (["café|cafe\u0301", "\u200ecafé", "a\u00a0b", "a b"], {}, [["café"], ["café"], ["a b"], ["a b"]]),
        (["café"], {"known": ["cafe\u0301"]}, [["cafe\u0301"]]),
        (["Art", "ART", "\uff21rt", "Art"], {}, [["Art"]] * 4),
        (["US", "us"], {"keep_label_case": True}, [["US"], ["us"]]),
        (
            [7, 7.0, float("nan"), None, np.array(["b", "a"]), {"x, y"}],
            {},
            [["7"], ["7"], [], [], ["a", "b"], ["x, y"]],
        ),
    ],
)
def test_the_labels_in_a_column(cells, options, expected):
    layout = Layout(**{name: value for name, value in options.items() if name != "known"})
    assert as_corpus(["text"] * len(cells), cells, layout, options.get("known", ())).labels == expected


@pytest.mark.parametrize(
    "cells, marks",
    [
        (["c", "a b", "a"], "spaces"),
        (["c", "a b", "b d", "a d"], "spaces"),
        (["c", "Lee, Ann", "Lee, Bo"], "commas"),
        (["c", "a, b|c"], "bars or the commas"),
    ],
)
def test_a_separator_in_doubt_is_asked_for(tmp_path, cells, marks):
    with pytest.raises(InputError, match=f"line 3: cannot tell whether the {marks} in .*label_separator"):
        file_corpus(tmp_path, "in.csv", "text,labels\n" + "".join(f'x,"{cell}"\n' for cell in cells))


@pytest.mark.parametrize("name", ["train_raw_texts.txt", "train_texts.txt"])
@pytest.mark.parametrize("start, newline, end", [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("", "\n", "")])
def test_ways_of_saving_a_corpus_folder(tmp_path, name, start, newline, end):
    texts = ["one", "", "a\rb\x0bc\x0cd\x1ce\x85f\u2028g\0h", "नमस्ते 世界"]
    labels = ["b a  b", "Austin,_Texas", "", "ярлык\ta"]
    files = [(start + newline.join(lines) + end).encode() for lines in (texts, labels)]
    assert folder_corpus(tmp_path, *files, name) == Corpus(texts, [["a", "b"], ["Austin,_Texas"], [], ["a", "ярлык"]])


@pytest.mark.parametrize(
    "texts, labels, message",
    [
        (b"a\nb\nc\n", b"x\ny\n", r"train_raw_texts.txt has 3 lines but .*train_labels.txt has 2"),
        (b"a\ncaf\xe9\n", b"x\ny\n", r"train_raw_texts.txt, line 2: not UTF-8 .*0xe9"),
        *[("да\n".encode(form), b"x\n", "raw_texts.txt .*UTF-16") for form in ("utf-16", "utf-16-le", "utf-16-be")],
        (b"", b"", "train_raw_texts.txt is empty"),
        (b"a\n", b"\n", "train_labels.txt holds no label"),
        (b"a\nb\n", b"x\nx, y\n", "train_labels.txt, line 2: the label 'x,' .*commas"),
        (b"a\nb\n", b"x\nx,y\n", "line 2: the label 'x,y' .*commas"),
    ],
)
def test_a_bad_corpus_folder_is_named_with_the_cause(tmp_path, texts, labels, message):
    with pytest.raises(InputError, match=message):
        folder_corpus(tmp_path, texts, labels)


def test_commas_in_a_corpus_folder_mean_what_the_user_or_the_model_says(tmp_path):
    assert folder_corpus(tmp_path, b"a", b"x, y z", label_separator=",").labels == [["x", "y z"]]
    assert folder_corpus(tmp_path, b"a", b"x, y", label_separator=" ").labels == [["x,", "y"]]
    assert folder_corpus(tmp_path, b"a", b"x, y", known=["x,"]).labels == [["x,", "y"]]
