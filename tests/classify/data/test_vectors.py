import gzip
import struct

import pytest

from tae_fast.classify.data.vectors import read_vectors
from tae_fast.classify.errors import InputError

WANTED = {"the", "at", "paris", "rome", "1", "9", "caf", "absent"}
GLOVE = (
    "the 1 2\nat name@domain.com 9 9\n. . . 9 9\nParis 9 9\nRome 3 4\nROME 9 9\nparis 5 6\nat 7 8\n1 -0.5 0\nx 9 9\n"
)
ODD = "a b c 9 9\nthe\u00a0 9 9\nro\u00adme 9 9\n 9 9\n\x85 9 9\nat 10 9 9\nparis nan 9\n".encode() + b"caf\xc3 9 9\n"


@pytest.mark.parametrize(
    "name, content",
    [
        ("plain.txt", GLOVE.encode()),
        ("zipped.txt.gz", gzip.compress(GLOVE.encode(), mtime=0)),
        ("windows.txt", GLOVE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("fasttext.vec", ("10 2\n" + GLOVE.replace("\n", " \n") + "\n").encode()),
        ("odd-rows.vec", ODD + GLOVE.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_wanted_vectors_are_kept(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    found = {word: vector.tolist() for word, vector in read_vectors(tmp_path / name, WANTED).items()}
    assert found == {"the": [1, 2], "at": [7, 8], "paris": [5, 6], "rome": [3, 4], "1": [-0.5, 0]}


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("v.txt", b"the 1 2\nat 1\n", "line 2: 1 numbers, where the first vectors have 2"),
        ("v.txt", b"the 1 2\nat 1 2 3\n", "line 2: 3 numbers"),
        ("v.txt", b"the 1,5 2,5\n", "line 1: expected a word and then numbers"),
        ("v.txt", b"the,1,2\n", "line 1: expected a word and then numbers"),
        ("v.txt", b"the 1 nan\n", "line 1: a number is not finite"),
        ("v.txt", b"other 1 2\n", "none of the corpus's words"),
        ("v.bin", b"1 2\nthe " + struct.pack("2f", 1, 2), "is binary"),
        ("v.txt", GLOVE.encode("utf-16"), "UTF-16"),
        ("v.gz", b"the 1 2\n", "not a whole gzip file"),
        ("v.gz", gzip.compress(GLOVE.encode(), mtime=0)[:-12], "not a whole gzip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_vectors_are_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_vectors(tmp_path / name, WANTED)
