"""Words to rows of the embedding. Stored models depend on these rules: a change needs a new setting."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify.networks.backbones import PADDING

UNKNOWN = 1
FIRST_WORD = 2
RUN = 4  # letters
LONGEST_WORD = 40  # letters that give runs


def letter_runs(word: str) -> list[str]:
    """Spaces mark the ends: "rain" has " rai", "rain" and "ain "."""
    marked = f" {word} "[: LONGEST_WORD + 2]
    return [marked[start : start + RUN] for start in range(len(marked) - RUN + 1)]


def count_runs(word_counts: Counter[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for run in letter_runs(word):
            counts[run] += count
    return counts


class Spellings(NamedTuple):
    """Word r's vector is the sum of the embedding's `rows` times their `weights`, from starts[r] to starts[r + 1]."""

    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    known: np.ndarray  # for each word: whether the model knows anything of it


class Vocabulary:
    """The embedding's rows are padding, the unknown word, the words, and the runs of letters.

    With runs, a word is its own row, if it has one, plus those of its runs. So "buttery" borrows from "butter".
    """

    def __init__(self, words: Sequence[str], runs: Sequence[str] = ()) -> None:
        self.words, self.runs = list(words), list(runs)
        self.tokens = {word: row for row, word in enumerate(words, FIRST_WORD)}
        self._run_rows = {run: row for row, run in enumerate(runs, FIRST_WORD + len(words))}
        self._spelled: dict[str, tuple[list[int], list[float]]] = {}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words) + len(self.runs)

    def _spell(self, word: str) -> tuple[list[int], list[float]]:
        runs = letter_runs(word)
        rows = [row for row in map(self._run_rows.get, runs) if row]
        weights = [len(runs) ** -0.5 for _ in rows]
        if word in self.tokens:
            self._spelled[word] = [self.tokens[word], *rows], [1.0, *weights]
            return self._spelled[word]
        return (rows, weights) if 2 * len(rows) >= len(runs) else ([], [])  # any letters hit a few runs by chance

    def spell(self, words: Sequence[str]) -> Spellings:
        if not self.runs:
            rows = np.array([self.tokens.get(word, UNKNOWN) for word in words], np.int64)
            return Spellings(np.arange(len(words) + 1), rows, np.ones(len(words), np.float32), rows != UNKNOWN)
        spelled = [self._spelled.get(word) or self._spell(word) for word in words]
        lengths = np.array([0] + [len(rows) for rows, _ in spelled])
        return Spellings(
            lengths.cumsum(),
            np.fromiter(chain.from_iterable(rows for rows, _ in spelled), np.int64),
            np.fromiter(chain.from_iterable(weights for _, weights in spelled), np.float32),
            lengths[1:] > 0,
        )


def pad_batch(documents: Sequence[Tensor]) -> Tensor:
    """[B, L], as long as the longest document and at least 1."""
    batch = torch.full((len(documents), max(1, *map(len, documents))), PADDING)
    for row, tokens in zip(batch, documents, strict=True):
        row[: len(tokens)] = tokens
    return batch
