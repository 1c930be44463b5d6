"""Which labels a step multiplies, where there are too many to take all.

They are the batch's true labels, which tend to be the frequent ones, and an evenly spaced draw from all. A label
that is on the list in a share q of the steps sees only that share of its wrong documents, so its odds look 1 / q times
too high. Adding -ln q to its logits in training makes up for that, as in a case-control study.
"""

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.networks.head import Shortlist, Targets

QUANTUM = 512  # labels. A list is filled up to a multiple, since the products are faster on shapes that recur.
NEVER = -1e4  # added to the logit of a filler


def shortlisted(targets: Targets, frequencies: Tensor, documents: int, size: int, groups: int) -> Targets:
    """The targets of a batch of so many `documents`, with a list of about `size` drawn labels and the true ones."""
    count = len(frequencies)
    turns, drawn = -(-count // groups), -(-size // groups)  # in a turn, each group has one label
    chosen = ((np.arange(drawn) + torch.rand((), dtype=torch.float64).item()) * (turns / drawn)).astype(np.int64)
    true, pairs = np.unique(targets.labels.numpy(), return_inverse=True)
    turn, group = np.divmod(true, groups)
    rows = chosen.searchsorted(turn).clip(max=drawn - 1)
    others = np.flatnonzero(chosen[rows] != turn)  # they take further turns, each in its own group
    others = others[group[others].argsort(kind="stable")]
    rows[others] = drawn + np.arange(len(others)) - group[others].searchsorted(group[others])
    step = -(-QUANTUM // groups)
    grid = np.full((-(-max(drawn, rows.max(initial=0) + 1) // step) * step, groups), count)
    grid[:drawn], grid[rows, group] = chosen[:, None] * groups + np.arange(groups), true
    labels = torch.from_numpy(grid.ravel())
    fillers = labels >= count
    labels[fillers] = 0
    missed = (1 - drawn / turns) * (1 - frequencies[labels]) ** (documents - 1)
    shortlist = Shortlist(labels, (-missed).log1p_().neg_().masked_fill_(fillers, NEVER))
    return Targets(targets.documents, torch.from_numpy((rows * groups + group)[pairs]), shortlist)
