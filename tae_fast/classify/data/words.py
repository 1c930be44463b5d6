"""Text to words. Stored models depend on these rules: a change needs a new name in `RULES`."""

import unicodedata
from collections.abc import Callable
from itertools import chain, islice

import regex  # type: ignore[import-untyped]

RULES = "standard", "spaces", "version-1"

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
_WORD_OF_VERSION_1 = regex.compile(_LETTERS, regex.VERSION1)

# For UTF-8: ASCII letters go to lower case, and ASCII characters that no word can hold become spaces.
_ASCII = bytes(byte if byte > 127 or chr(byte).isalnum() or byte in b"_+#" else 32 for byte in range(256)).lower()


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


class _Pieces(dict[str, tuple[str, ...]]):
    """The words of a piece of text between spaces. Most pieces recur, and a look-up is far faster than the rules."""

    def __init__(self, rules: str, cut: Callable[[str], list[str]]) -> None:
        self.rules, self.cut = rules, cut

    def __missing__(self, piece: str) -> tuple[str, ...]:
        is_plain = piece.isascii() and piece.isalnum()
        words = (piece.lower(),) if is_plain else tuple(self.cut(normalize(piece, self.rules)))
        if len(self) >= 1 << 17:
            self.clear()
        if len(piece) <= 32:
            self[piece] = words
        return words


_CUTS = _WORD.findall, str.split, _WORD_OF_VERSION_1.findall
_PIECES = {rules: _Pieces(rules, cut) for rules, cut in zip(RULES, _CUTS, strict=True)}


def split_words(text: str, limit: int, rules: str = "standard") -> list[str]:
    """The first `limit` words. None is empty or holds a space."""
    if rules == "standard" or (rules == "version-1" and text.isascii()):
        text = text.replace("\N{TRADE MARK SIGN}", " ")  # it would join its word as "tm"
        text = text.encode(errors="replace").translate(_ASCII).decode()
        if text.isascii() and "+" not in text and "#" not in text:
            return text.split(None, limit)[:limit]
    return list(islice(chain.from_iterable(map(_PIECES[rules].__getitem__, text.split())), limit))
