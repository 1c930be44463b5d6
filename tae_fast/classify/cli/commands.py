"""What the commands do. Results go to standard output, and messages to standard error."""

import io
import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.cli.inputs import Input, names_an_input, open_input, read_in_batches, read_one_text
from tae_fast.classify.cli.scores import print_scores
from tae_fast.classify.cli.writers import JsonLinesWriter, TableWriter
from tae_fast.classify.data.corpus import Corpus, read_corpus
from tae_fast.classify.data.labels import unify
from tae_fast.classify.data.layout import COMPRESSION_SUFFIXES, Layout, Record, format_by_name
from tae_fast.classify.data.sources import has_split
from tae_fast.classify.errors import InputError, TextsCut
from tae_fast.classify.loading import load
from tae_fast.classify.settings import OPTIONS
from tae_fast.classify.storage import disk

_DELIMITERS = {"csv": ",", "tsv": "\t"}


def _layout(options: Namespace) -> Layout:
    return Layout(**{field.name: getattr(options, field.name) for field in fields(Layout) if field.name in options})


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def _standard_output() -> TextIO:
    if sys.stdout is None:
        raise InputError("standard output is closed")
    return sys.stdout


def _check_output(options: Namespace, source: Input | None) -> None:
    """Refuses an --out that would destroy something."""
    out = options.out
    if out.is_dir():
        raise InputError(f"{out} is a folder; --out names a file")
    if out.is_file() and not options.overwrite:
        raise InputError(f"{out} exists; add --overwrite to replace it")
    if out.is_file() and source and source.path and out.samefile(source.path):
        raise InputError(f"{out} is the input; --out names another file")


@contextmanager
def _reporting_cuts(classifier: Classifier) -> Iterator[Classifier]:
    """Says once, at the end, how many texts were too long for the model, in place of Python's warning at the first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TextsCut)
        yield classifier
    if classifier.cuts.cut:
        _say([classifier.cuts.report(classifier.vocabulary)])


def _open_classifier(options: Namespace) -> Any:
    return _reporting_cuts(load(options.folder, options.device, options.backend))


def _read_tests(paths: list[Path], layout: Layout, rule: str | None, known: Mapping[str, Any]) -> Corpus:
    """Test documents, whose labels are split by the training set's `rule` and spelled as its `known` labels."""
    corpus = read_corpus(paths, "test", replace(layout, stored_rule=rule), known)
    corpus.require_known(known, " + ".join(map(str, paths)))
    return corpus


def train(options: Namespace) -> None:
    from tae_fast.classify import devices  # The other commands import neither torch nor any training code.
    from tae_fast.classify.training import distributed

    if not distributed.launched():
        _train(options, options.device)
        return
    # Under torchrun, the first process reads the files and leads the run, and the others only share its batches.
    device = devices.choose(distributed.own_device(options.device), options.backend)
    if distributed.join(device):
        with distributed.lead() as enlist:
            _train(options, device, enlist)
    else:
        distributed.follow(device)


def _train(options: Namespace, device: Any, enlist: Callable[[Any], int] | None = None) -> None:
    from tae_fast.classify.training import fitting

    test_paths = [options.test] if options.test else [path for path in options.data if has_split(path, "test")]
    tests = None

    def read_documents(layout: Layout, known: Mapping[str, Any]) -> Corpus:
        """Reads the test documents too, so that a mistake in them shows before any training."""
        nonlocal tests
        corpus = read_corpus(options.data, "train", layout, known)
        if test_paths:
            tests = _read_tests(test_paths, layout, corpus.rule, {**known, **corpus.label_set()})
        return corpus

    keywords = *OPTIONS, "label_names", "vectors", "out", "resume", "overwrite", "backend"
    given = {keyword: getattr(options, keyword) for keyword in keywords if keyword in options}
    read_validation = options.validation and partial(read_corpus, options.validation, "test")
    classifier = fitting.train(read_documents, _layout(options), read_validation, device=device, enlist=enlist, **given)
    if tests:
        if classifier.label_names:  # The model has labels that were not known when the test documents were read.
            labels = unify(tests.labels, classifier.label_counts, _layout(options).keep_label_case)
            tests = replace(tests, labels=labels)
        _say(tests.remarks("test"))
        with _reporting_cuts(classifier):
            print_scores(classifier.evaluate_corpus(tests), classifier.name_of)


def evaluate(options: Namespace) -> None:
    _standard_output()
    with _open_classifier(options) as classifier:
        corpus = _read_tests([options.data], _layout(options), classifier.label_rule, classifier.label_counts)
        scores = classifier.evaluate_corpus(corpus, options.threshold, options.propensity, options.per_label)
    _say(corpus.remarks("test"))
    if options.json:
        print(json.dumps(scores))
    else:
        print_scores(scores, classifier.name_of)


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that takes the place of `path` only once it is complete."""
    if path is None:
        yield _standard_output()
        return
    with disk.replacing(path) as stream, io.TextIOWrapper(stream, "utf-8", "replace", newline="") as text:
        yield text


def predict(options: Namespace) -> None:
    form = options.out and format_by_name(options.out)
    if options.out and (form == "parquet" or options.out.suffix.lower() in COMPRESSION_SUFFIXES):
        raise InputError(f"--out writes .csv, .tsv or lines of JSON, not {options.out.suffix}")
    with open_input(options.input, _layout(options)) as source:
        if options.out:
            _check_output(options, source)
        with _open_classifier(options) as classifier:
            ask = partial(
                classifier.predict, top_k=options.top_k, threshold=options.threshold, evidence=options.evidence
            )
            ask([])  # This refuses what the model cannot give, before any input has come.
            with _open_output(options.out) as out:
                writer: TableWriter | JsonLinesWriter = JsonLinesWriter(out, classifier)
                if form in _DELIMITERS:
                    writer = TableWriter(out, classifier, _DELIMITERS[form], options.evidence)

                def answer(records: list[Record]) -> None:
                    writer.write(records, ask([record.text for record in records]))
                    out.flush()

                read_in_batches(source, answer)
    _say(writer.remarks())


def explain(options: Namespace) -> None:
    with _open_classifier(options) as classifier:
        if options.record or names_an_input(options.input):
            with open_input(options.input, _layout(options)) as source:
                _check_output(options, source)
                text, origin = read_one_text(source, options.record), f", on the text in {source.name}"
        else:
            _check_output(options, None)
            text, origin = options.input, ""
        try:
            page = classifier.explain(text).encode()
        except UnicodeEncodeError as error:
            raise InputError("the text is not UTF-8") from error
    with disk.replacing(options.out) as stream:
        stream.write(page)
    _say([f"wrote {options.out}{origin}"])


def serve(options: Namespace) -> None:
    from tae_fast.classify.server import running  # The other commands need no `serve` extra.

    running.serve(options.folder, options.host, options.port, options.workers, options.device, options.backend)
