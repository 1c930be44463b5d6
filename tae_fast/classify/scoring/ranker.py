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
MIN_TRUST_IN_NAME = 0.1  # Below this, a name is a stray word in a foreign text.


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

    def trust(self, texts: list[Words], listed: list[int]) -> list[float]:
        """Each text's factor from `familiarity`, given its count of vocabulary words. It is 1 in the oldest models."""
        if not self.settings.prior_for_unknown:
            return [1.0] * len(texts)
        vocabulary = self.scorer.vocabulary
        return [familiarity.trust(words, count, vocabulary) for words, count in zip(texts, listed, strict=True)]

    def _trust_in_name(self, words: Words, trust: float) -> tuple[int, float] | None:
        """For a text of this `trust`: the label whose name it matches best, and a higher factor for that label alone.

        A name's words need not be known to the network. The other labels gain nothing by them, since the network's
        logits for such a text mean little. None if the name is too small a part of the text.
        """
        if trust == 1 or not self.matcher or not (boosts := self.matcher.boosts([words])).names.size:
            return None
        best = boosts.shifts.argmax()
        [matched] = self.matcher.matched_words(words, [int(boosts.names[best])])
        factor = familiarity.trust(words, 0, self.scorer.vocabulary, {words[place] for place, _ in matched})
        return (int(boosts.columns[best]), factor) if factor > max(trust, MIN_TRUST_IN_NAME) else None

    def top_logits(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """The `depth` highest logits and their columns, both [texts, depth], and each text's trust.

        The depth is at most the number of the network's outputs.
        """
        logits, columns, listed = self.scorer.top(texts, min(depth, self.outputs), self._boosts(texts))
        return logits, columns, self.trust(texts, listed)

    def top_scores(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The `depth` highest scores and their columns, both [texts, depth]."""
        depth = min(depth, len(self.labels))
        if self.settings.single_label or depth > self.outputs:
            return self._top_of_all(texts, depth)
        logits, columns, trust = self.top_logits(texts, depth)
        scores = self.calibration.scores(logits)
        for text, factor in enumerate(trust):
            if factor < 1 and self._trust_in_name(texts[text], factor):
                [scores[text]], [columns[text]] = self._top_of_all([texts[text]], depth)
            elif factor == 0:
                columns[text] = self._by_frequency[:depth]
                scores[text] = self.frequencies[columns[text]]
            elif factor < 1:
                scores[text] *= factor
        return scores, columns

    def _top_of_all(self, texts: list[Words], depth: int) -> tuple[np.ndarray, np.ndarray]:
        """`top_scores` by way of every logit."""
        scores, columns = self._scores(texts, depth)
        scores, places = highest(scores, depth)
        return scores, columns[places]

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
        trust = self.trust(texts, listed)
        scores = self._calibrated(logits, np.array(trust, np.float32)[:, None])
        for text, factor in enumerate(trust):
            if factor == 0:
                scores[text] = self.frequencies[columns]
            if named := self._trust_in_name(texts[text], factor):
                place = columns.searchsorted(named[0])
                score = max(scores[text, place], self._calibrated(logits[text], named[1])[place])
                if self.settings.single_label:  # The others share what is left.
                    scores[text] *= (1 - score) / max(1 - scores[text, place], 1e-9)
                scores[text, place] = score
        return scores, columns

    def _calibrated(self, logits: np.ndarray, trust: np.ndarray | float) -> np.ndarray:
        if self.settings.single_label:
            return self.calibration.softmax(logits * trust)
        scores = self.calibration.scores(logits) * trust
        scores[..., self.outputs :] *= logits[..., self.outputs :] != UNMATCHED
        return scores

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
