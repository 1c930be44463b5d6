"""Words to tokens. Stored models depend on these rules: a change needs a new version of the model folder."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tae_fast.classify.networks.backbones import PADDING

UNKNOWN = 1
FIRST_WORD = 2


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.tokens = {word: token for token, word in enumerate(words, FIRST_WORD)}

    @classmethod
    def most_frequent(cls, documents: Iterable[list[str]], size: int) -> "Vocabulary":
        counts = Counter(word for words in documents for word in words)
        return cls([word for word, _ in counts.most_common(size)])

    def __len__(self) -> int:
        """The rows of the embedding: padding, the unknown word, and the words."""
        return FIRST_WORD + len(self.words)

    def encode(self, words: list[str]) -> Tensor:
        return torch.tensor([self.tokens.get(word, UNKNOWN) for word in words], dtype=torch.long)


def pad_batch(documents: Sequence[Tensor]) -> Tensor:
    """[B, L], as long as the longest document and at least 1."""
    batch = torch.full((len(documents), max(1, *map(len, documents))), PADDING)
    for row, tokens in zip(batch, documents, strict=True):
        row[: len(tokens)] = tokens
    return batch
