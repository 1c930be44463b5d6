"""Gzipped files and Parquet."""

import gzip
import io
import sys

import pytest

from classify.paths import TINY
from classify.reading import file_corpus
from tae_fast.classify.data import lines, parquet
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.data.records import Layout, read_path, read_records
from tae_fast.classify.data.sources import has_split, text_file
from tae_fast.classify.errors import InputError

EXPECTED = Corpus(["rain é", "a goal"], [["a", "b"], ["c"]])
TABLE = "text,labels\nrain é,a|b\na goal,c\n"
PACKED = gzip.compress(TABLE.encode(), mtime=0)


def as_parquet(columns, **options):
    pyarrow, stream = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), stream, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "name, content, layout",
    [
        ("a.csv.gz", TABLE, {}),
        ("A.TSV.GZ", TABLE.replace(",", "\t"), {"encoding": "utf-16"}),
        ("a.jsonl.gz", '{"text": "rain é", "labels": ["a", "b"]}\n{"text": "a goal", "labels": "c"}', {}),
        ("a.gz", "__label__a __label__b rain é\n__label__c a goal", {"format": "fasttext"}),
    ],
)
def test_a_gzipped_file_reads_like_a_plain_one(tmp_path, name, content, layout):
    content = content.encode(layout.get("encoding", "utf-8"))
    joined = gzip.compress(content[:21]) + gzip.compress(content[21:])
    assert file_corpus(tmp_path, name, joined, **layout) == EXPECTED


def test_a_gzipped_corpus_folder(tmp_path):
    for path in TINY.glob("*.txt"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert has_split(tmp_path, "test")
    assert text_file(tmp_path, "test").name == "test_raw_texts.txt.gz"
    assert read_corpus(tmp_path) == read_corpus(TINY)


@pytest.mark.parametrize(
    "content",
    [PACKED[:-12], PACKED[:-8] + bytes(8), PACKED[:10] + b"\xff" + PACKED[11:], TABLE],
    ids=["cut", "checksum", "stream", "plain"],
)
def test_a_damaged_gzip_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"a\.csv\.gz is damaged, cut short or not gzipped"):
        file_corpus(tmp_path, "a.csv.gz", content)


def test_a_gzipped_record_is_refused_at_the_limit_and_not_unpacked():
    stream = io.BytesIO(gzip.compress(b"x" * lines.LONGEST_RECORD) * 200)
    with pytest.raises(InputError, match="at most 16,777,216 characters"):
        list(read_records(stream, "a.jsonl.gz", Layout(), False))
    assert stream.tell() < len(stream.getvalue()) / 10


@pytest.mark.parametrize(
    "labels",
    [
        {"Labels": [["b", "a"], ["c", None]], "other": [{"x": 1}, None]},
        {"labels": ["a|b", "c"]},
        {"a": [1, 0], "b": [True, None], "c": [0.0, 1.0], "__index_level_0__": [4, 9]},
    ],
)
def test_parquet_reads_like_a_table(tmp_path, labels):
    content = as_parquet({"text": EXPECTED.texts, **labels}, row_group_size=1)
    assert file_corpus(tmp_path, "a.parquet", content) == EXPECTED


def test_parquet_is_streamed_with_its_ids():
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            self.count += size
            return super().read(size)

    texts = [None] + [f" {number} " * 200 for number in range(1, 2000)]
    content = as_parquet({"id": range(2000), "text": texts}, row_group_size=100, compression="none")
    found = read_records(stream := Counting(content), "a.parquet", Layout(), False)
    assert next(found) == (1, "", None, 0)
    assert 0 < stream.count < len(content) / 3
    assert [record.text for record in found] == texts[1:]


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"body": ["a"], "labels": ["x"]}, "no column 'text' among 'body', 'labels'"),
        ({"text": [b"a"], "labels": ["x"]}, "row 1: 'text' must be a string"),
        ({"text": ["a"], "labels": [{"x": 1}]}, "row 1: 'labels' must be a list of strings"),
        ({"text": ["a", "b"], "labels": ["x", "x y"]}, "row 2: cannot tell"),
        ({"text": ["a", "b" * 101], "labels": ["x", "y"]}, "row 2: a record may have at most"),
    ],
)
def test_a_bad_parquet_table_is_named_with_the_cause(tmp_path, monkeypatch, columns, message):
    monkeypatch.setattr(parquet, "LONGEST_RECORD", 100)
    with pytest.raises(InputError, match=message):
        file_corpus(tmp_path, "a.parquet", as_parquet(columns))


def test_damaged_parquet_is_named(tmp_path):
    whole = as_parquet({"text": ["rain"], "labels": ["a"]}, compression="none", write_page_checksum=True)
    for content in b"", TABLE, whole[:-9], whole.replace(b"rain", b"ruin", 1), whole[:4] + bytes(20) + whole[24:]:
        with pytest.raises(InputError, match=r"a\.parquet is damaged, cut short or not Parquet"):
            file_corpus(tmp_path, "a.parquet", content)


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="`parquet` extra"):
        file_corpus(tmp_path, "a.parquet", b"PAR1")


def ids(path, **layout):
    return [record.id for record in read_path(path, Layout(**layout), False)]


@pytest.mark.parametrize(
    "index, name, layout, expected",
    [
        (range(101, 104), "id", {}, [101, 102, 103]),
        (range(3), "Key", {}, [0, 1, 2]),
        (range(3), "Key", {"id_column": "key"}, [0, 1, 2]),
        (range(9, 0, -3), None, {}, [9, 6, 3]),
        (["x", "y", "z"], None, {}, ["x", "y", "z"]),
        ([5, 1, 2], "key", {}, [5, 1, 2]),
        ([5, 1, 2], "key", {"id_column": "text"}, ["a", "b", "c"]),
        (range(3), None, {}, [None] * 3),
    ],
)
def test_the_index_of_a_data_frame_is_its_id(tmp_path, index, name, layout, expected):
    pytest.importorskip("pyarrow")
    table = pytest.importorskip("pandas").DataFrame({"text": list("abc"), "x": [1, 0, 1], "y": [0, 1, 1]}, index=index)
    table.rename_axis(name).to_parquet(path := tmp_path / "a.parquet", row_group_size=2)
    assert ids(path, **layout) == expected
    assert read_corpus(path).labels == [["x"], ["y"], ["x", "y"]]


def test_float32_gains_no_digits(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    codes = pyarrow.array([401.9, 250.01], pyarrow.float32())
    for labels in codes, codes.dictionary_encode(), pyarrow.ListArray.from_arrays([0, 1, 2], codes):
        content = as_parquet({"id": codes, "text": ["a", "b"], "labels": labels})
        assert file_corpus(tmp_path, "a.parquet", content).labels == [["401.9"], ["250.01"]]
    assert ids(tmp_path / "a.parquet") == [401.9, 250.01]


@pytest.mark.parametrize("kind, value", [("timestamp[ms]", 2**60), ("date32", 2**30), ("duration[s]", 2**60)])
def test_a_time_out_of_python_s_range_is_named_after_the_rows_before_it(kind, value):
    pyarrow = pytest.importorskip("pyarrow")
    content = as_parquet({"id": pyarrow.array([0, value], pyarrow.type_for_alias(kind)), "text": ["a", "b"]})
    found = read_records(io.BytesIO(content), "a.parquet", Layout(), False)
    assert next(found).text == "a"
    with pytest.raises(InputError, match=r"a\.parquet, row 2: 'id' holds a .* that cannot be read"):
        next(found)


@pytest.mark.parametrize("encoding", ["dictionary", "DELTA_BYTE_ARRAY", "PLAIN"])
def test_long_rows_are_refused_before_many_are_unpacked(monkeypatch, encoding):
    pyarrow, length = pytest.importorskip("pyarrow"), 100_000
    monkeypatch.setattr(parquet, "LONGEST_RECORD", length - 1)
    monkeypatch.setattr(parquet, "MAX_BATCH_BYTES", 4 * length)
    options = {} if encoding == "dictionary" else {"use_dictionary": False, "column_encoding": encoding}
    content = as_parquet({"text": ["x" * length] * 200}, compression="zstd", **options)
    before = pyarrow.total_allocated_bytes()
    with pytest.raises(InputError, match="row 1: a record may have at most") as refusal:
        next(read_records(io.BytesIO(content), "a.parquet", Layout(), False))
    assert refusal.traceback, "It keeps the batch alive, so that its memory is counted."
    assert pyarrow.total_allocated_bytes() - before < 30 * length


@pytest.mark.parametrize("name", ["a.parquet.gzip", "a.parquet.gz", "a.parquet.snappy", "a.gz.parquet", "a.pq"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_is_known_whatever_compression_its_name_notes(tmp_path, name, pack):
    content = as_parquet({"text": EXPECTED.texts, "labels": EXPECTED.labels}, compression="gzip")
    assert file_corpus(tmp_path, name, pack(content)) == EXPECTED


def write_parts(folder, parts):
    for name, columns in parts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_parquet(columns) if columns else b"")
    return folder


@pytest.mark.parametrize(
    "folder, first, second",
    [("data", "part.2.parquet", "part.10.parquet"), ("data.parquet", "000000_0", "000001_0")],
)
def test_a_folder_of_parts_is_one_table(tmp_path, folder, first, second):
    rows = [{"text": [text], "labels": [labels]} for text, labels in zip(EXPECTED.texts, EXPECTED.labels, strict=True)]
    parts = {second: rows[1], first: rows[0], "_SUCCESS": None, f".{first}.crc": None, "_temporary/a.parquet": None}
    assert read_corpus(write_parts(tmp_path / folder, parts)) == EXPECTED


def test_the_folders_of_partitions_name_a_column(tmp_path):
    names = "labels=Fine%20art/a.parquet", "labels=__HIVE_DEFAULT_PARTITION__/a.parquet"
    assert read_corpus(write_parts(tmp_path, {name: {"text": ["a"]} for name in names})).labels == [["Fine art"], []]


@pytest.mark.parametrize("name", ["{}-00000-of-00001.parquet", "split={}/a.parquet"])
def test_training_and_test_parts_are_not_taken_for_one_table(tmp_path, name):
    write_parts(tmp_path, {name.format(split): {"text": ["a"], "labels": ["b"]} for split in ("train", "test")})
    with pytest.raises(InputError, match=r"several data sets, as in .*test.* and .*train"):
        read_corpus(tmp_path)


@pytest.mark.parametrize("first, expected", [(0, [None] * 4), (7, [7, 8, 9, 10])])
def test_the_slices_of_a_data_frame_have_the_ids_of_the_whole(tmp_path, first, expected):
    pytest.importorskip("pyarrow")
    table = pytest.importorskip("pandas").DataFrame({"text": list("abcd")}, index=range(first, first + 4))
    for start in 0, 2:
        table.iloc[start : start + 2].to_parquet(tmp_path / f"{start}.parquet")
    assert ids(tmp_path) == expected
