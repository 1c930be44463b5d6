"""The scores of `Classifier.evaluate`, printed for a terminal."""

from collections.abc import Callable
from typing import Any

from tae_fast.classify.metrics import CUTOFFS, NAMES


def _printable(text: str) -> str:
    """A label or a name comes from the user's files, and must not send control codes to the terminal."""
    return text if text.isprintable() else repr(text)


def print_scores(scores: dict[str, Any], name_of: Callable[[str], str]) -> None:
    """Prints the scores in percent. `name_of` gives a label's name, or the label itself if it has none."""

    def shown(label: str) -> str:
        name = name_of(label)
        return _printable(label) if name == label else f"{_printable(label)} ({_printable(name)})"

    if "accuracy" in scores:
        print(f"{'accuracy':<8}{100 * scores['accuracy']:7.2f}")
    else:
        print(f"{'test, %':<8}" + "".join(f"{f'@{k}':>7}" for k in CUTOFFS))
        for metric in NAMES:
            print(f"{metric:<8}" + "".join(f"{100 * scores[f'{metric}@{k}']:7.2f}" for k in CUTOFFS))
    at_threshold = "" if scores["threshold"] is None else f" at the threshold {scores['threshold']:.3g}"
    for metric in "micro-F1", "macro-F1":
        print(f"{metric:<8}{100 * scores[metric]:7.2f}{at_threshold}")
    print(f"calibration error {100 * scores['calibration error']:.2f}")
    if scores.get("confusions"):
        print("\nthe commonest confusions")
        for each in scores["confusions"]:
            print(f"{each['count']:8}  {shown(each['true'])} taken for {shown(each['predicted'])}")
    if "labels" in scores:
        print("\nprecision  recall      F1 support training  label")
        for label, row in scores["labels"].items():
            shares = "".join(f"{100 * row[metric]:8.2f}" for metric in ("precision", "recall", "F1"))
            print(f" {shares}{row['support']:8}{row['training documents']:9}  {shown(label)}")
