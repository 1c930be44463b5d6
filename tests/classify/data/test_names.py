"""Reading what labels are called."""

import gzip

import numpy as np
import pytest

from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.names import read_names
from tae_fast.classify.errors import InputError

LABELS = ["rain", "7"]
NAMES = {"rain": ["Rain, heavy", "Regen"], "7": ['"Seven" up'], "new": ["NA"]}
TSV = 'id\tname\nrain\tRain, heavy\n7\t"Seven" up\nrain\tRegen\nnew\tNA\n'


def from_file(folder, name, content, labels=LABELS, **layout):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_names(folder / name, labels, Layout(**layout))


@pytest.mark.parametrize(
    "name, content, layout",
    [
        ("a.tsv", TSV, {}),
        ("a.txt", TSV.replace("\n", "\r\n").encode("utf-16"), {"encoding": "utf-16"}),
        ("a.tsv.gz", gzip.compress(TSV.encode(), mtime=0), {}),
        ("a.tsv", TSV, {"format": "fasttext", "text_column": "1", "delimiter": ";", "label_separator": ","}),
        (
            "a.csv",
            'Subjects;;\n\nName;notes;ID\nRain,  heavy;x;RAIN\n"""Seven"" up";;7.0\nRegen;;rain\nNA;;new\nRegen;;rain',
            {},
        ),
        (
            "a.jsonl",
            '{"id": "rain", "name": ["Rain, heavy", "Regen"]}\n{"id": 7, "name": "\\"Seven\\" up"}\n'
            '{"id": "new", "name": "NA"}',
            {},
        ),
    ],
)
def test_a_table_of_names_in_any_format(tmp_path, name, content, layout):
    assert from_file(tmp_path, name, content, **layout) == NAMES


def test_names_in_parquet_may_be_indexed_by_their_ids(tmp_path):
    pytest.importorskip("pyarrow")
    table = pytest.importorskip("pandas").DataFrame({"id": [7, 8], "name": ["Seven", "Eight"]}).set_index("id")
    table.to_parquet(tmp_path / "a.parquet")
    assert read_names(tmp_path / "a.parquet", LABELS) == {"7": ["Seven"], "8": ["Eight"]}


@pytest.mark.parametrize("in_file", ["<{}>", "{}"])
@pytest.mark.parametrize("in_corpus", ["<{}>", "{}"])
def test_annif_s_subjects_are_spelled_as_the_corpus_s_labels(tmp_path, in_file, in_corpus):
    first, second = "http://example.org/p1", "http://example.org/p,2"
    content = f'{in_file.format(first)}\t"Home" rule\n{in_file.format(second)}\t"Fog;\tmist"\t551.5\n'
    assert from_file(tmp_path, "subjects.tsv", content, [in_corpus.format(first)]) == {
        in_corpus.format(first): ['"Home" rule'],
        in_corpus.format(second): ["Fog; mist"],
    }


def test_a_mapping_takes_one_name_or_several():
    given = {"Rain": np.array(["Rain,\nheavy", "Regen"]), np.int64(7): '"Seven" up', "new": ("NA",)}
    assert read_names(given, LABELS) == NAMES
    assert read_names({"US": "a", "us": "b"}, ["US"], Layout(keep_label_case=True)) == {"US": ["a"], "us": ["b"]}


def test_a_code_and_its_first_subdivision_stay_apart():
    names = {"401": ["Hypertension"], "401.0": ["Malignant"], "401.9": ["Unspecified"]}
    assert read_names(names, ["401.0"]) == names


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "id,title\nrain,Rain\n", "no column 'name' among 'id', 'title'; label names are a table"),
        ("a.csv", "code,name\nrain,Rain\n", "no column 'id'"),
        ("a.jsonl", '{"id": "rain"}', "line 1 has no key 'name'"),
        ("a.csv", "id,name\nrain,Rain\n7, \n", "line 3: the name of '7' is empty"),
        ("a.csv", "id,name\nrain,\\N\n", "line 2: the name of 'rain' is empty"),
        ("a.csv", "id,name\nrain,\u200b\n", "line 2: the name of 'rain' is empty"),
        ("a.jsonl", '{"id": "rain", "name": null}', "line 1: the name of 'rain' is empty"),
        ("a.tsv", "<x:1>\tRain\n<x:2>\t\n", "line 2: the name of '<x:2>' is empty"),
        ("a.csv", "id,name\n,Rain\n", "line 2: the id is empty"),
        ("a.csv", "id,name\nfog,Fog\n", "names none of the corpus's labels: .*'fog'.*'rain', '7'"),
        ("a.csv", "id,name\n", "holds no name"),
        ("a.csv", b"id,name\nrain,caf\xe9\n", "line 2: not UTF-8.*encoding"),
    ],
)
def test_a_bad_table_of_names_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        from_file(tmp_path, name, content)


@pytest.mark.parametrize(
    "given, kind, message",
    [
        (["rain"], TypeError, "must map each label"),
        ({"rain": {"en": "Rain"}}, TypeError, r"label_names\['rain'\] must be a name"),
        ({"rain": []}, InputError, "the name of 'rain' is empty"),
        ({"rain": float("nan")}, InputError, "the name of 'rain' is empty"),
        ({"rain": ["Rain", ""]}, InputError, "the name of 'rain' is empty"),
        ({None: "Rain"}, InputError, "not a label"),
        ({"fog": "Fog"}, InputError, "names none of the corpus's labels"),
    ],
)
def test_a_bad_mapping_is_named_with_the_cause(given, kind, message):
    with pytest.raises(kind, match=message):
        read_names(given, LABELS)
