"""What the four commands do. Results go to standard output and progress to standard error."""

import io
import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO, cast

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.cli.answers import JsonLines, Table
from tae_fast.classify.cli.batches import read_in_batches
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.data.layout import SUFFIXES, Layout, Record
from tae_fast.classify.data.sources import has_split, text_file
from tae_fast.classify.errors import InputError, TextsCut
from tae_fast.classify.loading import load
from tae_fast.classify.metrics import CUTOFFS, NAMES
from tae_fast.classify.settings import OPTIONS
from tae_fast.classify.storage import disk


def _layout(options: Namespace) -> Layout:
    return Layout(**{field.name: getattr(options, field.name) for field in fields(Layout) if field.name in options})


def _standard(stream: TextIO | None, name: str) -> TextIO:
    if stream is None:
        raise InputError(f"standard {name} is closed")
    return stream


def _check_free(options: Namespace) -> None:
    if options.out.is_dir():
        raise InputError(f"{options.out} is a folder; --out names a file")
    if options.out.is_file() and not options.overwrite:
        raise InputError(f"{options.out} exists; add --overwrite to replace it")


def _shown(label: str) -> str:
    return label if label.isprintable() else repr(label)


def _print_scores(scores: dict[str, Any]) -> None:
    if "accuracy" in scores:
        print(f"{'accuracy':<8}{100 * scores['accuracy']:7.2f}")
    else:
        print(f"{'test, %':<8}" + "".join(f"{f'@{k}':>7}" for k in CUTOFFS))
        for name in NAMES:
            print(f"{name:<8}" + "".join(f"{100 * scores[f'{name}@{k}']:7.2f}" for k in CUTOFFS))
    at = "" if scores["threshold"] is None else f" at the threshold {scores['threshold']:.3g}"
    for name in "micro-F1", "macro-F1":
        print(f"{name:<8}{100 * scores[name]:7.2f}{at}")
    print(f"calibration error {100 * scores['calibration error']:.2f}")
    if scores.get("confusions"):
        print("\nthe commonest confusions")
        for each in scores["confusions"]:
            print(f"{each['count']:8}  {_shown(each['true'])} taken for {_shown(each['predicted'])}")
    if "labels" in scores:
        print("\nprecision  recall      F1 support  label")
        for label, row in scores["labels"].items():
            shares = "".join(f"{100 * row[name]:8.2f}" for name in ("precision", "recall", "F1"))
            print(f" {shares}{row['support']:8}  {_shown(label)}")


@contextmanager
def _telling_cuts(classifier: Classifier) -> Iterator[Classifier]:
    """Once, at the end, in place of Python's warning at the first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TextsCut)
        yield classifier
    if classifier.cuts.cut:
        print(classifier.cuts.report(classifier.vocabulary), file=sys.stderr)


def _loaded(options: Namespace) -> Any:
    return _telling_cuts(load(options.folder, options.device, options.backend))


def _test_corpus(path: Path, layout: Layout, rule: str | None, known: Mapping[str, Any]) -> Corpus:
    corpus = read_corpus(path, "test", replace(layout, stored_rule=rule), known)
    corpus.require_known(known, path)
    return corpus


def train(options: Namespace) -> None:
    from tae_fast.classify import devices  # The other commands import neither torch nor any training code.
    from tae_fast.classify.training import distributed

    if not distributed.launched():
        _train(options, options.device)
    elif distributed.join(device := devices.choose(distributed.own_device(options.device), options.backend)):
        with distributed.lead() as enlist:
            _train(options, device, enlist)
    else:
        distributed.follow(device)


def _train(options: Namespace, device: Any, enlist: Callable[[Any], int] | None = None) -> None:
    from tae_fast.classify.training import fitting

    test_path, tests = options.test or (options.data if has_split(options.data, "test") else None), []

    def documents(layout: Layout, known: Mapping[str, Any]) -> Corpus:
        """Reads the test documents too, so that a mistake in them shows before any training."""
        corpus = read_corpus(options.data, "train", layout, known)
        if test_path:
            tests.append(_test_corpus(test_path, layout, corpus.rule, {**known, **corpus.label_set()}))
        return corpus

    names = *OPTIONS, "vectors", "out", "resume", "overwrite", "backend"
    given = {name: getattr(options, name) for name in names if name in options}
    validation = options.validation and partial(read_corpus, options.validation, "test")
    classifier = fitting.train(documents, _layout(options), validation, device=device, enlist=enlist, **given)
    with _telling_cuts(classifier):
        for test in tests:
            _print_scores(classifier.evaluate_corpus(test))


def evaluate(options: Namespace) -> None:
    _standard(sys.stdout, "output")
    with _loaded(options) as model:
        corpus = _test_corpus(options.data, _layout(options), model.label_rule, model.label_counts)
        scores = model.evaluate_corpus(corpus, options.threshold, options.propensity, options.per_label)
    if options.json:
        print(json.dumps(scores))
    else:
        _print_scores(scores)


@contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    if path is None:
        yield _standard(sys.stdout, "output")
        return
    with disk.replacing(path) as stream, io.TextIOWrapper(stream, "utf-8", "replace", newline="") as text:
        yield text


def predict(options: Namespace) -> None:
    source, layout = None if options.file == "-" else Path(options.file), _layout(options)
    if source and source.is_dir():
        source, layout = text_file(source, "test"), replace(layout, format="lines")
    if options.out:
        _check_free(options)
        if source and options.out.is_file() and options.out.samefile(source):
            raise InputError(f"{options.out} is the input; --out names another file")
        if options.out.suffix.lower() in (".gz", ".parquet"):
            raise InputError(f"--out writes .csv, .tsv or lines of JSON, not {options.out.suffix}")
    opened = source.open("rb") if source else nullcontext(_standard(sys.stdin, "input").buffer)
    with opened as stream, _loaded(options) as model:
        ask = partial(model.predict, top_k=options.top_k, threshold=options.threshold, evidence=options.evidence)
        ask([])  # refuses what this model cannot give, before any input has come
        with _output(options.out) as out:
            delimiter = options.out and {"csv": ",", "tsv": "\t"}.get(SUFFIXES.get(options.out.suffix.lower(), ""))
            answers = (
                Table(out, model.labels, delimiter, options.evidence) if delimiter else JsonLines(out, model.labels)
            )

            def answer(records: list[Record]) -> None:
                answers.write(records, ask([record.text for record in records]))
                out.flush()

            read_in_batches(cast(io.BufferedIOBase, stream), source or "standard input", layout, answer)


def explain(options: Namespace) -> None:
    _check_free(options)
    try:
        with _loaded(options) as model:
            content = model.explain(options.text).encode()
    except UnicodeEncodeError as error:
        raise InputError("TEXT is not UTF-8") from error
    with disk.replacing(options.out) as stream:
        stream.write(content)
    print(f"wrote {options.out}", file=sys.stderr)
