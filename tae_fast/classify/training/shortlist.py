"""Which labels a step multiplies, where there are too many to take all.

They are the batch's true labels and a draw from all, in which frequent labels, the usual wrong answers, come oftener. A
label that is on the list in a share q of the steps sees only that share of its wrong documents, so its odds look 1 / q
times too high. Adding -ln q to its logits in training makes up for that, as in a case-control study.
"""

import numpy as np
import torch

from tae_fast.classify.networks.head import Shortlist, Targets

QUANTUM = 512  # labels. A list is filled up to a multiple, since the products are faster on shapes that recur.
NEVER = -1e4  # added to the logit of a filler
POWER = 0.5  # of its frequency, which a label's chance in the draw follows


class Shortlists:
    def __init__(self, frequencies: np.ndarray, size: int, groups: int) -> None:
        """`size` labels, at most all, are drawn for a head of so many `groups`."""
        self.frequencies, self.size, self.groups = frequencies, size, groups
        worth = frequencies.astype(float) ** POWER + 1e-9
        falling = np.sort(worth)[::-1]
        scales = (size - np.arange(size)) / falling[::-1].cumsum()[::-1][:size]  # if so many are always drawn
        self.chances = np.minimum(worth * scales[(scales * falling[:size] <= 1 + 1e-9).argmax()], 1)
        self.edges = self.chances.cumsum()[:-1]

    def draw(self, targets: Targets, documents: int) -> Targets:
        """The targets of a batch of so many `documents`, with their list."""
        drawn = self.edges.searchsorted(np.arange(self.size) + torch.rand((), dtype=torch.float64).item())
        listed = np.sort(np.concatenate([drawn, targets.labels.numpy()]))
        listed = listed[np.diff(listed, prepend=-1) > 0]
        group, places = listed % self.groups, np.empty_like(listed)
        order = group.argsort(kind="stable")  # in each turn, every group has its next label, or a filler
        places[order] = (np.arange(len(order)) - group[order].searchsorted(group[order])) * self.groups + group[order]
        step = -(-QUANTUM // self.groups) * self.groups
        length = (places.max() // step + 1) * step
        labels, offsets = np.zeros(length, np.int64), np.full(length, NEVER, np.float32)
        missed = (1 - self.chances[listed]) * (1 - self.frequencies[listed]) ** (documents - 1)
        labels[places], offsets[places] = listed, -np.log1p(-missed)
        true = torch.from_numpy(places[listed.searchsorted(targets.labels.numpy())])
        return Targets(targets.documents, true, Shortlist(torch.from_numpy(labels), torch.from_numpy(offsets)))
