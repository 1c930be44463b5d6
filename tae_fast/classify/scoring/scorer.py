"""What a classifier needs of its network: logits for texts that are already split into words."""

from typing import NamedTuple, Protocol

import numpy as np

from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.scoring.boosts import Boosts

Words = list[str]  # One text, as `Vocabulary.split` gives it.


class Top(NamedTuple):
    logits: np.ndarray  # [texts, k], falling
    columns: np.ndarray  # [texts, k]: their labels, as places among the network's outputs
    listed: list[int]  # for each text, how many of its words the vocabulary has, counting repeats


class Reasons(NamedTuple):
    """What a TAE model makes of one text's T tokens.

    In Vanilla-TAE a token is a distinct word, and stands for all its occurrences. Words that have no effect may be left
    out. In a network that reads words in order, each occurrence is a token.
    """

    places: np.ndarray  # [T]: where among the text's words each token comes first
    known: np.ndarray  # [T]: whether the model knows the token's word
    contributions: np.ndarray  # [labels, T]: what each token adds to each label's logit
    attention: np.ndarray  # [topics, T]


class Scorer(Protocol):
    """Several threads may use a scorer at once."""

    vocabulary: Vocabulary
    texts_at_once: int  # The most texts that one call should be given.

    @property
    def device(self) -> str: ...

    @property
    def bias(self) -> np.ndarray: ...

    def top(self, texts: list[Words], k: int, boosts: Boosts | None = None) -> Top:
        """The k highest logits of each text, after `boosts`. k is from 1 to the number of the network's outputs."""

    def logits(self, texts: list[Words]) -> tuple[np.ndarray, list[int]]:
        """All logits, [texts, labels], and the counts of `Top.listed`."""

    def reasons(self, texts: list[Words], columns: list[list[int]]) -> list[Reasons]:
        """For each text and some labels of its own. A label's contributions add up to its logit less its bias."""

    def prepare(self) -> None:
        """Builds now whatever predictions would build as they need it."""

    def weights(self) -> dict[str, np.ndarray]:
        """The network's state dict, as a model folder stores it."""
