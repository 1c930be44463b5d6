"""A new run's trainer: its settings, vocabulary and first weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tae_fast.classify import encoders
from tae_fast.classify.data import vectors
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary, count_ngrams
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import RECIPES, Settings
from tae_fast.classify.storage.format import Description, Run
from tae_fast.classify.training import recipes
from tae_fast.classify.training.keywords import keyword_f1
from tae_fast.classify.training.loop import Trainer, divide, label_frequencies, seed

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


def has_one_label_each(corpus: Corpus, options: Mapping[str, Any]) -> bool:
    single = all(len(labels) == 1 for labels in corpus.labels)
    if options.get("single_label") and not single:
        raise SettingError("{} needs exactly one label for each training text", "single_label")
    return options.get("single_label", single)


def count_words(texts: Texts) -> Counter[str]:
    counts = np.bincount(texts.tokens.values, minlength=len(texts.words))
    return Counter(dict(zip(texts.words, counts.tolist(), strict=True)))


def rarities(texts: Texts, words: list[str]) -> list[float]:
    """Each word's inverse document frequency, smoothed as scikit-learn does."""
    found = np.log((1 + len(texts.tokens)) / (1 + np.bincount(texts.bags[0].values))) + 1
    return list(map(dict(zip(texts.words, found.round(2).tolist(), strict=True)).__getitem__, words))


def _vocabulary(settings: Settings, texts: Texts, counts: recipes.Counts) -> Vocabulary:
    words = [word for word, _ in counts.words.most_common(settings.vocabulary_size)]
    runs = [run for run, _ in counts.runs().most_common(settings.letter_runs)] if settings.letter_runs else []
    rare = rarities(texts, words) if settings.word_prior else []
    return Vocabulary(words, runs, settings.words, settings.max_length, rare)


def start(
    options: Mapping[str, Any],
    corpus: Corpus,
    validation: Corpus | None = None,
    vector_file: Path | None = None,
    backend: str = "auto",
    device: torch.device | str = "cpu",
) -> Trainer:
    """`options` are the settings that the user gave, and vectors set the embedding's width."""
    given = Settings(**{"recipe": RECIPES[0], **options})
    _check(options, given, bool(vector_file))
    recipe, size = recipes.BY_NAME[given.recipe], len(corpus.texts)
    first = {"validation_size": recipe.held_out(size), "single_label": has_one_label_each(corpus, options)}
    given = replace(given, **{**recipe.before_reading(given), **first, **options})
    training, held_out = divide(size, given, validation is None)
    if given.encoder:
        model, reader = encoders.fetch(given.encoder, options.get("max_length"))
    texts = Texts.read(corpus.texts, reader if given.encoder else Vocabulary([], [], given.words, given.max_length))
    if not texts.words:
        raise InputError("the training texts hold no word")

    words, (labels, names) = count_words(texts), Lists.number(corpus.labels)
    runs = cache(lambda: count_ngrams(words))
    counts = recipes.Counts(
        size, len(names), len(texts.bags[1]) / size, words, runs, lambda: keyword_f1(texts.bags[0], labels)
    )
    chosen = recipe.after_reading(given, options, counts, bool(vector_file or given.encoder))
    settings = replace(given, **{**chosen, **options})
    learned = np.concatenate([training, held_out]) if settings.final_passes else training
    having = np.bincount(labels[learned].values, minlength=len(names)).tolist()
    if not (label_counts := {name: count for name, count in sorted(zip(names, having, strict=True)) if count}):
        raise InputError("only the documents that are held out for validation have labels")

    run, found = Run(corpus.digest(), None, 0, validation=validation.digest() if validation else None), {}
    seed(settings, 0, torch.device("cpu"))
    if settings.encoder:
        width = model.get_input_embeddings().embedding_dim
        settings = replace(settings, max_length=reader.limit, embedding_dim=width, vocabulary_size=len(reader))
        vocabulary: Vocabulary = reader
        network: Any = encoders.build(settings, model, len(label_counts), backend)
    else:
        vocabulary = _vocabulary(settings, texts, counts)
        if vector_file:
            found = vectors.read_vectors(vector_file, vocabulary.tokens, settings.words)
            settings = replace(settings, embedding_dim=len(next(iter(found.values()))))
            run.vectors, run.words_with_vectors = vectors.digest(found), len(found)
        network = build(settings, len(vocabulary), len(label_counts), backend)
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
        label_names={},
        encoder=encoders.describe(vocabulary, network) if settings.encoder else None,
    )
    with torch.no_grad():
        rows = {vocabulary.tokens[word]: torch.from_numpy(vector) for word, vector in found.items()}
        spread = 0.0 if settings.encoder else recipe.start_vectors(network.embedding.weight, rows)
        recipe.start(network, settings, label_frequencies(description), spread)
    network.to(device)
    return Trainer(description, vocabulary, network, corpus, validation, texts)
