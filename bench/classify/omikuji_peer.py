"""Omikuji, a label tree on TF-IDF, with its defaults. It imports no torch, so that its process's memory is its own."""

import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import omikuji
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer

from cost import spent


class Tagger:
    """Reads whole texts as words, and with `n_grams` also as runs of 2 to 4 characters."""

    def __init__(self, n_grams=False):
        self.vectorizers = [TfidfVectorizer(sublinear_tf=True, min_df=2)]
        if n_grams:
            self.vectorizers.append(
                TfidfVectorizer(sublinear_tf=True, min_df=2, analyzer="char_wb", ngram_range=(2, 4))
            )

    def _rows(self, texts, method):
        parts = [getattr(vectorizer, method)(texts) for vectorizer in self.vectorizers]
        matrix = parts[0] if len(parts) == 1 else hstack(parts).tocsr() / len(parts) ** 0.5
        matrix.sort_indices()
        spans = (slice(*pair) for pair in pairwise(matrix.indptr))
        return matrix.shape, (zip(matrix.indices[s].tolist(), matrix.data[s].tolist(), strict=True) for s in spans)

    def fit(self, texts, labels, threads):
        """Returns what it cost. Writing Omikuji's input file is free."""
        began = time.perf_counter(), time.process_time()
        shape, rows = self._rows(texts, "fit_transform")
        self.names = sorted({label for own in labels for label in own})
        numbers = {name: str(number) for number, name in enumerate(self.names)}
        with tempfile.TemporaryDirectory() as folder:
            path, paused = Path(folder, "train.txt"), (time.perf_counter(), time.process_time())
            with path.open("w") as file:
                print(*shape, len(numbers), file=file)
                for own, row in zip(labels, rows, strict=True):
                    print(",".join(map(numbers.get, own)), *(f"{i}:{x:.5f}" for i, x in row), file=file)
            began = began[0] + time.perf_counter() - paused[0], began[1] + time.process_time() - paused[1]
            streams = {stream: os.dup(stream) for stream in (1, 2)}
            for stream in streams:  # its log and its progress bars
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            self.model = omikuji.Model.train_on_data(str(path), n_threads=threads)
            for stream, kept in streams.items():
                os.dup2(kept, stream)
        return spent(*began)

    def predict(self, texts):
        """The five likeliest labels of each text."""
        rankings = (self.model.predict(list(row), top_k=5) for row in self._rows(texts, "transform")[1])
        return [[self.names[label] for label, _ in ranking] for ranking in rankings]


def rankings(texts, labels, test_texts, n_grams, threads):
    tagger = Tagger(n_grams)
    cost = tagger.fit(texts, labels, threads)
    return tagger.predict(test_texts), cost
