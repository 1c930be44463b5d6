"""What a model keeps of its documents, so that a later run can rehearse them: the words that like documents share."""

from typing import NamedTuple

import numpy as np
import torch

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Documents
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.storage.format import Profile

MOST_GROUPS, MOST_WORDS = 500, 150
FEWEST, MOST = 6, 30  # documents in a group, and those that are looked at


class Rehearsal(NamedTuple):
    """What a run takes over from the model that it starts from, beside the weights."""

    corpus: Corpus  # made-up texts, with that model's answers
    profiles: list[Profile]
    labels: int  # its own, which come first
    probes: list[str]  # more made-up texts, which are not learned
    caution: float  # the least that `restrain` takes off
    calibration: Calibration | None  # None where the new documents are the better ground for one

    @torch.no_grad()
    def restrain(self, classifier: Classifier) -> None:
        """Lowers the new labels' logits, until one comes first for at most one probe in a hundred."""
        network, leads = classifier.network, []
        if self.labels == len(classifier.label_counts):
            return
        for logits in (network(part.batch) for part in classifier.parts(self.probes) if part.batch):
            leads.append((logits[:, self.labels :].amax(1) - logits[:, : self.labels].amax(1)).cpu())
        lead = np.quantile(torch.cat(leads).numpy(), 0.99) if leads else 0
        network.head.bias[self.labels :] -= max(self.caution, float(lead))


def summarize(documents: Documents, labels: Lists, count: int) -> list[Profile]:
    """Groups the first `count` documents by their two most frequent labels. No word that only one has is kept."""
    labels = labels[np.arange(count)]
    ranks = np.argsort(-np.bincount(labels.values), kind="stable").argsort()[labels.values]
    ranks = np.append(ranks[np.lexsort((ranks, labels.owners))], [0, 0])
    order = np.lexsort([np.where(labels.lengths > nth, ranks[labels.offsets[:-1] + nth], -1) for nth in (1, 0)])
    profiles = []
    for group in np.array_split(order, max(1, min(MOST_GROUPS, count // FEWEST))):
        bags = documents.tokens[group[:: -(-len(group) // MOST)]].distinct()[0]
        words, having = np.unique(documents.spellings.own[bags.values] - FIRST_WORD, return_counts=True)
        shared = np.flatnonzero((having > 1) & (words >= 0))
        shared = shared[np.argsort(-having[shared], kind="stable")[:MOST_WORDS]]
        percents = 100 * having[shared] // len(bags)
        profiles.append(Profile(len(group), round(bags.lengths.mean()), words[shared].tolist(), percents.tolist()))
    return profiles


def imitate(profiles: list[Profile], words: list[str], count: int, draw: np.random.Generator) -> list[str]:
    """Made-up texts. Each has a group's words at their rates, and is filled up with words drawn by Zipf's law."""
    sizes, texts = np.array([profile.documents for profile in profiles]), []
    for chosen in draw.choice(len(profiles), count, p=sizes / sizes.sum()):
        _, length, shared, percents = profiles[chosen]
        own = np.array(shared, int)[100 * draw.random(len(shared)) < percents]
        others = (len(words) + 1) ** draw.random(max(0, min(length, 2 * MOST_WORDS) - len(own))) - 1
        texts.append(" ".join(map(words.__getitem__, draw.permutation(np.append(own, others.astype(int))).tolist())))
    return texts
