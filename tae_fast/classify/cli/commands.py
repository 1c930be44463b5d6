"""What the four commands do. Results go to standard output and progress to standard error."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields, replace
from io import BufferedIOBase
from typing import Any, cast

import torch

from tae_fast import backends
from tae_fast.classify import folder
from tae_fast.classify.data import vectors
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus, has_split, read_corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.explain import page
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.metrics import CUTOFFS, NAMES
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.loop import Run, Trainer, start


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _device(options: Namespace) -> torch.device:
    """Tries the device and a named backend now, so that neither fails after the long work."""
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device and torch's build
        raise InputError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error
    if options.backend != "auto":
        backends.load(options.backend, probe.device)
    return probe.device


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU, torch's convolutions, LSTM and attention repeat only when asked to."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _print_scores(scores: dict[str, float]) -> None:
    print(f"{'test, %':<8}" + "".join(f"{f'@{k}':>7}" for k in CUTOFFS))
    for name in NAMES:
        print(f"{name:<8}" + "".join(f"{100 * scores[f'{name}@{k}']:7.2f}" for k in CUTOFFS))


def _new_settings(given: dict[str, Any]) -> Settings:
    settings = Settings(**given)
    for name in "topics", "per_topic", "gate":
        if name in given and not settings.has_topics:
            raise InputError(f"{_flag(name)} is for the TAE models, and {settings.title} has no topics")
    return settings


def _check_same_run(options: Namespace, given: dict[str, Any], stored: Classifier, run: Run, corpus: Corpus) -> None:
    """Only the number of epochs may change, and an option that is left out keeps its stored value."""
    refusal = f"cannot resume {options.out}"
    for name, value in asdict(stored.settings).items():
        if name != "epochs" and given.get(name, value) != value:
            raise InputError(f"{refusal}: it was trained with {_flag(name)} {value}, not {given[name]}")
    if given.get("epochs", len(run.history)) < len(run.history):
        raise InputError(f"{refusal} to --epochs {given['epochs']}: it has already had {len(run.history)}")
    if corpus.digest() != run.corpus:
        raise InputError(f"{refusal}: it was trained on other documents or labels than those in {options.data}")
    if options.vectors and not run.vectors:
        raise InputError(f"{refusal}: it was trained without --vectors")
    if options.vectors and vectors.digest(vectors.read_vectors(options.vectors, stored.vocabulary.tokens)) != run.vectors:
        raise InputError(f"{refusal}: it was trained with other vectors than those in {options.vectors}")


def _trainer(options: Namespace, corpus: Corpus, device: torch.device, resume: bool) -> Trainer:
    given = {field.name: getattr(options, field.name) for field in fields(Settings) if field.name in options}
    if not resume:
        classifier, run = start(_new_settings(given), corpus, options.vectors, options.backend)
        classifier.network.to(device)
        return Trainer(classifier, run, corpus)
    classifier = folder.load(options.out, device, options.backend)
    run, state = folder.load_run(options.out)
    _check_same_run(options, given, classifier, run, corpus)
    classifier.settings = replace(classifier.settings, **given)
    trainer = Trainer(classifier, run, corpus)
    trainer.restore(state)
    _say(f"resuming after epoch {len(run.history)}")
    return trainer


def train(options: Namespace) -> None:
    from tae_fast.classify.training.plot import convergence  # matplotlib would slow the other commands' start

    device = _device(options)
    corpus = read_corpus(options.data, "train")
    test = read_corpus(options.data, "test") if has_split(options.data, "test") else None
    with folder.claim(options.out, options.resume or options.overwrite) as holds_model, _repeatable(device):
        trainer = _trainer(options, corpus, device, options.resume and holds_model)
        classifier, run, settings = trainer.classifier, trainer.run, trainer.classifier.settings
        with_vectors = f"{run.words_with_vectors:,} with vectors" if run.vectors else "vectors learned"
        _say(
            f"{settings.title} on {device}: {len(trainer.documents):,} documents and "
            f"{len(trainer.validation.texts):,} held out, {len(classifier.label_counts):,} labels, "
            f"{len(classifier.vocabulary.words):,} words ({with_vectors})"
        )
        while len(run.history) < settings.epochs:
            epoch = trainer.epoch()
            folder.save(options.out, classifier, run, trainer.state())
            _say(
                f"epoch {len(run.history)}/{settings.epochs}: loss {epoch['loss']:.5f}, "
                f"validation P@5 {100 * epoch['P@5']:.2f}, nDCG@5 {100 * epoch['nDCG@5']:.2f}"
            )
        folder.finish(options.out, convergence(settings.title, run))
        _say(f"{options.out} holds the model of epoch {run.best_epoch}")
        if test:
            _print_scores(folder.load(options.out, device, options.backend).evaluate(test))


def _load(options: Namespace) -> Classifier:
    return folder.load(options.folder, _device(options), options.backend)


def evaluate(options: Namespace) -> None:
    scores = _load(options).evaluate(read_corpus(options.data, "test"), *options.propensity)
    if options.json:
        print(json.dumps(scores))
    else:
        _print_scores(scores)


def predict(options: Namespace) -> None:
    piped = options.file == "-"
    with nullcontext(cast(BufferedIOBase, sys.stdin.buffer)) if piped else open(options.file, "rb") as stream:
        classifier = _load(options).frozen()
        for texts in ([line] for line in read_lines(stream, "standard input" if piped else options.file)):
            for labels, scores in classifier.predict(texts, options.top_k):
                print(json.dumps({"labels": labels, "scores": [float(f"{score:.6g}") for score in scores]}))
            sys.stdout.flush()


def explain(options: Namespace) -> None:
    if options.out.exists() and not options.overwrite:
        raise InputError(f"{options.out} exists; add --overwrite to replace it")
    try:
        content = page(_load(options), options.text).encode()
    except UnicodeEncodeError as error:
        raise InputError("TEXT is not UTF-8") from error
    options.out.write_bytes(content)
    _say(f"wrote {options.out}")
