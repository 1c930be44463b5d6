"""From a network's logits to the scores that users see: calibrated, and scaled down for unfamiliar texts."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tae_fast.classify.data.documents import Cuts
from tae_fast.classify.scoring import familiarity
from tae_fast.classify.scoring.plain import highest
from tae_fast.classify.scoring.scorer import Scorer, Words
from tae_fast.classify.storage.format import Description

WORDS_AT_ONCE = 1 << 19  # A chunk of texts ends at about this many words, which bounds the memory.


class Ranker:
    """The methods that score take texts that are split into words, a chunk at a time."""

    def __init__(self, description: Description, scorer: Scorer) -> None:
        self.description, self.scorer = description, scorer
        self.settings, self.calibration = description.settings, description.calibration
        self.labels = np.array(list(description.label_counts), object)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The share of the training documents that have each label. A text with no known word gets these."""
        return np.array(list(self.description.label_counts.values()), np.float32) / self.description.documents

    @cached_property
    def _by_frequency(self) -> np.ndarray:
        return np.argsort(-self.frequencies, kind="stable")

    def prepare(self) -> None:
        self.scorer.prepare()

    def chunks(self, texts: list[str], cuts: Cuts | None = None) -> Iterator[list[Words]]:
        """The words of each text, for as many texts at a time as the scorer asks for. `cuts` counts what is unread."""
        split, count = self.scorer.vocabulary.split, (cuts or Cuts()).count
        chunk: list[Words] = []
        size = 0
        for text in texts:
            chunk.append(words := count(*split(text)))
            size += len(words)
            if len(chunk) == self.scorer.texts_at_once or size >= WORDS_AT_ONCE:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def trust(self, texts: list[Words], listed: list[int]) -> list[float]:
        """Each text's factor from `familiarity`, given its count of listed words. Version 1 trusted every text."""
        if not self.settings.prior_for_unknown:
            return [1.0] * len(texts)
        vocabulary = self.scorer.vocabulary
        return [familiarity.trust(words, count, vocabulary) for words, count in zip(texts, listed, strict=True)]

    def top_logits(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """The `depth` highest logits and their columns, both [texts, depth], and each text's trust."""
        logits, columns, listed = self.scorer.top(texts, min(depth, len(self.labels)))
        return logits, columns, self.trust(texts, listed)

    def top_scores(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The `depth` highest scores and their columns, both [texts, depth]."""
        if self.settings.single_label:
            return highest(self.all_scores(texts), min(depth, len(self.labels)))
        logits, columns, trust = self.top_logits(texts, depth)
        scores = self.calibration.scores(logits)
        for text, factor in enumerate(trust):
            if factor == 0:
                columns[text] = self._by_frequency[:depth]
                scores[text] = self.frequencies[columns[text]]
            elif factor < 1:
                scores[text] *= factor
        return scores, columns

    def all_scores(self, texts: list[Words]) -> np.ndarray:
        """[texts, labels]."""
        logits, listed = self.scorer.logits(texts)
        trust = np.array(self.trust(texts, listed), np.float32)[:, None]
        if self.settings.single_label:
            scores = self.calibration.softmax(logits * trust)
        else:
            scores = self.calibration.scores(logits) * trust
        scores[trust[:, 0] == 0] = self.frequencies
        return scores
