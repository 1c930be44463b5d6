"""HTML's character references, such as `&eacute;` and `&#233;`, which scraped texts hold in place of characters."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache

# A name needs its semicolon, so that "R&D" and the "&copy=1" of a URL stay as they are. A text that was escaped more
# than once has "amp;" after each ampersand.
REFERENCE = re.compile(r"&(?:amp;){0,8}(#[0-9]{1,8};?|#[xX][0-9a-fA-F]{1,8};?|[A-Za-z][A-Za-z0-9]{1,30};)")


@lru_cache(1 << 12)
def _meaning(body: str) -> str:
    """What an ampersand followed by `body` stands for. If HTML has no such name, that is the text itself."""
    import html.entities  # Most texts hold no reference, and need not wait for this table.

    return html.unescape(f"&{body}") if body.startswith("#") else html.entities.html5.get(body, f"&{body}")


def decode(text: str) -> str:
    """The text with the characters in place of their references."""
    return REFERENCE.sub(lambda found: _meaning(found[1]), text)


def spans_as_written(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Turns spans of `decode(text)` into spans of `text`. A span that reaches into a reference covers all of it."""
    # These hold where each reference starts and ends, in both texts. An empty one at the start saves a special case.
    decoded_starts, decoded_ends, written_starts, written_ends = [-1], [0], [0], [0]
    for found in REFERENCE.finditer(text):
        start, end = found.span()
        meaning = _meaning(found[1])
        if meaning == f"&{found[1]}":  # The name is unknown, so only the ampersand was decoded.
            end, meaning = found.start(1), "&"
        decoded_starts.append(decoded_ends[-1] + start - written_ends[-1])
        decoded_ends.append(decoded_starts[-1] + len(meaning))
        written_starts.append(start)
        written_ends.append(end)
    for start, end in spans:
        at = bisect_right(decoded_starts, start) - 1
        start = written_starts[at] if start < decoded_ends[at] else written_ends[at] + start - decoded_ends[at]
        at = bisect_left(decoded_starts, end) - 1
        yield start, written_ends[at] + max(0, end - decoded_ends[at])
