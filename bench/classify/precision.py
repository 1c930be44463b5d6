"""How often an accepted `precision=P` falls short on new documents, and how often it is refused.

    python bench/classify/precision.py CORPUS... [--sizes 200 500 1000 5000] [--seeds 2]

Each model learns a random part of a corpus's training files, under default settings. The rest of them are the new
documents, so that both come from one source, which is what a promise assumes. A model is judged twice: by the promises
of its own training, and by those of many validation sets that are drawn from the new documents. See
docs/classification.md.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tae_fast.classify import Classifier, fit
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.training.thresholds import tune

ASKED = 0.5, 0.6, 0.7, 0.8, 0.9, 0.95
DEPTH = 32  # No precision of a half or more reaches further into a text's ranking.
MIN_NEW_DOCUMENTS = 250  # With fewer, their own luck would decide whether a promise seems to hold.
MAX_NEW_DOCUMENTS = 3000


class NewDocuments(NamedTuple):
    scores: np.ndarray  # [documents, DEPTH]
    hits: np.ndarray  # [documents, DEPTH]
    true: np.ndarray  # [documents]: how many labels each has


class Promise(NamedTuple):
    asked: float
    reached: float | None  # None where it was refused
    highest: bool  # whether it is the highest that the model accepts, which is the likeliest to fall short


def train(rows: list[tuple[str, list[str]]], size: int, seed: int) -> tuple[Classifier, NewDocuments]:
    shuffled = [rows[row] for row in np.random.default_rng([size, seed]).permutation(len(rows))]
    model = fit(*zip(*shuffled[:size], strict=True), seed=seed, progress=False)
    texts, truth = zip(*shuffled[size : size + MAX_NEW_DOCUMENTS], strict=True)
    answers = model.predict(texts, DEPTH)
    hits = [[label in true for label in answer.labels] for answer, true in zip(answers, truth, strict=True)]
    scores = [answer.scores for answer in answers]
    return model, NewDocuments(np.array(scores), np.array(hits), np.array([len(true) for true in truth]))


def promises(calibration: Calibration, new: NewDocuments) -> Iterator[Promise]:
    for asked, highest in *((each, False) for each in ASKED), (calibration.precisions[-1][0], True):
        try:
            given = new.scores >= calibration.resolve(f"precision={asked}")
        except InputError:
            yield Promise(asked, None, highest)
        else:
            yield Promise(asked, new.hits[given].mean() if given.any() else 1.0, highest)


def redrawn(model: Classifier, new: NewDocuments, count: int, random: np.random.Generator) -> Calibration:
    """Tuned on `count` of the new documents. They are drawn with replacement, so the true precision is known."""
    drawn = random.integers(len(new.true), size=count)
    return tune(model.calibration.curve, new.scores[drawn], new.hits[drawn], new.true[drawn].sum())


def report(title: str, found: list[Promise]) -> None:
    accepted = [each for each in found if each.reached is not None]
    usual = np.array([each.reached - each.asked for each in accepted if not each.highest])
    highest = np.array([each.reached - each.asked for each in accepted if each.highest])
    print(
        f"{title:32}{len(highest):7}{1 - len(usual) / (len(ASKED) * len(highest)):9.0%}{len(usual):10}"
        f"{(usual < 0).sum():7}{100 * max(0, -usual.min(initial=0)):7.1f}{(highest < 0).sum():15}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path, nargs="+", metavar="CORPUS")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 500, 1000, 5000], help="documents to train on")
    parser.add_argument("--seeds", type=int, default=2, help="models for each corpus and size")
    parser.add_argument("--draws", type=int, default=50, help="validation sets for each model")
    options = parser.parse_args()
    totals, random = defaultdict(list), np.random.default_rng(0)
    print(f"{'':32}   sets  refused  accepted  short  worst  highest short")
    for path in options.corpora:
        corpus = read_corpus(path)
        rows = list(zip(corpus.texts, corpus.labels, strict=True))
        for size in (size for size in options.sizes if size + MIN_NEW_DOCUMENTS <= len(rows)):
            found = defaultdict(list)
            for seed in range(options.seeds):
                model, new = train(rows, size, seed)
                found["trainings"] += promises(model.calibration, new)
                held_out = min(model.settings.validation_size, size // 5)
                for _ in range(options.draws):
                    found["draws"] += promises(redrawn(model, new, held_out, random), new)
            for method, each in found.items():
                report(f"{method}, {path.name}, {size:,}", each)
                totals[method, size] += each
    for (method, size), each in sorted(totals.items()):
        report(f"{method}, all, {size:,}", each)


if __name__ == "__main__":
    main()
