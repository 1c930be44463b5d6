"""Text to words. Stored models depend on these rules: a change needs a new name in `settings.RULES`."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from typing import Any

import regex  # type: ignore[import-untyped]

INVISIBLE = regex.compile(r"[\p{Cf}\p{Default_Ignorable_Code_Point}]+")
# Normalisation sorts a run of marks in quadratic time. The two letters here decompose into marks.
_MARK = r"[\p{M}\uff9e\uff9f]"
_ENDLESS_MARKS = regex.compile(rf"(?<!{_MARK})({_MARK}{{256}}){_MARK}+")
# What one case has and the other lacks: Greek capitals drop their accents, and Turkish gives the capital I a dot.
_CASE_MARKS = regex.compile(r"(?<=\p{Greek})\p{M}+|(?<=i)\u0307")

# In scripts that put no space between words, each character with its marks counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_START = r"(?=[\p{L}\p{N}_])"  # not a mark or joiner, which \w takes and emoji leave behind
_LETTERS = rf"{_START}(?:{_UNSPACED}\p{{M}}*|[\w--{_UNSPACED}]+)"
_SIGNS = r"(?<=[a-z])(?:\+\+|[+#](?!\w))|(?<=\b[a-z])#(?=\d)"  # c++, c#, a+ and c#7, but not salt+pepper or bug#7
_EMOJI = r"\p{Regional_Indicator}{2}|\p{Extended_Pictographic}"
_WORD = regex.compile(rf"{_LETTERS}(?:{_SIGNS})?|{_EMOJI}", regex.VERSION1)
_WORDS = {"standard": _WORD, "pairs": _WORD, "spaces": re.compile(r"\S+")}
_WORDS["version-1"] = regex.compile(_LETTERS, regex.VERSION1)
_IS_UNSPACED = regex.compile(_UNSPACED).match

# For UTF-8: ASCII letters go to lower case, and ASCII characters that no word can hold become spaces.
_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() or byte in b"_+#" else 32 for byte in range(256)).lower()


def is_unspaced(text: str) -> bool:
    """Whether some of it is in a script that puts no space between words."""
    return not text.isascii() and any(map(_IS_UNSPACED, text))


def compose(text: str, form: str = "NFKC") -> str:
    """`unicodedata.normalize` in linear time."""
    return text if text.isascii() else unicodedata.normalize(form, _ENDLESS_MARKS.sub(r"\1", text))  # type: ignore[arg-type]


def normalize(text: str, rules: str = "standard") -> str:
    """The spelling in which all the ways of writing a word meet."""
    if rules == "version-1" or text.isascii():
        return compose(text).lower()
    text = text.encode(errors="ignore").decode()  # half a character, as a cut emoji leaves, could not be saved
    folded = compose(INVISIBLE.sub("", text), "NFKD").casefold().replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    return compose(_CASE_MARKS.sub("", folded))


def _spans(normal: str, rules: str) -> list[tuple[int, int]]:
    """Where the words lie in normalised text. The rules "pairs" add each two neighbours of a script without spaces."""
    spans = [found.span() for found in _WORDS[rules].finditer(normal)]
    if rules != "pairs":
        return spans
    single = [span for span in spans if _IS_UNSPACED(normal, span[0])]
    return sorted(spans + [(first[0], second[1]) for first, second in pairwise(single) if first[1] == second[0]])


def _words_in(piece: str, rules: str) -> tuple[str, ...]:
    if piece.isascii() and piece.isalnum():
        return (piece.lower(),)
    normal = normalize(piece, rules)
    return tuple(normal[start:end] for start, end in _spans(normal, rules))


@lru_cache(1 << 15)
def _bases(character: str, rules: str | None = None) -> int:
    """How many characters other than marks it decomposes into, after `normalize` if there are rules."""
    parts = unicodedata.normalize("NFD", normalize(character, rules) if rules else character)
    return sum(not unicodedata.category(part).startswith("M") for part in parts)


def _places_in(piece: str, rules: str) -> tuple[tuple[int, int], ...]:
    """Normalising joins, splits and drops characters, but the count of bases before a word stays what it was."""
    normal = normalize(piece, rules)
    if piece.isascii():
        return tuple(_spans(normal, rules))
    written = list(accumulate(map(_bases, piece, repeat(rules)), initial=0))
    read, places = list(accumulate(map(_bases, normal), initial=0)), []
    for start, end in _spans(normal, rules):
        last = max(bisect_left(written, read[end]), bisect_right(written, read[end]) - 1)  # with the marks that follow
        places.append((min(bisect_right(written, read[start]), last) - 1, last))
    return tuple(places)


class _Pieces(dict[str, tuple[Any, ...]]):
    """What `find` gives for a piece of text between spaces. Most pieces recur, and a look-up is far faster."""

    def __init__(self, find: Callable[[str, str], tuple[Any, ...]], rules: str) -> None:
        self.find, self.rules = find, rules

    def __missing__(self, piece: str) -> tuple[Any, ...]:
        found = self.find(piece, self.rules)
        if len(self) >= 1 << 17:
            self.clear()
        if len(piece) <= 32:
            self[piece] = found
        return found


_PIECES = {rules: _Pieces(_words_in, rules) for rules in _WORDS}
_PLACES = {rules: _Pieces(_places_in, rules) for rules in _WORDS}


def _spaced(text: str, rules: str) -> str:
    """A space in place of each ASCII character that no word can hold. Every character keeps its place."""
    if rules == "spaces" or (rules == "version-1" and not text.isascii()):
        return text
    text = text.replace("\N{TRADE MARK SIGN}", " ")  # it would join its word as "tm"
    return text.encode(errors="replace").translate(_ASCII).decode()


def split_words(text: str, rules: str = "standard") -> list[str]:
    """None is empty or holds a space."""
    text = _spaced(text, rules)
    if rules != "spaces" and text.isascii() and "+" not in text and "#" not in text:
        return text.split()
    return list(chain.from_iterable(map(_PIECES[rules].__getitem__, text.split())))


def locate_words(text: str, rules: str = "standard") -> Iterator[tuple[int, int]]:
    """Where each word of `split_words` stands in `text`: from its first character to past its last."""
    places = _PLACES[rules]
    for piece in re.finditer(r"\S+", _spaced(text, rules)):
        offset = piece.start()
        for start, end in places[piece[0]]:
            yield offset + start, offset + end
