import csv
import gzip
import io
import json
from argparse import ArgumentParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classify.reading import Dribble, file_corpus, folder_corpus, records
from tae_fast.classify.cli.file_options import add_file_options
from tae_fast.classify.data import lines
from tae_fast.classify.data.corpus import Corpus, as_corpus, as_texts
from tae_fast.classify.data.records import Layout, read_records
from tae_fast.classify.data.words import split_words
from tae_fast.classify.errors import InputError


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
    assert records(content.encode("utf-8-sig"), stream=stream, format="csv") == rows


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
        (CLEAN.replace("r\n", "r\r\r\n").replace("s\n", "s\r\r\n"), {}),
        *[
            (
                title + CLEAN.removeprefix("id,text,labels\n"),
                {"text_column": "2", "labels_column": "3", "id_column": "1"},
            )
            for title in ("My texts,,\n", "My texts,,\nExported,today,\n,,\n", "My texts,,\n\n")
        ],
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
        ('text\tlabels\n"Rain\ta\ngoal\tb\n\nfell 5"\tc\n', {}, "line 2: .* 4 lines that look like rows.*tsv-unquoted"),
        ('labels\ttext\na\t"Rain\nc\tfell 5"\n', {}, "line 2: .* 2 lines that look like rows"),
        ("My texts,\nrain,a\ngoal,b\n", {"text_column": "1", "labels_column": "2"}, "line 1: .* a title or a record"),
        (
            "text,a,b,date\nrain,1,0,today\n",
            {},
            "line 2: 'date' holds 'today'.*no column 'labels' .*once for each label",
        ),
        ("text,label,is_test\nrain,1,0\n", {}, "no column 'labels'"),
        ("text,a,b\nrain,1,0\nfog,-1,-1\n", {"labels_column": ["a", "b"]}, "line 3: 'a' holds '-1'"),
        ("rain,1,0\n", {"text_column": "1", "labels_column": ["2", "3"]}, "need a header"),
        ("title,labels\na,b\n", {"text_column": ["title", "body"]}, "no column 'body'"),
        (
            '{"text": "a", "labels": []}\n{"text": "b", "x": 1, "y": 0}',
            {"format": "jsonl"},
            "line 2 has no key 'labels'",
        ),
        ('{"text": "a", "labels": [0, 1, 1]}', {"format": "jsonl"}, "matrix of 0 and 1"),
        ("__label__a__label__b rain\n", {"format": "fasttext"}, "line 1: .*label_separator '__label__'"),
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
    assert stream.tell() <= lines.LONGEST_RECORD + 2 * lines.CHUNK_BYTES


def test_long_records_and_long_files_of_carriage_returns_are_read():
    assert records("text\n" + "x" * 1_000_000, False) == [("x" * 1_000_000, None, None)]
    assert len(records((b"x" * 9999 + b"\r") * 2000, False, format="lines")) == 2000


def test_a_record_comes_before_anything_beyond_it_is_read():
    stream = Dribble('\ufefftext\n"é\n世"\nlast'.encode())
    assert next(read_records(stream, "pipe", Layout("csv"), False)).text == "é\n世"
    assert stream.read() == b"last"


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
        (b"a\nb\n", b"['x']\n['x' 'y']\n", "line 1: .* is in brackets"),
        (b"a\nb\n", b"0 1 1\n1 0 0\n", "matrix of 0 and 1"),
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


def test_a_tsv_may_quote_line_breaks():
    content = 'text\tlabels\n"Dear Ann,\n\nrain"\ta\n'
    assert records(content) == [("Dear Ann,\n\nrain", "a", None)]
    assert records('labels\ttext\na\t"if x:\n\ty"\n') == [("if x:\n\ty", "a", None)]
    assert records('labels\ttext\na\t"x\ny\tz"\n', format="csv") == [("x\ny\tz", "a", None)]


@pytest.mark.parametrize(
    "content, layout, texts",
    [
        ('text\nrain\n""\n\n"a\n\nb"\nfog\n""\n\n', {}, ["rain", "", "", "a\n\nb", "fog", ""]),
        ("text\r\n\r\nrain\r\n", {}, ["", "rain"]),
        ("text\r\r\nrain\r\r\nfog\r\r\n", {}, ["rain", "fog"]),
        ('""\nrain\n\nfog\n', {"text_column": "1"}, ["", "rain", "", "fog"]),
    ],
)
def test_an_empty_text_in_a_table_of_one_column_keeps_its_place(content, layout, texts):
    assert [text for text, _, _ in records(content, False, **layout)] == texts


def test_a_first_record_without_labels_is_no_title():
    assert len(records("rain,\ngoal,b\nfog,\n", text_column="1", labels_column="2")) == 3


@pytest.mark.parametrize("stream", [io.BytesIO, Dribble])
@pytest.mark.parametrize(
    "form, content, text",
    [
        ("csv", 'id,text\r\n1," rain\r\n\r\nfog "\r\n', " rain\r\n\r\nfog "),
        ("csv", "id,text\n1,  rain\n", "  rain"),
        ("csv", 'id, text\n1, " rain, fog"\n', " rain, fog"),
        ("tsv-unquoted", 'text\tid\n "rain"\t1\n', ' "rain"'),
        ("jsonl", '{"text": "\\n rain"}', "\n rain"),
        ("lines", "\ufeff\t rain\r\n", "\t rain"),
        ("fasttext", "__label__a rain\n", "           rain"),
    ],
)
def test_a_text_to_predict_keeps_every_character_in_its_place(form, content, text, stream):
    assert [record[0] for record in records(content, False, stream, format=form)] == [text]


def test_texts_from_python_keep_their_places_but_a_corpus_is_stripped(tmp_path):
    assert as_texts([" rain\n", None]) == [" rain\n", ""]
    read = file_corpus(tmp_path, "in.jsonl", '{"text": " rain ", "labels": "a"}')
    assert read.digest() == as_corpus([" rain\n"], ["a"]).digest() == Corpus(["rain"], [["a"]]).digest()


@pytest.mark.parametrize(
    "content, layout",
    [
        ("Body,labels,title\nand fog,a,Rain\n", {"text_column": ["title", "body"]}),
        ("and fog,a,Rain\n", {"text_column": ["3", "1"], "labels_column": "2"}),
        ('{"body": "and fog", "labels": "a", "title": "Rain"}', {"text_column": ["title", "body"], "format": "jsonl"}),
    ],
)
def test_several_text_columns_are_read_in_the_order_given(content, layout):
    assert records(content, **layout) == [("Rain\nand fog", "a", None)]


def test_repeated_options_reach_the_layout():
    parser = ArgumentParser()
    add_file_options(parser)
    options = parser.parse_args(
        ["--text-column", "b", "--text-column", "a", "--labels-column", "x", "--labels-column", "y"]
    )
    assert records("a,b,x,y\none,two,0,1\n", **vars(options)) == [("two\none", ["y"], None)]


@pytest.mark.parametrize(
    "content, layout",
    [
        ("id,text,Fine art,sport\n1,a,1,0\n2,b,0,0\n3,c,1,1\n", {}),
        ("Title,,,\n,text,Fine art,sport\n0,a,1.0,FALSE\n1,b,,FALSE\n2,c,1.0,TRUE\n", {}),
        ("text,Fine art,sport,new\na,1,0,1\nb,0,0,1\nc,1,1,x\n", {"labels_column": ["fine art", "sport"]}),
        (
            '{"text": "a", "Fine art": 1, "sport": false}\n{"sport": 0, "Fine art": null, "text": "b"}\n'
            '{"text": "c", "Fine art": 1.0, "sport": true}',
            {"format": "jsonl"},
        ),
    ],
)
def test_a_column_of_0_and_1_for_each_label(tmp_path, content, layout):
    expected = Corpus(["a", "b", "c"], [["Fine art"], [], ["Fine art", "sport"]])
    assert file_corpus(tmp_path, "in.csv", content, **layout) == expected


def test_rows_that_repeat_an_id_and_its_text_are_one_document(tmp_path):
    content = "id,text,labels\n1,rain,a\n2,rain,c\n1,rain,b\n1,goal,d\n,fog,a\n,fog,b\n"
    expected = Corpus(["rain", "rain", "goal", "fog", "fog"], [["a", "b"], ["c"], ["d"], ["a"], ["b"]])
    assert (corpus := file_corpus(tmp_path, "in.csv", content)) == expected
    assert corpus.unmerged.labels == [[label] for label in "acbdab"]


def test_prodigy_s_answers_are_obeyed(tmp_path):
    rows = ["rain a accept", "rain b reject", "rain c accept", "goal a reject", "fog a ignore"]
    content = "\n".join(json.dumps(dict(zip(["text", "label", "answer"], row.split(), strict=True))) for row in rows)
    assert file_corpus(tmp_path, "in.jsonl", content, labels_column="label") == Corpus(
        ["rain", "goal"], [["a", "c"], []]
    )
    assert file_corpus(tmp_path, "in.jsonl", content, labels_column="answer").labels[-1] == ["ignore"]
    assert len(records(content, False, format="jsonl")) == 5


def test_half_a_character_is_no_part_of_a_word():
    [(text, _, _)] = records('{"text": "rain\\ud83d \\ude00 fog"}', False, format="jsonl")
    assert split_words(text, "spaces") == split_words(text) == ["rain", "fog"]


ANNIF = 'Rain, fog\t<x:1> <x:2>\n"Hi" he said; 5"\t<x:1>\n"Open\t\nA goal\t<x:2>\t<x:3>\r\n"a ""b"""\t<x:3>\n'


@pytest.mark.parametrize("layout", [{}, {"text_column": "1", "labels_column": "2"}], ids=["plain", "positions"])
def test_annif_s_corpus_is_read_as_it_is(tmp_path, layout):
    texts = ["Rain, fog", '"Hi" he said; 5"', '"Open', "A goal", 'a "b"']
    labels = [["<x:1>", "<x:2>"], ["<x:1>"], [], ["<x:2>", "<x:3>"], ["<x:3>"]]
    assert file_corpus(tmp_path, "in.tsv", ANNIF, **layout) == Corpus(texts, labels)
    assert [text for text, _, _ in records(ANNIF, False, format="tsv", **layout)] == texts
    quoted = ANNIF + '"two\nlines"\t<x:1>\n'
    assert file_corpus(tmp_path, "in.tsv", quoted, **layout).texts[-1] == "two\nlines"
