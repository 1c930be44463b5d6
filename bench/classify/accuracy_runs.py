"""One run of the accuracy comparison: a corpus, a contender and a seed give scores and costs."""

import json
import lzma
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import cost
from tae_fast.classify import fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.metrics import Propensity, measure
from tae_fast.classify.training import recipes

MAP_UP_TO = 1 << 22  # test documents times labels


@cache
def splits(folder):
    """The training and test documents: in AttentionXML's layout, plain or as .xz, or in fastText's two files."""
    if train := next(folder.glob("*.train"), None):
        test = next(path for path in (train.with_suffix(".test"), train.with_suffix(".valid")) if path.exists())
        return tuple(read_corpus(path, layout=Layout(format="fasttext")) for path in (train, test))
    with tempfile.TemporaryDirectory() as unpacked:
        for path in (packed := list(folder.glob("*.txt.xz"))):
            Path(unpacked, path.stem).write_bytes(lzma.decompress(path.read_bytes()))
        return tuple(read_corpus(Path(unpacked) if packed else folder, split) for split in ("train", "test"))


def omikuji(folder, n_grams):
    import omikuji_peer

    train, test = splits(folder)
    texts = train.texts, train.labels, test.texts
    rankings, spent = cost.in_new_process(omikuji_peer.rankings, *texts, n_grams, torch.get_num_threads())
    counts = Counter(label for labels in train.labels for label in labels)
    return measure(test.labels, rankings, Propensity(counts, len(train.texts))) | spent


def _scores(classifier, test):
    """MAP is the mean over documents of the average precision of all labels' ranking. Unseen labels are missed."""
    scores = classifier.evaluate_corpus(test) | {"topics": classifier.settings.topics, "head": classifier.settings.head}
    if len(test.texts) * len(classifier.labels) <= MAP_UP_TO:
        rankings = np.array(classifier.labels)[np.argsort(-classifier.predict_proba(test.texts))]
        ranks = [1 + np.flatnonzero(np.isin(row, truth)) for row, truth in zip(rankings, test.labels, strict=True)]
        sums = np.array([(np.arange(1, len(each) + 1) / each).sum() for each in ranks])
        scores["MAP"] = float(np.mean(sums / [max(1, len(truth)) for truth in test.labels]))
    return scores | {"best epoch": classifier.run.best_epoch, "history": classifier.run.history}


def command(folder, options):
    """`tae-fast train` as a user runs it, from Python's start to the last file."""
    train, test = splits(folder)
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "train.jsonl"), Path(scratch, "model")
        records = ({"text": text, "labels": labels} for text, labels in zip(train.texts, train.labels, strict=True))
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        spent = cost.in_new_process(cost.command, ["train", str(data), "--out", str(out), *flags])
        return _scores(load(out), test) | spent


def in_process(folder, options):
    (train, test), began = splits(folder), time.process_time()
    classifier = fit(train.texts, train.labels, progress=False, **options)
    return {"CPU seconds": time.process_time() - began} | _scores(classifier, test)


class _WithoutAttention(recipes.Fast):
    def start(self, network, *rest):
        super().start(network, *rest)
        network.encoders[0].requires_grad_(False).score_weight.zero_()


def mean_pooling(folder, options):
    """Every word scores 0, so its weight is the word prior's alone, much as in TF-IDF."""
    with mock.patch.dict(recipes.BY_NAME, fast=_WithoutAttention()):
        return in_process(folder, options | {"topics": 1})
