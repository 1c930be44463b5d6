"""A page that shades a text's words by each topic's attention, as the paper's Fig. 5 does. It has no script."""

from collections import Counter
from html import escape

from torch import Tensor

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.errors import InputError
from tae_fast.classify.networks.backbones import Convolutions

HEAD = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Topic attention</title>
<style>
body { font: 16px/1.7 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #111 }
table { border-collapse: collapse; width: 100% }
th, td { border-top: 1px solid #ddd; padding: .3rem .6rem; text-align: start; vertical-align: top }
th { white-space: nowrap; width: 1% }
small { color: #555; font-weight: normal }
span { border-radius: 3px; padding: 1px 2px }
.unknown { text-decoration: underline dotted }
</style>"""
LEGEND = """<p>In each row the word with the most attention is the darkest; point at a word for its figure.
The dotted words are not in the model's vocabulary. Under each topic stand the words that set it apart: those to which
it gives more attention than the topics do on average.</p>"""


def _row(heading: str, words: list[str], known: list[bool], weights: Tensor) -> str:
    darkest = weights.max().item() or 1.0  # a closed gate gives every word a share of 0
    spans = [
        f'<span title="{weight:.3f}" style="background: rgb(255 120 0 / {weight / darkest:.2f})"'
        + ("" if is_known else ' class="unknown"')
        + f">{escape(word)}</span>"
        for word, is_known, weight in zip(words, known, weights.tolist(), strict=True)
    ]
    return f'<tr><th>{heading}</th><td dir="auto">{" ".join(spans)}</td></tr>'


def _favourites(words: list[str], weights: Tensor, average: Tensor) -> str:
    """Topics share their attention to the words that matter most, which hides how they differ."""
    surplus: Counter[str] = Counter()
    for word, extra in zip(words, (weights - average).tolist(), strict=True):
        surplus[word] += extra
    favourites = [escape(word[:24]) for word, extra in surplus.most_common(3) if extra >= 0.005]
    return f'<br><small dir="auto">{", ".join(favourites)}</small>' if favourites else ""


def page(classifier: Classifier, text: str) -> str:
    settings = classifier.settings
    if not settings.has_topics:
        raise InputError(f"{settings.title} has no topics to show; only the TAE models have")
    if not classifier.words(text):
        raise InputError("the text holds no word")
    words, known, attentions = classifier.attention(text)
    [prediction] = classifier.predict([text])

    parts = [HEAD, f"<h1>{settings.title}</h1>", f'<blockquote dir="auto">{escape(text)}</blockquote>']
    parts += ["<h2>Labels</h2>", "<table>"]
    for label, score in zip(*prediction, strict=True):
        parts.append(f'<tr><th dir="auto">{escape(label)}</th><td>{score:.3f}</td></tr>')
    parts += ["</table>", "<h2>Attention</h2>", LEGEND]
    for index, (weights, gate, share) in enumerate(attentions):
        if len(attentions) > 1:
            parts.append(f"<h3>Windows of {Convolutions.windows[index]} words, shaded at the first</h3>")
        parts += ["<table>", _row("all topics", words, known, share)]
        for topic, row in enumerate(weights):
            opened = f" <small>gate {gate[topic]:.2f}</small>" if settings.gate == "topic" else ""
            heading = f"topic {topic + 1}{opened}{_favourites(words, row, weights.mean(0))}"
            parts.append(_row(heading, words, known, row))
        parts.append("</table>")
    return "\n".join(parts) + "\n"
