"""Text to words. Stored models depend on these rules: a change needs a new name for them."""

import unicodedata
from itertools import islice

import regex  # type: ignore[import-untyped]

# In scripts that put no space between words, each character with its marks counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_START = r"(?=[\p{L}\p{N}_])"  # not a mark or joiner, which \w takes and emoji leave behind
_WORD = regex.compile(rf"{_START}(?:{_UNSPACED}\p{{M}}*|[\w--{_UNSPACED}]+)", regex.VERSION1)


def normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def split_words(text: str, limit: int) -> list[str]:
    """The first `limit` runs of letters, marks, digits and underscores, in lower case."""
    return [match[0] for match in islice(_WORD.finditer(normalize(text)), limit)]
