"""What differs in a run on a pretrained encoder: the options that it takes, its settings and its start."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tae_fast.classify import encoders
from tae_fast.classify.errors import SettingError
from tae_fast.classify.training import recipes

FOR_WORDS = "model", "embedding_dim", "vocabulary_size", "letter_runs", "words", "word_drop", "vectors"
FOR_ENCODERS = "freeze_encoder", "encoder_learning_rate"


def check(options: Mapping[str, Any], vectors: bool) -> None:
    """Refuses options that do not go together, before anything is downloaded."""
    given = {*options, *["vectors"] * vectors}
    if "encoder" not in options:
        if wrong := given.intersection(FOR_ENCODERS):
            raise SettingError("{} needs {}", min(wrong), "encoder")
    elif not options["encoder"]:
        raise SettingError("{} needs a name or a folder", "encoder")
    elif wrong := given.intersection(FOR_WORDS):
        raise SettingError("{} cannot go with {}, which has its own words, vectors and layers", min(wrong), "encoder")
    elif options.get("freeze_encoder") and "encoder_learning_rate" in options:
        raise SettingError("{} cannot go with {}", "encoder_learning_rate", "freeze_encoder")


@torch.no_grad()
def start(
    options: Mapping[str, Any], label_counts: dict[str, int], documents: int, backend: str
) -> encoders.EncoderClassifier:
    model, pieces = encoders.fetch(options["encoder"], options.get("max_length"))
    settings, _ = recipes.choose(options, recipes.Counts(documents, len(label_counts), Counter()), frozen_vectors=True)
    settings = replace(
        settings,
        max_length=pieces.max_length,
        embedding_dim=model.get_input_embeddings().embedding_dim,
        vocabulary_size=len(pieces),
        word_dropout=0.0,  # the encoder has dropout of its own
    )
    if settings.recipe == "fast" and "epochs" not in options:  # it learns in fewer epochs, and each costs far more
        settings = replace(settings, epochs=min(settings.epochs, 10), patience=options.get("patience", 2))
    network = encoders.build(settings, model, len(label_counts), backend)
    classifier = encoders.EncoderClassifier(settings, pieces, label_counts, documents, network)
    network.head.start_at(classifier.frequencies)
    network.head.weight.zero_()  # so that no noise from a random head reaches the encoder in the first steps
    return classifier
