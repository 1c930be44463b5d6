"""What matched names do to a network's logits."""

from typing import NamedTuple

import numpy as np

from tae_fast.classify.data.lists import places_of

UNMATCHED = -1e30  # This is the logit of a label that the network lacks, unless its name matches. Its score is 0.


class Boosts(NamedTuple):
    """Each text's matched labels, in rising order. Such a label's logit z becomes max(z, slope * z + shift).

    A match never lowers a logit, so a search for the highest need only look at these labels and the network's best.
    Columns past the network's outputs are labels without documents, and their slope is 0.
    """

    offsets: np.ndarray  # [texts + 1]: where each text's matches begin.
    columns: np.ndarray
    slopes: np.ndarray
    shifts: np.ndarray
    names: np.ndarray  # The name that matched, as its number in the index.

    def of_texts(self, chosen: np.ndarray) -> "Boosts":
        places, offsets = places_of(self.offsets, chosen)
        return Boosts(offsets, *(values[places] for values in self[1:]))

    def apply(self, logits: np.ndarray, width: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The network's `logits`, [texts, outputs], with the boosts, and the column of each place in a row.

        The rows are widened by the labels without documents that some text matches, and by all columns below `width`.
        """
        texts, outputs = logits.shape
        always = max(outputs, width)
        columns = np.concatenate([np.arange(always), np.unique(self.columns[self.columns >= always])])
        boosted = np.full((texts, len(columns)), UNMATCHED, np.float32)
        boosted[:, :outputs] = logits
        matched = np.arange(texts).repeat(np.diff(self.offsets)), columns.searchsorted(self.columns)
        before = boosted[matched]
        boosted[matched] = np.maximum(before, self.slopes * before + self.shifts)
        return boosted, columns

    @classmethod
    def none(cls, texts: int) -> "Boosts":
        return cls(np.zeros(texts + 1, np.int64), *(np.empty(0, dtype) for dtype in ("i4", "f4", "f4", "i4")))
