"""The training loop, which is the same for all eight models and both recipes."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data import vectors
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Lists
from tae_fast.classify.data.words import split_words
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.head import Targets
from tae_fast.classify.settings import Settings, build
from tae_fast.classify.training import pretrained, recipes
from tae_fast.classify.training.learner import Learner
from tae_fast.classify.training.optimizers import RowAdagrad, load_state, optimizers_for, save_state

SORTED_AT_ONCE = 16  # batches, where documents of like lengths go together
SNAPSHOTS = 4  # in an epoch, of the weights, for their average
RECENCY = 3  # snapshot n weighs in the average about as n ** (RECENCY - 1)


@dataclass
class Run:
    """What a training run learns from, and how far it has come."""

    corpus: str  # a digest of the training files
    vectors: str | None  # a digest of the frozen vectors; None where they are learned
    words_with_vectors: int
    history: list[dict[str, float]] = field(default_factory=list)  # for each epoch: steps, loss, validation scores
    validation: str | None = None  # a digest of the user's validation documents; None where some are held out
    margin: float = 0.0  # scores within this of the highest count as its equals

    def last_within(self, margin: float) -> int:
        """The last epoch, counted from 1, whose validation nDCG@5 is at most `margin` below the highest."""
        scores = [epoch["nDCG@5"] for epoch in self.history]
        return max(number for number, score in enumerate(scores, 1) if score >= max(scores) - margin)

    @property
    def best_epoch(self) -> int:
        return self.last_within(self.margin)


def _seed(settings: Settings, epoch: int) -> None:
    """Each epoch has a seed of its own, so a resumed run needs no generator's state. Epoch 0 starts the weights."""
    torch.manual_seed(int(np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]))


def step(
    network: Any,
    optimizers: list[Optimizer],
    documents: Batch | Tensor,
    targets: Targets,
    scale: float,
    floor: float = 0.0,
) -> Tensor:
    """One update, with the arguments of `Network.loss`. Returns the loss before it."""
    loss = network.loss(documents, targets, scale, floor)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


class Trainer:
    """Trains a classifier that is already on its device, an epoch at a time.

    The optimizers change `self.network`. In the paper's recipe that is the classifier's. In the fast one it is a copy,
    and the classifier holds its average over time, which does what a falling rate does and needs no fixed end.
    """

    def __init__(
        self,
        classifier: Classifier,
        run: Run,
        corpus: Corpus,
        validation: Corpus | None = None,
        numbered: tuple[Lists, list[str]] | None = None,
    ) -> None:
        self.classifier, self.run = classifier, run
        settings, self.network = classifier.settings, classifier.network
        table = self.network.embedding.requires_grad_(not (run.vectors or settings.encoder))
        table.sparse = True
        if settings.recipe != "paper":
            frozen = {id(weight): weight for weight in self.network.parameters() if not weight.requires_grad}
            self.network = copy.deepcopy(self.network, frozen)
        self.learner = Learner(self.network, settings.precision)
        self.optimizers = optimizers_for(self.network, settings)

        generator = torch.Generator().manual_seed(settings.seed)
        training = torch.randperm(len(corpus.texts), generator=generator).numpy()
        if validation is None:
            held_out, training = np.split(training, [min(settings.validation_size, max(1, len(training) // 5))])
            validation = Corpus([corpus.texts[i] for i in held_out], [corpus.labels[i] for i in held_out])
        self.validation = validation
        if settings.recipe != "paper" and not run.history:
            run.margin = 1 / len(validation.texts)  # one document's luck must not undo an epoch's learning
        documents, words = numbered or Lists.number(map(classifier.words, corpus.texts))
        self.documents, self.spellings = documents[training], classifier.vocabulary.spell(words)
        if settings.word_drop:
            draws = torch.rand(len(self.documents.values), generator=generator)
            self.documents = self.documents.where((draws >= settings.word_drop).numpy())
        self.labels = Lists.number(corpus.labels, classifier.label_counts)[0][training]
        self.steps_per_epoch = math.ceil(len(training) / settings.batch_size)

    @property
    def finished(self) -> bool:
        settings, done = self.classifier.settings, len(self.run.history)
        return done >= settings.epochs or (done > 0 and 0 < settings.patience <= done - self.run.last_within(0))

    def shuffle(self) -> list[np.ndarray]:
        """The documents of each batch of an epoch."""
        size, order = self.classifier.settings.batch_size, torch.randperm(len(self.documents)).numpy()
        if not self.classifier.settings.reads_order:
            return np.split(order, range(size, len(order), size))
        order = order[np.lexsort((self.documents.lengths[order], np.arange(len(order)) // (SORTED_AT_ONCE * size)))]
        batches = np.split(order, range(size, len(order), size))
        return [batches[number] for number in torch.randperm(len(batches)).tolist()]

    def update(self, chosen: np.ndarray) -> Tensor:
        """A step on these documents. Returns the mean loss of a document's label."""
        classifier, settings, mine = self.classifier, self.classifier.settings, self.learner.share(chosen)
        batch, labels = classifier.pack(self.documents[mine], self.spellings), self.labels[mine]
        targets = Targets(torch.from_numpy(labels.owners), torch.from_numpy(labels.values).long()).to(classifier.device)
        pairs = len(chosen) * len(classifier.label_counts)
        scale = 1 / pairs if settings.recipe == "paper" else 1.0
        return step(self.learner, self.optimizers, batch, targets, scale, settings.gradient_floor) / (scale * pairs)

    def _averages(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight that has an average: its name, that average, and itself."""
        weights = self.network.state_dict(keep_vars=True)
        for name, average in self.classifier.network.state_dict(keep_vars=True).items():
            if average is not weights[name]:
                yield name, average.data, weights[name].data

    def steps(self) -> Iterator[Tensor]:
        """The next epoch's updates, yielding each loss."""
        done, total = len(self.run.history), self.steps_per_epoch
        _seed(self.classifier.settings, done + 1)
        self.network.train()
        snapshots, batches = min(SNAPSHOTS, total), self.shuffle()
        self.learner.reseed()
        for number, chosen in enumerate(batches):
            loss, taken = self.update(chosen), number * snapshots // total
            if (number + 1) * snapshots // total > taken:
                for _, average, weight in self._averages():
                    average.lerp_(weight, RECENCY / (RECENCY + done * snapshots + taken))
                if decay := self.classifier.settings.word_decay:
                    cast(RowAdagrad, self.optimizers[0]).decay(decay / snapshots)
            yield loss

    def epoch(self) -> dict[str, float]:
        """Trains and validates, and adds the result to the run's history."""
        number = len(self.run.history) + 1
        title = f"epoch {number}/{self.classifier.settings.epochs}"
        hidden = None if self.learner.first else True  # None shows the bar on a terminal alone
        losses = tqdm(self.steps(), title, self.steps_per_epoch, leave=False, unit="batch", disable=hidden)
        loss = self.learner.whole(torch.stack(list(losses)).mean())
        extremes = (torch.stack(weight.aminmax()) for weight in self.network.parameters() if weight.requires_grad)
        if not (math.isfinite(loss) and all(pair.isfinite().all() for pair in extremes)):
            raise SettingError(
                f"training diverged in epoch {number}, which was not saved; try a lower {{}}", "learning_rate"
            )
        scores = self.learner.agree(lambda: self.classifier.evaluate(self.validation))
        self.run.history.append({"steps": number * self.steps_per_epoch, "loss": loss, **scores})
        return self.run.history[-1]

    def state(self) -> dict[str, Tensor]:
        """What the next epoch starts from, beside the best epoch's classifier, which may already be the average."""
        state = save_state(self.network, self.optimizers)
        if self.run.best_epoch < len(self.run.history):
            state.update({f"{name}/average": average for name, average, _ in self._averages()})
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        load_state(self.network, self.optimizers, state)
        if self.run.best_epoch < len(self.run.history):
            for name, average, _ in self._averages():
                average.copy_(state[f"{name}/average"])


def start(
    options: Mapping[str, Any],
    corpus: Corpus,
    validation: Corpus | None = None,
    vector_file: Path | None = None,
    backend: str = "auto",
    device: torch.device | str = "cpu",
) -> Trainer:
    """A new run. `options` are the settings that the user gave, and vectors set the embedding's width."""
    if validation is None and len(corpus.texts) < 2:
        raise InputError("training needs at least 2 documents, since one is held out for validation")
    pretrained.check(options, bool(vector_file))
    given = recipes.given_settings(options, bool(vector_file))
    label_counts = dict(sorted(Counter(label for labels in corpus.labels for label in labels).items()))
    run = Run(corpus.digest(), None, 0, validation=validation.digest() if validation else None)
    if given.encoder:
        _seed(given, 0)
        on_encoder = pretrained.start(options, label_counts, len(corpus.texts), backend)
        on_encoder.network.to(device)
        return Trainer(on_encoder, run, corpus, validation)
    documents, words = Lists.number(split_words(text, given.max_length, given.words) for text in corpus.texts)
    if not words:
        raise InputError("the training texts hold no word")
    word_counts = Counter(dict(zip(words, np.bincount(documents.values).tolist(), strict=True)))
    counts = recipes.Counts(len(documents), len(label_counts), word_counts)
    settings, vocabulary = recipes.choose(options, counts, bool(vector_file))
    found = vectors.read_vectors(vector_file, vocabulary.tokens, settings.words) if vector_file else {}
    if found:
        settings = replace(settings, embedding_dim=len(next(iter(found.values()))))
    _seed(settings, 0)
    network = build(settings, len(vocabulary), len(label_counts), backend)
    classifier = Classifier(settings, vocabulary, label_counts, len(documents), network)
    recipes.initialize(classifier, found)
    network.to(device)
    run.vectors, run.words_with_vectors = vectors.digest(found) if found else None, len(found)
    return Trainer(classifier, run, corpus, validation, (documents, words))


def resume(
    classifier: Classifier, run: Run, state: Mapping[str, Tensor], corpus: Corpus, validation: Corpus | None = None
) -> Trainer:
    """Goes on from the best epoch's classifier and the last epoch's `Trainer.state()`."""
    trainer = Trainer(classifier, run, corpus, validation)
    trainer.restore(state)
    return trainer
