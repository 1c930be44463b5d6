"""From a network's logits to the scores that users see: raised by names, calibrated, and lowered for foreign texts."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tae_fast.classify.data.documents import Cuts
from tae_fast.classify.scoring import familiarity
from tae_fast.classify.scoring.boosts import UNMATCHED, Boosts
from tae_fast.classify.scoring.names import Matcher, NativeMatcher, fastest_matcher, plain_bytes
from tae_fast.classify.scoring.native import NativeScorer
from tae_fast.classify.scoring.plain import PlainScorer, highest
from tae_fast.classify.scoring.scorer import Reasons, Scorer, Words
from tae_fast.classify.scoring.strongest import MOST_WORDS, WEAKEST, Strongest, strongest_tokens
from tae_fast.classify.storage.format import Description

WORDS_AT_ONCE = 1 << 19  # A chunk of texts ends at about this many words, which bounds the memory.


class Ranker:
    """The methods that score take texts that are split into words, a chunk at a time."""

    def __init__(self, description: Description, scorer: Scorer) -> None:
        self.description, self.scorer = description, scorer
        self.settings, self.calibration = description.settings, description.calibration
        self.labels, self.outputs = np.array(description.labels(), object), len(description.label_counts)
        self.matcher: Matcher | None = None
        if index := description.name_index:
            self.matcher = Matcher(index) if type(scorer) is PlainScorer else fastest_matcher(index)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The share of the training documents that have each label. A text with no known word gets these."""
        counts = np.array(list(self.description.label_counts.values()), np.float32)
        return np.pad(counts, (0, len(self.labels) - self.outputs)) / self.description.documents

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

    def _boosts(self, texts: list[Words]) -> Boosts | None:
        return self.matcher.boosts(texts) if self.matcher else None

    def trust(self, texts: list[Words], listed: list[int], boosts: Boosts | None = None) -> list[float]:
        """Each text's factor from `familiarity`, given its count of listed words. Version 1 trusted every text.

        The words of a text's best match with a name are familiar too, though the network may not know them.
        """
        if not self.settings.prior_for_unknown:
            return [1.0] * len(texts)
        vocabulary, factors = self.scorer.vocabulary, []
        for text, (words, count) in enumerate(zip(texts, listed, strict=True)):
            factor = familiarity.trust(words, count, vocabulary)
            if factor < 1 and self.matcher and boosts and (name := boosts.best_name(text)) is not None:
                [matched] = self.matcher.matched_words(words, [name])
                factor = familiarity.trust(words, count, vocabulary, {words[place] for place, _ in matched})
            factors.append(factor)
        return factors

    def top_logits(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """The `depth` highest logits and their columns, both [texts, depth], and each text's trust.

        The depth is at most the number of the network's outputs.
        """
        boosts = self._boosts(texts)
        logits, columns, listed = self.scorer.top(texts, min(depth, self.outputs), boosts)
        return logits, columns, self.trust(texts, listed, boosts)

    def top_scores(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The `depth` highest scores and their columns, both [texts, depth]."""
        depth = min(depth, len(self.labels))
        if self.settings.single_label or depth > self.outputs:
            scores, columns = self._scores(texts, depth)
            scores, places = highest(scores, depth)
            return scores, columns[places]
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
        return self._scores(texts, len(self.labels))[0]

    def _scores(self, texts: list[Words], width: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the first `width` labels and of all others that can be above 0, and those labels' columns."""
        (logits, listed), boosts = self.scorer.logits(texts), self._boosts(texts)
        if boosts is None and width <= self.outputs:
            columns = np.arange(self.outputs)
        else:
            logits, columns = (boosts or Boosts.none(len(texts))).apply(logits, width)
        trust = np.array(self.trust(texts, listed, boosts), np.float32)[:, None]
        if self.settings.single_label:
            scores = self.calibration.softmax(logits * trust)
        else:
            scores = self.calibration.scores(logits) * trust
            scores[:, self.outputs :] *= logits[:, self.outputs :] != UNMATCHED
        if not trust.all():
            scores[trust[:, 0] == 0] = self.frequencies[columns]
        return scores, columns

    def reasons(self, texts: list[Words], columns: list[list[int]]) -> list[Reasons]:
        """For each text and some labels of its own: the network's reasons, and the words that matched a name."""
        if not self.matcher and len(self.labels) == self.outputs:
            return self.scorer.reasons(texts, columns)
        bias, found = self.scorer.bias, []
        asked = [[column if column < self.outputs else 0 for column in each] for each in columns]
        for words, each, reasons in zip(texts, columns, self.scorer.reasons(texts, asked), strict=True):
            biases = [float(bias[column]) if column < self.outputs else UNMATCHED for column in each]
            if UNMATCHED in biases:  # The network has nothing to say of these labels.
                reasons.contributions[np.equal(biases, UNMATCHED)] = 0
            found.append(self.matcher.with_matches(reasons, words, each, biases) if self.matcher else reasons)
        return found

    def strongest(self, texts: list[Words], columns: list[list[int]]) -> list[Strongest]:
        """The strongest tokens of `reasons`. The C++ module finds them without making arrays of all the others."""
        scorer, matcher = self.scorer, self.matcher
        if not isinstance(scorer, NativeScorer) or not isinstance(matcher, NativeMatcher | None):
            found = self.reasons(texts, columns)
            return [strongest_tokens(each.contributions * each.known, each.places) for each in found]
        names = (matcher.compiled, list(map(plain_bytes, texts))) if matcher else (None, [])
        return scorer.compiled.strongest(texts, columns, MOST_WORDS, WEAKEST, scorer.threads, *names)
