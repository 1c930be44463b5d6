"""A training run from start to finish: beginning or resuming, the epochs, and the threshold."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from tae_fast.classify import devices, folder, keeping, options
from tae_fast.classify.data import vectors as vector_files
from tae_fast.classify.data.corpus import Corpus, as_corpus
from tae_fast.classify.data.records import Layout
from tae_fast.classify.errors import InputError, Resumable, SettingError
from tae_fast.classify.folder import Manifest, Stored
from tae_fast.classify.keeping import FolderKeeper, Keeper
from tae_fast.classify.model import Model
from tae_fast.classify.training import loop


def to_standard_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Job:
    """What the user asks for."""

    corpus: Corpus
    validation: Corpus | None
    settings: Mapping[str, Any]  # only those that were given
    vectors: Path | None
    device: torch.device
    backend: str
    say: Callable[[str], None]


def _start(job: Job, keeper: Keeper) -> loop.Trainer:
    corpus, validation = job.corpus.without_blanks(), job.validation
    trainer = loop.start(job.settings, corpus, validation, job.vectors, job.backend, job.device)
    vectors = job.vectors and str(job.vectors.absolute())
    keeper.begin({"settings": job.settings, "vectors": vectors, "validation": validation is not None})
    return trainer


def _planned(job: Job, plan: Manifest, path: Path) -> Job:
    """For a run that stopped in its first epoch. Nothing is learned yet, so an option may still change."""
    if plan.get("validation") and not job.validation:
        raise SettingError(f"cannot resume {path.parent}: it began with {{}}; give that again", "validation")
    with folder.blaming(path):
        settings = {**options.checked(plan.get("settings", {})), **job.settings}
        vectors = job.vectors or (Path(plan["vectors"]) if plan.get("vectors") else None)
    return replace(job, settings=settings, vectors=vectors)


def _same_corpus(job: Job, stored: Stored, refusal: str) -> Corpus:
    """Refuses any change but in when to stop. An option that is left out keeps its stored value."""
    settings, run = stored.classifier.settings, stored.run
    for name, value in job.settings.items():
        if name not in ("epochs", "patience") and value != getattr(settings, name):
            raise SettingError(f"{refusal}: it was trained with {{}} {getattr(settings, name)}, not {value}", name)
    if job.settings.get("epochs", len(run.history)) < len(run.history):
        template = f"{refusal} to {{}} {job.settings['epochs']}: it has already had {len(run.history)}"
        raise SettingError(template, "epochs")
    if (job.validation and job.validation.digest()) != run.validation:
        how = "without {}" if not run.validation else "with other {} documents" if job.validation else "with {}"
        raise SettingError(f"{refusal}: it was trained {how}", "validation")
    if job.vectors and not run.vectors:
        raise SettingError(f"{refusal}: it was trained without {{}}", "vectors")
    if job.vectors:
        found = vector_files.read_vectors(job.vectors, set(stored.classifier.vocabulary.words), settings.words)
        if vector_files.digest(found) != run.vectors:
            raise InputError(f"{refusal}: it was trained with other vectors than those in {job.vectors}")
    for corpus in job.corpus.without_blanks(), job.corpus:  # version 1 trained on the blank documents too
        if corpus.digest() == run.corpus:
            return corpus
    raise InputError(f"{refusal}: it was trained on other documents or labels")


def _resume(job: Job, keeper: FolderKeeper) -> loop.Trainer:
    path = keeping.latest(keeper.path)
    if not path:
        job.say(f"{keeper.path} holds no run to resume; starting one")
        return _start(job, keeper)
    if keeper.replacing:
        job.say(f"the last run was to replace the model in {keeper.path}; to resume that model instead, delete {path}")
    manifest = folder.read_manifest(path)
    if "plan" in manifest:
        job.say("starting the first epoch again")
        return _start(_planned(job, manifest["plan"], path), keeper)
    refusal = f"cannot resume {keeper.path}"
    if not manifest.get("resume"):
        raise InputError(f"{refusal}: it was saved from Python, without the optimizer's state")
    with folder.blaming(path):
        stored = folder.restore(keeper.path, manifest, job.backend)
    corpus, classifier = _same_corpus(job, stored, refusal), stored.classifier
    if "epochs" in job.settings and job.settings["epochs"] != classifier.settings.epochs:
        classifier.settings = classifier.settings.extended(job.settings["epochs"])
    classifier.settings = replace(classifier.settings, **job.settings)
    classifier.network.to(job.device)
    with folder.blaming(path):
        state = folder.read_tensors(keeper.path, manifest, "resume")
        trainer = loop.resume(classifier, stored.run, state, corpus, job.validation)
    keeper.go_on_from(manifest)
    job.say(f"resuming after epoch {len(stored.run.history)}")
    return trainer


def _run_epochs(trainer: loop.Trainer, keeper: Keeper, say: Callable[[str], None]) -> None:
    classifier, run = trainer.classifier, trainer.run
    with_vectors = f"{run.words_with_vectors:,} with vectors" if run.vectors else "vectors learned"
    words = f"{len(classifier.vocabulary.words):,} words ({with_vectors})"
    if encoder := classifier.settings.encoder:
        words = f"{encoder} ({'frozen' if classifier.settings.freeze_encoder else 'fine-tuned'})"
    say(
        f"{classifier.settings.title} on {classifier.device}: {len(trainer.documents):,} documents and "
        f"{len(trainer.validation.texts):,} for validation, {len(classifier.label_counts):,} labels, {words}"
    )
    while not trainer.finished:
        epoch = trainer.epoch()
        keeper.save(trainer)
        say(
            f"epoch {len(run.history)}/{classifier.settings.epochs}: loss {epoch['loss']:.5f}, "
            f"validation P@5 {100 * epoch['P@5']:.2f}, nDCG@5 {100 * epoch['nDCG@5']:.2f}"
        )
    if len(run.history) < classifier.settings.epochs:
        say(f"stopped early, after {classifier.settings.patience} epochs without a better one")


def _finish(model: Model, validation: Corpus, keeper: Keeper) -> None:
    if model.run.best_epoch < len(model.run.history):
        model.classifier.network.load_state_dict(keeper.best())
    model.tune_threshold(validation)
    keeper.finish(Stored(model.classifier, model.run, model.threshold))


def train(
    job: Job,
    out: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    enlist: Callable[[loop.Trainer], int] | None = None,
) -> Model:
    """With `out`, each epoch is saved to that folder. `enlist` is what `distributed.lead` gives."""
    if resume and overwrite:
        raise SettingError("{} cannot go with {}", "resume", "overwrite")
    if resume and not out:
        raise SettingError("{} needs {}, the folder of the run", "resume", "out")
    if job.vectors and "embedding_dim" in job.settings:
        raise SettingError("{} cannot go with {}, whose file sets the width", "embedding_dim", "vectors")
    if job.validation and "validation_size" in job.settings:
        raise SettingError("{} cannot go with {}, since nothing is held out then", "validation_size", "validation")
    job = replace(job, validation=job.validation and job.validation.without_blanks())
    keeping_place = keeping.claim(out, resume or overwrite) if out else nullcontext(Keeper())
    with keeping_place as keeper, devices.repeatable(job.device):
        trainer = _resume(job, keeper) if resume and isinstance(keeper, FolderKeeper) else _start(job, keeper)
        try:
            if enlist:
                job.say(f"{enlist(trainer)} ranks share each batch of {trainer.classifier.settings.batch_size}")
            _run_epochs(trainer, keeper, job.say)
            model, validation = Model(trainer.classifier, trainer.run, None), trainer.validation
            del trainer  # its optimizers' memory is free before a second copy of the weights is read
            _finish(model, validation, keeper)
        except KeyboardInterrupt as interrupt:
            raise (Resumable() if out else interrupt) from None
        except Exception:
            keeper.fail()
            raise
    job.say(f"{f'{out} holds' if out else 'kept'} the model of epoch {model.run.best_epoch}")
    return model


def fit(
    texts: Iterable[str],
    labels: Iterable[Any],
    *,
    validation: tuple[Iterable[str], Iterable[Any]] | None = None,
    label_separator: str | None = None,
    keep_label_case: bool = False,
    vectors: str | PathLike[str] | None = None,
    encoder: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    backend: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Trains a classifier on lists, arrays or a DataFrame's columns.

    Each item of `labels` is a list of labels, one label, or a string such as "sport|weather". `validation` is a pair
    `(texts, labels)` by which the epoch and the threshold are chosen; without it, a share of the documents is held out.
    `encoder` is the name or folder of a Hugging Face encoder to put TAE on. With `out`, every epoch is saved to that
    folder. The other keywords are the options of `tae-fast train`, such as `recipe`, `model` and `batch_size`.
    """
    settings["encoder"] = fspath(encoder) if isinstance(encoder, PathLike) else encoder
    given, place, path = options.checked(settings), devices.choose(device, backend), Path(out) if out else None
    if validation is not None and (not isinstance(validation, tuple | list) or len(validation) != 2):
        raise TypeError("validation must be a pair (texts, labels)")
    layout = Layout(label_separator=label_separator, keep_label_case=keep_label_case)
    corpus = as_corpus(texts, labels, layout, keeping.known_labels(path) if resume and path else ())
    held_out = as_corpus(*validation, layout, corpus.label_set()) if validation else None
    say = to_standard_error if progress else lambda message: None
    job = Job(corpus, held_out, given, Path(vectors) if vectors else None, place, backend, say)
    return train(job, path, resume, overwrite)
