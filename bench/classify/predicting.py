"""From raw text to five labels: one text, a batch and evidence, beside Omikuji and fastText.

python bench/classify/predicting.py CORPUS [--model FOLDER] [--no-peers]
"""

import statistics
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import fasttext
import torch

from accuracy_runs import splits
from omikuji_peer import Tagger
from tae_fast.classify import fit, load

ROUNDS = 5  # The contenders take turns in each round, on texts that no earlier round had.
SINGLY = 200  # A round gives at most this many texts one by one,
TOGETHER = 1_500  # and then at most this many in one batch.


def fast_text(train, folder):
    """With the hierarchical softmax, which is its fastest for many labels, and its least accurate."""
    with (path := Path(folder, "fasttext.txt")).open("w") as file:
        for text, labels in zip(train.texts, train.labels, strict=True):
            print(*(f"__label__{label}" for label in labels), text.lower(), file=file)
    model = fasttext.train_supervised(str(path), loss="hs", lr=1.0, epoch=25, thread=torch.get_num_threads(), verbose=0)
    return lambda texts: [[label[9:] for label in each] for each in model.predict([t.lower() for t in texts], 5)[0]]


def timed(call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="one that was trained on CORPUS")
    parser.add_argument("--no-peers", action="store_true", help="leave out Omikuji and fastText, which train first")
    given = parser.parse_args()
    train, test = splits(given.corpus)
    folder = given.model
    with tempfile.TemporaryDirectory() as scratch:
        if not folder:
            fit(train.texts, train.labels, out=(folder := Path(scratch, "model")), progress=False)
        model, explaining = load(folder), load(folder)  # Each has a cache of its own, which the other does not warm.
        contenders = {
            "tae_fast": lambda texts: [each.labels for each in model.predict(texts)],
            "with evidence": lambda texts: [each.labels for each in explaining.predict(texts, evidence=True)],
        }
        if not given.no_peers:
            (tagger := Tagger()).fit(train.texts, train.labels, torch.get_num_threads())
            tagger.model.densify_weights()  # This is its own advice for fast prediction.
            contenders |= {"Omikuji": tagger.predict, "fastText": fast_text(train, scratch)}
    matrix = torch.randn(model.scorer.weights()["output.weight"].shape)
    vector = torch.randn(matrix.shape[1])
    order = torch.randperm(len(test.texts), generator=torch.Generator().manual_seed(0)).chunk(ROUNDS)
    alone, together, right, products = {}, {}, {}, []
    for places in (each.tolist() for each in order):
        singly = min(SINGLY, len(places) // 2)
        one_by_one, batch = [test.texts[i] for i in places[:singly]], places[singly:][:TOGETHER]
        products += [timed(torch.mv, matrix, vector)[0] for _ in one_by_one]
        for name, predict in contenders.items():
            alone.setdefault(name, []).extend(timed(predict, [text])[0] for text in one_by_one)
            seconds, found = timed(predict, [test.texts[i] for i in batch])
            together.setdefault(name, []).append(seconds / len(batch))
            right.setdefault(name, []).extend(each[0] in test.labels[i] for each, i in zip(found, batch, strict=True))
    product = statistics.median(products)
    print(f"torch.mv with {list(matrix.shape)}: {1e3 * product:.3f} ms")
    for name in contenders:
        one, each = statistics.median(alone[name]), statistics.median(together[name])
        first = statistics.mean(right[name])
        print(f"{name:14}one text {1e3 * one:.3f} ms, {one / product:.2f}x; batch {1e3 * each:.3f} ms; P@1 {first:.1%}")


if __name__ == "__main__":
    main()
