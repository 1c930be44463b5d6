"""Text to words to tokens. Stored models depend on these rules: a change needs a new version of the model folder."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import regex  # type: ignore[import-untyped]
import torch
from torch import Tensor

from tae_fast.classify.networks.backbones import PADDING

UNKNOWN = 1
FIRST_WORD = 2

# In scripts that put no space between words, each character with its marks counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_START = r"(?=[\p{L}\p{N}_])"  # not a mark or joiner, which \w takes and emoji leave behind
_WORD = regex.compile(rf"{_START}(?:{_UNSPACED}\p{{M}}*|[\w--{_UNSPACED}]+)", regex.VERSION1)


def normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def split_words(text: str, limit: int) -> list[str]:
    """The first `limit` runs of letters, marks, digits and underscores, in lower case."""
    return [match[0] for match in islice(_WORD.finditer(normalize(text)), limit)]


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
