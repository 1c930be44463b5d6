import gzip
import io

import pytest
import torch

from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.data.lines import read_blocks
from tae_fast.classify.data.vectors import embedding_table, read_vectors
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.data.words import split_words


def corpus_of(folder, texts, labels, name="train_raw_texts.txt"):
    (folder / name).write_bytes(texts)
    (folder / "train_labels.txt").write_bytes(labels)
    return read_corpus(folder, "train")


@pytest.mark.parametrize("name", ["train_raw_texts.txt", "train_texts.txt"])
@pytest.mark.parametrize("start, newline, end", [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("", "\n", "")])
def test_ways_of_saving_a_corpus(tmp_path, name, start, newline, end):
    texts = ["one", "", "a\rb\x0bc\x0cd\x1ce\x85f\u2028g", "नमस्ते 世界"]
    labels = ["b a  b", "a", "", "ярлык\ta"]
    files = [(start + newline.join(lines) + end).encode() for lines in (texts, labels)]
    assert corpus_of(tmp_path, *files, name) == Corpus(texts, [["a", "b"], ["a"], [], ["a", "ярлык"]])


@pytest.mark.parametrize(
    "texts, labels, message",
    [
        (b"a\nb\nc\n", b"x\ny\n", r"train_raw_texts.txt has 3 lines but .*train_labels.txt has 2"),
        (b"a\ncaf\xe9\n", b"x\ny\n", r"train_raw_texts.txt, line 2: not UTF-8 .*0xe9"),
        (b"a\n", "x\n".encode("utf-16"), r"train_labels.txt, line 1: not UTF-8"),
        (b"", b"", "train_raw_texts.txt is empty"),
        (b"a\n", b"\n", "train_labels.txt holds no label"),
    ],
)
def test_a_bad_corpus_is_named_with_the_cause(tmp_path, texts, labels, message):
    with pytest.raises(InputError, match=message):
        corpus_of(tmp_path, texts, labels)


def test_lines_and_characters_may_arrive_in_pieces():
    class Dribble(io.BytesIO):
        def read1(self, size):
            return super().read1(1)

    stream = Dribble("\ufeffé世\n\nlast".encode())
    blocks = read_blocks(stream, "pipe")
    assert next(blocks) == ["é世"]
    assert stream.tell() == 9, "it read beyond the line"
    assert list(blocks) == [[""], ["last"]]


@pytest.mark.parametrize(
    "text, words",
    [
        ("U.S. oil-price, up 1,000!", ["u", "s", "oil", "price", "up", "1", "000"]),
        ("Cafe\u0301 CAFÉ \ufb01n \uff21", ["café", "café", "fin", "a"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("مَرْحَبًا Привет 한국어", ["مَرْحَبًا", "привет", "한국어"]),
        ("東京でGPUを。", ["東", "京", "で", "gpu", "を"]),
        ("ที่นี่", ["ที่", "นี่"]),
        (" ... 👨\u200d🔧 ✔\ufe0f", []),
    ],
)
def test_words_in_any_script(text, words):
    assert split_words(text, 100) == words
    assert split_words(text, 1) == words[:1]


VOCABULARY = Vocabulary(["the", "at", "paris", "rome", "1", "absent"])
GLOVE = (
    "the 1 2\nat name@domain.com 9 9\n. . . 9 9\nParis 9 9\nRome 3 4\nROME 9 9\nparis 5 6\nat 7 8\n1 -1e-2 0\nx 9 9\n"
)


@pytest.mark.parametrize(
    "name, content",
    [
        ("plain.txt", GLOVE.encode()),
        ("zipped.txt.gz", gzip.compress(GLOVE.encode(), mtime=0)),
        ("windows.txt", GLOVE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("fasttext.vec", ("10 2\n" + GLOVE.replace("\n", " \n") + "\n").encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_vocabulary_s_vectors_are_kept(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    found = read_vectors(tmp_path / name, VOCABULARY)
    assert len(found) == 5
    table = embedding_table(found, VOCABULARY)
    assert torch.equal(table[:-1], torch.tensor([[0, 0], [0, 0], [1, 2], [7, 8], [5, 6], [3, 4], [-0.01, 0]]))
    assert table[-1].all()


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("v.txt", b"the 1 2\nat 1\n", "line 2: 1 numbers, where the first vector has 2"),
        ("v.txt", b"the 1 2\nat 1 2 3\n", "line 2: 3 numbers"),
        ("v.txt", b"the 1,5 2,5\n", "line 1: expected a word and then numbers"),
        ("v.txt", b"the,1,2\n", "line 1: expected a word and then numbers"),
        ("v.txt", b"the 1 nan\n", "line 1: a number is not finite"),
        ("v.txt", b"other 1 2\n", "none of the corpus's words"),
        ("v.txt", b"the 1 2\n\xff 1 2\n", "line 2: not UTF-8"),
        ("v.gz", b"the 1 2\n", "not a whole gzip file"),
        ("v.gz", gzip.compress(GLOVE.encode(), mtime=0)[:-12], "not a whole gzip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_vectors_are_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_vectors(tmp_path / name, VOCABULARY)
