"""A run that adds new documents, labels and words to a trained model, without the documents that it learned from.

A network that sees only new documents forgets the old ones, and gives its new labels to everything. Two things prevent
that. What the model knows is made stiff: its attention stays as it is, and a row of a table moves the less, the more it
holds. And it *rehearses*: among the new documents stand made-up texts of the old kind, with the model's own answers.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Texts
from tae_fast.classify.data.vocabulary import FIRST_WORD, Vocabulary
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage.format import Run
from tae_fast.classify.training import recipes, starting
from tae_fast.classify.training.loop import Trainer, seed
from tae_fast.classify.training.optimizers import RowAdagrad
from tae_fast.classify.training.profiles import Rehearsal, imitate

MAY_CHANGE = {"epochs", "patience", "batch_size", "shortlist", "learning_rate", "validation_size", "word_drop"}
MAY_CHANGE |= {"seed", "precision", "single_label"}
REHEARSED = 2  # texts for each new document
FEWEST_REHEARSED = 1_000
SHOWN, FEWEST_EPOCHS = 20_000, 3  # texts in all epochs. More teach little of the new, and wear away the old.
# Of words and of labels, with as many old documents as new: Adagrad's first sum of squares over a row's mean square.
STIFFNESS = 3e6, 3e5
CAUTION = 2.0  # made-up texts are easier to tell from the new ones than real texts are, so new labels are too bold


def _check(origin: Classifier, options: Mapping[str, Any]) -> None:
    settings = origin.settings
    if not settings.damp_repeats:
        raise SettingError(
            f"{{}} needs a Vanilla-TAE of the fast recipe, and this is {settings.title} of the {settings.recipe} "
            "recipe; train afresh on the old and the new documents together",
            "start_from",
        )
    if not origin.profiles:
        raise SettingError(
            "the model of {} is unfinished or an older release's, and has no summary of its documents; train it once "
            "more on those, with {}",
            "start_from",
            "resume",
        )
    for name in sorted(options.keys() - MAY_CHANGE):
        if options[name] != (kept := getattr(settings, name)):
            raise SettingError(f"the model of {{}} keeps its {{}}, {kept}", "start_from", name)


def _rehearsed(documents: int) -> int:
    return max(FEWEST_REHEARSED, REHEARSED * documents)


def rehearsal(origin: Classifier, documents: int, settings: Settings) -> Rehearsal:
    """For a run on so many new `documents`."""
    _check(origin, {})
    draw, count = np.random.default_rng(settings.seed), _rehearsed(documents)
    texts = imitate(origin.profiles, origin.vocabulary.words, count, draw)
    scores, columns = origin.rank(origin.parts(texts), count, 32)
    given = zip(columns, draw.random(scores.shape) < scores, strict=True)
    corpus = Corpus(texts, [sorted(origin.names[row[kept]]) for row, kept in given])
    probes = imitate(origin.profiles, origin.vocabulary.words, 2 * FEWEST_REHEARSED, draw)
    caution = CAUTION * origin.documents / (origin.documents + documents)
    keeps = origin.settings.calibrate and origin.single_label == settings.single_label and origin.documents > documents
    calibration = replace(origin.calibration) if keeps else None
    return Rehearsal(corpus, origin.profiles, len(origin.label_counts), probes, caution, calibration)


def _with_new_words(origin: Classifier, texts: Texts) -> Vocabulary:
    old, counts = origin.vocabulary, starting.count_words(texts)
    fewest = recipes.fewest_uses(counts)
    new = [word for word, count in counts.most_common(recipes.MOST_WORDS) if count >= fewest and word not in old.tokens]
    new = [] if origin.run.vectors else new  # they would have no vector
    rarities = old.rarities and old.rarities + [max(old.rarities)] * len(new)  # as while they were unknown
    return Vocabulary(old.words + new, old.runs, old.rules, old.limit, rarities)


@torch.no_grad()
def start_from(
    origin: Classifier,
    options: Mapping[str, Any],
    corpus: Corpus,
    validation: Corpus | None = None,
    backend: str = "auto",
    device: torch.device | str = "cpu",
) -> Trainer:
    """`origin` stays as it is."""
    _check(origin, options)
    recipe, size, texts = recipes.Fast(), len(corpus.texts), Texts.read(corpus.texts, origin.vocabulary)
    if not texts.words:
        raise InputError("the training texts hold no word")
    label_counts = origin.label_counts | dict.fromkeys(sorted(corpus.label_set().keys() - origin.label_counts), 0)
    for label in (label for labels in corpus.labels for label in labels):
        label_counts[label] += 1
    learned = size + _rehearsed(size)
    chosen = recipe.schedule(origin.settings, options, learned, len(label_counts))
    chosen.update(
        epochs=max(FEWEST_EPOCHS, SHOWN // learned),
        patience=0,
        validation_size=recipe.held_out(size),
        word_decay=0.0,
        word_drop=0.0,
        calibrate=True,
        half_tables=True,
        single_label=starting.has_one_label_each(corpus, options) and origin.single_label,
        seed=0,
    )
    settings, vocabulary = replace(origin.settings, **{**chosen, **options}), _with_new_words(origin, texts)
    rehearsed = rehearsal(origin, size, settings)
    run = Run(corpus.digest(), origin.run.vectors, origin.run.words_with_vectors, rehearsal=rehearsed.corpus.digest())
    run.validation = validation.digest() if validation else None

    seed(settings, 0, torch.device("cpu"))
    weights = {name: weight.to("cpu", copy=True) for name, weight in origin.network.state_dict().items()}
    table, end = weights["embedding.weight"], FIRST_WORD + len(origin.vocabulary.words)
    fresh = recipe.spread * torch.randn(len(vocabulary) - len(table), table.shape[1])
    weights["embedding.weight"] = torch.cat([table[:end], fresh, table[end:]])
    added = torch.tensor(list(label_counts.values())[len(origin.label_counts) :]) / learned
    weights["output.weight"] = torch.nn.functional.pad(weights["output.weight"], (0, 0, 0, len(added)))
    weights["output.bias"] = torch.cat([weights["output.bias"], added.logit(1e-7)])
    model = origin.describe()._replace(
        settings=settings,
        run=run,
        calibration=Calibration(),
        label_counts=label_counts,
        documents=origin.documents + size,
        label_rule=corpus.rule,
        words=vocabulary.words,
        rarities=vocabulary.rarities,
    )
    classifier = Classifier.restore(model, weights, backend)
    classifier.network.to(device)

    trainer = Trainer(classifier, corpus, validation, rehearsal=rehearsed)
    # A few documents teach nothing unless their words can move, and they stand among many texts that hold the rest.
    stiff = STIFFNESS[0] * (REHEARSED * size / _rehearsed(size)) ** 2, STIFFNESS[1]
    for optimizer, stiffness in zip((trainer.optimizers.words, trainer.optimizers.labels), stiff, strict=True):
        if isinstance(optimizer, RowAdagrad):
            optimizer.squares += stiffness * origin.documents / size * optimizer.table.square().mean(1)
    if isinstance(trainer.optimizers.words, RowAdagrad):
        trainer.optimizers.words.squares[end : end + len(fresh)] = 0
    return trainer
