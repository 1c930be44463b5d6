"""The text classifier as a scikit-learn estimator.

scikit-learn's *classes* are any strings or whole numbers, and must come back exactly as they were given. The model's
*labels* are strings, which `fit` tidies. So each class is given a label that `fit` leaves as it is.
"""

import inspect
import unicodedata
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import regex  # type: ignore[import-untyped]
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from tae_fast.classify import fit
from tae_fast.classify.data.labels import is_missing
from tae_fast.classify.data.names import match_ids
from tae_fast.classify.settings import OPTIONS

__all__ = ["TextClassifier"]

_TEXTS_AT_ONCE = 1024  # `predict` scores so many at a time, which bounds the memory that all their scores take.
_COLLECTION = list | tuple | set | frozenset | np.ndarray
# `fit` would tidy a label that is empty, has odd white space or an invisible character, or ends as "2.0" does.
# A leading quotation mark is reserved for the labels that `_quoted` makes.
_UNTIDY = regex.compile(r"""^$|^[ '"]| $|  |[^\S ]|[\p{C}\p{Default_Ignorable_Code_Point}]|^-?\d+\.0$""")


def _defaults() -> dict[str, Any]:
    """The options of `fit` and their defaults. Those on how to read labels are left out: y's are taken as they are."""
    keywords = inspect.signature(fit).parameters.values()
    defaults = {each.name: each.default for each in keywords if each.kind is each.KEYWORD_ONLY}
    defaults = {**dict.fromkeys(OPTIONS), **defaults, "progress": False}
    return {name: value for name, value in defaults.items() if name not in ("label_separator", "keep_label_case")}


_DEFAULTS = _defaults()


def _quoted(text: str) -> str:
    return ascii(text).replace(" ", r"\x20")


def _labels_for(classes: Iterable[Any]) -> list[str]:
    """Each class's label in the model: its own text, or that in quotes if `fit` could take it for another's."""
    texts = [str(int(each) if isinstance(each, float) else each) for each in classes]
    with_brackets = {f"<{text}>" for text in texts}  # `fit` takes an address with and without them for one label.
    return [
        _quoted(text)
        if _UNTIDY.search(text) or text in with_brackets or not unicodedata.is_normalized("NFKC", text)
        else text
        for text in texts
    ]


def _as_texts(X: Any) -> list[str]:
    """The texts in a list, an array or a table of one column. A missing text counts as empty."""
    column = np.asarray(X if isinstance(X, str) or hasattr(X, "shape") else list(X), dtype=object)
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise ValueError(f"X must be a list or one column of texts, but is a {type(X).__name__} of shape {np.shape(X)}")
    texts = column.ravel().tolist()
    for index, text in enumerate(texts):
        if not isinstance(text, str) and not is_missing(text):
            raise TypeError(f"X[{index}] must be a string, not {type(text).__name__}")
    return [text if isinstance(text, str) else "" for text in texts]


def _sorted_classes(values: Any) -> np.ndarray:
    """The distinct values, which must be all strings or all whole numbers."""
    if any(map(is_missing, values)):
        raise ValueError("y has missing values, such as None or NaN")
    are_strings = {isinstance(value, str) for value in values}
    if len(are_strings) > 1:  # NumPy would turn 1 into "1".
        raise ValueError("y mixes strings with numbers")
    if (kind := type_of_target(list(values), input_name="y")) not in ("binary", "multiclass"):
        raise ValueError(f"Unknown label type: {kind}. Labels must be strings or whole numbers")
    return np.unique(values if all(are_strings) else list(values))


def _plain_array(y: Any) -> np.ndarray:
    """y as an array with a plain dtype. pandas' nullable columns, and columns of several dtypes, give objects."""
    array = np.asarray(y)
    if array.dtype != object:
        return array
    if any(map(is_missing, array.flat)):
        raise ValueError("y has missing values, such as None or NaN")
    return np.array(array.tolist())


class _Target(NamedTuple):
    """y, whatever its form.

    Attributes:
        form: Whether y has "one" class for each text, "lists" of them, or is a "matrix" of 0 and 1.
        classes: The distinct classes, sorted. Those of a matrix are the numbers of its columns.
        labels: Each class's label in the model.
        documents: Each text's labels.
        empty_matrix: For a matrix, an empty one of its type and dtype, in which form answers are given.
    """

    form: Literal["one", "lists", "matrix"]
    classes: np.ndarray
    labels: list[str]
    documents: list[list[str]]
    empty_matrix: Any = None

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
        classes = _sorted_classes([value for row in rows for value in row] if form == "lists" else y)
        lengths, ordered = set(map(len, rows)), not any(isinstance(item, set | frozenset) for item in y)
        if ordered and len(lengths) == 1 and min(lengths) > 1 and set(classes.tolist()) <= {0, 1}:
            return cls.read_matrix(np.array(rows))
        labels = _labels_for(classes.tolist())
        label_of = dict(zip(classes.tolist(), labels, strict=True))
        return cls(form, classes, labels, [[label_of[value] for value in row] for row in rows])

    @classmethod
    def read_matrix(cls, y: Any) -> "_Target":
        """The model's labels are named after a DataFrame's columns, or else by the columns' numbers."""
        classes = np.arange(y.shape[1])
        labels = _labels_for(map(str, getattr(y, "columns", classes)))
        if len(set(labels)) < len(labels):
            raise ValueError("two columns of y have the same name")
        y = y if sparse.issparse(y) else _plain_array(y)
        if not np.isin(y.tocsr().data if sparse.issparse(y) else y, (0, 1)).all():
            raise ValueError("a matrix y must hold only 0 and 1, with a column for each label")
        documents = [[labels[column] for column in row] for row in sparse.lil_array(y != 0).rows]
        return cls("matrix", classes, labels, documents, type(y)((0, 0), dtype=y.dtype))

    def relabel(self, other: "_Target") -> list[list[str]]:
        """The documents of `other`, such as the validation's y, under the labels that this y has for their classes."""
        if "matrix" in (self.form, other.form) and (other.form, other.labels) != (self.form, self.labels):
            raise ValueError("if y or the validation's labels are a matrix, both must be, with the same columns")
        ours = dict(zip(self.classes.tolist(), self.labels, strict=True))
        renamed = {
            label: ours.get(each, label) for each, label in zip(other.classes.tolist(), other.labels, strict=True)
        }
        return [[renamed[label] for label in labels] for labels in other.documents]

    def with_names(self, label_names: Any) -> tuple["_Target", dict[str, Any]]:
        """This y with the named classes that it lacks, and `label_names` by the model's labels.

        A matrix gains no column, so there only the names of its columns are kept.
        """
        if not hasattr(label_names, "items"):
            raise TypeError(f"label_names must map labels to their names, not be a {type(label_names).__name__}")
        names, target = dict(label_names.items()), self
        if self.form == "matrix":
            by_label = dict(zip(_labels_for(map(str, names)), names.values(), strict=True))
            if by_label.keys().isdisjoint(self.labels):
                raise ValueError(f"label_names names none of y's columns, such as {self.labels[0]}")
            return self, {label: by_label[label] for label in self.labels if label in by_label}
        if new := names.keys() - set(self.classes.tolist()):
            classes = _sorted_classes([*self.classes.tolist(), *new])
            target = self._replace(classes=classes, labels=_labels_for(classes.tolist()))
            target = target._replace(documents=target.relabel(self))
        pairs = zip(target.classes.tolist(), target.labels, strict=True)
        return target, {label: names[each] for each, label in pairs if each in names}

    def columns(self) -> dict[str, int]:
        """Each label's position among the classes, under the spelling that `fit` gives it."""
        # A label that no text has gets angle brackets if the others have them, and loses them if not.
        spellings = match_ids(dict.fromkeys(self.labels), set(chain.from_iterable(self.documents)), keep_case=True)
        return {label: column for column, label in enumerate(spellings)}


class _LabelLists(list[list[Any]]):
    """A list of classes for each text. NumPy sees one object for each text, so `cross_val_predict` can join folds."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))


class TextClassifier(ClassifierMixin, BaseEstimator):
    """Learns to label raw texts. Its parameters are the options of `tae_fast.classify.fit`.

    y is one label for each text, a list of labels for each, or a matrix of 0 and 1, and `predict` answers in that form.

    Attributes:
        classes_: The labels of y and of `label_names`, in the order of `predict_proba`'s columns. For a matrix, the
            numbers of its columns.
        model_: The trained `tae_fast.classify.Classifier`.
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
        texts, target = _as_texts(X), _Target.read(y)
        check_consistent_length(texts, target.documents)
        if target.form == "one" and len(target.classes) == 1:
            raise ValueError(f"y holds one class, {target.labels[0]}, so there is nothing to tell apart")
        options = {name: getattr(self, name) for name in _DEFAULTS}
        if options["label_names"] is not None:
            target, options["label_names"] = target.with_names(options["label_names"])
        if isinstance(pair := options["validation"], tuple | list) and len(pair) == 2:  # `fit` refuses anything else.
            options["validation"] = _as_texts(pair[0]), target.relabel(_Target.read(pair[1]))
        self.model_ = fit(texts, target.documents, keep_label_case=True, **options)
        self.classes_, self._form, self._empty_matrix = target.classes, target.form, target.empty_matrix
        self._columns = target.columns()
        return self

    def predict_proba(self, X: Iterable[str]) -> np.ndarray:
        """[texts, classes]. A row sums to 1 if each text had one label; otherwise the labels are judged one by one."""
        check_is_fitted(self)
        texts = _as_texts(X)
        # The texts are scored in sorted order, so that no rounding depends on their order in X.
        rows = {text: row for row, text in enumerate(sorted(set(texts)))}
        found = self.model_.predict_proba(list(rows))[[rows[text] for text in texts]]
        scores = np.zeros((len(texts), len(self.classes_)))  # The model has no label for a column of y that held no 1.
        scores[:, [self._columns[label] for label in self.model_.labels]] = found
        if self._form == "one":
            scores += np.finfo(float).tiny
            scores /= scores.sum(1, keepdims=True)
        return scores

    def predict(self, X: Iterable[str]) -> Any:
        """Each text's likeliest label; or, as lists or a matrix, the labels that reach the model's tuned threshold."""
        check_is_fitted(self)
        texts = _as_texts(X)
        if self._form == "one":
            best = np.empty(len(texts), int)
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                part = slice(start, start + _TEXTS_AT_ONCE)
                best[part] = self.predict_proba(texts[part]).argmax(1)
            return self.classes_[best]
        answers = self.model_.predict(texts, threshold="auto")
        rows = [[self._columns[label] for label in answer.labels] for answer in answers]
        if self._form == "lists":
            return _LabelLists(self.classes_[columns].tolist() for columns in rows)
        matrix, like = sparse.lil_array((len(rows), len(self.classes_)), dtype=bool), self._empty_matrix
        for row, columns in enumerate(rows):
            matrix[row, columns] = True
        return (type(like)(matrix) if sparse.issparse(like) else matrix.toarray()).astype(like.dtype)

    def score(self, X: Iterable[str], y: Any, sample_weight: Any = None) -> float:
        """The share of texts whose answer is exactly right."""
        check_is_fitted(self)
        if self._form != "lists":
            return super().score(X, y if sparse.issparse(y) else _plain_array(y), sample_weight)
        right = [set(found) == set(true) for found, true in zip(self.predict(X), y, strict=True)]
        return float(np.average(right, weights=sample_weight))
