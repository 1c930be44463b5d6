"""Which labels a step multiplies, where there are too many to take all. This is negative sampling.

The list has the batch's true labels, and a random sample of the others, in which frequent labels, the usual wrong
answers, come more often. A label that was drawn with chance q counts 1 / q times. So at any weights, the step's
expected gradient is that of all labels. Shifting the logits by -ln q instead would have the same optimum, but other
gradients on the way there, and training stops long before it.
"""

import numpy as np
import torch

from tae_fast.classify.networks.losses import Shortlist, Targets

LENGTH_STEP = 512  # A list is padded to a multiple of this, since products are faster on shapes that recur.
PADDING_LOG_WEIGHT = -1e4  # A place with this log weight counts for nothing.
FREQUENCY_POWER = 0.5  # A label's chance follows this power of its frequency.


def _chances(frequencies: np.ndarray, size: int) -> np.ndarray:
    """Each label's chance to be drawn. They sum to `size`, and are in proportion to the labels' worth but at most 1."""
    worth = frequencies.astype(float) ** FREQUENCY_POWER + 1e-9
    falling = np.sort(worth)[::-1]
    # Entry k is the factor for the other labels if the k most frequent are always drawn.
    factors = (size - np.arange(size)) / falling[::-1].cumsum()[::-1][:size]
    return np.minimum(worth * factors[(factors * falling[:size] <= 1 + 1e-9).argmax()], 1)


def _interleave(labels: np.ndarray, groups: int) -> np.ndarray:
    """For each label a distinct place, as low as can be, at which `place % groups` equals `label % groups`."""
    group, places = labels % groups, np.empty_like(labels)
    order = group.argsort(kind="stable")
    rank_in_group = np.arange(len(order)) - group[order].searchsorted(group[order])
    places[order] = rank_in_group * groups + group[order]
    return places


class Shortlists:
    def __init__(self, frequencies: np.ndarray, size: int, groups: int) -> None:
        """Each list draws `size` labels, at most all, for a head of so many `groups`."""
        self.size, self.groups, self.chances = size, groups, _chances(frequencies, size)
        self.edges = self.chances.cumsum()[:-1]

    def draw(self, targets: Targets, generator: torch.Generator) -> Targets:
        """A batch's targets with a new shortlist."""
        # Systematic sampling: the chances lie end to end, and evenly spaced points from a random start pick the labels.
        start, true = torch.rand((), dtype=torch.float64, generator=generator).item(), targets.labels.numpy()
        listed = np.sort(np.concatenate([self.edges.searchsorted(np.arange(self.size) + start), true]))
        listed = listed[np.diff(listed, prepend=-1) > 0]
        places = _interleave(listed, self.groups)
        true_places = places[listed.searchsorted(true)]

        step = -(-LENGTH_STEP // self.groups) * self.groups
        length = (places.max() // step + 1) * step
        labels, log_weights = np.zeros(length, np.int64), np.full(length, PADDING_LOG_WEIGHT, np.float32)
        labels[places], log_weights[places] = listed, -np.log(self.chances[listed])
        log_weights[true_places] = 0  # These were certain to be listed.
        shortlist = Shortlist(torch.from_numpy(labels), torch.from_numpy(log_weights))
        return Targets(targets.documents, torch.from_numpy(true_places), shortlist)
