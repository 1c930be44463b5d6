"""How an epoch's time and memory grow with the labels and the documents, on made-up texts.

python bench/classify/many_labels.py [--sizes DOCUMENTS:LABELS...] [--shortlist N]
"""

import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter

import numpy as np

import cost

WORDS, LENGTH, EACH = 40_000, 60, 5  # in all; in a text; the fewest labels of a text


def epoch(documents, labels, options):
    """The first epoch with its validation. Words follow Zipf's law, and every label has a document."""
    from tae_fast.classify.data.corpus import Corpus
    from tae_fast.classify.training.starting import start

    draw, each = np.random.default_rng(0), max(EACH, -(-labels // documents))
    names = [f"w{word}" for word in range(WORDS)]
    texts = [" ".join(map(names.__getitem__, (WORDS ** draw.random(LENGTH)).astype(int))) for _ in range(documents)]
    dealt = (draw.permutation(documents * each) % labels).reshape(documents, each).tolist()
    trainer = start(options, Corpus(texts, [sorted({*map(str, own)}) for own in dealt]))
    began = time.perf_counter(), time.process_time()
    trainer.epoch()
    return cost.spent(*began) | {"steps": trainer.steps_per_epoch}


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["10000:10000", "100000:100000", "100000:1000000"])
    parser.add_argument("--shortlist", type=int, help="0 multiplies all labels in every step")
    given, first = parser.parse_args(), None
    options = {} if given.shortlist is None else {"shortlist": given.shortlist}
    for documents, labels in (map(int, size.split(":")) for size in given.sizes):
        spent = cost.in_new_process(epoch, documents, labels, options)
        first = first or spent["seconds"]
        print(
            f"{documents:,} documents, {labels:,} labels: {spent['seconds']:6.1f} s, {spent['seconds'] / first:5.1f}x "
            f"the first, in {spent['steps']} steps; {spent['GB'] or np.nan:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
