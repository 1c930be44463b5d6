"""Vanilla-TAE's whole training step, and prediction, beside another installation of tae_fast, in turns.

    python bench/step.py CORPUS [--against PYTHON] [--only layer train predict labels growth]

Each contender is a process of its own, which does one unit of work when asked. "padded" is what any release offers: the
padded call, dense targets and dense Adam. It runs under PYTHON if that is given.
"""

import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import numpy as np

from accuracy_runs import splits

WORKER = Path(__file__).with_name("step_worker.py")


def race(contenders, rounds, clock):
    """`contenders` are (python, function of step_worker, arguments). Returns each one's seconds, and its peak GB."""
    workers, times, peaks = {}, {name: [] for name in contenders}, {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, (python, *job)) in enumerate(contenders.items()):
            (path := Path(folder, str(number))).write_bytes(pickle.dumps(job))
            environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" or python == sys.executable}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            workers[name] = subprocess.Popen([python, WORKER, path, clock], env=environment, **pipes)
        for worker in workers.values():
            worker.stdout.readline()
    for _ in range(2 + rounds):
        for name, worker in workers.items():
            print(file=worker.stdin)
            seconds, peaks[name] = map(float, worker.stdout.readline().split())
            times[name].append(seconds)
    for worker in workers.values():
        worker.communicate()
    return {name: (seconds[2:], peaks[name]) for name, seconds in times.items()}


def show(title, results):
    print(f"\n{title}")
    first = next(iter(results.values()))[0]
    for name, (seconds, peak) in results.items():
        ratio = statistics.median(base / own for base, own in zip(first, seconds, strict=True))
        print(
            f"    {name:28}{1e3 * statistics.median(seconds):10.1f} ms{ratio:8.2f}x as fast{peak:8.2f} GB", flush=True
        )


def synthetic(documents, length, labels):
    """Words by Zipf's law. Every label has a document, so the corpus may have more documents than are timed."""
    generator, count = np.random.default_rng(0), max(documents, labels // 20)
    words = (40_000 ** generator.random((count, length))).astype(int)
    texts = [" ".join(f"w{word}" for word in row) for row in words.tolist()]
    return texts, [sorted(f"{(20 * row + each) % labels}" for each in range(20)) for row in range(count)]


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--against", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--only", nargs="+", default=["layer", "train", "predict", "labels", "growth"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--clock", choices=["seconds", "CPU seconds"], default="seconds")
    given, here = parser.parse_args(), sys.executable

    def steps(texts, labels, batch):
        recipes = {f"{name} recipe": (here, "recipe", texts, labels, batch, name) for name in ("paper", "fast")}
        return race({"padded": (given.against, "padded", texts, labels, batch), **recipes}, given.rounds, given.clock)

    if "layer" in given.only:
        for batch, length, share, repeats in (40, 500, 1, 3), (40, 500, 0.25, 10), (1, 32, 1, 200):
            for training in False, True:
                job = "layer", batch, length, share, training, repeats
                title = f"{repeats} {'steps' if training else 'forwards'} of TAE, {batch} x {length}, {share:.0%} real"
                show(
                    title,
                    race({"PYTHON's": (given.against, *job), "this one": (here, *job)}, given.rounds, given.clock),
                )
    if "train" in given.only:
        train, _ = splits(given.corpus)
        show("a step on 128 documents", steps(train.texts, train.labels, 128))
    if "predict" in given.only:
        train, test = splits(given.corpus)
        labels = sorted({label for own in train.labels for label in own})
        sample = random.Random(0).sample(train.texts, min(2000, len(train.texts)))
        job = (
            sample,
            [labels[row :: len(sample)] for row in range(len(sample))],
            test.texts[:: 1 + len(test.texts) // 2000],
        )
        contenders = {"PYTHON's default": (given.against, "predict", *job), "the default": (here, "predict", *job)}
        show(f"predicting {len(job[2]):,} texts", race(contenders, given.rounds, given.clock))
    if "labels" in given.only:
        show("a step on 40 documents of 100 words, 670,000 labels", steps(*synthetic(40, 100, 670_000), 40))
    if "growth" in given.only:
        sizes = {"128 x 50 words, 5,000 labels": (128, 50, 5_000), "10x the documents": (1280, 50, 5_000)}
        sizes |= {"10x the words": (128, 500, 5_000), "10x the labels": (128, 50, 50_000)}
        jobs = {name: (here, "recipe", *synthetic(1280, *size[1:]), size[0], "fast") for name, size in sizes.items()}
        show("growth of the fast recipe's step", race(jobs, given.rounds, given.clock))


if __name__ == "__main__":
    main()
