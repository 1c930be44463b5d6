"""A trained classifier as users hold it: what `fit` and `load` return."""

import copy
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tae_fast.classify import devices, explain, folder, keeping
from tae_fast.classify.classifier import Classifier, Prediction
from tae_fast.classify.data.corpus import Corpus, as_corpus, as_texts
from tae_fast.classify.data.records import Layout
from tae_fast.classify.errors import SettingError
from tae_fast.classify.metrics import CUTOFFS, Propensity, Tally, best_threshold, measure
from tae_fast.classify.options import COUNT, POSITIVE, PROBABILITY
from tae_fast.classify.training.loop import Run

Threshold = float | Literal["auto"]
TEXTS_AT_ONCE = 4096


class Model:
    """Gives texts their labels. Texts are a list, an array or a DataFrame's column; a missing one counts as empty."""

    def __init__(self, classifier: Classifier, run: Run, threshold: float | None) -> None:
        self.classifier = self._predictor = classifier
        self.run = run
        self.threshold = threshold  # what "auto" stands for

    def __repr__(self) -> str:
        return f"<{self.classifier.settings.title} with {len(self.labels):,} labels on {self.classifier.device}>"

    @property
    def labels(self) -> list[str]:
        """In the order of `predict_proba`'s columns."""
        return list(self.classifier.label_counts)

    def frozen(self) -> "Model":
        """The same model, faster over many texts: Vanilla-TAE scores each of its words once, now."""
        model = copy.copy(self)
        model._predictor = self.classifier.frozen()
        return model

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Writes a model folder. One that holds a model is replaced only with `overwrite`."""
        keeping.save(Path(path), folder.Stored(self.classifier, self.run, self.threshold), overwrite)

    def _ranked(self, texts: list[str], depth: int, threshold: float | None = None) -> list[Prediction]:
        """The `depth` likeliest labels of each text, and more wherever more may reach `threshold`."""
        predictions = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            predictions += self._predictor.predict(texts[start : start + TEXTS_AT_ONCE], depth)
        if threshold is not None and depth < len(self.classifier.label_counts):
            full = [index for index, prediction in enumerate(predictions) if prediction.scores[-1] >= threshold]
            for index, longer in zip(full, self._ranked([texts[i] for i in full], 8 * depth, threshold), strict=True):
                predictions[index] = longer
        return predictions

    def _threshold(self, threshold: Threshold) -> float:
        if threshold != "auto":
            return PROBABILITY.check("threshold", threshold)
        if self.threshold is None:
            raise SettingError(
                "this model has no tuned threshold, since its training is unfinished or was an older release's; "
                "give {} a number, or train it once more with {}",
                "threshold",
                "resume",
            )
        return self.threshold

    def predict(
        self, texts: Iterable[str], top_k: int | None = None, threshold: Threshold | None = None
    ) -> list[Prediction]:
        """For each text, `(labels, scores)`, the likeliest first.

        These are the `top_k` (5) likeliest labels. With `threshold`, a number or "auto", they are the labels whose
        score reaches it, which may be none, and `top_k` is a limit only where it is given.
        """
        top_k = None if top_k is None else COUNT.check("top_k", top_k)
        if threshold is None:
            return self._ranked(as_texts(texts), top_k or 5)
        least = self._threshold(threshold)
        ranked = self._ranked(as_texts(texts), top_k or 16, None if top_k else least)
        return [_passing(prediction, least) for prediction in ranked]

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """[texts, labels]: each label's own probability, so a row need not sum to 1."""
        documents = as_texts(texts)
        scores = np.empty((len(documents), len(self.labels)), np.float32)
        for start in range(0, len(documents), 256):
            scores[start : start + 256] = self._predictor.probabilities(documents[start : start + 256]).numpy()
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
        """Fractions under "P@1", "R@5", "nDCG@3", "PSP@5", "PSnDCG@5", "micro-F1", "macro-F1" and so on.

        F1 counts the labels that reach `threshold`: by default the tuned one, or 0.5 if there is none.
        `per_label` adds "labels": for each label its "precision", "recall", "F1" and "support".
        """
        layout = Layout(label_separator=label_separator, keep_label_case=keep_label_case)
        corpus = as_corpus(texts, labels, layout, self.classifier.label_counts)
        return self.evaluate_corpus(corpus, threshold, propensity, per_label)

    def evaluate_corpus(
        self,
        corpus: Corpus,
        threshold: Threshold | None = None,
        propensity: tuple[float, float] = (Propensity.a, Propensity.b),
        per_label: bool = False,
    ) -> dict[str, Any]:
        """`evaluate`, on documents that are already read."""
        if threshold is None:
            threshold = 0.5 if self.threshold is None else "auto"
        least = self._threshold(threshold)
        a, b = (POSITIVE.check("propensity", constant) for constant in propensity)
        predictions, tally = self._ranked(corpus.texts, 16, least), Tally()
        for truth, prediction in zip(corpus.labels, predictions, strict=True):
            tally.add(truth, _passing(prediction, least).labels)
        rankings = [prediction.labels[: max(CUTOFFS)] for prediction in predictions]
        weights = Propensity(self.classifier.label_counts, self.classifier.documents, a, b)
        scores: dict[str, Any] = {**measure(corpus.labels, rankings, weights), **tally.averages(), "threshold": least}
        return {**scores, "labels": tally.per_label()} if per_label else scores

    def tune_threshold(self, validation: Corpus) -> None:
        """For the best micro-F1. No document is taken to pass more than twice as many labels as any has, or 32."""
        predictions = self._ranked(validation.texts, max(32, 2 * max(map(len, validation.labels))))
        self.threshold = best_threshold(validation.labels, *zip(*predictions, strict=True))

    def explain(self, text: str) -> str:
        """An HTML page that shades the words of `text` by each topic's attention."""
        return explain.page(self.classifier, text)


def _passing(prediction: Prediction, threshold: float) -> Prediction:
    count = sum(score >= threshold for score in prediction.scores)
    return Prediction(prediction.labels[:count], prediction.scores[:count])


def load(path: str | PathLike[str], device: str | torch.device | None = None, backend: str = "auto") -> Model:
    """Opens a model folder, by default on the GPU if there is one."""
    place = devices.choose(device, backend)
    stored = folder.read(Path(path), backend)
    stored.classifier.network.to(place).eval()
    return Model(*stored)
