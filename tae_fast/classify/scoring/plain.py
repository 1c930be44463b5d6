"""Vanilla-TAE in NumPy. The C++ module computes the same, and this stands in where that is not built.

A text is a bag of T distinct words, its tokens. D is the width of a word's vector, and N the number of topics. The
equations' numbers are the paper's.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.vocabulary import Spellings
from tae_fast.classify.scoring.boosts import Boosts
from tae_fast.classify.scoring.scorer import Reasons, Top, Words
from tae_fast.classify.scoring.vanilla import VanillaWeights, normalization_epsilon
from tae_fast.classify.storage.format import Description

TERMS_AT_ONCE = 1 << 20  # Words are scored in blocks, whose words x topics x attention array has about this size.


class _Pooled(NamedTuple):
    """One text. Its features are `scale * gate * (shares @ vectors)`, less the normalisation's mean."""

    places: np.ndarray  # [T]
    known: np.ndarray  # [T]
    vectors: np.ndarray  # [T, D]
    attention: np.ndarray  # [N, T]
    shares: np.ndarray  # [groups, T]
    gate: np.ndarray | float  # [D] with the feature gate, and otherwise 1
    scale: np.ndarray  # [groups, 1]
    features: np.ndarray  # [groups, D]


class PlainScorer:
    device = "cpu"
    texts_at_once = 256

    def __init__(self, description: Description, weights: Mapping[str, np.ndarray]) -> None:
        self.description, self.settings, self.vocabulary = description, description.settings, description.vocabulary()
        self.stored, self.network = dict(weights), VanillaWeights.of(description, weights)
        self.epsilon = normalization_epsilon(self.settings.head, self.settings.topics)
        for array in *self.stored.values(), *self.network:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # What is derived from the weights could not follow a change.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.description, self.stored)

    @property
    def bias(self) -> np.ndarray:
        return self.network.bias

    def weights(self) -> dict[str, np.ndarray]:
        return dict(self.stored)

    def prepare(self) -> None:
        self.vocabulary.spell([])  # This builds the vocabulary's tables.
        _ = self._wide_head

    def _word_vectors(self, spellings: Spellings) -> np.ndarray:
        """[words, D]. Each pass adds one more row to the words that have so many."""
        counts, firsts = np.diff(spellings.starts), spellings.starts[:-1]
        vectors = np.zeros((len(counts), self.settings.embedding_dim), np.float32)
        for nth in range(counts.max(initial=0)):
            words = np.flatnonzero(counts > nth)
            terms = firsts[words] + nth
            vectors[words] += spellings.weights[terms, None] * self.network.embedding[spellings.rows[terms]]
        return vectors

    def _word_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Equation (2), which depends on the word alone: [words, N]."""
        network = self.network
        scores = np.empty((len(vectors), self.settings.topics), np.float32)
        key_weight = network.key_weight.reshape(-1, vectors.shape[1])
        step = max(1, TERMS_AT_ONCE // network.queries.size)
        for first in range(0, len(vectors), step):
            block = vectors[first : first + step]
            keys = (block @ key_weight.T).reshape(len(block), -1, self.settings.attention_dim)
            scores[first : first + step] = (np.tanh(network.queries + keys) * network.score_weight).sum(2)
        return scores

    def _excite(self, summary: np.ndarray) -> np.ndarray:
        """Equation (5). The sigmoid is written with tanh, which cannot overflow."""
        return 0.5 + 0.5 * np.tanh(0.5 * self.network.gate_up @ np.maximum(self.network.gate_down @ summary, 0))

    def _pool(self, places: np.ndarray, known: np.ndarray, vectors: np.ndarray, scores: np.ndarray) -> _Pooled:
        """`scores` is [N, T]. Both gates are linear in the topics' vectors, so one share serves a token."""
        settings, mean = self.settings, self.network.mean
        powers = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
        attention = powers / powers.sum(1, keepdims=True)  # This is equation (1).
        gate: np.ndarray | float = 1.0
        if settings.head == "topic":
            shares = attention
        elif settings.gate == "topic":
            shares = self._excite(attention @ vectors.mean(1))[None] @ attention
        else:
            shares = attention.sum(0, keepdims=True)
            gate = self._excite(shares[0] @ vectors / settings.topics)
        features, scale = gate * (shares @ vectors), np.ones((len(shares), 1), np.float32)
        if mean is not None:
            scale /= np.sqrt(np.square(features).mean(1, keepdims=True) + self.epsilon**2)
            features = scale * features - mean
        return _Pooled(places, known, vectors, attention, shares, gate, scale, features)

    def _each(self, bags: Documents) -> Iterator[_Pooled]:
        prior, features = self.network.prior, bags.token_features
        assert features is not None and bags.first_places is not None
        score_bias = features.sum(0) if prior is None else prior @ features
        vectors = self._word_vectors(bags.spellings)
        scores = self._word_scores(vectors)
        for first, last in pairwise(bags.tokens.offsets.tolist()):
            words = bags.tokens.values[first:last]
            biased = scores[words].T + score_bias[first:last]
            yield self._pool(bags.first_places[first:last], bags.spellings.known[words], vectors[words], biased)

    def _features(self, texts: list[Words]) -> tuple[np.ndarray, list[int]]:
        """[texts, groups, D], and each text's count of listed words."""
        numbered = Texts.of(texts)
        bags = Documents.bags(numbered, self.vocabulary, self.settings)
        return np.stack([each.features for each in self._each(bags)]), numbered.count_listed(bags.spellings)

    @cached_property
    def _wide_head(self) -> np.ndarray:
        """The head in float32. Only a call that needs every logit builds it."""
        return self.network.head.astype(np.float32, copy=False)

    def logits(self, texts: list[Words]) -> tuple[np.ndarray, list[int]]:
        (features, listed), groups = self._features(texts), self.network.groups
        logits = np.empty((len(texts), len(self.network.bias)), np.float32)
        for group in range(groups):
            logits[:, group::groups] = features[:, group] @ self._wide_head[group::groups].T
        logits += self.network.bias
        return logits, listed

    def top(self, texts: list[Words], k: int, boosts: Boosts | None = None) -> Top:
        logits, listed = self.logits(texts)
        return Top(*highest_boosted(logits, k, boosts), listed)

    def reasons(self, texts: list[Words], columns: list[list[int]]) -> list[Reasons]:
        """A logit is linear in the words' vectors once the gate and the scale are known. The normalisation's mean is
        taken from the tokens by their shares, or else what all texts have in common would pass for a reason."""
        network, found = self.network, []
        bags = Documents.bags(Texts.of(texts), self.vocabulary, self.settings)
        for text, labels in zip(self._each(bags), columns, strict=True):
            label_weights, groups = network.head[labels].astype(np.float32), np.array(labels, int) % network.groups
            shares, votes = text.shares[groups], text.scale[groups] * ((label_weights * text.gate) @ text.vectors.T)
            if network.mean is not None:
                mean_logit = (label_weights * network.mean[groups]).sum(1, keepdims=True)
                votes -= mean_logit / np.maximum(shares.sum(1, keepdims=True), 1e-30)
            found.append(Reasons(text.places, text.known, shares * votes, text.attention))
        return found


def highest(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k highest values of each row, falling, and their columns."""
    columns = np.sort(np.argpartition(-values, k - 1, 1)[:, :k], 1)
    rows = np.arange(len(values))[:, None]
    columns = columns[rows, np.argsort(-values[rows, columns], 1, kind="stable")]
    return values[rows, columns], columns


def highest_boosted(logits: np.ndarray, k: int, boosts: Boosts | None) -> tuple[np.ndarray, np.ndarray]:
    """`highest` of a network's logits after the boosts, if there are any."""
    if boosts is None:
        return highest(logits, k)
    boosted, columns = boosts.apply(logits)
    values, places = highest(boosted, k)
    return values, columns[places]
