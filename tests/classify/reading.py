"""Reading files that a test gives as text or bytes."""

import io

from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.records import Layout, read_records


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
