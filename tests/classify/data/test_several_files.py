"""Several files are read as the one file that holds them all."""

import json

import pytest

from tae_fast.classify.data.corpus import as_corpus, read_corpus
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.errors import InputError


def write(folder, files):
    """The paths to give for these files. A name with a slash makes a corpus folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    return [folder / name for name in dict.fromkeys(name.split("/")[0] for name in files)]


def tables(folder, *columns):
    rows = ["".join(f'x,"{cell}"\n' for cell in column) for column in columns]
    return write(folder, {f"{number}.csv": "text,labels\n" + each for number, each in enumerate(rows)})


@pytest.mark.parametrize(
    "columns",
    [
        [["rain"], ["Rain", "Rain|fog"]],
        [["a, b", "a", "b, c", "c"], ["d, e"]],
        [["d, e"], [], ["a, b", "a", "b, c", "c"]],
        [["NA", "a"], ["NA|a"]],
        [["2.0"], ["2.5"]],
        [[""], ["a"]],
    ],
    ids=["spelling", "commas", "empty", "missing", "numbers", "unlabelled"],
)
def test_labels_are_judged_on_all_the_files_together(tmp_path, columns):
    cells = [cell for column in columns for cell in column]
    found, whole = read_corpus(tables(tmp_path, *columns)), as_corpus(["x"] * len(cells), cells)
    assert (found, found.rule) == (whole, whole.rule)


def test_a_doubt_that_only_all_the_files_show_names_its_file(tmp_path):
    with pytest.raises(InputError, match=r"1\.csv, line 2: cannot tell whether the spaces"):
        read_corpus(tables(tmp_path, ["rain", "fog"], ["rain fog"]))


def test_each_file_may_have_its_own_separator_and_is_read_alike_to_resume(tmp_path):
    paths = tables(tmp_path, ["a, d"], ["a|b"], ["c"], ["b;c"])
    first = read_corpus(paths)
    assert first.labels == [["a", "d"], ["a", "b"], ["c"], ["b", "c"]]
    assert read_corpus(paths, "train", Layout(stored_rule=first.rule), first.label_set()) == first


def test_rows_of_one_document_are_merged_across_files(tmp_path):
    files = {"a.csv": "id,text,labels\n1,rain,a\n", "b.jsonl": json.dumps({"id": 1, "text": "rain", "labels": ["b"]})}
    assert read_corpus(write(tmp_path, files)).labels == [["a", "b"]]


MIX = {
    "a.csv": "text,labels\nx,<u:1>|<u:2>\n",
    "b.txt": "__label__u:1 __label__<u:2> x\n",
    "c/train_raw_texts.txt": "x\n",
    "c/train_labels.txt": "<u:1> <u:2>\n",
    "d.jsonl": '{"text": "x", "labels": ["<u:1>", "<u:2>"]}',
    "e.tsv": "x\t<u:1> <u:2>\n",
}


@pytest.mark.parametrize(
    "layout",
    [{}, {"format": "fasttext"}, {"label_separator": "|"}, {"text_column": "1", "labels_column": "2"}],
    ids=str,
)
def test_in_a_mix_of_formats_an_option_goes_to_the_files_that_it_fits(tmp_path, layout):
    paths = write(tmp_path, MIX)
    corpus = read_corpus(paths, "train", Layout(**layout))
    assert (corpus.texts, corpus.labels) == (["x"] * len(paths), [["<u:1>", "<u:2>"]] * len(paths))


def test_positions_that_contradict_a_header_are_refused(tmp_path):
    paths = write(tmp_path, {"a.tsv": "rain\ta\n", "b.csv": "id,text,labels\n1,fog,b\n"})
    with pytest.raises(InputError, match=r"b\.csv, line 1 is a header"):
        read_corpus(paths, "train", Layout(text_column="1", labels_column="2"))
