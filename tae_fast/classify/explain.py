"""A page that shades a text's words by what they add to a label."""

from html import escape

from tae_fast.classify.errors import InputError
from tae_fast.classify.evidence import Reading


def page(title: str, text: str, labels: list[str], scores: list[float], reading: Reading) -> str:
    if not reading.spans:
        raise InputError("the text holds no word")
    return escape(text)
