"""A page that shows a text once, and shades its words by the label or the topic that the reader picks.

The page has no script. A label or a topic is a *view*, with a radio button. Each word carries its shade in view v as
the CSS variable `--v`, and a rule for each button picks the variable that counts. The style sheet holds only numbers.
"""

import base64
import hashlib
from collections.abc import Iterator
from html import escape
from itertools import pairwise

import numpy as np

from tae_fast.classify.errors import InputError
from tae_fast.classify.evidence import WEAKEST, Reading, Span, strongest

FEWEST_LABELS, MOST_LABELS = 5, 50
PALEST = 4  # percent of the darkest shade; a paler one is left out
# A browser lays out only the blocks in view. A block ends with a line of the text if it can, and else at twice this.
BLOCK = 500  # words
SURPLUS = 0.005  # of attention over the topics' mean, from which a word sets a topic apart

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 0 auto; padding: 0 1rem; color: #1a1a1a;
  background: #fff; display: grid; grid-template-columns: minmax(0, 21rem) minmax(0, 1fr); gap: 0 2rem }
aside { position: sticky; top: 0; align-self: start; max-height: 100vh; overflow: auto }
h1 { font-size: 1.3rem; margin: 1rem 0 0 }
small, .note { color: #595959; font-size: .85rem }
fieldset { border: 0; margin: .75rem 0; padding: 0; min-width: 0 }
label { display: flex; gap: .5rem; align-items: center; padding: .3rem .5rem; cursor: pointer; overflow-wrap: anywhere }
label > :nth-child(2) { flex: 1; text-align: left }
input { margin: 0; flex: none }
meter { width: 3.5rem; flex: none }
#tabs { display: flex; border-bottom: 1px solid #ccc }
.view { border-radius: 6px; position: relative }
.view:has(:checked) { background: #f1f1f1 }
.view p { margin: 0; padding: 0 .5rem .4rem 1.8rem; font-size: .9rem; overflow-wrap: anywhere }
.view:not(:has(:checked)) p, aside:has(#by-label:checked) .topics, aside:has(#by-topic:checked) .labels,
aside:has(#by-label:checked) + main .topics, aside:has(#by-topic:checked) + main .labels { display: none }
a { color: inherit }
main { padding: .4rem 0 2rem }
#text { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 1.1rem; line-height: 1.8 }
#text p { margin: 0 -3px; padding: 0 3px; unicode-bidi: plaintext }
#text p + p { content-visibility: auto; contain-intrinsic-height: auto 100rem }
#text span, .key { border-radius: 3px; print-color-adjust: exact; scroll-margin: 45vh;
  background: rgb(255 160 30 / calc(var(--shade) * 1%)); box-shadow: 0 .22em rgb(0 95 220 / calc(var(--shade) * -1%)) }
.for { --shade: 80; color: #1a1a1a }
.against { --shade: -80 }
.unknown { text-decoration: underline dotted #777 }
.unread { color: #707070 }
#text :target { outline: 2px solid }
@media (max-width: 44rem) { body { display: block } aside { max-height: 40vh; background: #fff } }
"""
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>Why this label?</title>
<style>{style}</style>
<aside>
<h1>Why this label?</h1>
<small>{title}</small>
<fieldset id="tabs" aria-label="Shade by">
<label><input type="radio" name="tab" id="by-label" checked><span>Labels</span></label>
<label><input type="radio" name="tab" id="by-topic"><span>Topics</span></label>
</fieldset>
<fieldset class="labels" aria-label="Label">
{labels}
</fieldset>
<fieldset class="topics" aria-label="Topic">
{topics}
</fieldset>
</aside>
<main>
<p class="note"><span class="labels">Words that speak <span class="key for">for</span> or
<span class="key against">against</span> the chosen label.</span>
<span class="topics">The chosen topic's <span class="key for">attention</span>. Beside each topic stand the words to
which it attends more than the others do.</span> {notes}</p>
<div id="text" lang="" dir="auto"><p>{text}</p></div>
</main>
</html>
"""
UNKNOWN = 'The model does not know the <span class="unknown">dotted</span> words.'
UNREAD = "It stops reading where the text turns grey."


def _html(text: str) -> str:
    """A browser would turn a bare carriage return into a line feed, and drop a NUL."""
    return escape(text).replace("\r", "&#13;").replace("\0", "\N{REPLACEMENT CHARACTER}")


def _stretches(reading: Reading) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """The text in parts that do not overlap, as a pair of characters and its halves do, each with its units."""
    edges = sorted({edge for span in reading.spans for edge in span})
    numbers = {edge: number for number, edge in enumerate(edges)}
    covering: list[tuple[int, ...]] = [()] * (len(edges) - 1)
    for (start, end), unit in zip(reading.spans, reading.units.tolist(), strict=True):
        for number in range(numbers[start], numbers[end]):
            covering[number] += (unit,)
    return ((start, end, units) for (start, end), units in zip(pairwise(edges), covering, strict=True) if units)


def _shades(reading: Reading, kinds: list[tuple[int, ...]]) -> np.ndarray:
    """[kinds, views], in percent of each view's strongest. A kind is the units that cover some stretch."""
    values = np.concatenate([reading.contributions * reading.known, reading.attention]).T
    starts = np.cumsum([0, *map(len, kinds[:-1])])
    sums = np.add.reduceat(values[[unit for kind in kinds for unit in kind]], starts)
    shades = np.rint(100 * sums / np.maximum(np.abs(sums).max(0), 1e-30)).astype(int)
    return shades * (np.abs(shades) >= PALEST)


def _shaded(text: str, reading: Reading, linked: set[int]) -> tuple[str, list[str], list[str]]:
    """The text's HTML, the rules that shade it, and the notes that it needs."""
    parts, done, count = [], 0, 0
    notes: dict[str, None] = {}
    kinds: dict[tuple[int, ...], int] = {}
    known = reading.known.tolist()
    for start, end, units in _stretches(reading):
        classes, anchor = f"w{kinds.setdefault(units, len(kinds))}", f' id="at{start}"' if start in linked else ""
        if not any(known[unit] for unit in units):
            classes, notes[UNKNOWN] = f"{classes} unknown", None
        gap = _html(text[done:start])
        if count >= BLOCK and ("\n" in gap or count >= 2 * BLOCK):
            cut = gap.rfind("\n") + 1 or len(gap)
            gap, count = f"{gap[:cut]}</p><p>{gap[cut:]}", 0
        parts.append(f'{gap}<span class="{classes}"{anchor}>{_html(text[start:end])}</span>')
        done, count = end, count + 1
    rest = _html(text[done:])
    if reading.cut and any(map(str.isalnum, text[done:])):
        rest, notes[UNREAD] = f'<span class="unread">{rest}</span>', None
    rules = []
    for kind, shades in enumerate(_shades(reading, list(kinds))):
        if views := shades.nonzero()[0].tolist():
            rules.append(f".w{kind}{{{';'.join(map('--{}:{}'.format, views, shades[views].tolist()))}}}")
    return "".join(parts) + rest, rules, list(notes)


def _word(text: str) -> str:
    return f"<bdi>{_html(text if len(text) <= 40 else text[:39] + '…')}</bdi>"


def _links(heading: str, words: list[Span]) -> str:
    links = [f'<a href="#at{w["start"]}">{_word(w["text"])}</a>&nbsp;<small>{w["weight"]:+.2f}</small>' for w in words]
    return f"<p>{heading}: {', '.join(links) or 'no word stands out'}</p>"


def _view(number: int, group: str, checked: bool, caption: str, details: str = "") -> str:
    button = f'<input type="radio" name="{group}" id="view{number}"{" checked" * checked}>'
    return f'<div class="view"><label>{button}{caption}</label>{details}</div>'


def _favourites(text: str, reading: Reading) -> Iterator[str]:
    """Topics share their attention to the words that matter most, which hides how they differ."""
    for surplus in (reading.attention - reading.attention.mean(0)) * reading.known:
        best = np.argsort(-surplus, kind="stable")[:3]
        places = reading.firsts[best[surplus[best] >= SURPLUS]]
        yield ", ".join(_word(text[slice(*reading.spans[place])]) for place in places)


def page(title: str, text: str, labels: list[str], scores: list[float], reading: Reading) -> str:
    if not any(start < end for start, end in reading.spans):
        raise InputError("the text holds no word")
    pros, cons = strongest(text, reading), strongest(text, reading, -1)
    for pro, con in zip(pros, cons, strict=True):  # beside a strong word for a label, faint ones against it are noise
        con[:] = [word for word in con if not pro or -word["weight"] > WEAKEST * pro[0]["weight"]]
    shaded, rules, notes = _shaded(text, reading, {word["start"] for words in pros + cons for word in words})
    views: list[str] = []
    for label, score, pro, con in zip(labels, scores, pros, cons, strict=True):
        caption = f'<bdi>{_html(label)}</bdi><meter value="{score:.3f}"></meter><small>{score:.3f}</small>'
        views.append(_view(len(views), "label", not views, caption, _links("For", pro) + _links("Against", con)))
    for topic, words in enumerate(_favourites(text, reading)):
        views.append(_view(len(views), "topic", not topic, f"<span>Topic {topic + 1} <small>{words}</small></span>"))
    for view in range(len(views)):
        tab = "label" if view < len(labels) else "topic"
        chosen = f"aside:has(#by-{tab}:checked):has(#view{view}:checked)"  # `body:has` would search the whole text
        rules.append(f"{chosen} + main #text span{{--shade:var(--{view},0)}}")
    style = STYLE + "\n".join(rules)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return PAGE.format(
        policy=f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'",
        style=style,
        title=_html(title),
        labels="\n".join(views[: len(labels)]),
        topics="\n".join(views[len(labels) :]),
        notes=" ".join(notes),
        text=shaded,
    )
