"""A pretrained encoder's vocabulary: the pieces into which its tokenizer cuts words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tae_fast.classify.data.vocabulary import Spellings, Vocabulary

LETTERS_A_PIECE = 100  # at most, on average. A longer text is cut before the tokenizer reads it.


class Pieces(Vocabulary):
    """A piece takes the place of a word, and its row is the tokenizer's number for it."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        """Takes over a `tokenizers.Tokenizer`. `max_length` counts the markers that it adds, such as [CLS]."""
        super().__init__([])
        self.tokenizer, self.max_length = tokenizer, max_length
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_length)
        self.tokens = tokenizer.get_vocab()
        self._special = {row for row, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._unknown = list(self._special.difference(tokenizer.encode("").ids))  # all but the markers

    def __len__(self) -> int:
        return max(self.tokens.values()) + 1

    def _encode(self, text: str) -> tuple[str, Any]:
        text = text[: LETTERS_A_PIECE * self.max_length].encode(errors="replace").decode()
        self.tokenizer.encode_special_tokens = True  # "[SEP]" in a document is text
        return text, self.tokenizer.encode(text)

    def split(self, text: str) -> list[str]:
        """With the markers, or none at all if no other piece is known."""
        rows = self._encode(text)[1].ids
        return [] if self._special.issuperset(rows) else list(map(self.tokenizer.id_to_token, rows))

    def as_written(self, text: str) -> list[str]:
        """Each piece of `split` in the text's own letters."""
        text, encoded = self._encode(text)
        pieces = zip(encoded.tokens, encoded.offsets, strict=True)
        return [text[start:end].strip() or piece for piece, (start, end) in pieces]

    def spell(self, words: Sequence[str]) -> Spellings:
        rows = np.array([self.tokens[piece] for piece in words], np.int64)
        return Spellings(np.arange(len(rows) + 1), rows, np.ones(len(rows), np.float32), ~np.isin(rows, self._unknown))
