"""A page that shows a text once, and shades its words by the label or the topic that the reader picks.

The page has no script. Each label and each topic has a radio button, and a CSS rule for each button picks the shades
that `shading.py` gave the words. The server's page is made of the same sections.
"""

import base64
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tae_fast.classify.data.words import whole_glyphs
from tae_fast.classify.errors import InputError
from tae_fast.classify.evidence import Reading, Span, strongest
from tae_fast.classify.scoring.strongest import WEAKEST
from tae_fast.classify.shading import as_html, shade

if TYPE_CHECKING:
    from tae_fast.classify.classifier import Classifier

MIN_LABELS = 5  # So many labels are listed however low they score.
MAX_LABELS = 50  # Each listed label adds a shade to every word, and so to the page's size.
MIN_SURPLUS = 0.005  # A word sets a topic apart if the topic's attention to it is this far above the topics' mean.
MAX_LISTED_CHARACTERS = 40  # A longer word is shortened where it is listed.

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 0 auto; padding: 0 1rem; color: #1a1a1a;
  background: #fff; display: grid; grid-template-columns: minmax(0, 21rem) minmax(0, 1fr); gap: 0 2rem }
aside { position: sticky; top: 0; align-self: start; max-height: 100vh; overflow: auto }
h1 { font-size: 1.3rem; margin: 1rem 0 0 }
small, .note { color: #595959; font-size: .85rem }
fieldset { border: 0; margin: .75rem 0; padding: 0; min-width: 0 }
label { display: flex; gap: .5rem; align-items: center; padding: .3rem .5rem; cursor: pointer; overflow-wrap: anywhere }
label > :nth-child(2) { flex: 1; text-align: left }
label > small, .row > small { flex: none }
input { margin: 0; flex: none }
code { display: block; width: fit-content; color: #595959; font-size: .8rem }
meter { width: 3.5rem; flex: none }
#tabs { display: flex; border-bottom: 1px solid #ccc }
.row { display: flex; gap: .5rem; align-items: center; padding: .3rem .5rem; overflow-wrap: anywhere }
.row > span { flex: 1 }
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
DOCUMENT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>{style}</style>
{body}</html>
"""
EXPLANATION = """<aside>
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
<div id="text" lang="" dir="auto">{text}</div>
</main>
"""
UNKNOWN_NOTE = 'The model does not know the <span class="unknown">dotted</span> words.'
UNREAD_NOTE = "It stops reading where the text turns grey."


class Section(NamedTuple):
    """A part of a page, with the CSS that it needs beyond `STYLE`."""

    html: str
    style: str = ""


def document(title: str, *sections: Section) -> str:
    """A whole page. Its policy lets the browser load nothing and run nothing, and allows only this style sheet."""
    style = STYLE + "".join(section.style for section in sections)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'self'"
    return DOCUMENT.format(policy=policy, title=title, style=style, body="".join(section.html for section in sections))


def _listed_labels(classifier: "Classifier", text: str) -> dict[str, float]:
    """The score of each label that reaches the tuned threshold, and of at least the `MIN_LABELS` likeliest."""
    [(labels, scores)] = classifier.predict([text], MAX_LABELS)
    count = max(MIN_LABELS, sum(score >= (classifier.threshold or 0.5) for score in scores))
    return dict(zip(labels[:count], scores[:count], strict=True))


def _label_caption(classifier: "Classifier", label: str, score: float) -> str:
    name = classifier.name_of(label)
    identifier = f'<code dir="auto">{as_html(label)}</code>' if name != label else ""
    meter = f'<meter value="{score:.3f}"></meter><small>{score:.3f}</small>'
    return f"<span><bdi>{as_html(name)}</bdi>{identifier}</span>{meter}"


def _listed_word(word: str) -> str:
    [(_, end)] = whole_glyphs(word, [(0, min(len(word), MAX_LISTED_CHARACTERS))])
    return f"<bdi>{as_html(word[:end])}{'…' if end < len(word) else ''}</bdi>"


def _word_links(heading: str, words: list[Span]) -> str:
    links = [
        f'<a href="#at{word["start"]}">{_listed_word(word["text"])}</a>&nbsp;<small>{word["weight"]:+.2f}</small>'
        for word in words
    ]
    return f"<p>{heading}: {', '.join(links) or 'no word stands out'}</p>"


def _radio_button(view: int, group: str, checked: bool, caption: str, details: str = "") -> str:
    """`group` is "label" or "topic". The `details` are shown while the button is checked."""
    button = f'<input type="radio" name="{group}" id="view{view}"{" checked" if checked else ""}>'
    return f'<div class="view"><label>{button}{caption}</label>{details}</div>'


def _topic_captions(text: str, reading: Reading) -> Iterator[str]:
    """All topics attend to the words that matter most, so each is shown with those that it favours over the others."""
    for number, surplus in enumerate((reading.attention - reading.attention.mean(0)) * reading.known, 1):
        best = np.argsort(-surplus, kind="stable")[:3]
        places = reading.firsts[best[surplus[best] >= MIN_SURPLUS]]
        words = ", ".join(_listed_word(text[slice(*reading.spans[place])]) for place in places)
        yield f"<span>Topic {number} <small>{words}</small></span>"


def _picking_rule(view: int, group: str) -> str:
    """Shades the text by this view while its button is checked. `body:has` would make a browser search the text."""
    return f"aside:has(#by-{group}:checked):has(#view{view}:checked) + main #text span{{--shade:var(--{view},0)}}"


def explanation(classifier: "Classifier", text: str) -> Section:
    """The text's labels and the model's topics, beside the shaded text."""
    scores = _listed_labels(classifier, text)
    reading = classifier.reading(text, list(scores))
    if not any(start < end for start, end in reading.spans):
        raise InputError("the text holds no word")
    labels: list[str] = []
    linked: set[int] = set()  # The characters at which the listed words start.
    words_for, words_against = strongest(text, reading), strongest(text, reading, -1)
    for view, (label, pros, cons) in enumerate(zip(scores, words_for, words_against, strict=True)):
        if pros:  # Beside a strong word for a label, faint ones against it are noise.
            cons = [word for word in cons if -word["weight"] > WEAKEST * pros[0]["weight"]]
        linked.update(word["start"] for word in pros + cons)
        caption = _label_caption(classifier, label, scores[label])
        details = _word_links("For", pros) + _word_links("Against", cons)
        labels.append(_radio_button(view, "label", view == 0, caption, details))
    topics = [
        _radio_button(len(labels) + number, "topic", number == 0, caption)
        for number, caption in enumerate(_topic_captions(text, reading))
    ]
    shaded = shade(text, reading, linked)
    notes = [UNKNOWN_NOTE] * shaded.has_unknown_words + [UNREAD_NOTE] * shaded.has_unread_end
    html = EXPLANATION.format(
        title=as_html(classifier.settings.title),
        labels="\n".join(labels),
        topics="\n".join(topics),
        notes=" ".join(notes),
        text=shaded.html,
    )
    groups = ["label"] * len(labels) + ["topic"] * len(topics)
    return Section(html, "\n".join([*shaded.rules, *(_picking_rule(*each) for each in enumerate(groups))]))


def ranking(classifier: "Classifier", text: str) -> Section:
    """The text's labels alone, for a network that has no topics and so cannot show the words behind them."""
    captions = (_label_caption(classifier, *each) for each in _listed_labels(classifier, text).items())
    rows = "".join(f'<div class="row">{caption}</div>' for caption in captions)
    return Section(f"<aside><h1>Labels</h1><small>{as_html(classifier.settings.title)}</small>{rows}</aside>")


def page(classifier: "Classifier", text: str) -> str:
    """What `tae-fast explain` writes."""
    return document("Why this label?", explanation(classifier, text))
