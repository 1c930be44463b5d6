"""Vanilla-TAE through the C++ module in csrc/cpu/scoring."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tae_fast.classify.data import documents, vocabulary
from tae_fast.classify.scoring.boosts import Boosts
from tae_fast.classify.scoring.plain import PlainScorer
from tae_fast.classify.scoring.scorer import Reasons, Top, Words
from tae_fast.classify.storage.format import Description
from tae_fast.extension import BackendUnavailable, load_extension


def instruction_set() -> str:
    """The fastest that this processor can run."""
    return load_extension("_scoring").instruction_sets()[-1]


def thread_count() -> int:
    """OMP_NUM_THREADS if it is set, as for NumPy and torch, and otherwise the cores that this process may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


class NativeScorer(PlainScorer):
    """Only the product with the whole head, for calls that need every logit, is left to NumPy."""

    def __init__(self, description: Description, weights: Mapping[str, np.ndarray]) -> None:
        module = load_extension("_scoring")
        super().__init__(description, weights)
        settings, network = self.settings, self.network
        self.threads = thread_count()
        # The C++ object keeps the addresses of these arrays, so they must live as long as this one.
        self.arrays = {
            name: getattr(network, name)
            for name in ("queries", "key_weight", "score_weight", "gate_down", "gate_up", "mean", "bias", "prior")
        } | {"log_idf": self.vocabulary.log_idf}
        self.compiled = module.Model(
            instruction_set(),
            description.words,
            description.ngrams,
            network.embedding,
            network.head,
            **{name: _address(array) for name, array in self.arrays.items()},
            width=settings.embedding_dim,
            topics=settings.topics,
            attention_dim=settings.attention_dim,
            gate_dim=len(network.gate_down),
            labels=len(network.bias),
            groups=network.groups,
            per_topic=settings.per_topic,
            topic_head=settings.head == "topic",
            feature_gate=settings.gate == "feature",
            epsilon=self.epsilon,
            ngram_length=vocabulary.NGRAM_LENGTH,
            longest_word=vocabulary.LONGEST_WORD,
            damp_repeats=settings.damp_repeats,
            leading_words=settings.leading_words,
            title=documents.TITLE,
            opening=documents.OPENING,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return vanilla_scorer, (self.description, self.stored, "auto")

    def prepare(self) -> None:
        self.compiled.prepare()
        if self.settings.single_label:  # Its softmax needs every logit.
            _ = self._wide_head

    def _features(self, texts: list[Words]) -> tuple[np.ndarray, list[int]]:
        padded, listed = self.compiled.features(texts, self.threads)
        return padded[:, :, : self.settings.embedding_dim], listed

    def top(self, texts: list[Words], k: int, boosts: Boosts | None = None) -> Top:
        return Top(*self.compiled.top(texts, k, self.threads, boosts))

    def reasons(self, texts: list[Words], columns: list[list[int]]) -> list[Reasons]:
        return [Reasons(*self.compiled.reasons(words, labels)) for words, labels in zip(texts, columns, strict=True)]


def vanilla_scorer(description: Description, weights: Mapping[str, np.ndarray], backend: str) -> PlainScorer:
    """The backend "native" is C++, "reference" is NumPy, and "auto" is the first of these that can run."""
    if backend != "reference":
        try:
            return NativeScorer(description, weights)
        except BackendUnavailable as error:
            if backend == "native":
                raise
            warnings.warn(f"tae_fast predicts with NumPy alone, which is slower: {error}", RuntimeWarning, stacklevel=1)
    return PlainScorer(description, weights)
