"""A pretrained encoder's vocabulary: the pieces into which its tokenizer cuts words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tae_fast.classify.data.vocabulary import LONGEST_WORD, Spellings, Vocabulary
from tae_fast.classify.data.words import is_unspaced, whole_glyphs

LETTERS_A_PIECE = 100  # The tokenizer is given only this many characters for each piece that the model reads.


class Pieces(Vocabulary):
    """A piece takes the place of a word, and its row is the tokenizer's number for it.

    A *marker* is a special token that the tokenizer adds to every text, such as [CLS].
    """

    unit = "tokens"
    limit: int

    def __init__(self, tokenizer: Any, limit: int) -> None:
        """Takes over a `tokenizers.Tokenizer`. `limit` is the most pieces read of a text, markers included."""
        super().__init__([], limit=limit)
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokens = tokenizer.get_vocab()
        self._special = {row for row, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        # Any special token but a marker, such as [UNK], says nothing of a text.
        self._unknown = list(self._special.difference(tokenizer.encode("").ids))

    def __len__(self) -> int:
        return max(self.tokens.values()) + 1

    def _encode(self, text: str) -> tuple[Any, int]:
        """The encoding of what is read, and the whole text's count of pieces, which is estimated if it is very long."""
        text = text.strip()  # Training texts are stripped too, and some tokenizers make a piece of white space.
        start = text[: LETTERS_A_PIECE * self.limit].encode(errors="replace").decode()
        self.tokenizer.encode_special_tokens = True  # This makes "[SEP]" in a document plain text.
        encoded = self.tokenizer.encode(start, add_special_tokens=False)
        markers = self.tokenizer.num_special_tokens_to_add(False)
        count = markers + len(encoded) * len(text) // max(1, len(start))
        encoded.truncate(max(0, self.limit - markers))
        return self.tokenizer.post_process(encoded), count

    def split(self, text: str) -> tuple[list[str], int]:
        """The pieces that are read, with the markers, and the whole text's count. With no known piece, it is empty."""
        encoded, count = self._encode(text)
        rows = encoded.ids
        return ([], 0) if self._special.issuperset(rows) else (list(map(self.tokenizer.id_to_token, rows)), count)

    def locate(self, text: str) -> list[tuple[int, int]]:
        """A piece stands for its whole word, unless that is long or of a script without spaces. A marker is empty."""
        encoded, skipped = self._encode(text)[0], len(text) - len(text.lstrip())
        spans = []
        for word, span in zip(encoded.word_ids, encoded.offsets, strict=True):
            start, end = span if word is None else encoded.word_to_chars(word)
            if end - start > LONGEST_WORD or is_unspaced(text[skipped + start : skipped + end]):
                start, end = span
            start, end = skipped + start, skipped + end
            spans.append((end - len(text[start:end].lstrip()), end))
        return whole_glyphs(text, spans)

    def spell(self, words: Sequence[str]) -> Spellings:
        rows = np.array([self.tokens[piece] for piece in words], np.int64)
        return Spellings.of_rows(rows, ~np.isin(rows, self._unknown))
