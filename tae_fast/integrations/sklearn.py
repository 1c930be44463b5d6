"""The text classifier as a scikit-learn estimator."""

import inspect
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import regex  # type: ignore[import-untyped]
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from tae_fast.classify import fit
from tae_fast.classify.settings import OPTIONS

__all__ = ["TextClassifier"]

_SCORED_AT_ONCE = 1024  # texts
_COLLECTION = list | tuple | set | frozenset | np.ndarray
# What `fit` would tidy in a label: no character at all, odd white space, an invisible character, the end of "2.0".
# A leading quotation mark is kept for the spellings that `_name` makes.
_UNTIDY = regex.compile(r"""^$|^[ '"]| $|  |[^\S ]|[\p{C}\p{Default_Ignorable_Code_Point}]|^-?\d+\.0$""")


def _defaults() -> dict[str, Any]:
    """The options of `fit`, but for those on how to read labels: y's are taken as they are."""
    keywords = inspect.signature(fit).parameters.values()
    defaults = {each.name: each.default for each in keywords if each.kind is each.KEYWORD_ONLY}
    defaults = {**dict.fromkeys(OPTIONS), **defaults, "progress": False}
    return {name: value for name, value in defaults.items() if name not in ("label_separator", "keep_label_case")}


_DEFAULTS = _defaults()


def _name(label: Any) -> str:
    """A label's name inside the model: its own text, spelled out in ASCII if `fit` could take it for another's."""
    text = str(int(label) if isinstance(label, float) else label)
    tidy = not _UNTIDY.search(text) and unicodedata.is_normalized("NFKC", text)
    return text if tidy else ascii(text).replace(" ", r"\x20")


def _texts(X: Any) -> list[str]:
    column = np.asarray(X if isinstance(X, str) or hasattr(X, "shape") else list(X), dtype=object)
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise ValueError(f"X must be a list or one column of texts, but is a {type(X).__name__} of shape {np.shape(X)}")
    texts = column.ravel().tolist()
    for place, text in enumerate(texts):
        if not isinstance(text, str) and str(text) not in ("None", "nan", "<NA>"):  # a missing text counts as empty
            raise TypeError(f"X[{place}] must be a string, not {type(text).__name__}")
    return [text if isinstance(text, str) else "" for text in texts]


def _classes(labels: Any) -> np.ndarray:
    """The distinct labels, sorted."""
    if len({isinstance(label, str) for label in labels}) > 1:  # NumPy would turn 1 into "1", and NaN into "nan"
        raise ValueError("y mixes strings with numbers or missing values")
    if (kind := type_of_target(list(labels), input_name="y")) not in ("binary", "multiclass"):
        raise ValueError(
            f"Unknown label type: {kind}. Labels must be strings or whole numbers, and none may be missing"
        )
    return np.unique(labels if all(isinstance(label, str) for label in labels) else list(labels))


class _Target(NamedTuple):
    """y, whatever its form."""

    form: Literal["one", "lists", "matrix"]
    classes: np.ndarray
    names: list[str]  # of the classes
    labels: list[list[str]]  # each text's, by name
    like: Any = None  # an empty matrix of y's class and dtype

    @classmethod
    def read(cls, y: Any) -> "_Target":
        if y is None:
            raise ValueError("TextClassifier requires y to be passed, but the target y is None")
        if sparse.issparse(y) or (len(getattr(y, "shape", ())) == 2 and y.shape[1] > 1):
            return cls.read_matrix(y)
        if hasattr(y, "__array__"):
            y = column_or_1d(np.asarray(y), warn=True)
        y = y if isinstance(y, np.ndarray) else list(y)
        nested = {isinstance(item, _COLLECTION) for item in y}
        if len(nested) > 1:
            raise ValueError("y mixes lists of labels with single values; a text without labels has an empty list")
        form: Any = "lists" if any(nested) else "one"
        rows = [list(item) for item in y] if form == "lists" else [[item] for item in y]
        every = [label for row in rows for label in row] if form == "lists" else y
        classes = _classes(every)
        sizes, ordered = set(map(len, rows)), not any(isinstance(item, set | frozenset) for item in y)
        if ordered and len(sizes) == 1 and min(sizes) > 1 and set(classes.tolist()) <= {0, 1}:
            return cls.read_matrix(np.array(rows))
        names = {label: _name(label) for label in classes.tolist()}
        return cls(form, classes, list(names.values()), [[names[label] for label in row] for row in rows])

    @classmethod
    def read_matrix(cls, y: Any) -> "_Target":
        """The model's labels are named after a DataFrame's columns, or else by their numbers."""
        classes = np.arange(y.shape[1])
        names = [_name(str(column)) for column in getattr(y, "columns", classes)]
        if len(set(names)) < len(names):
            raise ValueError("two columns of y have the same name")
        y = y if sparse.issparse(y) else np.asarray(y)
        if not np.isin(y.tocsr().data if sparse.issparse(y) else y, (0, 1)).all():
            raise ValueError("a matrix y must hold only 0 and 1, with a column for each label")
        labels = [[names[column] for column in row] for row in sparse.lil_array(y != 0).rows]
        return cls("matrix", classes, names, labels, type(y)((0, 0), dtype=y.dtype))


class TextClassifier(ClassifierMixin, BaseEstimator):
    """Learns to label raw texts. Its parameters are the options of `tae_fast.classify.fit`.

    y is one label for each text, a list of labels for each, or a matrix of 0 and 1, and `predict` answers in that form.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns. For a matrix, the numbers of its columns.
        model_: the trained `tae_fast.classify.Classifier`.
    """

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - _DEFAULTS):
            raise TypeError(f"TextClassifier does not take {unknown}; its parameters are {', '.join(_DEFAULTS)}")
        for name, value in (_DEFAULTS | options).items():
            setattr(self, name, value)

    # scikit-learn reads an estimator's parameters from this signature.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.classifier_tags.multi_label = True
        tags.input_tags.two_d_array = False
        return tags

    def fit(self, X: Iterable[str], y: Any) -> "TextClassifier":
        texts, target = _texts(X), _Target.read(y)
        check_consistent_length(texts, target.labels)
        if target.form == "one" and len(target.classes) == 1:
            raise ValueError(f"y holds one class, {target.names[0]}, so there is nothing to tell apart")
        options = {name: getattr(self, name) for name in _DEFAULTS}
        if isinstance(pair := options["validation"], tuple | list) and len(pair) == 2:  # `fit` refuses anything else
            held_out = _Target.read(pair[1])
            if "matrix" in (target.form, held_out.form) and (held_out.form, held_out.names) != (
                target.form,
                target.names,
            ):
                raise ValueError("if y or the validation's labels are a matrix, both must be, with the same columns")
            options["validation"] = _texts(pair[0]), held_out.labels
        self.model_ = fit(texts, target.labels, keep_label_case=True, **options)
        self.classes_, self._form, self._like = target.classes, target.form, target.like
        self._columns = {name: column for column, name in enumerate(target.names)}
        return self

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """[texts, classes]. A row sums to 1 if each text had one label; otherwise the labels are judged one by one."""
        check_is_fitted(self)
        texts = _texts(X)
        rows = {text: row for row, text in enumerate(sorted(set(texts)))}  # so that no rounding depends on X's order
        found = self.model_.predict_proba(list(rows))[[rows[text] for text in texts]]
        # The model lacks a column of y that held no 1, and one that started from another also has that one's labels.
        shared = [place for place, name in enumerate(self.model_.labels) if name in self._columns]
        columns = [self._columns[name] for name in self.model_.labels if name in self._columns]
        scores = np.zeros((len(found), len(self.classes_)))
        scores[:, columns] = found[:, shared]
        if self._form == "one":
            scores += np.finfo(float).tiny
            scores /= scores.sum(1, keepdims=True)
        return scores

    def predict(self, X: Iterable[str]) -> Any:
        """Each text's likeliest label; or, as lists or a matrix, the labels that reach the model's tuned threshold."""
        check_is_fitted(self)
        texts = _texts(X)
        if self._form == "one":
            best = np.empty(len(texts), int)
            for start in range(0, len(texts), _SCORED_AT_ONCE):
                part = slice(start, start + _SCORED_AT_ONCE)
                best[part] = self.predict_proba(texts[part]).argmax(1)
            return self.classes_[best]
        answers = self.model_.predict(texts, threshold="auto")
        rows = [[self._columns[name] for name in answer.labels if name in self._columns] for answer in answers]
        if self._form == "lists":
            return [self.classes_[row].tolist() for row in rows]
        matrix = sparse.lil_array((len(rows), len(self.classes_)), dtype=bool)
        for place, row in enumerate(rows):
            matrix[place, row] = True
        return (type(self._like)(matrix) if sparse.issparse(self._like) else matrix.toarray()).astype(self._like.dtype)

    def score(self, X: Iterable[str], y: Any, sample_weight: Any = None) -> float:
        """The share of texts whose answer is exactly right."""
        check_is_fitted(self)
        if self._form != "lists":
            return super().score(X, y, sample_weight)
        right = [set(found) == set(true) for found, true in zip(self.predict(X), y, strict=True)]
        return float(np.average(right, weights=sample_weight))
