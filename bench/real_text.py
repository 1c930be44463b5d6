"""A batch of real documents, for benchmarks in which their lengths and their repeated words count."""

import lzma
import random
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from tae_fast.classify.data.words import split_words

DEFAULT_CORPUS = Path(__file__).parents[2] / "shared" / "data" / "tib-sid-en"


def texts_file(corpus: Path) -> Path | None:
    return next(corpus.glob("train_raw_texts.txt*"), None)


@cache
def _texts(path: Path) -> list[str]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        return list(file)


def documents(path: Path, count: int, length: int) -> list[Tensor]:
    """Random training documents, cut at `length` words, which are numbered from 0 in the order of first use."""
    numbers: dict[str, int] = {}
    return [
        torch.tensor([numbers.setdefault(word, len(numbers)) for word in split_words(text)[:length]])
        for text in random.Random(0).sample(_texts(path), count)
    ]
