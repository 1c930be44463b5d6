"""A trained classifier: what `fit` and `load` return."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from tae_fast.classify import devices, encoders, explain, forks, metrics
from tae_fast.classify import evidence as reasons
from tae_fast.classify.data.corpus import Corpus, as_corpus, as_texts
from tae_fast.classify.data.documents import Cuts, Texts
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.parts import Part, in_parts
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import SettingError, TextsCut
from tae_fast.classify.metrics import Propensity
from tae_fast.classify.networks import restoring
from tae_fast.classify.networks.models import TAEClassifier
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.options import COUNT, POSITIVE
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage import format as storage
from tae_fast.classify.storage import writing
from tae_fast.classify.storage.format import Description, Run

Threshold = float | str  # a number, "auto" or "precision=P"
TEXTS_AT_ONCE = 4096

forks.allow()


class Prediction(NamedTuple):
    labels: list[str]  # the likeliest first
    scores: list[float]


class Explained(NamedTuple):
    labels: list[str]
    scores: list[float]
    evidence: list[list[reasons.Span]]  # for each label, the strongest first


@dataclass(eq=False, repr=False)
class Classifier:
    """Gives texts their labels. Texts are a list, an array or a DataFrame's column; a missing one counts as empty."""

    settings: Settings
    vocabulary: Vocabulary
    network: WordNetwork
    label_counts: dict[str, int]  # in the order of the network's outputs: the training documents that have the label
    documents: int  # that it has learned from
    run: Run
    label_rule: str | None = None  # by which the training file's labels were split
    calibration: Calibration = field(default_factory=Calibration)
    cuts: Cuts = field(default_factory=Cuts)  # of all the texts that it has been given
    _warned: bool = False

    @classmethod
    def restore(cls, model: Description, weights: Mapping[str, Tensor], backend: str = "auto") -> "Classifier":
        """Takes over the tensors of `weights`, the network's state dict."""
        vocabulary, network = restoring.restore(model, weights, backend)
        rest = model.label_counts, model.documents, model.run, model.label_rule, model.calibration
        return cls(model.settings, vocabulary, network, *rest)

    def describe(self) -> Description:
        vocabulary = self.vocabulary
        encoder = encoders.describe(vocabulary, self.network) if self.settings.encoder else None
        labels = self.label_counts, self.documents, self.label_rule
        words = vocabulary.words, vocabulary.runs, vocabulary.rarities
        return Description(self.settings, self.run, self.calibration, *labels, *words, encoder)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes a model folder. One that holds a model is replaced only with `overwrite`."""
        writing.save(Path(path), self.describe(), self.network.state_dict(), overwrite)

    def __repr__(self) -> str:
        return f"<{self.settings.title} with {len(self.label_counts):,} labels on {self.device}>"

    @cached_property
    def names(self) -> np.ndarray:
        return np.array(list(self.label_counts), object)

    @cached_property
    def columns(self) -> dict[str, int]:
        return {label: column for column, label in enumerate(self.label_counts)}

    @cached_property
    def frequencies(self) -> Tensor:
        """[labels]: the share of the training documents that have each."""
        return torch.tensor(list(self.label_counts.values())) / self.documents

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

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        self.calibration = replace(self.calibration, threshold=value)

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    def frozen(self) -> "Classifier":
        """Builds now the tables that predictions would build as they need them, so that forked workers share them."""
        self.vocabulary.spell(self.vocabulary.words)
        self.network.head.prepare_search()
        return self

    def parts(self, texts: list[str], cuts: Cuts | None = None) -> Iterator[Part]:
        """The network's input for these texts."""
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            read = Texts.read(texts[start : start + TEXTS_AT_ONCE], self.vocabulary, cuts)
            yield from in_parts(read, self.vocabulary, self.settings, start)

    def _counted_parts(self, texts: list[str]) -> Iterator[Part]:
        yield from self.parts(texts, self.cuts)
        if self.cuts.cut and not self._warned:
            self._warned = True
            warnings.warn(f"{self.cuts.report(self.vocabulary)}. `.cuts` goes on counting", TextsCut, stacklevel=5)

    def _all_scores(self, part: Part) -> Tensor:
        if part.batch is None:
            return self.frequencies.expand(len(part.places), -1)
        logits = self.network(part.batch).float().cpu()
        if self.single_label:
            return (logits * (self.calibration.curve[0] * part.trust)).softmax(1)
        return torch.from_numpy(self.calibration.scores(logits.numpy())) * part.trust

    @torch.no_grad()
    def rank(self, parts: Iterable[Part], count: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """For `count` texts, the scores and the columns of the `depth` likeliest labels: two of [count, depth]."""
        depth = min(depth, len(self.label_counts))
        scores, columns = np.empty((count, depth), np.float32), np.empty((count, depth), np.int64)
        for part in parts:
            if part.batch is None:
                best, found = (each[:depth] for each in self.frequencies.sort(descending=True, stable=True))
            elif self.single_label:
                best, found = self._all_scores(part).topk(depth)
            else:
                logits, found = self.network.top(part.batch, depth)
                best = torch.from_numpy(self.calibration.scores(logits.float().cpu().numpy())) * part.trust
            scores[part.places], columns[part.places] = best.numpy(), found.cpu().numpy()
        return scores, columns

    def _ranked(
        self, texts: list[str], depth: int, least: float | None = None, again: bool = False
    ) -> list[Prediction]:
        """The `depth` likeliest labels of each text, and more wherever more may reach the score `least`."""
        if len(texts) == 1:
            self.network.head.prepare_search()
        scores, columns = self.rank(self.parts(texts) if again else self._counted_parts(texts), len(texts), depth)
        predictions = list(map(Prediction, self.names[columns].tolist(), scores.tolist()))
        if least is not None and depth < len(self.label_counts):
            full = np.flatnonzero(scores[:, -1] >= least).tolist()
            for place, longer in zip(full, self._ranked([texts[i] for i in full], 8 * depth, least, True), strict=True):
                predictions[place] = longer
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
        if evidence:
            self._with_topics("evidence")
        if threshold is None:
            found = self._ranked(documents, top_k or (1 if self.single_label else 5))
        else:
            least = self.calibration.resolve(threshold)
            found = [_passing(each, least) for each in self._ranked(documents, top_k or 16, None if top_k else least)]
        if not evidence:
            return found
        readings = self._readings(documents, [each.labels for each in found])
        answers = zip(found, map(reasons.strongest, documents, readings), strict=True)
        return [Explained(*each, words) for each, words in answers]

    @torch.no_grad()
    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """[texts, labels]: every score. A row sums to 1 only where each text has one label."""
        documents = as_texts(texts)
        scores = np.empty((len(documents), len(self.label_counts)), np.float32)
        for part in self._counted_parts(documents):
            scores[part.places] = self._all_scores(part).numpy()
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

        F1 counts the labels that reach `threshold`: by default the tuned one, or 0.5 if there is none.
        `per_label` adds "labels": for each label its "precision", "recall", "F1" and "support". Where each text has one
        label, there are "accuracy" and "confusions" too, and without `threshold` F1 counts each text's first label.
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
        weights = Propensity(self.label_counts, self.documents, *(POSITIVE.check("propensity", c) for c in propensity))
        predictions, tally = self._ranked(corpus.texts, 16, least), metrics.Tally()
        for truth, each in zip(corpus.labels, predictions, strict=True):
            tally.add(truth, each.labels[:1] if least is None else _passing(each, least).labels)
        rankings, chances = zip(*predictions, strict=True)
        scores: dict[str, Any] = metrics.measure(corpus.labels, rankings, weights) | tally.averages()
        depth = 1 if self.single_label else max(metrics.CUTOFFS)
        scores["calibration error"] = metrics.calibration_error(corpus.labels, rankings, chances, depth)
        scores["threshold"] = least
        if self.single_label:
            scores.update(accuracy=scores["P@1"], confusions=metrics.confusions(corpus.labels, rankings))
        return {**scores, "labels": tally.per_label()} if per_label else scores

    def _with_topics(self, wanted: str) -> TAEClassifier:
        if not isinstance(self.network, TAEClassifier):
            message = (
                f"{self.settings.title} has no topics, and so no {wanted}; train a TAE model, such as {{}} vanilla"
            )
            raise SettingError(message, "model")
        return self.network

    def _readings(self, texts: list[str], labels: list[list[str]]) -> Iterator[reasons.Reading]:
        columns = [[self.columns[label] for label in each] for each in labels]
        return reasons.read(texts, columns, self._with_topics("evidence"), self.vocabulary, self.settings)

    def reading(self, text: str, labels: list[str]) -> reasons.Reading:
        """What each word of `text` adds to each of these labels, and each topic's attention to it."""
        return next(self._readings([text], [labels]))

    def explain(self, text: str) -> str:
        """An HTML page that shades the words of `text` by what they add to a label, or by a topic's attention."""
        self._with_topics("explanation")
        [text] = as_texts([text])
        [ranking] = self.predict([text], explain.MOST_LABELS)
        count = max(explain.FEWEST_LABELS, len(_passing(ranking, self.threshold or 0.5).labels))
        labels, scores = ranking.labels[:count], ranking.scores[:count]
        return explain.page(self.settings.title, text, labels, scores, self.reading(text, labels))


def _passing(prediction: Prediction, threshold: float) -> Prediction:
    count = sum(score >= threshold for score in prediction.scores)
    return Prediction(prediction.labels[:count], prediction.scores[:count])


def load(path: str | PathLike[str], device: str | torch.device | None = None, backend: str = "auto") -> Classifier:
    """Opens a model folder, by default on the GPU if there is one."""
    place = devices.choose(device, backend)
    classifier = storage.read(Path(path), partial(Classifier.restore, backend=backend))
    classifier.network.to(place)
    return classifier
