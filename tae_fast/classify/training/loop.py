"""The training loop, which is the same for every network and recipe."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from tae_fast.classify import devices
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.data.documents import Documents, Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import InputError, SettingError
from tae_fast.classify.metrics import CUTOFFS, Propensity, measure
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.head import Targets
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.networks.pretrained import Memory, PretrainedTAE
from tae_fast.classify.networks.scorer import NetworkScorer
from tae_fast.classify.settings import Settings
from tae_fast.classify.storage.format import Description
from tae_fast.classify.training import recipes
from tae_fast.classify.training.calibrating import calibrate, level_kept, top_scores
from tae_fast.classify.training.learner import Learner
from tae_fast.classify.training.optimizers import RowAdagrad
from tae_fast.classify.training.progress import Say, shown
from tae_fast.classify.training.shortlist import Shortlists

SORTED_AT_ONCE = 16  # batches, where documents of like lengths go together
PROBES = 300  # The level of the logits is measured on so many training texts.
RECENCY = 3  # snapshot n weighs in the average about as n ** (RECENCY - 1)
TIES = 20  # epochs in which a tie counts as progress: a few documents are soon all right, while the scores still grow
DIVERGED = 10.0  # times the loss of knowing nothing. A rate that is merely high overshoots by less, and recovers.


def seed(settings: Settings, epoch: int, device: torch.device) -> None:
    """Each epoch has a seed of its own, so a resumed run needs no generator's state. Epoch 0 starts the weights."""
    devices.seed(int(np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]), device)


def divide(count: int, settings: Settings, hold_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """The documents that the epochs learn from, and those that are held out for validation."""
    if hold_out and count < 2:
        raise InputError("training needs at least 2 documents, since one is held out for validation")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(settings.seed)).numpy()
    held = min(settings.validation_size, max(1, count // 5)) if hold_out else 0
    return order[held:], order[:held]


def label_frequencies(description: Description) -> Tensor:
    """[labels]: the share of the training documents that have each."""
    return torch.tensor(list(description.label_counts.values())) / description.documents


class Trainer:
    """Trains a network that is already on its device, an epoch at a time, and then finishes it.

    The optimizers change `self.network`. What is validated and saved is `self.model`. Where the recipe averages, that
    is a moving average of the network, which does what a falling rate does and needs no fixed end. Otherwise the two
    are one object.
    """

    def __init__(
        self,
        description: Description,
        vocabulary: Vocabulary,
        model: WordNetwork,
        corpus: Corpus,
        validation: Corpus | None = None,
        texts: Texts | None = None,
    ) -> None:
        """`texts` are those of `corpus`, if they are already split."""
        self.description, self.vocabulary, self.model, self.network = description, vocabulary, model, model
        self.settings, self.run = settings, _ = description.settings, description.run
        self.recipe = recipes.BY_NAME[settings.recipe]
        self.network.eval().embedding.requires_grad_(not (self.run.vectors or settings.encoder))
        if self.recipe.averages:
            frozen = {id(weight): weight for weight in self.network.parameters() if not weight.requires_grad}
            self.network = copy.deepcopy(self.network, frozen)
            for lstm in (each for each in self.network.modules() if isinstance(each, nn.LSTM)):
                lstm.flatten_parameters()  # cuDNN wants them in one buffer, which a copy has lost
        self.learner = Learner(self.network, settings.precision)
        self.optimizers = self.recipe.optimizers(self.network, settings)
        self.best: dict[str, Tensor] = {}  # the best epoch's weights that change, on the host

        self.training, self.held_out = divide(len(corpus.texts), settings, validation is None)
        held_out = self.held_out.tolist()
        self.validation = validation or Corpus(
            [corpus.texts[i] for i in held_out], [corpus.labels[i] for i in held_out]
        )
        if not self.run.history:
            self.run.margin = self.recipe.margin(len(self.validation.texts))
        self.probes = [corpus.texts[i] for i in self.training[:PROBES].tolist()] * settings.damp_repeats
        texts = texts or Texts.read(corpus.texts, vocabulary)
        if settings.word_drop:
            draws = np.random.default_rng(settings.seed).random(len(texts.tokens.values))
            texts = replace(texts, tokens=texts.tokens.where(draws >= settings.word_drop))
        self.documents, self.cuts = Documents.of(texts, vocabulary, settings), texts.cuts
        self.labels = Lists.number(corpus.labels, description.label_counts)[0]
        self.steps_per_epoch = math.ceil(len(self.training) / settings.batch_size)
        head, self.shortlists = self.network.head, None
        if 0 < settings.shortlist < head.out_features:
            self.shortlists = Shortlists(label_frequencies(description).numpy(), settings.shortlist, head.groups)

    def classifier(self) -> Classifier:
        """The model as a classifier. It shares the model's weights, and so follows further training."""
        return Classifier(self.description, NetworkScorer(self.model, self.vocabulary, self.settings))

    @property
    def device(self) -> torch.device:
        return self.model.head.weight.device

    @property
    def finished(self) -> bool:
        settings, done = self.settings, len(self.run.history)
        if done >= settings.epochs or not (done and settings.patience):
            return done >= settings.epochs
        improved = 1 + int(np.argmax([epoch["nDCG@5"] for epoch in self.run.history]))
        return done - max(improved, min(self.run.last_within(0), TIES)) >= settings.patience

    def shuffle(self, documents: np.ndarray) -> list[np.ndarray]:
        """These documents in batches."""
        size, order = self.settings.batch_size, documents[torch.randperm(len(documents)).numpy()]
        if not self.settings.reads_order:
            return np.split(order, range(size, len(order), size))
        lengths = self.documents.tokens.lengths[order]
        order = order[np.lexsort((lengths, np.arange(len(order)) // (SORTED_AT_ONCE * size)))]
        batches = np.split(order, range(size, len(order), size))
        return [batches[number] for number in torch.randperm(len(batches)).tolist()]

    def update(self, chosen: np.ndarray) -> Tensor:
        """A step on these documents. Returns the mean loss of a document's label."""
        settings, head = self.settings, self.network.head
        mine = self.learner.share(chosen)
        labels, pairs = self.labels[mine], len(chosen) * len(self.description.label_counts)
        targets = Targets(torch.from_numpy(labels.owners), torch.from_numpy(labels.values).long())
        floor = settings.gradient_floor if head.weight.is_cpu else 0.0  # a GPU multiplies faster than it picks
        if floor and self.shortlists:
            targets = self.shortlists.draw(targets, len(mine))
        scale = self.recipe.loss_scale(pairs)
        loss = self.learner.learn(Batch.of(self.documents, mine), targets, scale, floor)
        for optimizer in self.optimizers.each():
            optimizer.step()
        return loss / (scale * pairs)

    def _weights(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each weight that training changes: its name, the model's, and the optimizers'. They may be the same."""
        own = self.network.state_dict(keep_vars=True)
        for name, weight in self.model.state_dict(keep_vars=True).items():
            if weight.requires_grad or not isinstance(weight, nn.Parameter):
                yield name, weight.data, own[name].data

    def _steps(self, batches: list[np.ndarray], snapshots: int, earlier: int, epochs: float) -> Iterator[Tensor]:
        """Updates that amount to so many `epochs`, yielding each loss. The average has had `earlier` snapshots."""
        self.network.train()
        self.learner.reseed()
        decay, words = self.settings.word_decay * epochs, self.optimizers.words
        for number, chosen in enumerate(batches):
            loss, taken = self.update(chosen), number * snapshots // len(batches)
            if (number + 1) * snapshots // len(batches) > taken:
                for _, average, weight in self._weights() if self.recipe.averages else ():
                    average.lerp_(weight, RECENCY / (RECENCY + earlier + taken))
                if decay and isinstance(words, RowAdagrad):
                    words.decay(decay / snapshots)
            yield loss
        self.network.eval()

    def steps(self) -> Iterator[Tensor]:
        """The next epoch's updates, yielding each loss."""
        settings, done = self.settings, len(self.run.history)
        seed(settings, done + 1, self.device)
        snapshots = min(settings.snapshots, self.steps_per_epoch)
        return self._steps(self.shuffle(self.training), snapshots, done * snapshots, 1)

    def _remember_states(self, say: Say | None) -> None:
        """A frozen encoder encodes each text once. The batches are fixed, so a resumed run rounds as the first did."""
        network, size = self.network, self.settings.batch_size
        if isinstance(network, PretrainedTAE) and network.backbone.frozen and network.memory is None:
            network.memory = self.model.memory = memory = Memory()  # type: ignore[assignment]
            order = self.training[self.documents.tokens.lengths[self.training].argsort(kind="stable")]
            batches = (Batch.of(self.documents, chosen) for chosen in np.split(order, range(size, len(order), size)))
            scorer = NetworkScorer(self.model, self.vocabulary, self.settings)
            validation, _ = scorer.read([self.vocabulary.split(text)[0] for text in self.validation.texts])
            validating = [batch for _, batch in scorer.batches(validation)]
            for batch in shown(chain(batches, validating), "encoding", self.steps_per_epoch + len(validating), say):
                if batch and batch.longest and not memory.add(network, batch):
                    break

    def _learn(self, steps: Iterator[Tensor], title: str, total: int, say: Say | None, when: str) -> float:
        """Runs the steps and returns their mean loss, unless that or a weight shows that training has diverged."""
        self._remember_states(say)
        losses = torch.stack(list(shown(steps, title, total, say)))
        loss, first = self.learner.whole(torch.stack([losses.mean(), losses[0]]))
        self._round_tables()
        chances = label_frequencies(self.description).clamp(max=1 - 1 / (self.description.documents + 1))
        ignorant = (torch.special.entr(chances) + torch.special.entr(1 - chances)).mean().item()
        sums = torch.stack([weight.sum().float() for _, weight, _ in self._weights()])
        limit = max(DIVERGED * ignorant, 2 * (self.run.history[0]["loss"] if self.run.history else first))
        if not (loss <= limit < math.inf and sums.isfinite().all()):
            raise SettingError(f"training diverged {when}, which was not saved; try a lower {{}}", "learning_rate")
        return loss

    def _round_tables(self) -> None:
        parts = self.model.parts()
        for table in parts.words + parts.labels if self.settings.half_tables else ():
            for rows in table.data.split(4096):
                rows.copy_(rows.half())

    def validate(self) -> dict[str, float]:
        classifier, truth = self.classifier(), self.validation.labels
        _, columns = top_scores(classifier, self.validation.texts, max(CUTOFFS))
        rankings = classifier.ranker.labels[columns].tolist()
        return measure(truth, rankings, Propensity(classifier.label_counts, self.description.documents))

    def epoch(self, say: Say | None = None) -> dict[str, float]:
        """Trains and validates, and adds the result to the run's history."""
        number = len(self.run.history) + 1
        title = f"epoch {number}/{self.settings.epochs}"
        loss = self._learn(self.steps(), title, self.steps_per_epoch, say, f"in epoch {number}")
        self.run.history.append(
            {"steps": number * self.steps_per_epoch, "loss": loss, **self.learner.agree(self.validate)}
        )
        if self.run.best_epoch == number:
            self.keep_as_best()
        return self.run.history[-1]

    def keep_as_best(self) -> None:
        for name, weight, _ in self._weights():
            self.best[name] = self.best[name].copy_(weight) if name in self.best else weight.to("cpu", copy=True)

    def _learn_held_out(self, say: Say | None) -> None:
        """From the best epoch on, among as many other documents, so that those are not forgotten.

        A few steps at the whole rate would bring back the noise that averaging took out. That is worth it only as far
        as the held-out documents are a large share.
        """
        settings, held_out = self.settings, self.held_out
        for _, average, weight in self._weights():
            weight.copy_(average)
        for optimizer in self.optimizers.each():
            optimizer.slow_down(min(max(1, len(self.training) / (5 * len(held_out))), 4))
        seed(settings, 1 << 32, self.device)
        others = self.training[torch.randperm(len(self.training)).numpy()]
        others = np.resize(others, (settings.final_passes, len(held_out)))
        batches = [batch for each in others for batch in self.shuffle(np.concatenate([held_out, each]))]
        # The best epoch stays in the average, as if it were two snapshots.
        steps = self._steps(batches, settings.final_passes, 2, others.size / len(self.training))
        self._learn(steps, "held-out documents", len(batches), say, "on the held-out documents")

    @property
    def learns_held_out(self) -> bool:
        return bool(self.settings.final_passes and len(self.held_out))

    def finish(self, say: Say | None = None) -> None:
        """Goes back to the best epoch, calibrates it on documents that it has not seen, and only then learns those."""
        for name, weight, _ in self._weights():
            weight.copy_(self.best[name])
        self._remember_states(say)
        if self.learner.first:
            calibration = calibrate(self.classifier(), self.validation.texts, self.validation.labels)
            self.description = self.description._replace(calibration=calibration)
        if self.learns_held_out:
            with level_kept(self.classifier(), self.model.head, self.probes):
                self._learn_held_out(say)
            self._round_tables()
        self.model.__dict__.pop("memory", None)
        for weight in self.model.parameters():
            weight.__dict__.pop("inbox", None)

    def _optimizer_states(self) -> Iterator[tuple[str, Tensor]]:
        names = {weight: name for name, weight in self.network.named_parameters()}
        for optimizer in self.optimizers.each():
            for weight, state in optimizer.state.items():
                yield from ((f"{names[weight]}/{part}", value) for part, value in state.items())  # type: ignore[index]

    def state(self) -> dict[str, Tensor]:
        """What going on needs beside the folder's weights, which are the best epoch's until the run is finished."""
        state, last_is_best = dict(self._optimizer_states()), self.run.best_epoch == len(self.run.history)
        for name, average, weight in self._weights():
            state[f"{name}/weight"] = weight
            if self.learns_held_out:
                state[f"{name}/best"] = self.best[name]
            if self.recipe.averages and not last_is_best:
                state[f"{name}/average"] = average
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Into a trainer whose model has the folder's weights."""
        for name, value in self._optimizer_states():
            value.copy_(state.get(name, value))  # a weight that never had a gradient may have no state
        last_is_best = self.run.best_epoch == len(self.run.history)
        for name, average, weight in self._weights():
            self.best[name] = state[f"{name}/best"] if self.learns_held_out else average.to("cpu", copy=True)
            if self.recipe.averages:
                average.copy_(self.best[name] if last_is_best else state[f"{name}/average"])
            weight.copy_(state[f"{name}/weight"])
