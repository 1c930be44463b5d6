"""One run of the accuracy comparison: a corpus, a contender and a seed give scores and costs."""

import json
import lzma
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean
from unittest import mock

import numpy as np
import torch

import cost
from tae_fast.classify import fit, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.names import read_names
from tae_fast.classify.data.words import split_words
from tae_fast.classify.metrics import Propensity, measure
from tae_fast.classify.training import calibrating, recipes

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


@cache
def names_of(folder):
    """The labels' names, if the folder has a label_names.tsv, plain or as .xz."""
    path = folder / "label_names.tsv"
    with tempfile.TemporaryDirectory() as unpacked:
        if (packed := folder / "label_names.tsv.xz").exists():
            (path := Path(unpacked, path.name)).write_bytes(lzma.decompress(packed.read_bytes()))
        return read_names(path, splits(folder)[0].label_set()) if path.exists() else {}


def _without_documents(train, test, rankings):
    """Of the test assignments of labels that no training document has, the share that is among the first five."""
    trained = train.label_set()
    pairs = zip(test.labels, rankings, strict=True)
    found = [label in ranking[:5] for truth, ranking in pairs for label in truth if label not in trained]
    return {"R@5 without documents": mean(found) if found else None}


def omikuji(folder, n_grams, is_named=False):
    """`is_named` adds each name as one more document. A label that has no name is its own."""
    import omikuji_peer

    train, test = splits(folder)
    names = {label: [label] for label in train.label_set()} | names_of(folder) if is_named else {}
    texts = train.texts + [name.replace("_", " ") for each in names.values() for name in each]
    labels = train.labels + [[label] for label, each in names.items() for _ in each]
    arguments = texts, labels, test.texts, n_grams, torch.get_num_threads()
    rankings, spent = cost.in_new_process(omikuji_peer.rankings, *arguments)
    propensity = Propensity(Counter(label for labels in train.labels for label in labels), len(train.texts))
    return measure(test.labels, rankings, propensity) | _without_documents(train, test, rankings) | spent


def _scores(classifier, train, test):
    """MAP is the mean over documents of the average precision of all labels' ranking. Unknown labels are missed."""
    scores = classifier.evaluate_corpus(test) | {"topics": classifier.settings.topics, "head": classifier.settings.head}
    scores |= _without_documents(train, test, [each.labels for each in classifier.predict(test.texts, 5)])
    if len(test.texts) * len(classifier.labels) <= MAP_UP_TO:
        averages = []
        for row, truth in zip(classifier.predict_proba(test.texts), test.labels, strict=True):
            true = row[[classifier.columns[label] for label in truth if label in classifier.columns]]
            ranks = np.sort((row >= true[:, None]).sum(1))  # A tie counts against the true label.
            averages.append((np.arange(1, len(ranks) + 1) / ranks).sum() / max(1, len(truth)))
        scores["MAP"] = float(np.mean(averages))
    return scores | {"best epoch": classifier.run.best_epoch, "history": classifier.run.history}


def command(folder, options):
    """`tae-fast train` as a user runs it, from Python's start to the last file."""
    train, test = splits(folder)
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "train.jsonl"), Path(scratch, "model")
        records = ({"text": text, "labels": labels} for text, labels in zip(train.texts, train.labels, strict=True))
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        if names := names_of(folder):
            rows = (f"{label}\t{name}\n" for label, each in names.items() for name in each)
            (table := Path(scratch, "names.tsv")).write_text("".join(["id\tname\n", *rows]), "utf-8")
            flags.append(f"--label-names={table}")
        spent = cost.in_new_process(cost.command, ["train", str(data), "--out", str(out), *flags])
        return _scores(load(out), train, test) | spent


def _fit_without_names(texts, labels, options):
    """Not even the labels themselves serve as names."""
    with mock.patch("tae_fast.classify.training.loop.index_names", return_value=None):
        return fit(texts, labels, progress=False, **options)


def in_process(folder, options):
    """The network alone, without names, so that they do not hide what an option changes."""
    (train, test), began = splits(folder), time.process_time()
    classifier = _fit_without_names(train.texts, train.labels, options)
    return {"CPU seconds": time.process_time() - began} | _scores(classifier, train, test)


@cache
def _with_and_without_names(folder, options):
    """Names do not change the network, so one training gives both models. Each has its own calibration."""
    (train, test), without = splits(folder), {"label_names": {}, "name_index": None}

    def changed(classifier):
        return replace(classifier, description=classifier.description._replace(**without))

    def calibrate_both(classifier, *documents):
        without["calibration"] = calibrating.calibrate(changed(classifier), *documents)
        return calibrating.calibrate(classifier, *documents)

    with mock.patch("tae_fast.classify.training.loop.calibrate", calibrate_both):
        classifier = fit(
            train.texts, train.labels, label_names=names_of(folder) or None, progress=False, **dict(options)
        )
    return {True: _scores(classifier, train, test), False: _scores(changed(classifier), train, test)}


def with_names(folder, options, is_named):
    return _with_and_without_names(folder, tuple(options.items()))[is_named]


def name_only(folder, options, keep_documents, is_named):
    """Every tenth label is taken out of the training set, and its documents too unless `keep_documents`.

    "Found by name" is how often such a label is among the first five where it is true and the text has every word of
    its name. "P@1 elsewhere" is over the test texts that have no such label.
    """
    train, test = splits(folder)
    names = {label: [label] for label in train.label_set()} | names_of(folder)
    hidden = set(sorted(train.label_set())[::10])
    rows = zip(train.texts, train.labels, strict=True)
    rows = [(text, own) for text, own in rows if keep_documents or hidden.isdisjoint(own)]
    texts, labels = [text for text, _ in rows], [[label for label in own if label not in hidden] for _, own in rows]
    if is_named:
        classifier = fit(texts, labels, label_names=names, progress=False, **options)
    else:
        classifier = _fit_without_names(texts, labels, options)
    found, first_is_right = [], []
    for text, truth, (best, _) in zip(test.texts, test.labels, classifier.predict(test.texts, 5), strict=True):
        words = set(split_words(text))
        for label in hidden.intersection(truth):
            if any(words.issuperset(split_words(name.replace("_", " "))) for name in names[label]):
                found.append(label in best)
        if hidden.isdisjoint(truth):
            first_is_right.append(best[0] in truth)
    return {"found by name": mean(found) if found else None, "P@1 elsewhere": mean(first_is_right)}


class _WithoutAttention(recipes.Fast):
    def start(self, network, *rest):
        super().start(network, *rest)
        network.encoders[0].requires_grad_(False).score_weight.zero_()


def mean_pooling(folder, options):
    """Every word scores 0, so its weight is the word prior's alone, much as in TF-IDF."""
    with mock.patch.dict(recipes.BY_NAME, fast=_WithoutAttention()):
        return in_process(folder, options | {"topics": 1})
