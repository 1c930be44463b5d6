"""The training loop, which is the same for every network and recipe."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tae_fast.backends.cpu_products import allowing_tf32
from tae_fast.classify import devices
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import SettingError
from tae_fast.classify.metrics import CUTOFFS, Propensity, measure
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.networks.scorer import NetworkScorer
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage.format import Description
from tae_fast.classify.training import recipes
from tae_fast.classify.training.calibrating import calibrate, frequency_slope, level_kept, top_scores
from tae_fast.classify.training.learner import Learner
from tae_fast.classify.training.name_indexing import index_names
from tae_fast.classify.training.name_weights import fit_names
from tae_fast.classify.training.optimizers import RowAdagrad
from tae_fast.classify.training.progress import Say, shown
from tae_fast.classify.training.shortlist import Shortlists
from tae_fast.classify.training.splitting import Split, lone_labels

SORTED_AT_ONCE = 16  # For a network that pads, the documents of this many batches are sorted by length together.
SNAPSHOT_STEPS = 128  # The moving average takes in the weights after each epoch, and at least this often.
RECENCY = 3  # A snapshot is one update of the average. The n-th has a weight of about n ** (RECENCY - 1) in it.
BEST_EPOCH_SNAPSHOTS = 6  # While the held-out documents are learned, the best epoch counts as this many snapshots.
LEVEL_TEXTS = 300  # This many training texts measure how far learning the held-out documents shifts all logits.
DIVERGED = 10.0  # A run has diverged if its loss is this many times that of guessing by the labels' frequencies.
HELD_OUT_EPOCH = 1 << 32  # The passes over the held-out documents are seeded as the epoch of this number.


def seeded(settings: Settings, epoch: int, device: torch.device) -> torch.Generator:
    """Each epoch has a seed of its own, so a resumed run needs no generator's state. Epoch 0 starts the weights."""
    return devices.seed(int(np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]), device)


def label_frequencies(description: Description) -> Tensor:
    """For each label, the share of the training documents that have it."""
    return torch.tensor(list(description.label_counts.values())) / description.documents


def _permuted(values: np.ndarray, generator: torch.Generator) -> np.ndarray:
    return values[torch.randperm(len(values), generator=generator).numpy()]


def _in_batches(documents: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(documents, range(size, len(documents), size))


class Weight(NamedTuple):
    """A tensor of the state dict that training changes. Without averaging, its two copies are the same memory."""

    name: str
    average: Tensor  # This copy is in `Trainer.model`.
    current: Tensor  # This copy is in `Trainer.network`.


class Trainer:
    """Trains a model an epoch at a time, and then finishes it.

    The optimizers change `self.network`. What is validated and saved is `self.model`. Where the recipe averages, that
    is a moving average of the network, which does what a falling learning rate does but needs no fixed end. Otherwise
    the two are one object.
    """

    def __init__(
        self,
        description: Description,
        vocabulary: Vocabulary,
        model: WordNetwork,
        corpus: Corpus,
        split: Split,
        texts: Texts | None = None,
    ) -> None:
        """`model` is already on its device. `texts` are those of `corpus`, if they are already split into words."""
        settings = self.settings = description.settings
        self.description, self.run, self.vocabulary = description, description.run, vocabulary
        self.recipe = recipes.BY_NAME[settings.recipe]
        self.model = self.network = model.eval()
        model.embedding.requires_grad_(not (self.run.vectors or settings.encoder))
        if self.recipe.averages:
            shared = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
            # `to` lets a layer lay out its weights again as its kernels want them, which a copy loses.
            self.network = copy.deepcopy(model, shared).to(self.device)
        self.learner = Learner(self.network, settings.precision)
        self.optimizers = self.recipe.optimizers(self.network, settings)
        self.best: dict[str, Tensor] = {}  # The best epoch's `_weights`, on the CPU.
        self._has_cache = False

        self.split = split
        self.lone_labels = lone_labels(corpus, split) - description.label_names.keys()
        self.steps_per_epoch = math.ceil(len(split.training) / settings.batch_size)
        self.level_documents = corpus.select(split.training[:LEVEL_TEXTS].tolist())
        self.labels = Lists.number(corpus.labels, description.label_counts)[0]
        texts = texts or Texts.read(corpus.texts, vocabulary)
        self.name_index = index_names(description, vocabulary, texts, corpus.labels, split.training)
        if settings.word_drop:
            draws = np.random.default_rng(settings.seed).random(len(texts.tokens.values))
            texts = replace(texts, tokens=texts.tokens.where(draws >= settings.word_drop))
        self.documents, self.cuts = Documents.of(texts, vocabulary, settings), texts.cuts
        # A GPU multiplies all labels faster than it picks some.
        self.gradient_floor = settings.gradient_floor if self.device.type == "cpu" else 0.0
        self.shortlists = None
        if self.gradient_floor and 0 < settings.shortlist < model.head.out_features:
            self.shortlists = Shortlists(label_frequencies(description).numpy(), settings.shortlist, model.head.groups)

    def classifier(self) -> Classifier:
        """The model as a classifier. It shares the model's weights, and so follows further training."""
        return Classifier(self.description, NetworkScorer(self.model, self.vocabulary, self.settings))

    @property
    def device(self) -> torch.device:
        return self.model.head.weight.device

    @property
    def finished(self) -> bool:
        """Whether the run has had all its epochs, or has gone `patience` epochs without a better one."""
        scores, patience = [epoch["nDCG@5"] for epoch in self.run.history], self.settings.patience
        since_better = len(scores) - 1 - scores.index(max(scores)) if scores else 0
        return len(scores) >= self.settings.epochs or 0 < patience <= since_better

    @property
    def learns_held_out(self) -> bool:
        return bool(self.settings.final_passes and len(self.split.held_out))

    def _weights(self) -> Iterator[Weight]:
        current = self.network.state_dict(keep_vars=True)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                yield Weight(name, tensor.data, current[name].data)

    def shuffle(self, documents: np.ndarray, generator: torch.Generator) -> list[np.ndarray]:
        """The documents with these indices, in random batches."""
        size, order = self.settings.batch_size, _permuted(documents, generator)
        if not self.settings.reads_order:
            return _in_batches(order, size)
        lengths = self.documents.tokens.lengths[order]
        batches = _in_batches(order[np.lexsort((lengths, np.arange(len(order)) // (SORTED_AT_ONCE * size)))], size)
        return [batches[number] for number in _permuted(np.arange(len(batches)), generator)]

    def update(self, chosen: np.ndarray, generator: torch.Generator) -> Tensor:
        """Takes a step on the `chosen` documents. Returns the mean loss of a pair of a document and a label."""
        mine = self.learner.share(chosen)
        labels, pairs = self.labels[mine], len(chosen) * len(self.description.label_counts)
        targets = Targets(torch.from_numpy(labels.owners), torch.from_numpy(labels.values).long())
        if self.shortlists:
            targets = self.shortlists.draw(targets, generator)
        batch, scale = Batch.of(self.documents, mine), self.recipe.loss_scale(pairs)
        with randomness.using(generator), allowing_tf32() if self.recipe.allows_tf32 else nullcontext():
            loss, row_gradients = self.learner.backward(batch, targets, scale, self.gradient_floor)
        for optimizer in self.optimizers.each():
            optimizer.step(row_gradients)
        return loss / (scale * pairs)

    def _steps(
        self, batches: list[np.ndarray], generator: torch.Generator, snapshots: range, epochs: float
    ) -> Iterator[Tensor]:
        """Takes a step on each batch, and yields its loss.

        The `snapshots` with these numbers are spread evenly over the steps. At each, the average takes in the current
        weights, and the word vectors decay: over all the steps, by as much as in so many `epochs`.
        """
        self.network.train()
        generator = self.learner.own_generator(generator)
        decay, words = self.settings.word_decay * epochs / len(snapshots), self.optimizers.words
        for number, chosen in enumerate(batches):
            loss, taken = self.update(chosen, generator), number * len(snapshots) // len(batches)
            if (number + 1) * len(snapshots) // len(batches) > taken:
                for weight in self._weights() if self.recipe.averages else ():
                    weight.average.lerp_(weight.current, RECENCY / (RECENCY + snapshots[taken]))
                if decay and isinstance(words, RowAdagrad):
                    words.decay(decay)
            yield loss
        self.network.eval()

    def steps(self) -> Iterator[Tensor]:
        """Takes the next epoch's steps, and yields each loss."""
        done, each = len(self.run.history), math.ceil(self.steps_per_epoch / SNAPSHOT_STEPS)
        generator = seeded(self.settings, done + 1, self.device)
        batches = self.shuffle(self.split.training, generator)
        return self._steps(batches, generator, range(done * each, (done + 1) * each), epochs=1)

    def _fill_cache(self, say: Say | None) -> None:
        """Lets frozen layers see each text once. The batches are fixed, so a resumed run rounds as the first did."""
        if self._has_cache or not self.model.wants_cache:
            return
        self._has_cache, training = True, self.split.training
        by_length = training[self.documents.tokens.lengths[training].argsort(kind="stable")]
        batches = (Batch.of(self.documents, chosen) for chosen in _in_batches(by_length, self.settings.batch_size))
        scorer = NetworkScorer(self.model, self.vocabulary, self.settings)
        validation, _ = scorer.read([self.vocabulary.split(text)[0] for text in self.split.validation.texts])
        validating = [batch for _, batch in scorer.batches(validation)]
        for batch in shown(chain(batches, validating), "encoding", self.steps_per_epoch + len(validating), say):
            if batch.longest and not self.model.cache_states(batch):
                break

    def _run_steps(self, steps: Iterator[Tensor], title: str, total: int, say: Say | None, when: str) -> float:
        """Runs `total` steps under this title, and returns their mean loss. If they diverge, the error says `when`."""
        self._fill_cache(say)
        losses = torch.stack(list(shown(steps, title, total, say)))
        loss, first_loss = self.learner.batch_losses(torch.stack([losses.mean(), losses[0]]))
        self._round_tables()
        frequencies = label_frequencies(self.description).clamp(max=1 - 1 / (self.description.documents + 1))
        loss_of_guessing = (torch.special.entr(frequencies) + torch.special.entr(1 - frequencies)).mean().item()
        limit = max(DIVERGED * loss_of_guessing, 2 * (self.run.history[0]["loss"] if self.run.history else first_loss))
        sums = torch.stack([weight.average.sum().float() for weight in self._weights()])
        if not (loss <= limit < math.inf and sums.isfinite().all()):
            raise SettingError(f"training diverged {when}, which was not saved; try a lower {{}}", "learning_rate")
        return loss

    def _round_tables(self) -> None:
        """Rounds the model's two large tables to float16, so that validation sees the weights that are saved."""
        groups = self.model.parameter_groups()
        for table in groups.words + groups.labels if self.settings.half_tables else ():
            for rows in table.data.split(4096):
                rows.copy_(rows.half())

    def validate(self) -> dict[str, float]:
        classifier, validation = self.classifier(), self.split.validation
        _, columns = top_scores(classifier, validation.texts, max(CUTOFFS))
        rankings = classifier.ranker.labels[columns].tolist()
        return measure(validation.labels, rankings, Propensity(classifier.label_counts, self.description.documents))

    def epoch(self, say: Say | None = None) -> dict[str, float]:
        """Trains and validates for one epoch, and returns its entry in the run's history."""
        number = len(self.run.history) + 1
        title = f"epoch {number}/{self.settings.epochs}"
        loss = self._run_steps(self.steps(), title, self.steps_per_epoch, say, f"in epoch {number}")
        scores = self.learner.validate_once(self.validate)
        self.run.history.append({"steps": number * self.steps_per_epoch, "loss": loss, **scores})
        if self.run.best_epoch == number:
            for name, average, _ in self._weights():
                self.best[name] = self.best[name].copy_(average) if name in self.best else average.to("cpu", copy=True)
        return self.run.history[-1]

    def _learn_held_out(self, say: Say | None) -> None:
        """Trains on the held-out documents, mixed with as many training documents so that those are not forgotten."""
        passes, training, held_out = self.settings.final_passes, self.split.training, self.split.held_out
        for weight in self._weights():
            weight.current.copy_(weight.average)
        # The smaller the held-out share, the shorter the steps: full ones would add more noise than it is worth.
        for optimizer in self.optimizers.each():
            optimizer.slow_down(min(max(1, len(training) / (5 * len(held_out))), 4))
        generator = seeded(self.settings, HELD_OUT_EPOCH, self.device)
        others = np.resize(_permuted(training, generator), (passes, len(held_out)))
        batches = [batch for each in others for batch in self.shuffle(np.concatenate([held_out, each]), generator)]
        snapshots = range(BEST_EPOCH_SNAPSHOTS, BEST_EPOCH_SNAPSHOTS + passes)
        steps = self._steps(batches, generator, snapshots, epochs=others.size / len(training))
        self._run_steps(steps, "held-out documents", len(batches), say, "on the held-out documents")

    def _correct_frequency(self, classifier: Classifier) -> None:
        """Takes out of the head's bias a lean toward frequent or rare labels, if validation shows one."""
        bias = self.model.head.bias.data
        counts = np.bincount(self.labels[self.split.training].values, minlength=len(bias))
        found = self.learner.validate_once(lambda: {"slope": frequency_slope(classifier, self.split.unseen, counts)})
        bias.add_(torch.from_numpy(found["slope"] * np.log(np.maximum(counts, 1))).float().to(bias.device))

    def finish(self, say: Say | None = None) -> None:
        """Goes back to the best epoch, calibrates it on documents that it has not seen, and only then learns those."""
        for weight in self._weights():
            weight.average.copy_(self.best[weight.name])
        self._fill_cache(say)
        network_alone = self.classifier()
        if self.recipe.corrects_frequency and self.settings.calibrate:
            self._correct_frequency(network_alone)
        if self.learner.is_first:
            if self.name_index:
                name_index = fit_names(self.name_index, network_alone, self.split.unseen, self.lone_labels)
                self.description = self.description._replace(name_index=name_index)
            calibration = calibrate(self.classifier(), self.split.unseen, self.split.groups, self.lone_labels)
            self.description = self.description._replace(calibration=calibration)
        if self.learns_held_out:
            with level_kept(network_alone, self.model.head, self.level_documents):
                self._learn_held_out(say)
        self.model.clear_cache()

    def _optimizer_states(self) -> Iterator[tuple[str, Tensor]]:
        names: dict[Tensor, str] = {weight: name for name, weight in self.network.named_parameters()}
        for optimizer in self.optimizers.each():
            for weight, state in optimizer.state.items():
                yield from ((f"{names[weight]}/{part}", value) for part, value in state.items())

    def state(self) -> dict[str, Tensor]:
        """What resuming needs beside the folder's weights. Those are the best epoch's until `finish` changes them."""
        state, last_is_best = dict(self._optimizer_states()), self.run.best_epoch == len(self.run.history)
        for name, average, current in self._weights():
            state[f"{name}/weight"] = current
            if self.learns_held_out or average.dim() == 1:  # `finish` may change a bias in any case.
                state[f"{name}/best"] = self.best[name]
            if self.recipe.averages and not last_is_best:
                state[f"{name}/average"] = average
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads a `state` into a new trainer whose model has the folder's weights."""
        for name, value in self._optimizer_states():
            value.copy_(state.get(name, value))  # A weight that never had a gradient may have no state.
        last_is_best = self.run.best_epoch == len(self.run.history)
        for name, average, current in self._weights():
            best = state[f"{name}/best"] if self.learns_held_out else state.get(f"{name}/best", average)
            self.best[name] = best.to("cpu", copy=True)
            if self.recipe.averages:
                average.copy_(self.best[name] if last_is_best else state[f"{name}/average"])
            current.copy_(state[f"{name}/weight"])
