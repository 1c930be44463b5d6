"""`TextClassifier`."""

import inspect
import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")

from scipy import sparse  # noqa: E402
from sklearn.base import clone  # noqa: E402
from sklearn.metrics import f1_score  # noqa: E402
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import FunctionTransformer  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

from tae_fast.classify import fit, load  # noqa: E402
from tae_fast.classify.settings import OPTIONS  # noqa: E402
from tae_fast.integrations.sklearn import TextClassifier  # noqa: E402

SMALL = {"epochs": 3, "embedding_dim": 16, "topics": 2, "attention_dim": 4, "learning_rate": 0.02, "letter_runs": 0}
WORDS = ["rain", "goal", "bank"]
SETS = [[0], [1], [2], [0, 1], [1, 2], [0, 2]] * 10
MIXED = [" ".join(WORDS[word] for word in row) for row in SETS]
MATRIX = np.array([[column in row for column in range(3)] for row in SETS], np.int8)
UNSEEN = [f"{text} {text}" for text in MIXED]  # A copy of a training text cannot serve for validation.
PLAIN = WORDS * 16


def small(**options):
    return TextClassifier(**SMALL | options)


def test_its_parameters_are_the_options_of_fit():
    keywords = {name for name, each in inspect.signature(fit).parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert TextClassifier().get_params().keys() == (keywords | OPTIONS.keys()) - {"label_separator", "keep_label_case"}
    assert repr(clone(TextClassifier(epochs=2))) == "TextClassifier(epochs=2)"
    with pytest.raises(TypeError, match=r"\['epoch'\].* epochs"):
        TextClassifier(epoch=2)
    with pytest.raises(ValueError, match="not -1, for batch_size"):
        TextClassifier(batch_size=-1).fit(PLAIN, PLAIN)


@pytest.mark.parametrize(
    "y",
    [
        ["weather", "sport", "money"] * 16,
        np.array([10, 2, -1] * 16, np.int16),
        [2.0, 0.0, 11.0] * 16,
        pd.Series([5, 3, 4] * 16, dtype=object),
        [True, False, True] * 16,
        pd.Series(["b", "a", "c"] * 16, index=range(48, 0, -1), dtype="category"),
    ],
    ids=["strings", "int16", "floats", "objects", "booleans", "categories"],
)
def test_one_label_each_comes_back_with_its_own_type(y):
    classifier, expected = small().fit(pd.Series(PLAIN), y), np.asarray(y)
    expected = expected.astype(int) if type(expected[0]) is int else expected
    np.testing.assert_array_equal(classifier.predict(PLAIN), expected, strict=True)
    texts = [*WORDS, "", None, pd.NA, "nothing known"]
    scores = classifier.predict_proba(texts)
    np.testing.assert_allclose(scores.sum(1), 1)
    np.testing.assert_array_equal(classifier.classes_[scores.argmax(1)], classifier.predict(texts))
    assert classifier.predict([]).shape == (0,)


def test_one_label_each_has_the_model_s_own_scores():
    classifier = small().fit(PLAIN, ["weather", "sport", "money"] * 16)
    model = classifier.model_
    assert model.single_label and classifier.classes_.tolist() == model.labels
    np.testing.assert_allclose(classifier.predict_proba(WORDS), model.predict_proba(WORDS), atol=1e-6)


def test_lists_that_hold_one_label_each_come_back_so():
    y = [["weather"], ["sport"], ["money"]] * 16
    assert small().fit(PLAIN, y).predict(WORDS) == y[:3]


def test_no_label_is_split_folded_or_merged():
    labels = ["a|b", "a, b", "a", "A", " a", "a b", "a  b", "a\tb", "a\u200b", "", "é", "e\u0301", "2", "2.0", "02"]
    labels += ["'2.0'", "\uff12", "[a]", "['a']", "__label__a", "nan", "250.10", "250.1", "a\ufe0f", "+2", "2e0"]
    labels += ["NA", "\\N", "#N/A", "<x:1>", "x:1", "<x:2>"]
    texts = [f"word{'x' * place}" for place in range(len(labels))]
    classifier = small(epochs=6, validation=(texts, labels)).fit(texts * 4, labels * 4)
    assert classifier.predict(texts).tolist() == labels


@pytest.mark.parametrize("names, kind", [(["x|y", "X|y", "z"], list), ([7, 0, 1], set)])
def test_lists_of_labels_come_back_as_lists(names, kind):
    y = [kind(names[column] for column in row) for row in SETS]
    classifier = small(validation=(UNSEEN, y)).fit([*MIXED, "void"], [*y, kind()])
    answers = classifier.predict(MIXED)
    assert [set(answer) for answer in answers] == [set(row) for row in y] and type(answers[0][0]) is type(names[0])
    assert classifier.classes_.tolist() == sorted(names)
    assert classifier.score(MIXED[:2], [y[0], [*y[1], "unseen"]], sample_weight=[3, 1]) == 0.75


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, pd.DataFrame, sparse.csr_matrix, sparse.coo_array])
def test_a_matrix_comes_back_as_a_matrix_even_with_an_empty_column(kind):
    matrix = np.insert(MATRIX, [1] * 8, 0, axis=1)  # column 10 sorts before column 9, as text
    y = kind(matrix)
    classifier = small(validation=(UNSEEN, y)).fit(MIXED, y)
    answer = classifier.predict(MIXED)
    assert type(answer) is (type(y) if sparse.issparse(y) else np.ndarray)
    assert answer.dtype == (int if isinstance(y, list) else np.int8)
    np.testing.assert_array_equal(answer.toarray() if sparse.issparse(y) else answer, matrix)
    scores = classifier.predict_proba(MIXED)
    assert (scores[:, 1:9] == 0).all() and scores[matrix == 1].min() > scores[matrix == 0].max()
    assert classifier.score(MIXED, y) == 1


def test_the_model_inside_has_the_labels_own_names(tmp_path):
    small(out=tmp_path / "model").fit(MIXED, pd.DataFrame(MATRIX, columns=["Météo", "sport, all", "C++"]))
    assert sorted(load(tmp_path / "model").labels) == ["C++", "Météo", "sport, all"]


@pytest.mark.parametrize(
    "texts, y, message",
    [
        ("rain", ["a", "b", "a", "b"], "list or one column of texts"),
        (pd.DataFrame({"title": WORDS, "body": WORDS}), WORDS, "list or one column of texts"),
        (WORDS, ["a", "b"], "inconsistent numbers"),
        (WORDS, ["1", 1, "b"], "mixes strings"),
        (WORDS, pd.Series(["a", None, "b"]), "missing values"),
        (WORDS, [["a"], "b", ["c"]], "mixes lists"),
        (WORDS, [0.5, 1.5, 2.25], "continuous"),
        (WORDS, np.array([[0, 2], [1, 0], [1, 1]]), "only 0 and 1"),
        (WORDS, pd.DataFrame(np.eye(3), columns=[1, "1", 2]), "same name"),
        (WORDS, ["a", "a", "a"], "one class"),
    ],
)
def test_mistakes_are_named(texts, y, message):
    with pytest.raises(ValueError, match=message):
        small().fit(texts, y)


def test_numbers_are_not_taken_for_texts():
    with pytest.raises(TypeError, match=r"X\[2\] must be a string, not float"):
        small().fit(["rain", "goal", 0.5], WORDS)


def test_validation_labels_must_have_the_matrixs_columns():
    with pytest.raises(ValueError, match="same columns"):
        small(validation=(MIXED, MATRIX[:, :2])).fit(MIXED, MATRIX)


def test_a_pipeline_is_searched_and_pickled():
    pipeline = make_pipeline(FunctionTransformer(np.char.strip), small())
    grid, scoring = {"textclassifier__learning_rate": [1e-9, 0.02]}, ["accuracy", "neg_log_loss", "roc_auc_ovr"]
    search = GridSearchCV(pipeline, grid, scoring=scoring, refit="neg_log_loss", cv=2, error_score="raise")
    search.fit(np.array(PLAIN)[:, None], PLAIN)
    assert search.best_index_ == 1 and search.cv_results_["mean_test_roc_auc_ovr"][1] == 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict_proba(WORDS), search.predict_proba(WORDS))


def test_many_labels_are_cross_validated():
    scoring = ["f1_micro", "average_precision"]
    search = GridSearchCV(small(epochs=6), {}, scoring=scoring, refit=False, cv=2, error_score="raise").fit(
        MIXED, MATRIX
    )
    assert min(search.cv_results_[f"mean_test_{name}"][0] for name in scoring) > 0.8
    assert cross_val_predict(small(epochs=1), MIXED, MATRIX, cv=2, method="predict_proba").shape == MATRIX.shape
    assert GridSearchCV(small(epochs=6), {}, refit=False, cv=KFold(2)).fit(MIXED, SETS).best_score_ > 0.5


@pytest.mark.parametrize("kind", [list, pd.Series])
def test_lists_of_labels_are_predicted_across_folds(kind):
    y = kind([[WORDS[word] for word in row] for row in SETS])
    answers = cross_val_predict(small(epochs=6), MIXED, y, cv=KFold(2, shuffle=True, random_state=0))
    assert answers.shape == (len(y),) and type(answers[0]) is list
    assert np.mean([set(found) == set(true) for found, true in zip(answers, y, strict=True)]) > 0.5


@pytest.mark.parametrize("dtype", ["Int8", "boolean", "Float64", {0: bool, 1: "Int64", 2: float}], ids=str)
def test_a_nullable_data_frame_is_a_matrix(dtype):
    y = pd.DataFrame(MATRIX).astype(dtype)
    classifier = small(validation=(UNSEEN, y)).fit(MIXED, y)
    assert classifier.score(MIXED, y) == f1_score(MATRIX, classifier.predict(MIXED), average="micro") == 1
    with pytest.raises(ValueError, match="missing values"):
        small().fit(MIXED, y.convert_dtypes().shift())


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "string", object])
def test_a_nullable_column_is_scored(dtype):
    y = pd.Series([1, 0, 1] * 16).astype(dtype)
    assert small().fit(PLAIN, y).score(PLAIN, y) == 1
    with pytest.raises(ValueError, match="missing values"):
        small().fit(PLAIN, y.shift())


def test_numpy_s_scalars_are_options():
    options = {"single_label": np.False_, "epochs": np.int8(1), "head": np.str_("topic"), "word_drop": np.float32(0)}
    settings = small(**options).fit(PLAIN, PLAIN).model_.settings
    assert [type(getattr(settings, name)) for name in options] == [bool, int, str, float] and not settings.single_label
    with pytest.raises(ValueError, match="not True, for epochs"):
        small(epochs=np.True_).fit(PLAIN, PLAIN)


@pytest.mark.parametrize("classes", [["b", "d", "2.0", "c"], [5, 7, 9, 6], ["<x:1>", "<x:2>", "<x:3>", "x:4"]], ids=str)
def test_a_named_label_that_y_lacks_is_a_class(classes):
    names = dict(zip(classes[1:], ["goal", ["bank", "loan"], "choir"], strict=True))
    classifier = clone(small(label_names=names)).fit(PLAIN, classes[:3] * 16)
    assert classifier.classes_.tolist() == sorted(classes) and classifier.predict(WORDS).tolist() == classes[:3]
    assert sorted(classifier.model_.label_names.values()) == [["bank", "loan"], ["choir"], ["goal"]]
    assert classifier.predict(["choir"]).tolist() == classes[3:]


def test_the_columns_of_a_matrix_have_names():
    classifier = small(label_names={0: "Rain", 3: "Choir", 9: "Other"}).fit(MIXED, np.insert(MATRIX, 3, 0, axis=1))
    assert classifier.model_.label_names == {"0": ["Rain"], "3": ["Choir"]}
    assert classifier.predict(WORDS).shape == (3, 4)
    with pytest.raises(ValueError, match="names none of y's columns"):
        small(label_names={"rain": "Rain"}).fit(MIXED, MATRIX)


class OnNumbers(TextClassifier):
    """scikit-learn's checks pass over an estimator of texts, so this one spells each row of numbers as a text."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array, tags.input_tags.two_d_array = False, False, True
        return tags

    def spelled(self, X, reset=False):
        if isinstance(X, list) and all(isinstance(text, str) for text in X):  # one method has called another
            return X
        if not reset:
            check_is_fitted(self)
        rows = validate_data(self, X, reset=reset)
        return [" ".join(f"c{place}v{round(2 * value) % 1000}" for place, value in enumerate(row)) for row in rows]

    def fit(self, X, y):
        return super().fit(self.spelled(X, reset=True), y)

    def predict(self, X):
        return super().predict(self.spelled(X))

    def predict_proba(self, X):
        return super().predict_proba(self.spelled(X))


@parametrize_with_checks([OnNumbers(**SMALL, batch_size=32)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
