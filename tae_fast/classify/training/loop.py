"""The paper's training (its section 5.4), the same for all eight models."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from tae_fast.classify.data import vectors
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.data.corpus import Corpus
from tae_fast.classify.errors import InputError
from tae_fast.classify.settings import Settings, build
from tae_fast.classify.data.vocabulary import Vocabulary, pad_batch
from tae_fast.classify.data.words import split_words


@dataclass
class Run:
    """What a training run learns from, and how far it has come."""

    corpus: str  # a digest of the training files
    vectors: str | None  # a digest of the frozen vectors; None where they are learned
    words_with_vectors: int
    history: list[dict[str, float]] = field(default_factory=list)  # for each epoch: steps, loss, validation scores

    @property
    def best_epoch(self) -> int:
        """By validation nDCG@5, counted from 1. Of equals, the later."""
        return max((epoch["nDCG@5"], number) for number, epoch in enumerate(self.history, 1))[1]


def _seed(settings: Settings, epoch: int) -> None:
    """Each epoch has a seed of its own, so a resumed run needs no generator's state. Epoch 0 starts the weights."""
    torch.manual_seed(int(np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]))


def start(settings: Settings, corpus: Corpus, vector_file: Path | None, backend: str) -> tuple[Classifier, Run]:
    """An untrained classifier, on the CPU. Vectors set the embedding's width."""
    if len(corpus.texts) < 2:
        raise InputError("training needs at least 2 documents, since one is held out for validation")
    documents = (split_words(text, settings.max_length) for text in corpus.texts)
    vocabulary = Vocabulary.most_frequent(documents, settings.vocabulary_size)
    if not vocabulary.words:
        raise InputError("the training texts hold no word")
    label_counts = dict(sorted(Counter(label for labels in corpus.labels for label in labels).items()))
    found = vectors.read_vectors(vector_file, vocabulary.tokens) if vector_file else {}
    if found:
        settings = replace(settings, embedding_dim=len(next(iter(found.values()))))
    _seed(settings, 0)
    network = build(settings, len(vocabulary), len(label_counts), backend)
    if found:
        network.embedding.weight.data = vectors.embedding_table(found, vocabulary)
    run = Run(corpus.digest(), vectors.digest(found) if found else None, len(found))
    return Classifier(settings, vocabulary, label_counts, len(corpus.texts), network), run


def adam(network: nn.Module, learning_rate: float) -> torch.optim.Adam:
    return torch.optim.Adam([p for p in network.parameters() if p.requires_grad], learning_rate, fused=True)


def step(network: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor, targets: Tensor) -> Tensor:
    """One update. Returns the loss before it."""
    loss = binary_cross_entropy_with_logits(network(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


class Trainer:
    """Trains a classifier that is already on its device, an epoch at a time."""

    def __init__(self, classifier: Classifier, run: Run, corpus: Corpus) -> None:
        self.classifier, self.run = classifier, run
        settings, network = classifier.settings, classifier.network
        network.embedding.requires_grad_(run.vectors is None)
        self.optimizer = adam(network, settings.learning_rate)
        self.parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}

        generator = torch.Generator().manual_seed(settings.seed)
        order = torch.randperm(len(corpus.texts), generator=generator).tolist()
        held_out = min(settings.validation_size, max(1, len(order) // 5))
        validation, training = order[:held_out], order[held_out:]
        self.validation = Corpus([corpus.texts[i] for i in validation], [corpus.labels[i] for i in validation])
        documents = (classifier.encode(corpus.texts[i]) for i in training)
        self.documents = [doc[torch.rand(len(doc), generator=generator) >= settings.word_drop] for doc in documents]
        columns = {label: column for column, label in enumerate(classifier.label_counts)}
        self.targets = [[columns[label] for label in corpus.labels[i]] for i in training]
        self.steps_per_epoch = math.ceil(len(training) / settings.batch_size)

    def steps(self) -> Iterator[Tensor]:
        """The next epoch's updates, yielding each loss."""
        classifier, device = self.classifier, self.classifier.device
        _seed(classifier.settings, len(self.run.history) + 1)
        classifier.network.train()
        for indices in torch.randperm(len(self.documents)).split(classifier.settings.batch_size):
            batch = indices.tolist()
            targets = torch.zeros(len(batch), len(classifier.label_counts))
            for row, index in zip(targets, batch, strict=True):
                row[self.targets[index]] = 1
            tokens = pad_batch([self.documents[index] for index in batch])
            yield step(classifier.network, self.optimizer, tokens.to(device), targets.to(device))

    def epoch(self) -> dict[str, float]:
        """Trains and validates, and adds the result to the run's history."""
        number = len(self.run.history) + 1
        title = f"epoch {number}/{self.classifier.settings.epochs}"
        losses = tqdm(self.steps(), title, self.steps_per_epoch, leave=False, unit="batch", disable=None)
        loss = torch.stack(list(losses)).mean().item()
        if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in self.parameters.values())):
            raise InputError(f"training diverged in epoch {number}, which was not saved; try a lower --learning-rate")
        scores = self.classifier.evaluate(self.validation)
        self.run.history.append({"steps": number * self.steps_per_epoch, "loss": loss, **scores})
        return self.run.history[-1]

    def state(self) -> dict[str, Tensor]:
        """What the next epoch starts from: the trained weights and Adam's state for each."""
        return {
            f"{name}/{part}": tensor
            for name, weight in self.parameters.items()
            for part, tensor in {"weight": weight, **self.optimizer.state[weight]}.items()
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        moments = {}
        for index, (name, weight) in enumerate(self.parameters.items()):
            weight.copy_(state[f"{name}/weight"])
            moments[index] = {part: state[f"{name}/{part}"].clone() for part in ("step", "exp_avg", "exp_avg_sq")}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
