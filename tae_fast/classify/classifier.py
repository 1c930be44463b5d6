"""A trained classifier: what `fit` and `load` return."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from tae_fast.classify import evidence as reasons
from tae_fast.classify import explain, metrics
from tae_fast.classify.data.corpus import Corpus, as_corpus, as_texts
from tae_fast.classify.data.documents import Cuts
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import SettingError, TextsCut
from tae_fast.classify.metrics import Propensity
from tae_fast.classify.options import COUNT, POSITIVE
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.scoring.ranker import Ranker
from tae_fast.classify.scoring.scorer import Scorer, Words
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage import writing
from tae_fast.classify.storage.format import Description, Run

Threshold = float | str  # It is a number, "auto" or "precision=P".
FIRST_DEPTH = 16  # For a threshold, this many labels are ranked first, and more only where all of them reach it.


class Prediction(NamedTuple):
    labels: list[str]  # the likeliest first
    scores: list[float]


class Explained(NamedTuple):
    labels: list[str]
    scores: list[float]
    evidence: list[list[reasons.Span]]  # for each label, the strongest first


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Gives texts their labels. Texts are a list, an array or a DataFrame's column; a missing one counts as empty.

    A classifier never changes, so threads and forked processes can share one. Only `cuts` goes on counting.
    """

    description: Description
    scorer: Scorer
    cuts: Cuts = field(default_factory=Cuts)

    def __repr__(self) -> str:
        return f"<{self.settings.title} with {len(self.label_counts):,} labels on {self.device}>"

    @property
    def settings(self) -> Settings:
        return self.description.settings

    @property
    def run(self) -> Run:
        return self.description.run

    @property
    def calibration(self) -> Calibration:
        return self.description.calibration

    @cached_property
    def label_counts(self) -> Mapping[str, int]:
        """For each label, how many training documents have it. A label that only has a name has none."""
        return dict.fromkeys(self.ranker.labels.tolist(), 0) | self.description.label_counts

    @property
    def label_names(self) -> Mapping[str, list[str]]:
        """The names that training was given, by label. The first of a label's names is the one shown."""
        return self.description.label_names

    @property
    def label_rule(self) -> str | None:
        """How the training file's cells were split into labels."""
        return self.description.label_rule

    @property
    def vocabulary(self) -> Vocabulary:
        return self.scorer.vocabulary

    @property
    def device(self) -> str:
        return self.scorer.device

    @property
    def labels(self) -> list[str]:
        """In the order of `predict_proba`'s columns."""
        return list(self.label_counts)

    @property
    def single_label(self) -> bool:
        """Whether each text has one label, so that its scores sum to 1."""
        return self.settings.single_label

    @property
    def threshold(self) -> float | None:
        """What "auto" stands for."""
        return self.calibration.threshold

    @cached_property
    def columns(self) -> dict[str, int]:
        """Each label's column in `predict_proba`."""
        return {label: column for column, label in enumerate(self.label_counts)}

    @cached_property
    def ranker(self) -> Ranker:
        return Ranker(self.description, self.scorer)

    def name_of(self, label: str) -> str:
        """The label's first name, or the label itself if it was given none."""
        return self.label_names.get(label, [label])[0]

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes a model folder. One that holds a model is replaced only with `overwrite`."""
        writing.save(Path(path), self.description, self.scorer.weights(), overwrite)

    def frozen(self) -> "Classifier":
        """Builds now the tables that predictions would build as they need them, so that forked workers share them."""
        self.ranker.prepare()
        return self

    def _chunks(self, texts: list[str]) -> Iterator[list[Words]]:
        cut_before = self.cuts.cut
        yield from self.ranker.chunks(texts, self.cuts)
        if self.cuts.cut and not cut_before:
            warnings.warn(f"{self.cuts.report(self.vocabulary)}. `.cuts` goes on counting", TextsCut, stacklevel=3)

    def _ranked(self, texts: list[Words], depth: int, least: float | None = None) -> list[Prediction]:
        """The `depth` likeliest labels of each text, and more wherever more may reach the score `least`."""
        scores, columns = self.ranker.top_scores(texts, depth)
        predictions = list(map(Prediction, self.ranker.labels[columns].tolist(), scores.tolist()))
        if least is not None and depth < len(self.ranker.labels):
            full = [place for place, each in enumerate(predictions) if each.scores[-1] >= least]
            deeper = self._ranked([texts[place] for place in full], 8 * depth, least) if full else []
            for place, prediction in zip(full, deeper, strict=True):
                predictions[place] = prediction
        return predictions

    @overload
    def predict(
        self,
        texts: Iterable[str],
        top_k: int | None = None,
        threshold: Threshold | None = None,
        evidence: Literal[False] = False,
    ) -> list[Prediction]: ...

    @overload
    def predict(
        self, texts: Iterable[str], top_k: int | None = None, threshold: Threshold | None = None, *, evidence: bool
    ) -> list[Any]: ...

    def predict(
        self, texts: Iterable[str], top_k: int | None = None, threshold: Threshold | None = None, evidence: bool = False
    ) -> list[Any]:
        """For each text, `(labels, scores)`, the likeliest first.

        These are the `top_k` likeliest labels: 5, or 1 where each text has one. With `threshold`, a number, "auto" or
        "precision=P", they are the labels whose score reaches it, which may be none, and `top_k` is a limit only where
        it is given. `evidence` adds a third field: for each label, the words that add most to its score.
        """
        top_k, documents = None if top_k is None else COUNT.check("top_k", top_k), as_texts(texts)
        least = None if threshold is None else self.calibration.resolve(threshold)
        if evidence:
            self._require_topics("evidence")
        answers: list[Any] = []
        for chunk in self._chunks(documents):
            if least is None:
                found = self._ranked(chunk, top_k or (1 if self.single_label else 5))
            else:
                ranked = self._ranked(chunk, top_k) if top_k else self._ranked(chunk, FIRST_DEPTH, least)
                found = [_passing(each, least) for each in ranked]
            written = documents[len(answers) : len(answers) + len(chunk)]
            answers += self._with_evidence(written, chunk, found) if evidence else found
        return answers

    def _with_evidence(self, texts: list[str], words: list[Words], predictions: list[Prediction]) -> list[Explained]:
        columns = [[self.columns[label] for label in each.labels] for each in predictions]
        vocabulary = self.vocabulary
        if self.settings.reads_order:
            each_text = zip(texts, words, self.ranker.reasons(words, columns), strict=True)
            found = [reasons.strongest(each[0], reasons.read(*each, vocabulary, True)) for each in each_text]
        else:
            chosen = zip(texts, words, self.ranker.strongest(words, columns), strict=True)
            found = [reasons.located(*each, vocabulary) for each in chosen]
        return [Explained(*prediction, spans) for prediction, spans in zip(predictions, found, strict=True)]

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """[texts, labels]: every score. A row sums to 1 only where each text has one label."""
        documents, done = as_texts(texts), 0
        scores = np.empty((len(documents), len(self.label_counts)), np.float32)
        for chunk in self._chunks(documents):
            scores[done : done + len(chunk)] = self.ranker.all_scores(chunk)
            done += len(chunk)
        return scores

    def evaluate(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        *,
        threshold: Threshold | None = None,
        propensity: tuple[float, float] = (Propensity.a, Propensity.b),
        per_label: bool = False,
        label_separator: str | None = None,
        keep_label_case: bool = False,
    ) -> dict[str, Any]:
        """Fractions under "P@1", "R@5", "nDCG@3", "PSP@5", "PSnDCG@5", "micro-F1", "calibration error" and so on.

        F1 counts the labels that reach `threshold`: by default the tuned one, or 0.5 if there is none. `per_label` adds
        "labels": for each label its "precision", "recall", "F1", "support" and "training documents", and its "name"
        where names were given. Where each text has one label, there are "accuracy" and "confusions" too, and without
        `threshold` F1 counts each text's first label.
        """
        layout = Layout(label_separator=label_separator, keep_label_case=keep_label_case, stored_rule=self.label_rule)
        corpus = as_corpus(texts, labels, layout, self.label_counts)
        corpus.require_known(self.label_counts, "labels")
        return self.evaluate_corpus(corpus, threshold, propensity, per_label)

    def evaluate_corpus(
        self,
        corpus: Corpus,
        threshold: Threshold | None = None,
        propensity: tuple[float, float] = (Propensity.a, Propensity.b),
        per_label: bool = False,
    ) -> dict[str, Any]:
        """`evaluate`, on documents that are already read."""
        first_only = self.single_label and threshold is None
        usual = 0.5 if self.threshold is None else "auto"
        least = None if first_only else self.calibration.resolve(usual if threshold is None else threshold)
        constants = (POSITIVE.check("propensity", each) for each in propensity)
        weights = Propensity(self.label_counts, self.description.documents, *constants)
        predictions = [each for chunk in self._chunks(corpus.texts) for each in self._ranked(chunk, FIRST_DEPTH, least)]
        tally = metrics.Tally()
        for truth, each in zip(corpus.labels, predictions, strict=True):
            tally.add(truth, each.labels[:1] if least is None else _passing(each, least).labels)
        rankings, chances = zip(*predictions, strict=True)
        scores: dict[str, Any] = metrics.measure(corpus.labels, rankings, weights) | tally.averages()
        depth = 1 if self.single_label else max(metrics.CUTOFFS)
        scores["calibration error"] = metrics.calibration_error(corpus.labels, rankings, chances, depth)
        scores["threshold"] = least
        if self.single_label:
            scores.update(accuracy=scores["P@1"], confusions=metrics.confusions(corpus.labels, rankings))
        if per_label:
            scores["labels"] = {label: row | self._facts(label) for label, row in tally.per_label().items()}
        return scores

    def _facts(self, label: str) -> dict[str, Any]:
        name = {"name": self.name_of(label)} if self.label_names else {}
        return {"training documents": self.label_counts.get(label, 0), **name}

    def _require_topics(self, wanted: str) -> None:
        if not self.settings.has_topics:
            cause = f"{self.settings.title} has no topics, and so no {wanted}"
            raise SettingError(f"{cause}; train a TAE model, such as {{}} vanilla", "model")

    def reading(self, text: str, labels: list[str]) -> reasons.Reading:
        """What each word of `text` adds to each of these labels, and each topic's attention to it."""
        self._require_topics("evidence")
        words, _ = self.vocabulary.split(text)
        [found] = self.ranker.reasons([words], [[self.columns[label] for label in labels]])
        return reasons.read(text, words, found, self.vocabulary, self.settings.reads_order)

    def explain(self, text: str) -> str:
        """An HTML page that shades the words of `text` by what they add to a label, or by a topic's attention."""
        self._require_topics("explanation")
        [text] = as_texts([text])
        return explain.page(self, text)


def _passing(prediction: Prediction, threshold: float) -> Prediction:
    count = sum(score >= threshold for score in prediction.scores)
    return Prediction(prediction.labels[:count], prediction.scores[:count])
