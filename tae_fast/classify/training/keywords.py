"""Whether a corpus's labels rest on words of their own, or describe each text as a whole."""

import numpy as np

from tae_fast.classify.data.lists import Lists

DOCUMENTS, LABELS = 4_000, 200  # the most that are looked at


def keyword_f1(bags: Lists, labels: Lists) -> float:
    """The micro-F1 of a classifier that gives a frequent label wherever one word comes, chosen for that label.

    The words are chosen on one half of the documents and scored on the other, both ways round.
    """
    sample = np.random.default_rng(0).permutation(len(bags))[:DOCUMENTS]
    halves = [(bags[half], labels[half]) for half in (sample[::2], sample[1::2])]
    size = int(bags.values.max(initial=0)) + 1
    given = np.stack([np.bincount(words.values, minlength=size) for words, _ in halves])
    frequent = np.argsort(-np.bincount(labels[sample].values), kind="stable")[:LABELS]
    owners, hits, total = [truth.owners for _, truth in halves], 0, 0
    for label in frequent:
        having = [each[truth.values == label] for each, (_, truth) in zip(owners, halves, strict=True)]
        found = [words[documents].values for (words, _), documents in zip(halves, having, strict=True)]
        for chosen_on, scored_on in (0, 1), (1, 0):
            words, counts = np.unique(found[chosen_on], return_counts=True)
            total += len(having[scored_on])
            if len(words):
                word = words[(counts / (given[chosen_on, words] + len(having[chosen_on]))).argmax()]
                hits, total = hits + int((found[scored_on] == word).sum()), total + int(given[scored_on, word])
    return 2 * hits / max(1, total)
