"""The weights of a trained Vanilla-TAE, checked against its description and named for what they do."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tae_fast.classify.data.documents import TOKEN_FEATURES
from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.storage.format import Description

TOPIC_EPSILON = 1 / 150  # Normalising leaves a topic's vector small if its root mean square is well below this.
TAE = "encoders.0."  # The layer's weights have this prefix in the state dict.


def normalization_epsilon(head: str, topics: int) -> float:
    """The summed head adds the topics up through a gate that starts half open, so its features grow with them."""
    return TOPIC_EPSILON if head == "topic" else TOPIC_EPSILON * topics / 2


class VanillaWeights(NamedTuple):
    """D is the width of a word's vector, N the number of topics, and A the attention size.

    The two large tables keep the dtype in which they were stored, float16 or float32. The rest is float32.
    """

    embedding: np.ndarray  # [rows, D]
    head: np.ndarray  # [labels, D]
    bias: np.ndarray  # [labels]
    queries: np.ndarray  # [N, A]: the topics, already projected
    key_weight: np.ndarray  # [A, D], or [N, A, D] where each topic has its own
    score_weight: np.ndarray  # [A], or [N, A]
    gate_down: np.ndarray
    gate_up: np.ndarray
    mean: np.ndarray | None  # [groups, D], if the features are normalised
    prior: np.ndarray | None  # the weights of `TOKEN_FEATURES`, if the network has learned them
    groups: int  # Label l reads the features of group l % groups.

    @classmethod
    def of(cls, description: Description, stored: Mapping[str, np.ndarray]) -> "VanillaWeights":
        """Raises ValueError unless `stored` is the state dict of exactly this network. The C++ relies on that."""
        settings = description.settings
        groups = settings.topics if settings.head == "topic" else 1
        shapes = _shapes(description, groups)
        for name in sorted({*shapes, *stored}):
            found = stored[name].shape if name in stored else None
            if found != shapes.get(name):
                raise ValueError(f"the settings give {name} the shape {shapes.get(name)}, but its shape is {found}")

        def table(name: str) -> np.ndarray:
            return np.require(stored[name], np.float16 if stored[name].dtype == np.float16 else np.float32, ["C", "A"])

        def floats(name: str) -> np.ndarray:
            return np.require(stored[name], np.float32, ["C", "A"])

        queries = (floats(TAE + "query_weight") @ floats(TAE + "topics")[:, :, None])[:, :, 0]
        return cls(
            embedding=table("embedding.weight"),
            head=table("output.weight"),
            bias=floats("output.bias"),
            queries=np.ascontiguousarray(queries + floats(TAE + "query_bias") if settings.per_topic else queries),
            key_weight=floats(TAE + "key_weight"),
            score_weight=floats(TAE + "score_weight"),
            gate_down=floats(TAE + "gate_down"),
            gate_up=floats(TAE + "gate_up"),
            mean=floats("normalize.mean").reshape(groups, -1) if settings.normalize else None,
            prior=floats("prior") if settings.word_prior else None,
            groups=groups,
        )


def _shapes(description: Description, groups: int) -> dict[str, tuple[int, ...]]:
    settings, labels = description.settings, len(description.label_counts)
    width, topics, size = settings.embedding_dim, settings.topics, settings.attention_dim
    each_topic = (topics,) if settings.per_topic else ()
    gated, bottleneck = (width, topics) if settings.gate == "feature" else (topics, max(1, topics // 2))
    shapes = {
        "embedding.weight": (FIRST_WORD + len(description.words) + len(description.ngrams), width),
        "output.weight": (labels, width),
        "output.bias": (labels,),
        TAE + "topics": (topics, width),
        TAE + "query_weight": (*each_topic, size, width),
        TAE + "key_weight": (*each_topic, size, width),
        TAE + "score_weight": (*each_topic, size),
        TAE + "gate_down": (bottleneck, gated),
        TAE + "gate_up": (gated, bottleneck),
    }
    if settings.per_topic:
        shapes[TAE + "query_bias"] = topics, size
    if settings.normalize:
        shapes["normalize.mean"] = (groups, width) if groups > 1 else (width,)
    if settings.word_prior:
        shapes["prior"] = (len(TOKEN_FEATURES),)
    return shapes
