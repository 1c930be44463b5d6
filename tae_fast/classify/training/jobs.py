"""What the user asks for, and the trainer that begins it or resumes it from a model folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tae_fast.classify.data import vectors as vector_files
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.networks import restoring
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import checked
from tae_fast.classify.storage import format as storage
from tae_fast.classify.storage import reading, writing
from tae_fast.classify.storage.migrations import Manifest
from tae_fast.classify.storage.writing import Writer
from tae_fast.classify.training.loop import Trainer
from tae_fast.classify.training.progress import Say
from tae_fast.classify.training.splitting import split
from tae_fast.classify.training.starting import start


@dataclass(frozen=True)
class Job:
    """What the user asks for."""

    corpus: Corpus
    validation: Corpus | None
    settings: Mapping[str, Any]  # These are only the settings that the user gave.
    vectors: Path | None
    label_names: dict[str, list[str]]
    device: torch.device
    backend: str
    say: Say


def begin(job: Job, writer: Writer | None) -> Trainer:
    """A new run. Its plan is saved at once, so that a bare resume can start it again."""
    corpus, validation = job.corpus.without_blanks(), job.validation
    corpus.require_contrast("the training set")
    trainer = start(job.settings, corpus, validation, job.vectors, job.backend, job.device, job.label_names)
    if writer:
        vectors = job.vectors and str(job.vectors.absolute())
        plan = {"settings": job.settings, "vectors": vectors, "validation": bool(validation)}
        writer.begin(plan | {"label_names": bool(job.label_names)})
    return trainer


def _planned(job: Job, plan: Manifest, path: Path) -> Job:
    """The job of a run that stopped in its first epoch. Nothing is learned yet, so an option may still change."""
    for name, given in ("validation", job.validation), ("label_names", job.label_names):
        if plan.get(name) and not given:
            raise SettingError(f"cannot resume {path.parent}: it began with {{}}; give that again", name)
    with reading.blaming(path):
        settings = {**checked(plan.get("settings", {})), **job.settings}
        vectors = job.vectors or (Path(plan["vectors"]) if plan.get("vectors") else None)
    return replace(job, settings=settings, vectors=vectors)


def _corpus_of_same_run(job: Job, stored: storage.Description, vocabulary: Vocabulary, refusal: str) -> Corpus:
    """Refuses a job that differs from the `stored` run in anything but when to stop. Errors begin with `refusal`.

    Returns the job's documents in the form in which that run learned them.
    """
    settings, run = stored.settings, stored.run
    for name, value in job.settings.items():
        if name not in ("epochs", "patience") and value != getattr(settings, name):
            raise SettingError(f"{refusal}: it was trained with {{}} {getattr(settings, name)}, not {value}", name)
    if job.settings.get("epochs", len(run.history)) < len(run.history):
        template = f"{refusal} to {{}} {job.settings['epochs']}: it has already had {len(run.history)}"
        raise SettingError(template, "epochs")
    if (job.validation and job.validation.digest()) != run.validation:
        how = "without {}" if not run.validation else "with other {} documents" if job.validation else "with {}"
        raise SettingError(f"{refusal}: it was trained {how}", "validation")
    if job.label_names and job.label_names != stored.label_names:
        how = "with other {}" if stored.label_names else "without {}"
        raise SettingError(f"{refusal}: it was trained {how}", "label_names")
    if job.vectors and not run.vectors:
        raise SettingError(f"{refusal}: it was trained without {{}}", "vectors")
    if job.vectors:
        found = vector_files.read_vectors(job.vectors, vocabulary.tokens, settings.words)
        if vector_files.digest(found) != run.vectors:
            raise InputError(f"{refusal}: it was trained with other vectors than those in {job.vectors}")
    for rows in filter(None, (job.corpus, job.corpus.unmerged)):  # Older releases merged no rows, or kept blank ones.
        for corpus in rows.without_blanks(), rows:
            if corpus.digest() == run.corpus:
                return corpus
    raise InputError(f"{refusal}: it was trained on other documents or labels")


def resume(job: Job, writer: Writer) -> Trainer:
    """Goes on with the last run that began in the writer's folder, or begins one if there is none."""
    refusal = f"cannot resume {writer.path}"
    if (trace := writer.path / writing.FAILED).exists():
        raise SettingError(
            f"{refusal}: its last run failed, and the model there is an older run's; start again with {{}}, or delete "
            f"{trace} to resume that model",
            "overwrite",
        )
    if not (path := writing.latest(writer.path)):
        job.say(f"{writer.path} holds no run to resume; starting one")
        return begin(job, writer)
    if writer.replacing:
        job.say(f"the last run was to replace the model in {writer.path}; to resume that model instead, delete {path}")
    manifest = reading.read_manifest(path)
    if "plan" in manifest:
        job.say("starting the first epoch again")
        return begin(_planned(job, manifest["plan"], path), writer)
    if not manifest.get("resume"):
        raise InputError(f"{refusal}: it was saved from Python or made by --from, and has no optimizer's state")
    if not (writer.path / str(manifest["resume"])).exists():
        raise InputError(f"{refusal}: its file {manifest['resume']}, with the optimizer's state, is missing")
    with reading.blaming(path):
        stored, weights = reading.read_model(writer.path, manifest)
        stored = stored._replace(name_index=None)  # The finish builds it again.
        vocabulary, network = restoring.restore(stored, restoring.to_tensors(weights), job.backend)
    if stored.settings.words == f"version-3-{job.settings.get('words')}":  # The run keeps its release's word rules.
        job = replace(job, settings={**job.settings, "words": stored.settings.words})
    corpus, settings = _corpus_of_same_run(job, stored, vocabulary, refusal), stored.settings
    # A run that is given a new number of epochs is to have exactly so many, and does not stop early.
    longer = job.settings.get("epochs", settings.epochs) != settings.epochs
    settings = replace(settings, **{"patience": 0 if longer else settings.patience, **job.settings})
    description = stored._replace(settings=settings, calibration=Calibration())  # The finish calibrates again.
    network.to(job.device)
    with reading.blaming(path):
        trainer = Trainer(description, vocabulary, network, corpus, split(corpus, job.validation, settings))
        trainer.restore(restoring.to_tensors(reading.read_tensors(writer.path, manifest, "resume")))
    job.say(f"resuming after epoch {len(stored.run.history)}")
    return trainer


def stored_labels(path: Path) -> tuple[list[str], str | None]:
    """The labels of a folder's last run, and the rule that split their cells. Resuming reads the corpus by them."""
    if not (latest := writing.latest(path)):
        return [], None
    with reading.blaming(latest):
        manifest = {"labels": [], **reading.read_manifest(latest)}
        return storage.distinct_strings(manifest, "labels"), manifest.get("label_rule")
