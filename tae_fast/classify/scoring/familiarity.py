"""How far a text's scores can be trusted, judged by the words that the model knows.

Attention would pick the few known words out of a foreign text, and the network would be as sure of those as of a page.
So the scores of a text that is mostly unfamiliar words are scaled down. A familiar text must not suffer from what is
attached to it, such as a table or a translation.

A word is *listed* if the vocabulary has it. Others may be known by their character n-grams, but so are most words of
any language in the same script. Therefore only a few of those count as familiar.
"""

from collections.abc import Collection
from itertools import accumulate, compress

from tae_fast.classify.data.vocabulary import Vocabulary

TRUSTED_SHARE = 0.5  # A text with at least this share of familiar words is trusted in full.
TRUSTED_LEAD = 24  # So is a text with a passage whose listed words outnumber its unlisted ones by this many.
MOST_OTHERS = 2  # Beside the listed words, at most this many other known ones count as familiar.


def trust(words: list[str], listed: int, vocabulary: Vocabulary, named: Collection[str] = ()) -> float:
    """The factor for the scores of a text with `listed` listed words. It is at most 1, and 0 if no word is known.

    The `named` words matched a label's name, and count as listed.
    """
    if listed and listed >= TRUSTED_SHARE * len(words):
        return 1.0
    distinct = list(dict.fromkeys(words))
    spellings = vocabulary.spell(distinct)
    known = sum(map({*compress(distinct, spellings.known), *named}.__contains__, words))
    listed_words = {*compress(distinct, spellings.listed), *named}
    # Numbers, codes and symbols belong to no language, so the text is judged by its other words.
    steps = [1 if word in listed_words else -1 for word in words if _is_spelled(word)]
    if not known or not steps:
        return float(known > 0)
    if max(accumulate(steps, lambda lead, step: max(lead, 0) + step)) >= TRUSTED_LEAD:
        return 1.0
    familiar = min(steps.count(1) + MOST_OTHERS, known)
    return min(familiar / (TRUSTED_SHARE * len(steps)), 1) ** 2


def _is_spelled(word: str) -> bool:
    """Whether it has a letter and no digit. `isalpha` alone is false for a word with a combining mark."""
    return word.isalpha() or (any(map(str.isalpha, word)) and not any(map(str.isdigit, word)))
