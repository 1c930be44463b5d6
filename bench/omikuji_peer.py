"""Omikuji, a label tree on TF-IDF, with its defaults. It imports no torch, so that its process's memory is its own."""

import os
import tempfile
import time
from pathlib import Path

import omikuji
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer

from cost import spent

WORDS = 500  # read from the start of a document, as by our models


def _features(row):
    return list(zip(row.indices.tolist(), row.data.tolist(), strict=True))


def rankings(texts, labels, test_texts, runs, leading, threads):
    """The five likeliest labels of each test text, and what training cost. Writing Omikuji's input file is free.

    The default recipe has two things beyond words: `runs` of 4 letters, and `leading` words that count once more.
    """
    began = time.perf_counter(), time.process_time()
    vectorizers = [TfidfVectorizer(sublinear_tf=True, min_df=2)]
    if runs:
        vectorizers.append(TfidfVectorizer(sublinear_tf=True, min_df=2, analyzer="char_wb", ngram_range=(4, 4)))

    def matrix(documents, method):
        cut = [" ".join(text.split()[:WORDS]) for text in documents]
        if leading:
            cut = [" ".join([*text.split(None, leading)[:leading], text]) for text in cut]
        parts = [getattr(vectorizer, method)(cut) for vectorizer in vectorizers]
        return (hstack(parts).tocsr() / len(parts) ** 0.5).sorted_indices()

    features = matrix(texts, "fit_transform")
    names = sorted({label for own in labels for label in own})
    numbers = {name: str(number) for number, name in enumerate(names)}
    with tempfile.TemporaryDirectory() as folder:
        path, paused = Path(folder, "train.txt"), (time.perf_counter(), time.process_time())
        with path.open("w") as file:
            print(*features.shape, len(names), file=file)
            for own, row in zip(labels, features, strict=True):
                print(",".join(map(numbers.get, own)), *(f"{i}:{x:.5f}" for i, x in _features(row)), file=file)
        began = began[0] + time.perf_counter() - paused[0], began[1] + time.process_time() - paused[1]
        for stream in 1, 2:  # its log and its progress bars
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        model = omikuji.Model.train_on_data(str(path), n_threads=threads)
    cost = spent(*began)
    rows = matrix(test_texts, "transform")
    return [[names[label] for label, _ in model.predict(_features(row), top_k=5)] for row in rows], cost
