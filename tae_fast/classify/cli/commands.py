"""What the four commands do. Results go to standard output and progress to standard error."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TextIO, cast

import torch

from tae_fast.classify import devices, disk, fitting, keeping
from tae_fast.classify.cli.answers import JsonLines, Table
from tae_fast.classify.cli.batches import read_in_batches
from tae_fast.classify.data.corpus import has_split, read_corpus, text_file
from tae_fast.classify.data.records import SUFFIXES, Layout, Record
from tae_fast.classify.errors import InputError
from tae_fast.classify.metrics import CUTOFFS, NAMES
from tae_fast.classify.model import load
from tae_fast.classify.options import SETTINGS
from tae_fast.classify.training import distributed
from tae_fast.classify.training.loop import Trainer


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


def _print_scores(scores: dict[str, Any]) -> None:
    print(f"{'test, %':<8}" + "".join(f"{f'@{k}':>7}" for k in CUTOFFS))
    for name in NAMES:
        print(f"{name:<8}" + "".join(f"{100 * scores[f'{name}@{k}']:7.2f}" for k in CUTOFFS))
    for name in "micro-F1", "macro-F1":
        print(f"{name:<8}{100 * scores[name]:7.2f} at the threshold {scores['threshold']:.3g}")
    if "labels" in scores:
        print("\nprecision  recall      F1 support  label")
        for label, row in scores["labels"].items():
            shown = label if label.isprintable() else repr(label)
            shares = "".join(f"{100 * row[name]:8.2f}" for name in ("precision", "recall", "F1"))
            print(f" {shares}{row['support']:8}  {shown}")


def train(options: Namespace) -> None:
    if not distributed.launched():
        _train(options, devices.choose(options.device, options.backend))
    elif distributed.join(device := devices.choose(distributed.own_device(options.device), options.backend)):
        with distributed.lead() as enlist:
            _train(options, device, enlist)
    else:
        distributed.follow(device)


def _train(options: Namespace, device: torch.device, enlist: Callable[[Trainer], int] | None = None) -> None:
    layout = _layout(options)
    corpus = read_corpus(options.data, "train", layout, keeping.known_labels(options.out) if options.resume else ())
    test_path = options.test or (options.data if has_split(options.data, "test") else None)
    known = corpus.label_set()
    validation, test = (path and read_corpus(path, "test", layout, known) for path in (options.validation, test_path))
    settings = {name: getattr(options, name) for name in SETTINGS if name in options}
    job = fitting.Job(corpus, validation, settings, options.vectors, device, options.backend, fitting.to_standard_error)
    model = fitting.train(job, options.out, options.resume, options.overwrite, enlist)
    if test:
        _print_scores(model.evaluate_corpus(test))


def evaluate(options: Namespace) -> None:
    _standard(sys.stdout, "output")
    model = load(options.folder, options.device, options.backend)
    corpus = read_corpus(options.data, "test", _layout(options), model.classifier.label_counts)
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
    with source.open("rb") if source else nullcontext(_standard(sys.stdin, "input").buffer) as stream:
        model = load(options.folder, options.device, options.backend).frozen()
        model.predict([], options.top_k, options.threshold)  # refuses a missing threshold before any input has come
        with _output(options.out) as out:
            delimiter = options.out and {"csv": ",", "tsv": "\t"}.get(SUFFIXES.get(options.out.suffix.lower(), ""))
            answers = Table(out, model.labels, delimiter) if delimiter else JsonLines(out, model.labels)

            def answer(records: list[Record]) -> None:
                texts = [record.text for record in records]
                answers.write(records, model.predict(texts, options.top_k, options.threshold))
                out.flush()

            read_in_batches(cast(io.BufferedIOBase, stream), source or "standard input", layout, answer)


def explain(options: Namespace) -> None:
    _check_free(options)
    try:
        content = load(options.folder, options.device, options.backend).explain(options.text).encode()
    except UnicodeEncodeError as error:
        raise InputError("TEXT is not UTF-8") from error
    with disk.replacing(options.out) as stream:
        stream.write(content)
    fitting.to_standard_error(f"wrote {options.out}")
