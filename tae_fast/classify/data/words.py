"""Splitting a text into words, and finding where each word stands in it.

A stored model depends on the rules by which it was trained. So a change to them needs a new `Rules.version`, and the
old rules need new names, to which `storage.migrations` renames them.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

from tae_fast.classify.data import references

Span = tuple[int, int]  # It reaches from a word's first character to past its last.


class Rules(NamedTuple):
    version: int  # This is the version of the model folder that last had these rules, or the current one.
    adds_pairs: bool = False  # Each two neighbouring characters of a script without spaces are a word too.
    only_spaces: bool = False  # The user has split the text, so whatever stands between spaces is a word.


RULES = {
    "standard": Rules(4),
    "pairs": Rules(4, adds_pairs=True),
    "spaces": Rules(4, only_spaces=True),
    "version-3-standard": Rules(3),
    "version-3-pairs": Rules(3, adds_pairs=True),
    "version-3-spaces": Rules(3, only_spaces=True),
    "version-1": Rules(1),
}
MAX_CACHED_PIECES = 1 << 17  # A cache that has grown so large is emptied, which bounds a server's memory.
MAX_CACHED_LENGTH = 32  # A longer piece of text is unlikely to come again.
CHARACTERS_PER_LOOKUP = 30  # Where odd characters are rarer than one in so many, finding them beats looking up all.

_INVISIBLE = r"[\p{Cf}\p{Default_Ignorable_Code_Point}]+"
# Normalisation sorts the marks on a letter in quadratic time, so it gets only the first 256. The two half-width
# Japanese letters here decompose into marks.
_MARK = r"[\p{M}\uff9e\uff9f]"
_ENDLESS_MARKS = rf"(?<!{_MARK})({_MARK}{{256}}){_MARK}+"
# One letter case has these marks and the other lacks them: Greek capitals drop their accents, and Turkish gives the
# capital I a dot.
_CASE_MARKS = r"(?<=\p{Greek})\p{M}+|(?<=i)\u0307"
# Writers add these or leave them out, and the word stays the same.
_OPTIONAL = "|".join(
    [
        # These are the vowel points and reading signs of Hebrew, Arabic and Syriac.
        r"[\p{M}&&[\u0591-\u074f\u0870-\u08ff\ufb1e]--\u0654]",
        r"\u0654(?<![\u0648\u064a]\p{M}+)",  # A hamza is optional too, but on waw and yeh it makes another letter.
        r"[\u06e5\u06e6]",  # The small waw and yeh of the Quran are vowel signs, though Unicode calls them letters.
        r"[\u0640\u07fa]",  # These strokes stretch a word of Arabic or N'Ko.
        r"\u0301(?<=[\u0430\u0435\u0438\u043e\u0443\u044b\u044d-\u044f\u0454\u0456].)",  # Cyrillic marks stress so.
    ]
)
# These look the same as other characters, or stand for them, but Unicode's normal forms keep them apart.
_SAME_CHARACTERS = {
    "\N{ARABIC LETTER ALEF WASLA}": "\N{ARABIC LETTER ALEF}",
    "\N{ARABIC LETTER KEHEH}": "\N{ARABIC LETTER KAF}",
    "\N{ARABIC LETTER FARSI YEH}": "\N{ARABIC LETTER YEH}",
    "\N{HEBREW LIGATURE YIDDISH DOUBLE VAV}": "\N{HEBREW LETTER VAV}\N{HEBREW LETTER VAV}",
    "\N{HEBREW LIGATURE YIDDISH VAV YOD}": "\N{HEBREW LETTER VAV}\N{HEBREW LETTER YOD}",
    "\N{HEBREW LIGATURE YIDDISH DOUBLE YOD}": "\N{HEBREW LETTER YOD}\N{HEBREW LETTER YOD}",
    **{chr(zero + digit): str(digit) for zero in (0x660, 0x6F0) for digit in range(10)},  # Arabic has two sets.
}
_HAS_TWIN = f"[{''.join(_SAME_CHARACTERS)}]"

# These scripts put no space between words, so each character with its marks counts as a word.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Unicode gives these Japanese letters to no one script: the long vowel mark, the repeat marks and two abbreviations.
_SHARED_JAPANESE = r"\u30fc\u3031-\u3035\u3006\u303c"
# A word cannot begin with a mark or a joiner, which \w would take, and which emoji leave behind.
_WORD_START = r"(?=[\p{L}\p{N}_])"
# These signs end the words c++, c#, a+ and c#7, but not the first words of salt+pepper and bug#7.
_SIGNS = r"(?<=[a-z])(?:\+\+|[+#](?!\w))|(?<=\b[a-z])#(?=\d)"
_EMOJI = r"\p{Regional_Indicator}{2}|\p{Extended_Pictographic}"
# A glyph is what a reader sees as one sign: Unicode's grapheme cluster, with all the marks and the stacked consonants
# of Khmer and Burmese. Flags come first since \X takes quadratic time on a long row of them.
_GLYPH = r"(?:\p{Regional_Indicator}{2}|\X)(?:\p{M}|(?<=[\u17d2\u1039])\p{L})*"

# Applied to UTF-8, this lowers the ASCII letters, and puts a space for each ASCII character that no word can hold.
_ASCII_TABLE = bytes(b if b > 127 or chr(b).isalnum() or b in b"_+#" else ord(" ") for b in range(256)).lower()
# Encoding as ASCII turns every other character into a question mark. This does the same to the two signs of `_SIGNS`.
_FLAG_SIGNS = bytes.maketrans(b"+#", b"??")


@cache
def _compiled(pattern: str) -> Any:
    """The `regex` package knows Unicode's scripts, but it is slow to import, and most ASCII text never needs it."""
    import regex  # type: ignore[import-untyped]

    return regex.compile(pattern, regex.VERSION1)


@cache
def _unspaced_class(version: int) -> str:
    return f"[{_UNSPACED_SCRIPTS}{_SHARED_JAPANESE if version >= 4 else ''}]"


@cache
def _word_pattern(rules: Rules) -> Any:
    if rules.only_spaces:
        return re.compile(r"\S+")
    unspaced = _unspaced_class(rules.version)
    letters = rf"{_WORD_START}(?:{unspaced}\p{{M}}*|[\w--{unspaced}]+)"
    return _compiled(letters if rules.version == 1 else f"{letters}(?:{_SIGNS})?|{_EMOJI}")


def is_unspaced(text: str) -> bool:
    """Whether some of the text is in a script that puts no space between words."""
    return not text.isascii() and bool(_compiled(_unspaced_class(RULES["standard"].version)).search(text))


def drop_invisible(text: str) -> str:
    """The text without soft hyphens, joiners, marks of direction and the like."""
    return text if text.isascii() else _compiled(_INVISIBLE).sub("", text)


def unicode_form(text: str, form: Any = "NFKC") -> str:
    """`unicodedata.normalize`, in linear time."""
    if text.isascii():
        return text
    return unicodedata.normalize(form, _compiled(_ENDLESS_MARKS).sub(r"\1", text) if len(text) > 256 else text)


def normalize(text: str, rules: str = "standard") -> str:
    """The spelling in which all the ways of writing a word meet."""
    version = RULES[rules].version
    if version == 1 or text.isascii():
        return unicode_form(text).lower()
    text = text.encode(errors="ignore").decode()  # Half a character, as a cut emoji leaves, could not be saved.
    if version >= 4:  # Decomposing would put a space between these two voicing marks and their kana.
        text = text.replace("\u309b", "\u3099").replace("\u309c", "\u309a")
    text = unicode_form(drop_invisible(text), "NFKD").casefold().replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    text = _compiled(_CASE_MARKS).sub("", text)
    if version >= 4:
        text = _compiled(_HAS_TWIN).sub(lambda found: _SAME_CHARACTERS[found[0]], text)
        text = _compiled(_OPTIONAL).sub("", text)
    return unicode_form(text)


def _word_spans(normalized: str, rules: Rules) -> list[Span]:
    """Where the words lie in a text that is already normalised."""
    spans = [found.span() for found in _word_pattern(rules).finditer(normalized)]
    if not rules.adds_pairs or normalized.isascii():
        return spans
    starts_unspaced = _compiled(_unspaced_class(rules.version)).match
    characters = [span for span in spans if starts_unspaced(normalized, span[0])]
    return sorted(spans + [(first[0], second[1]) for first, second in pairwise(characters) if first[1] == second[0]])


def _split_piece(piece: str, rules: str) -> tuple[str, ...]:
    """The words in a piece of text that holds no space."""
    if piece.isascii() and piece.isalnum():
        return (piece.lower(),)
    normalized = normalize(piece, rules)
    return tuple(normalized[start:end] for start, end in _word_spans(normalized, RULES[rules]))


@lru_cache(1 << 15)
def _count_bases(character: str, rules: str | None = None) -> int:
    """How many characters other than marks it decomposes into. With `rules`, it is normalised by them first."""
    parts = unicodedata.normalize("NFD", normalize(character, rules) if rules else character)
    return sum(not unicodedata.category(part).startswith("M") for part in parts)


def whole_glyphs(text: str, spans: Iterable[Span]) -> list[Span]:
    """Widens each span of `text` that begins or ends inside a glyph, such as an emoji with its skin tone."""
    if text.isascii():
        return list(spans)
    edges = list(accumulate(map(len, _compiled(_GLYPH).findall(text)), initial=0))
    return [
        (edges[bisect_right(edges, start) - 1], edges[bisect_left(edges, end)]) if start < end else (start, end)
        for start, end in spans
    ]


def _locate_in_piece(piece: str, rules: str) -> tuple[Span, ...]:
    """Where the words of `_split_piece` stand in the piece as it was written.

    Normalising joins, splits and drops characters. But the number of base characters, those that are not marks, before
    a word is the same in both spellings, and that number leads from one to the other.
    """
    if piece.isascii() and piece.isalnum():
        return ((0, len(piece)),)
    normalized = normalize(piece, rules)
    spans = _word_spans(normalized, RULES[rules])
    if piece.isascii():
        return tuple(spans)
    written_bases = list(accumulate(map(_count_bases, piece, repeat(rules)), initial=0))
    normalized_bases = list(accumulate(map(_count_bases, normalized), initial=0))
    written_spans = []
    for start, end in spans:
        bases_before, bases_through = normalized_bases[start], normalized_bases[end]
        # The word's end takes in the marks that follow its last base character.
        written_end = max(bisect_left(written_bases, bases_through), bisect_right(written_bases, bases_through) - 1)
        written_start = min(bisect_right(written_bases, bases_before), written_end) - 1
        written_spans.append((written_start, written_end))
    return tuple(whole_glyphs(piece, written_spans))


class _PieceCache(dict[str, tuple[Any, ...]]):
    """Remembers what `compute(piece, rules)` gives. Most pieces of text recur, and a look-up is far faster."""

    def __init__(self, compute: Callable[[str, str], tuple[Any, ...]], rules: str) -> None:
        self.compute, self.rules = compute, rules

    def __missing__(self, piece: str) -> tuple[Any, ...]:
        result = self.compute(piece, self.rules)
        if len(self) >= MAX_CACHED_PIECES:
            self.clear()
        if len(piece) <= MAX_CACHED_LENGTH:
            self[piece] = result
        return result


_WORD_CACHES = {rules: _PieceCache(_split_piece, rules) for rules in RULES}
_SPAN_CACHES = {rules: _PieceCache(_locate_in_piece, rules) for rules in RULES}


def _blank_punctuation(text: str, rules: Rules) -> str:
    """Puts a space for each ASCII character that no word can hold. Every character keeps its position."""
    if rules.only_spaces or (rules.version == 1 and not text.isascii()):
        return text
    text = text.replace("\N{TRADE MARK SIGN}", " ")  # Normalising would join it to its word as "tm".
    return text.encode(errors="replace").translate(_ASCII_TABLE).decode()


def _is_plain(blanked: str, rules: Rules) -> bool:
    """Whether whatever stands between the spaces of a text from `_blank_punctuation` is a word as it stands."""
    return not rules.only_spaces and blanked.isascii() and "+" not in blanked and "#" not in blanked


def _split_mostly_ascii(text: str, flagged: bytes, words_of: _PieceCache) -> list[str]:
    """Looks up only the pieces in which `flagged` has a question mark. All the others are words as they stand."""
    words: list[str] = []
    done, flagged = 0, flagged + b" "
    while (at := flagged.find(b"?", done)) >= 0:
        start, end = flagged.rfind(b" ", 0, at) + 1, flagged.find(b" ", at)
        words += text[done:start].split()
        for piece in text[start:end].split():  # It may hold a space that is not ASCII.
            words += words_of[piece]
        done = end
    return words + text[done:].split()


def split_words(text: str, rules: str = "standard") -> list[str]:
    """The text's words, normalised by the `RULES` of that name. No word is empty or holds a space."""
    chosen = RULES[rules]
    if "&" in text and chosen.version >= 4:
        text = references.decode(text)
    text = _blank_punctuation(text, chosen)
    if _is_plain(text, chosen):
        return text.split()
    words_of = _WORD_CACHES[rules]
    if not chosen.only_spaces and chosen.version > 1:
        flagged = text.encode("ascii", "replace").translate(_FLAG_SIGNS)
        if flagged.count(b"?") * CHARACTERS_PER_LOOKUP < len(text):
            return _split_mostly_ascii(text, flagged, words_of)
    return list(chain.from_iterable(map(words_of.__getitem__, text.split())))


def _locate_decoded(text: str, rules: str) -> Iterator[Span]:
    spans_of = _SPAN_CACHES[rules]
    for piece in re.finditer(r"\S+", _blank_punctuation(text, RULES[rules])):
        offset = piece.start()
        for start, end in spans_of[piece[0]]:
            yield offset + start, offset + end


def locate_words(text: str, rules: str = "standard") -> Iterator[Span]:
    """Where each word of `split_words` stands in `text`. No span cuts a glyph or one of HTML's references in two."""
    if "&" in text and RULES[rules].version >= 4:
        return references.spans_as_written(text, _locate_decoded(references.decode(text), rules))
    return _locate_decoded(text, rules)


def locate_first(text: str, words: list[str], places: Iterable[int], rules: str = "standard") -> list[Span]:
    """What `locate_words` gives at some places, each the first of its word. `words` are those of `split_words`.

    Searching for a few words is far faster than walking through all of them.
    """
    if "&" in text and RULES[rules].version >= 4:
        return list(references.spans_as_written(text, _locate_first(references.decode(text), words, places, rules)))
    return _locate_first(text, words, places, rules)


def _locate_first(text: str, words: list[str], places: Iterable[int], rules: str) -> list[Span]:
    text = f" {_blank_punctuation(text, RULES[rules])} "
    if _is_plain(text, RULES[rules]):
        return [(start := text.find(f" {words[place]} "), start + len(words[place])) for place in places]
    pieces, spans = text.split(), []
    words_through = list(accumulate(map(len, map(_WORD_CACHES[rules].__getitem__, pieces))))
    for place in places:
        number = bisect_right(words_through, place)
        piece, offset = pieces[number], text.find(pieces[number])
        while not (text[offset - 1].isspace() and text[offset + len(piece)].isspace()):
            offset = text.find(piece, offset + len(piece))
        start, end = _SPAN_CACHES[rules][piece][place - words_through[number]]
        spans.append((offset - 1 + start, offset - 1 + end))
    return spans
