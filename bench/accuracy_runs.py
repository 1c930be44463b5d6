"""One run of the accuracy comparison: a corpus, a contender and a seed give scores and costs."""

import json
import lzma
import math
import tempfile
import time
from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import embedding_bag

import cost
from tae_fast import TAE
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.data.records import Layout
from tae_fast.classify.data.words import split_words
from tae_fast.classify.folder import load
from tae_fast.classify.metrics import Propensity, measure
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.loop import Trainer, start
from tae_fast.classify.training.recipes import Counts, choose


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


def omikuji(folder, our_features):
    import omikuji_peer

    train, test = splits(folder)
    texts = train.texts, train.labels, test.texts
    words = Counter(word for text in train.texts for word in split_words(text, Settings.max_length))
    leading = our_features and choose({}, Counts(len(train.texts), 1, words), False)[0].leading_words
    rankings, spent = cost.in_new_process(omikuji_peer.rankings, *texts, our_features, leading, torch.get_num_threads())
    counts = Counter(label for labels in train.labels for label in labels)
    return measure(test.labels, rankings, Propensity(counts, len(train.texts))) | spent


def command(folder, options):
    """`tae-fast train` as a user runs it, saving every epoch."""
    train, test = splits(folder)
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "train.jsonl"), Path(scratch, "model")
        records = ({"text": text, "labels": labels} for text, labels in zip(train.texts, train.labels, strict=True))
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        spent = cost.in_new_process(cost.command, ["train", str(data), "--out", str(out), *flags])
        classifier = load(out)
        return classifier.evaluate(test) | spent | _topic_distance(classifier, test)


class MeanPooling(nn.Module):
    """The mean of the tokens, at the scale at which a TAE starts. For Vanilla-TAE's packed and indexed calls."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, states, offsets, max_length, index=None):
        index = torch.arange(len(states), device=states.device) if index is None else index
        return self.scale * embedding_bag(index, states, offsets, mode="mean", include_last_offset=True)


def mean_pooling(classifier):
    classifier.network.encoders[0] = MeanPooling(classifier.settings.topics / 2)


def topics_alike(classifier):
    """The start of the authors' code, whose small queries make topics with shared weights attend alike."""
    for encoder in classifier.network.encoders:
        nn.init.xavier_uniform_(encoder.topics)
        nn.init.uniform_(encoder.query_weight, -1 / math.sqrt(encoder.topic_dim), 1 / math.sqrt(encoder.topic_dim))


def no_decay(classifier):
    classifier.settings = replace(classifier.settings, word_decay=0.0)


def exact_gradient(classifier):
    classifier.settings = replace(classifier.settings, gradient_floor=0.0)


def _topic_distance(classifier, test):
    """The total-variation distance between two topics' attention: a mean over pairs and 100 test documents."""
    encoders = getattr(classifier.network, "encoders", [None])
    if not isinstance(encoders[0], TAE) or encoders[0].num_topics == 1:
        return {}
    texts = [text for text in test.texts[:: max(1, len(test.texts) // 100)] if classifier.words(text)]
    distances = [torch.pdist(classifier.attention(text)[2][0].weights, 1).mean() / 2 for text in texts]
    return {"topic distance": torch.stack(distances).mean().item()}


def altered(folder, options, alter=None):
    """A run in this process, with a change that no option makes."""
    train, test = splits(folder)
    options, began = dict(options), time.process_time()
    vectors, device = options.pop("vectors", None), "cuda" if torch.cuda.is_available() else "cpu"
    trainer = start(options, train, None, vectors and Path(vectors), device=device)
    classifier, run = trainer.classifier, trainer.run
    if alter:
        alter(classifier)
        trainer = Trainer(classifier, run, train)
    while not trainer.finished:
        trainer.epoch()
        if run.best_epoch == len(run.history):
            best = deepcopy(classifier.network.state_dict())
    classifier.network.load_state_dict(best)
    progress = {"CPU seconds": time.process_time() - began, "best epoch": run.best_epoch, "history": run.history}
    return classifier.evaluate(test) | progress | _topic_distance(classifier, test)
