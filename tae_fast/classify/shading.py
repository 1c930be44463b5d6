"""Turns a text into HTML whose words can be shaded by any label or topic, with CSS alone.

Each label and each topic is a *view*, and the views are numbered: the labels first, and then the topics. A word's
class sets the CSS variable `--3` to its shade in view 3, and so on. The page then picks the variable that counts.
"""

from collections.abc import Iterator
from html import escape
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tae_fast.classify.evidence import Reading

PALEST = 4  # A shade below this percentage of the darkest cannot be seen, and is left out to keep the page small.
# A browser lays out only the blocks in view, so a long text is cut into blocks. After this many words, a block ends
# with the text's next line. At twice as many it ends anyway.
BLOCK_WORDS = 500

Units = tuple[int, ...]  # The units of a `Reading` that cover some characters. Only overlapping words make several.


class Shaded(NamedTuple):
    html: str  # The whole text, in <p> blocks.
    rules: list[str]  # The CSS that gives each word its shades. It holds only numbers.
    has_unknown_words: bool
    has_unread_end: bool


def as_html(text: str) -> str:
    """Escapes a text. A browser would also turn a bare carriage return into a line feed, and drop a NUL."""
    return escape(text).replace("\r", "&#13;").replace("\0", "\N{REPLACEMENT CHARACTER}")


def _segments(reading: Reading) -> Iterator[tuple[int, int, Units]]:
    """The start, the end and the units of each piece of the text that a word covers.

    Words may overlap, as a pair of Chinese characters and its halves do. HTML elements may not, so the text is cut at
    every word's edge.
    """
    edges = sorted({edge for span in reading.spans for edge in span})
    index_of = {edge: index for index, edge in enumerate(edges)}
    covering: list[Units] = [()] * (len(edges) - 1)
    for (start, end), unit in zip(reading.spans, reading.units.tolist(), strict=True):
        for index in range(index_of[start], index_of[end]):
            covering[index] += (unit,)
    return ((start, end, units) for (start, end), units in zip(pairwise(edges), covering, strict=True) if units)


def _rules(reading: Reading, classes: list[Units]) -> Iterator[str]:
    """For each class of words, its shade in each view, in percent of that view's strongest."""
    values = np.concatenate([reading.contributions * reading.known, reading.attention]).T  # [units, views]
    starts = np.cumsum([0, *map(len, classes[:-1])])
    sums = np.add.reduceat(values[[unit for units in classes for unit in units]], starts)  # [classes, views]
    percents = np.rint(100 * sums / np.maximum(np.abs(sums).max(0), 1e-30)).astype(int)
    for number, shades in enumerate(percents):
        if views := np.flatnonzero(np.abs(shades) >= PALEST).tolist():
            variables = ";".join(map("--{}:{}".format, views, shades[views].tolist()))
            yield f".w{number}{{{variables}}}"


def shade(text: str, reading: Reading, linked: set[int]) -> Shaded:
    """A word that starts at a character in `linked` gets an anchor, such as `at17`."""
    classes: dict[Units, int] = {}
    known, has_unknown_words = reading.known.tolist(), False
    pieces, written, words_in_block = [], 0, 0
    for start, end, units in _segments(reading):
        names = f"w{classes.setdefault(units, len(classes))}"
        if not any(known[unit] for unit in units):
            names, has_unknown_words = f"{names} unknown", True
        gap = as_html(text[written:start])
        if words_in_block >= BLOCK_WORDS and ("\n" in gap or words_in_block >= 2 * BLOCK_WORDS):
            cut = gap.rfind("\n") + 1 or len(gap)
            gap, words_in_block = f"{gap[:cut]}</p><p>{gap[cut:]}", 0
        anchor = f' id="at{start}"' if start in linked else ""
        pieces.append(f'{gap}<span class="{names}"{anchor}>{as_html(text[start:end])}</span>')
        written, words_in_block = end, words_in_block + 1
    rest = as_html(text[written:])
    has_unread_end = reading.cut and any(map(str.isalnum, text[written:]))
    pieces.append(f'<span class="unread">{rest}</span>' if has_unread_end else rest)
    return Shaded(f"<p>{''.join(pieces)}</p>", list(_rules(reading, list(classes))), has_unknown_words, has_unread_end)
