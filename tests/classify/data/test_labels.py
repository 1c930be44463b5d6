"""How the labels in a column are read, and how that rule holds for later files."""

import json

import numpy as np
import pytest

from classify.reading import file_corpus, folder_corpus
from tae_fast.classify.data.corpus import Corpus, as_corpus
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.errors import InputError

LISTS = [["art"], ["art", "fog"], ["fog", "sport", "tea"], ["art", "tea"], ["sport"]]


def column(cells, known=(), **layout):
    return as_corpus(["text"] * len(cells), cells, Layout(**layout), known)


def later(first, cells, **layout):
    trained = column(first, **layout)
    return column(cells, trained.label_set(), stored_rule=json.loads(json.dumps(trained.rule))).labels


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
        (["a new", "a b"], {"known": ["a", "b"]}, [["a", "new"], ["a", "b"]]),
        (["a#b", "c"], {"label_separator": "#"}, [["a", "b"], ["c"]]),
        (["__label__a__label__b"], {"label_separator": "__label__"}, [["a", "b"]]),
        (["['a']", "[b]"], {"label_separator": "none"}, [["['a']"], ["[b]"]]),
        (['["a\\/b", "\\ud83d\\ude00", 1.10, null]'], {}, [["1.10", "a/b", "\U0001f600"]]),
        (["(no genres listed)", "a|b", "c"], {}, [["(no genres listed)"], ["a", "b"], ["c"]]),
        (["2.0", "3.0", "2", "[2.0, 4]"], {}, [["2"], ["3"], ["2"], ["2", "4"]]),
        (["2", "3"], {"known": ["2.0", "3.0"]}, [["2.0"], ["3.0"]]),
        (["2.0", "a"], {"known": ["2", "a"]}, [["2"], ["a"]]),
        (["401.0|401.9", "250|250.00", "038|038.0"], {}, [["401.0", "401.9"], ["250", "250.00"], ["038", "038.0"]]),
        (["(250.00, 401.90)", "[1.10 1.1]", "[2. 3.]"], {}, [["250.00", "401.90"], ["1.1", "1.10"], ["2", "3"]]),
        (["0", "1", "[0, 1]"], {}, [["0"], ["1"], ["0", "1"]]),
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
        (["c", "c#d"], "signs '#'"),
        (["c", "c/d", "d"], "signs '/'"),
        (["e", "a+b", "b+c", "a+c"], "signs '[+]'"),
    ],
)
def test_a_separator_in_doubt_is_asked_for(tmp_path, cells, marks):
    with pytest.raises(InputError, match=f"line 3: cannot tell whether the {marks} in .*label_separator"):
        file_corpus(tmp_path, "in.csv", "text,labels\n" + "".join(f'x,"{cell}"\n' for cell in cells))


@pytest.mark.parametrize(
    "form",
    [str, json.dumps, tuple, set, np.array, lambda row: row[0] if len(row) == 1 else row],
)
def test_a_literal_is_read(form):
    assert column([str(form(row)) for row in LISTS]).labels == LISTS


@pytest.mark.parametrize(
    "form",
    [
        lambda row: f"[{', '.join(row)}]",
        lambda row: f"[{' '.join(row)}]",
        lambda row: f"[{row[0]}]",
        lambda row: "{" + ",".join(row) + "}",
        lambda row: str([f"np.str_({label!r})" for label in row]).replace('"', ""),
        lambda row: repr(np.array(row)),
        lambda row: json.dumps({"choices": row}),
        lambda row: json.dumps(dict.fromkeys(row, 1)),
        lambda row: str([[label] for label in row]),
        lambda row: str(row)[:-1],
        lambda row: str(row)[1:-1],
        lambda row: f"List({', '.join(row)})",
        lambda row: f"<{', '.join(row)}>",
        lambda row: "".join(f"__label__{label}" for label in row),
        "#".join,
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_other_ways_of_writing_a_list_are_refused(form, trained):
    known, rule = (["art", "fog", "sport", "tea"], column(["a|b"]).rule) if trained else ((), None)
    with pytest.raises(InputError, match=r"labels\[\d\]: .*label_separator"):
        column([form(row) for row in LISTS], known, stored_rule=rule)


def test_a_separator_does_not_cut_brackets_apart():
    with pytest.raises(InputError, match="would become part of the labels"):
        column(["[a, b]", "[a]"], label_separator=",")
    with pytest.raises(InputError, match="would become part of the labels"):
        column(["a, b", "a", "b, drinks (tea, milk)"])


def test_signs_in_names_stay():
    names = ["C", "C#", "C++", "R&D", "TCP/IP", "sport", "sport/golf", "[deleted]", "<unk>", "Mercury (planet)", ":)"]
    assert column(names).labels == [[name] for name in names]


@pytest.mark.parametrize("form", [str, lambda row: str(np.array(row, float)), lambda row: [bit == 1 for bit in row]])
def test_a_vector_of_0_and_1_is_not_two_labels(form):
    with pytest.raises(InputError, match="matrix of 0 and 1"):
        column([form(row) for row in ([0, 1, 1, 0], [1, 0, 0, 0])])


def test_a_dataframe_of_0_and_1_names_its_labels():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"art": [1, 0, 1], "fog": [False, False, True], 7: [None, 1.0, 0.0]}, index=[5, 3, 9])
    assert column(table).labels == [["art"], ["7"], ["art", "fog"]]
    with pytest.raises(InputError, match=r"labels\['text'\] holds 'rain'"):
        column(table.assign(text="rain"))


@pytest.mark.parametrize(
    "first, layout, cells, expected",
    [
        (["a|b"], {}, ["Lee, Ann", "a; new", "a new"], [["Lee, Ann"], ["a; new"], ["a new"]]),
        (["rain", "fog"], {}, ["acid rain", "fog, thick"], [["acid rain"], ["fog, thick"]]),
        (["a, b", "a", "b"], {"label_separator": "none"}, ["b, a"], [["b, a"]]),
        (["a b"], {"label_separator": " "}, ["c d"], [["c", "d"]]),
        (["a/b"], {"label_separator": "/"}, ["b/c"], [["b", "c"]]),
        (["a|b"], {}, ["['a', 'c']"], [["a", "c"]]),
        (["a", "b"], {}, ["a|b", "a|c"], [["a", "b"], ["a", "c"]]),
        (["['a', 'b']"], {}, ["a;c"], [["a", "c"]]),
    ],
)
def test_later_cells_are_read_by_the_rule_of_the_training_set(first, layout, cells, expected):
    assert later(first, cells, **layout) == expected


def test_cells_written_by_another_rule_need_their_separator():
    with pytest.raises(InputError, match="semicolons in 'a;b' separate labels"):
        later(["a|b"], ["a;b"])
    assert column(["a;b"], ["a", "b"], stored_rule=column(["a|b"]).rule, label_separator=";").labels == [["a", "b"]]


def test_the_rules_of_tables_and_of_folders_stay_apart(tmp_path):
    bars, commas = column(["a|b"]).rule, folder_corpus(tmp_path, b"a", b"x, y z", label_separator=",").rule
    spaced = folder_corpus(tmp_path, b"a", b"x y", stored_rule=bars)
    assert (spaced.labels, spaced.without_blanks().rule) == ([["x", "y"]], bars)
    assert folder_corpus(tmp_path, b"a", b"u v, w", stored_rule=commas).labels == [["u v", "w"]]
    assert column(["a|b, c"], ["b, c"], stored_rule=commas).labels == [["a", "b, c"]]


@pytest.mark.parametrize(
    "cells, labels",
    [
        (["('a', 'b')", "('a',)"], [["'b')", "('a'"], ["('a'", ")"]]),
        (["[a, b]", "[a]"], [["[a", "b]"], ["[a]"]]),
        (["[a, b]", "[A]"], [["[a", "b]"], ["[a]"]]),
        (["<a><b>", "<a>"], [["<a><b>"], ["<a>"]]),
        (["a#b", "a"], [["a#b"], ["a"]]),
        (["2.0", "2"], [["2.0"], ["2"]]),
        (["['a' 'b']"], [["a", "b"]]),
    ],
)
def test_a_model_without_a_rule_reads_its_training_file_as_it_did(cells, labels):
    assert column(cells, {label for each in labels for label in each}).labels == labels


def test_a_corpus_with_no_known_label_cannot_be_scored():
    corpus = column(["a|b"])
    corpus.require_known(["b", "c"], "test.csv")
    with pytest.raises(InputError, match=r"test\.csv has no label that the model knows: .*'a', 'b'.*'x'"):
        corpus.require_known(["x"], "test.csv")


def test_one_label_on_every_document_cannot_be_learned():
    Corpus(["a", "b"], [["x"], []]).require_contrast("train.csv")
    Corpus(["a", "b"], [["x"], ["y"]]).require_contrast("train.csv")
    with pytest.raises(InputError, match=r"every document in train\.csv has the one label 'x'"):
        Corpus(["a", "b", ""], [["x"], ["x"], []]).require_contrast("train.csv")


ADDRESSES = ["<http://example.org/Austin,_Texas>", "<http://example.org/a;b|c>", "<urn:x:(1>"]


@pytest.mark.parametrize(
    "labels", [ADDRESSES, ["<a>", "<b>", "<c>"], ["[a]", "(b)", "c_(d)"]], ids=lambda each: each[0]
)
def test_labels_in_a_corpus_folder_may_each_have_brackets(tmp_path, labels):
    for documents in [labels[:2], labels[2:]], [labels[:1], labels[1:2]]:
        lines = "\n".join(map(" ".join, documents)).encode()
        assert folder_corpus(tmp_path, b"x\ny", lines).labels == list(map(sorted, documents))


@pytest.mark.parametrize("labels", [ADDRESSES, ["<a>", "<b>", "<c>"]], ids=lambda each: each[0])
@pytest.mark.parametrize("between", [" ", "", ", ", "|", "\t"])
def test_labels_in_angle_brackets_need_no_separator(labels, between):
    cells, expected = [between.join(labels[:2]), labels[2]], [labels[:2], labels[2:]]
    assert column(cells).labels == later(labels, cells) == expected


def test_an_address_is_one_label_with_and_without_its_brackets():
    assert column([["http://a/1"], ["<http://a/2>"]], ["<http://a/1>", "http://a/2"]).labels == [
        ["<http://a/1>"],
        ["http://a/2"],
    ]
    assert column([["<b>"], ["b"]]).labels == [["<b>"], ["b"]]


@pytest.mark.parametrize("mark", ["NA", "\\N", "#N/A", "NULL", "nan", "<NA>", "N/A", "#REF!"])
def test_a_mark_of_a_missing_value_is_no_label_in_any_format(tmp_path, mark):
    for corpus in (
        column(["a|b", f" {mark}", "a"]),
        column(["a|b", mark, "a"], ["a", "b"], label_separator="|"),
        file_corpus(tmp_path, "a.txt", f"__label__a __label__b x\n__label__{mark} y\n__label__a z"),
        folder_corpus(tmp_path, b"x\ny\nz", f"a b\n{mark}\na".encode()),
    ):
        assert corpus.labels == [["a", "b"], [], ["a"]]
        unlabelled, marked = corpus.remarks("training")
        assert unlabelled == "1 of 3 training documents have no label"
        assert marked.startswith(f"'{mark}' is read as a missing value in 1 training documents")
    assert file_corpus(tmp_path, "a.csv", f"text,a,b\nx,1,{mark}\n").labels == [["a"]]


@pytest.mark.parametrize(
    "cells, options",
    [
        (["NA", "NA|Europe"], {}),
        (["NA", "EU", "APAC"], {}),
        (["NA", "Europe"], {"label_separator": "none"}),
        (["NA", "Europe"], {"known": ["NA"]}),
        (['["NA"]', "Europe"], {}),
        ([["\\N"], ["a"]], {}),
        (["None", "mild"], {}),
    ],
)
def test_a_mark_that_may_be_meant_stays_a_label_and_is_reported(cells, options):
    corpus = column(cells, **options)
    [mark], [remark] = corpus.labels[0], corpus.remarks("training")
    assert remark.startswith(f"'{mark}' is read as a label")


@pytest.mark.parametrize("form", [lambda values: values, list, lambda values: values[:, None], np.ndarray.tolist])
def test_a_float32_label_gains_no_digits(form):
    values = np.array([401.9, 0.1, 7, 99999.9], np.float32)
    assert column(form(values)).labels == [["401.9"], ["0.1"], ["7"], ["99999.9"]]
    assert column([0.1 + 0.2, 1234567.891]).labels == [["0.30000000000000004"], ["1234567.891"]]


def test_the_semicolon_of_an_html_escape_separates_nothing():
    assert column(["R&amp;D", "art"]).labels == [["R&amp;D"], ["art"]]
    assert column(["R&amp;D;Law&order;art"]).labels == [["Law&order", "R&amp;D", "art"]]
