"""A training run from start to finish: reading the documents, the epochs and their saves, and the finished model."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from tae_fast.classify import devices, loading
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus, as_corpus
from tae_fast.classify.data.layout import Layout
from tae_fast.classify.data.names import LabelNames, read_names
from tae_fast.classify.errors import Resumable, SettingError
from tae_fast.classify.networks import restoring
from tae_fast.classify.settings import checked
from tae_fast.classify.storage import writing
from tae_fast.classify.storage.writing import Writer
from tae_fast.classify.training import jobs
from tae_fast.classify.training.loop import Trainer
from tae_fast.classify.training.progress import Say, to_standard_error

SAVING_RATE = 4e6  # Between two saves, a second of training must pass for every so many bytes of weights.
FilePath = str | PathLike[str]
Source = Callable[[Layout, Mapping[str, Any]], Corpus]  # It reads documents, given their layout and the known labels.


def _announce(trainer: Trainer, say: Say) -> None:
    """Tells the user what is about to be trained, and on what."""
    settings, run = trainer.settings, trainer.run
    with_vectors = f"{run.words_with_vectors:,} with vectors" if run.vectors else "vectors learned"
    words = f"{len(trainer.vocabulary.words):,} words ({with_vectors})"
    if settings.encoder:
        words = f"{settings.encoder} ({'frozen' if settings.freeze_encoder else 'fine-tuned'})"
    head = f" with the {settings.head} head" if settings.has_topics else ""
    say(
        f"{settings.title}{head} on {trainer.device}: {len(trainer.split.training):,} documents and "
        f"{len(trainer.split.validation.texts):,} for validation, {len(trainer.description.label_counts):,} labels"
        f"{' (one for each text)' * settings.single_label}, {words}"
    )
    if trainer.split.ignored:
        say(f"{trainer.split.ignored:,} validation documents are copies of training texts, and are not used")
    if trainer.cuts.cut:
        say(trainer.cuts.report(trainer.vocabulary))


def _run(trainer: Trainer, writer: Writer | None, say: Say | None, backend: str) -> Classifier:
    """Trains to the end, saving on the way if there is a `writer`."""
    run, tell = trainer.run, say or _silently
    interval, last_save = sum(weight.nbytes for weight in trainer.model.parameters()) / SAVING_RATE, -float("inf")
    while not trainer.finished:
        epoch = trainer.epoch(say)
        if writer and not trainer.finished and time.monotonic() - last_save >= interval:
            writer.add("weights", restoring.to_arrays(trainer.model.state_dict() | trainer.best))
            writer.add("resume", restoring.to_arrays(trainer.state()))
            writer.record(trainer.description)
            last_save = time.monotonic()
        tell(
            f"epoch {len(run.history)}/{trainer.settings.epochs}: loss {epoch['loss']:.5f}, "
            f"validation P@5 {100 * epoch['P@5']:.2f}, nDCG@5 {100 * epoch['nDCG@5']:.2f}"
        )
    if len(run.history) < trainer.settings.epochs:
        tell(f"stopped early, after {trainer.settings.patience} epochs without a better one")
    if writer:
        writer.add("resume", restoring.to_arrays(trainer.state()))
    trainer.finish(say)
    weights = restoring.to_arrays(trainer.model.state_dict())
    if writer:
        writer.finish(trainer.description, weights)
    learned = f", which then learned the {len(trainer.split.held_out):,} held-out documents" * trainer.learns_held_out
    tell(f"{f'{writer.path} holds' if writer else 'kept'} the model of epoch {run.best_epoch}{learned}")
    if loading.needs_torch(trainer.settings, trainer.device, backend):
        return trainer.classifier()
    return loading.restore(trainer.description, weights, backend=backend)


def _silently(message: str) -> None:
    pass


def train(
    documents: Source,
    layout: Layout,
    validation: Source | None = None,
    *,
    label_names: LabelNames | None = None,
    vectors: FilePath | None = None,
    out: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    enlist: Callable[[Trainer], int] | None = None,
    **options: Any,
) -> Classifier:
    """`fit`, on documents from any source. Under torchrun, `enlist` comes from `distributed.lead`."""
    settings, place, path = checked(options), devices.choose(device, backend), Path(out) if out else None
    if resume and overwrite:
        raise SettingError("{} cannot go with {}", "resume", "overwrite")
    if resume and not path:
        raise SettingError("{} needs {}, the folder of the run", "resume", "out")
    if vectors and "embedding_dim" in settings:
        raise SettingError("{} cannot go with {}, whose file sets the width", "embedding_dim", "vectors")
    if validation and "validation_size" in settings:
        raise SettingError("{} cannot go with {}, since nothing is held out then", "validation_size", "validation")
    known, rule = jobs.stored_labels(path) if resume and path else ([], None)
    corpus, validating = documents(replace(layout, stored_rule=rule), dict.fromkeys(known)), None
    labels = dict.fromkeys(known) | corpus.label_set()
    names = {} if label_names is None else dict(sorted(read_names(label_names, labels, layout).items()))
    if validation:
        labels |= dict.fromkeys(names)
        validating = validation(replace(layout, stored_rule=corpus.rule), labels).without_blanks()
        validating.require_known(labels, "the validation set")
    say = to_standard_error if progress else None
    job = jobs.Job(
        corpus, validating, settings, Path(vectors) if vectors else None, names, place, backend, say or _silently
    )
    with writing.claim(path, resume or overwrite) if path else nullcontext() as writer, devices.repeatable(place):
        trainer = jobs.resume(job, writer) if resume and writer else jobs.begin(job, writer)
        try:
            if enlist:
                job.say(f"{enlist(trainer)} ranks share each batch of {trainer.settings.batch_size}")
            for remark in corpus.remarks("training") + (validating.remarks("validation") if validating else []):
                job.say(remark)
            _announce(trainer, job.say)
            return _run(trainer, writer, say, backend)
        except KeyboardInterrupt as interrupt:
            raise (Resumable() if writer else interrupt) from None
        except Exception:
            if writer:
                writer.fail()
            raise


def fit(
    texts: Iterable[str],
    labels: Iterable[Any],
    *,
    validation: tuple[Iterable[str], Iterable[Any]] | None = None,
    label_separator: str | None = None,
    keep_label_case: bool = False,
    label_names: LabelNames | None = None,
    vectors: FilePath | None = None,
    encoder: FilePath | None = None,
    out: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Classifier:
    """Trains a classifier on lists, arrays or a DataFrame's columns.

    Each item of `labels` is a list of labels, one label, or a string such as "sport|weather". `validation` is a pair
    `(texts, labels)` by which the epoch and the scores are tuned; without it, a share of the documents is held out.
    `label_names` maps a label to its name or to a list of names, and may add labels that no document has.
    `encoder` is the name or folder of a Hugging Face encoder to put TAE on. With `out`, the run is saved to that
    folder as it goes. The other keywords are the options of `tae-fast train`, such as `recipe` and `batch_size`.
    """
    if validation is not None and (not isinstance(validation, tuple | list) or len(validation) != 2):
        raise TypeError("validation must be a pair (texts, labels)")
    checked(settings)
    return train(
        partial(as_corpus, texts, labels),
        Layout(label_separator=label_separator, keep_label_case=keep_label_case),
        partial(as_corpus, *validation) if validation else None,
        label_names=label_names,
        vectors=vectors,
        encoder=fspath(encoder) if isinstance(encoder, PathLike) else encoder,
        out=out,
        resume=resume,
        overwrite=overwrite,
        device=device,
        backend=backend,
        progress=progress,
        **settings,
    )
