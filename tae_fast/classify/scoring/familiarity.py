"""How far a text's scores can be trusted, judged by the words that the model knows.

Attention would pick the one known word out of a foreign text, and the network would be as sure of that word as of a
page. So the scores of a text that is mostly unknown words are scaled down. A familiar text must not suffer from what
is attached to it, such as a table or a translation.
"""

from itertools import accumulate

from tae_fast.classify.data.vocabulary import Vocabulary

TRUSTED_SHARE = 0.5  # A text with at least this share of known words is trusted in full.
TRUSTED_LEAD = 24  # So is one with a passage that has this many more known words than unknown ones.


def trust(words: list[str], known: int, vocabulary: Vocabulary) -> float:
    """The factor, from 0 to 1, for the scores of a text with `known` known words. It is 0 only if there are none."""
    if not known or known >= TRUSTED_SHARE * len(words):
        return float(known > 0)
    # Numbers, codes and symbols belong to no language, so an unknown one does not speak against the text.
    steps = [
        1 if is_known else -1
        for word, is_known in zip(words, vocabulary.knows(words), strict=True)
        if is_known or _is_spelled(word)
    ]
    if max(accumulate(steps, lambda lead, step: max(lead, 0) + step)) >= TRUSTED_LEAD:
        return 1.0
    return min(known / (TRUSTED_SHARE * len(steps)), 1) ** 2


def _is_spelled(word: str) -> bool:
    """Whether it has a letter and no digit. `isalpha` alone is false for a word with a combining mark."""
    return word.isalpha() or (any(map(str.isalpha, word)) and not any(map(str.isdigit, word)))
