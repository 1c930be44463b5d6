"""From raw text to five labels: one text, a batch, and a process's first answer, beside Omikuji and fastText.

python bench/classify/predicting.py CORPUS [--model FOLDER]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import fasttext
import torch

from accuracy_runs import splits
from omikuji_peer import Tagger
from tae_fast.classify import fit, load

ROUNDS, SINGLY, TOGETHER = 5, 200, 1_500  # texts in a round. None is given twice.


def fast_text(train, folder):
    """With the hierarchical softmax, which is its fastest for many labels, and its least accurate."""
    with (path := Path(folder, "fasttext.txt")).open("w") as file:
        for text, labels in zip(train.texts, train.labels, strict=True):
            print(*(f"__label__{label}" for label in labels), text.lower(), file=file)
    model = fasttext.train_supervised(str(path), loss="hs", lr=1.0, epoch=25, thread=torch.get_num_threads(), verbose=0)
    return lambda texts: [[label[9:] for label in each] for each in model.predict([t.lower() for t in texts], 5)[0]]


def python(*arguments):
    subprocess.run([sys.executable, *arguments], input=b"rain", capture_output=True, check=True)


def timed(call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="one that was trained on CORPUS")
    given = parser.parse_args()
    train, test = splits(given.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := given.model):
            fit(train.texts, train.labels, out=(folder := Path(scratch, "model")), progress=False)
        (tagger := Tagger()).fit(train.texts, train.labels, torch.get_num_threads())
        tagger.model.densify_weights()  # its own advice for fast prediction
        peers, model = {"Omikuji": tagger.predict, "fastText": fast_text(train, scratch)}, load(folder, "cpu")
        commands = {"import torch": ["-c", "import torch"], "first answer": ["-m", "tae_fast", "predict", folder]}
        starts = {name: [] for name in commands}
        for name in [*commands] * 3:
            starts[name].append(timed(python, *commands[name])[0])
    contenders = {"tae_fast": lambda texts: [labels for labels, _ in model.predict(texts)], **peers}
    matrix, vector = torch.randn(model.network.head.weight.shape), torch.randn(model.network.head.in_features)
    order = torch.randperm(len(test.texts), generator=torch.Generator().manual_seed(0)).chunk(ROUNDS)
    alone, together, right, products, same = {}, {}, {}, [], []
    for places in (each.tolist() for each in order):
        one_by_one, batch = [test.texts[i] for i in places[:SINGLY]], places[SINGLY:][:TOGETHER]
        products += [timed(torch.mv, matrix, vector)[0] for _ in one_by_one]
        for name, predict in contenders.items():
            alone.setdefault(name, []).extend(timed(predict, [text])[0] for text in one_by_one)
            seconds, found = timed(predict, [test.texts[i] for i in batch])
            together.setdefault(name, []).append(seconds / len(batch))
            right.setdefault(name, []).extend(each[0] in test.labels[i] for each, i in zip(found, batch, strict=True))
        exact = torch.from_numpy(model.predict_proba(one_by_one)).topk(5).indices.tolist()
        for text, columns in zip(one_by_one, exact, strict=True):
            same.append({*model.predict([text])[0].labels} == {*model.names[columns]})
    product = statistics.median(products)
    print(f"torch.mv with {list(matrix.shape)}: {1e3 * product:.3f} ms")
    for name in contenders:
        one, each, first = (
            statistics.median(alone[name]),
            statistics.median(together[name]),
            statistics.mean(right[name]),
        )
        print(
            f"{name:10}one text {1e3 * one:.3f} ms, {one / product:.2f}x; in bulk {1e3 * each:.3f} ms; P@1 {first:.1%}"
        )
    print(f"the five labels are those of predict_proba for {sum(same)} of {len(same)} texts")
    print(*(f"{name}: {statistics.median(seconds):.2f} s" for name, seconds in starts.items()), sep="\n")


if __name__ == "__main__":
    main()
