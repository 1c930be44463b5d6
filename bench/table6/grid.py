"""The grid of the paper's Table 6, and one run's figures on it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.settings import Settings


class Shape(NamedTuple):
    length: int
    labels: int


PAPERS = {"CiteULike-t": Shape(256, 8_311), "EUR-Lex": Shape(500, 3_956), "Wiki10-31K": Shape(500, 30_938)}
REAL_TEXT = "Abstracts"
# The abstracts are cut at 500 words, and get as many labels as tib-sid-en has.
CORPORA = {**PAPERS, REAL_TEXT: Shape(500, 22_625)}
ROUNDS = {"cpu": 5, "cuda": 30}  # The most rounds in which a contender is timed.
SECONDS = 1.0  # A contender that has run for this long gets no further round.
CLOSE_SECONDS = 3.0  # The same for the contenders whose claims turn on a few percent.
FAMILIES = {  # The paper compares the models of a family with one another, so they are timed in turns.
    "vectors": ["vanilla"],
    "cnn": ["xmlcnn", "tae-xmlcnn"],
    "lstm": ["bilstm-att", "attentionxml", "tae-bilstm"],
    "transformer": ["bertxml", "tae-bertxml"],
}
ARCHITECTURES: dict[str, dict[str, Any]] = {"default": {}, "authors'": {"per_topic": True, "gate": "feature"}}
TOKENS = FIRST_WORD + Settings.vocabulary_size


class Variant(NamedTuple):
    """How a TAE model is built and run. A baseline is the same in all."""

    architecture: str
    fused: bool

    def __str__(self) -> str:
        return f"{self.architecture}, {'fused' if self.fused else 'plain'}"


VARIANTS = [Variant(architecture, fused) for architecture in ARCHITECTURES for fused in (False, True)]


def contender(model: str, architecture: str, form: str) -> str:
    """Its name in the saved results. `form` is "fused" or the name of a plain form."""
    settings = Settings(model=model)
    return f"{settings.title}, {architecture}, {form}" if settings.has_topics else settings.title


def network(model: str, architecture: str, shape: Shape, backend: str = "auto") -> Any:
    built = build(
        Settings(model=model, max_length=shape.length, **ARCHITECTURES[architecture]), TOKENS, shape.labels, backend
    )
    built.embedding.requires_grad_(False).weight[FIRST_WORD:].normal_(std=0.1)
    return built


@cache
def parameters(corpus: str, model: str, architecture: str) -> int:
    """The number of trained parameters, which leaves out the frozen word vectors."""
    with torch.device("meta"):
        return sum(p.numel() for p in network(model, architecture, CORPORA[corpus]).parameters() if p.requires_grad)


class Figures:
    """The times of a run, read from the `extra_info` of Table 6's benchmarks."""

    def __init__(self, infos: Sequence[dict[str, Any]]) -> None:
        """Of two results for one cell, the later counts."""
        self.lengths = {info["corpus"]: info["mean_length"] for info in infos}
        self.seconds = {(i["corpus"], i["mode"], name): time for i in infos for name, time in i["seconds"].items()}
        self.timed = [corpus for corpus in CORPORA if corpus in self.lengths]

    def get(self, corpus: str, quantity: str, model: str, variant: Variant) -> float | None:
        """`quantity` is "parameters", or "train" or "test" for the seconds of a batch. None if it was not run."""
        if quantity == "parameters":
            return parameters(corpus, model, variant.architecture)
        forms = ["fused"] if variant.fused else ["loop", "compiled", "broadcast"]
        keys = [(corpus, quantity, contender(model, variant.architecture, form)) for form in forms]
        return min((self.seconds[key] for key in keys if key in self.seconds), default=None)
