"""How far a right label's score falls when its strongest word is removed, beside other words. See docs/evidence.md.

python bench/classify/evidence.py MODEL CORPUS
"""

import argparse
from pathlib import Path

import numpy as np

from tae_fast.classify import Classifier, load
from tae_fast.classify.data.corpus import read_corpus

COLUMNS = "nothing", "the strongest word", "the most attended other word", "a random other word"


def scores_without(model: Classifier, text: str, truth: list[str], random: np.random.Generator) -> list[np.ndarray]:
    """For each right label among the five likeliest, its score after each removal of `COLUMNS`."""
    [(labels, scores, evidence)] = model.predict([text], 5, evidence=True)
    reading, rows = model.reading(text, []), []
    for label, score, words in zip(labels, scores, evidence, strict=True):
        if label not in truth:
            continue
        if not words:  # it counts, as a score that does not fall
            rows.append(np.full(len(COLUMNS), score))
            continue
        strongest = reading.units[reading.spans.index((words[0]["start"], words[0]["end"]))]
        others = np.setdiff1d(reading.known.nonzero(), strongest)
        if not len(others):
            continue
        texts = [text]
        for unit in strongest, others[reading.attention.mean(0)[others].argmax()], random.choice(others):
            characters = list(text)
            for place in np.flatnonzero(reading.units == unit):
                start, end = reading.spans[place]
                characters[start:end] = " " * (end - start)
            texts.append("".join(characters))
        rows.append(model.predict_proba(texts)[:, model.columns[label]])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="a folder with test_raw_texts.txt and test_labels.txt")
    parser.add_argument("--texts", type=int, default=250, help="how many of them to try, from the first")
    options = parser.parse_args()
    model, random = load(options.model), np.random.default_rng(0)
    test = read_corpus(options.corpus, "test")
    pairs = zip(test.texts[: options.texts], test.labels[: options.texts], strict=True)
    scores = np.array([row for text, truth in pairs for row in scores_without(model, text, truth, random)])
    print(f"{len(scores)} right labels; their mean score after removing")
    for name, mean in zip(COLUMNS, scores.mean(0), strict=True):
        print(f"  {name}: {mean:.3f}")
    print(f"the strongest word lowers it most in {(scores[:, 1] < scores[:, 2:].min(1)).mean():.0%}")


if __name__ == "__main__":
    main()
