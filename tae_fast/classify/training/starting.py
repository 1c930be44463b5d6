"""A new run's trainer: its settings, vocabulary and first weights."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tae_fast.classify import encoders
from tae_fast.classify.data import vectors
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import RECIPES, Settings
from tae_fast.classify.storage.format import Description, Run
from tae_fast.classify.training import recipes
from tae_fast.classify.training.counting import Counts
from tae_fast.classify.training.loop import Trainer, seeded
from tae_fast.classify.training.splitting import split

# Each of these groups of options applies only to some networks.
FOR_TOPICS = "head", "topics", "per_topic", "gate", "attention_dim"
FOR_WORDS = "model", "embedding_dim", "vocabulary_size", "letter_runs", "words", "word_drop", "vectors"
FOR_ENCODERS = "freeze_encoder", "encoder_learning_rate"


def _check(options: Mapping[str, Any], given: Settings, frozen_vectors: bool) -> None:
    """Refuses options that do not go together, before anything is read or downloaded."""
    named = {*options, *["vectors"] * frozen_vectors}
    if "encoder" not in options:
        if wrong := named.intersection(FOR_ENCODERS):
            raise SettingError("{} needs {}", min(wrong), "encoder")
    elif not given.encoder:
        raise SettingError("{} needs a name or a folder", "encoder")
    elif wrong := named.intersection(FOR_WORDS):
        raise SettingError("{} cannot go with {}, which has its own words, vectors and layers", min(wrong), "encoder")
    elif given.freeze_encoder and "encoder_learning_rate" in options:
        raise SettingError("{} cannot go with {}", "encoder_learning_rate", "freeze_encoder")
    if not given.has_topics and (wrong := named.intersection(FOR_TOPICS)):
        raise SettingError(f"{{}} is for the TAE models, and {given.title} has no topics", min(wrong))
    if given.head == "topic" and "gate" in options:
        raise SettingError("{} cannot go with {} topic, which uses no gate", "gate", "head")
    if given.shortlist and (given.recipe == "paper" or given.model == "attentionxml"):
        raise SettingError("{} needs the fast {}, and any {} but attentionxml", "shortlist", "recipe", "model")
    if frozen_vectors and given.letter_runs:
        raise SettingError("{} is for learned vectors, and those of {} are frozen", "letter_runs", "vectors")


def _has_one_label_each(corpus: Corpus, options: Mapping[str, Any]) -> bool:
    single = all(len(labels) == 1 for labels in corpus.labels)
    if options.get("single_label") and not single:
        raise SettingError("{} needs exactly one label for each training text", "single_label")
    return options.get("single_label", single)


def _label_counts(corpus: Corpus, learned: np.ndarray) -> dict[str, int]:
    """For each label of the `learned` documents, in alphabetical order, how many of them have it."""
    labels, names = Lists.number(corpus.labels)
    counts = np.bincount(labels[learned].values, minlength=len(names)).tolist()
    if not any(counts):
        raise InputError("only the documents that are held out for validation have labels")
    return {name: count for name, count in sorted(zip(names, counts, strict=True)) if count}


def start(
    options: Mapping[str, Any],
    corpus: Corpus,
    validation: Corpus | None = None,
    vector_file: Path | None = None,
    backend: str = "auto",
    device: torch.device | str = "cpu",
    label_names: Mapping[str, list[str]] | None = None,
) -> Trainer:
    """`options` are the settings that the user gave. The recipe chooses the others."""
    given = Settings(**{"recipe": RECIPES[0], **options})
    _check(options, given, bool(vector_file))
    recipe, single_label = recipes.BY_NAME[given.recipe], _has_one_label_each(corpus, options)
    given = replace(given, **{**recipe.before_reading(given), "single_label": single_label, **options})
    if given.encoder:
        model, reader = encoders.fetch(given.encoder, options.get("max_length"))
    texts = Texts.read(corpus.texts, reader if given.encoder else Vocabulary([], [], given.words, given.max_length))
    if not texts.words:
        raise InputError("the training texts hold no word")

    counts = Counts(corpus, texts)
    chosen = recipe.after_reading(given, options, counts, bool(vector_file or given.encoder))
    settings = replace(given, **{**chosen, **options})
    parts = split(corpus, validation, settings)
    learned = np.concatenate([parts.training, parts.held_out]) if settings.final_passes else parts.training
    label_counts = _label_counts(corpus, learned)

    run, pretrained = Run(corpus.digest(), None, 0, validation=validation.digest() if validation else None), {}
    vocabulary: Vocabulary = reader if settings.encoder else counts.vocabulary(settings)
    if settings.encoder:
        width = model.get_input_embeddings().embedding_dim
        settings = replace(settings, max_length=reader.limit, embedding_dim=width, vocabulary_size=len(reader))
    elif vector_file:
        found = vectors.read_vectors(vector_file, vocabulary.tokens, settings.words)
        settings = replace(settings, embedding_dim=len(next(iter(found.values()))))
        run.vectors, run.words_with_vectors = vectors.digest(found), len(found)
        pretrained = {vocabulary.tokens[word]: torch.from_numpy(vector) for word, vector in found.items()}

    with randomness.using(seeded(settings, 0, torch.device("cpu"))), randomness.redirected(), torch.no_grad():
        network: WordNetwork
        if settings.encoder:
            network, vector_std = encoders.build(settings, model, len(label_counts), backend), 0.0
        else:
            network = build(settings, len(vocabulary), len(label_counts), backend)
            vector_std = recipe.start_vectors(network.embedding.weight, pretrained)
        recipe.start(network, settings, torch.tensor(list(label_counts.values())) / len(learned), vector_std)
    description = Description(
        settings=settings,
        run=run,
        calibration=Calibration(),
        label_counts=label_counts,
        documents=len(learned),
        label_rule=corpus.rule,
        words=vocabulary.words,
        ngrams=vocabulary.ngrams,
        idf=vocabulary.idf,
        label_names=dict(label_names or {}),
        encoder=encoders.describe(vocabulary, network) if settings.encoder else None,
    )
    return Trainer(description, vocabulary, network.to(device), corpus, parts, texts)
