"""Training under torchrun. Each process, or *rank*, takes a share of every batch, and all make the same update.

The first rank does all that a lone process does. It also sends its trainer to the others, which touch no file.
"""

import gc
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tae_fast.classify import devices
from tae_fast.classify.errors import SettingError
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.networks.network import Normalize
from tae_fast.classify.networks.rows import RowGradient, RowGradients
from tae_fast.classify.training.learner import Learner
from tae_fast.classify.training.loop import Trainer
from tae_fast.classify.training.optimizers import RowOptimizer

LONGEST_WAIT = timedelta(hours=2)  # The others wait while the first rank reads the corpus, validates or saves.


def _from_first(value: Any) -> Any:
    """The first rank's `value`, on every rank."""
    box = [value]
    dist.broadcast_object_list(box, 0, device=torch.device("cpu"))
    return box[0]


def _summed(tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _gathered(tensor: Tensor) -> Tensor:
    """Every rank's `tensor`, stacked."""
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def _mean_over_ranks(gradient: RowGradient) -> RowGradient:
    """NCCL cannot add sparse tensors, so each rank gathers all rows, padded to one count."""
    rows, values = gradient.summed()
    counts = _gathered(torch.tensor(len(rows))).tolist()
    most = max(1, *counts)
    all_rows = _gathered(nn.functional.pad(rows, (0, most - len(rows))))
    all_values = _gathered(nn.functional.pad(values, (0, 0, 0, most - len(rows))))
    sources = (torch.arange(most) < torch.tensor(counts)[:, None]).flatten().nonzero()[:, 0]
    weights = torch.full((len(sources),), 1 / len(counts))
    return RowGradient(all_rows.flatten()[sources], sources, weights, all_values.flatten(0, 1))


class _Sum(torch.autograd.Function):
    """The sum over the ranks. Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return _summed(tensor)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return _summed(grad)


class _Dense(nn.Module):
    """What DistributedDataParallel sees: the loss, and only the weights whose gradients are dense."""

    def __init__(self, loss: Callable[..., Tensor], weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.loss, self.weights = loss, nn.ParameterList(weights)

    def forward(self, *arguments: Any) -> Tensor:
        return self.loss(*arguments)


class Replica(Learner):
    """One rank's learner. Gradients are averaged over the ranks, so each rank's loss is scaled up by their number."""

    def __init__(self, trainer: Trainer) -> None:
        settings, network = trainer.settings, trainer.network
        super().__init__(network, settings.precision)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.is_first = self.rank == 0
        self.tables = [each.table for each in trainer.optimizers.each() if isinstance(each, RowOptimizer)]
        sparse = set(self.tables)
        dense = [weight for weight in network.parameters() if weight.requires_grad and weight not in sparse]
        self.parallel = nn.parallel.DistributedDataParallel(_Dense(super().loss, dense))
        for module in network.modules():
            if isinstance(module, Normalize):
                module.whole_batch = self._whole_batch

    def own_generator(self, shared: torch.Generator) -> torch.Generator:
        """With the shared generator, dropout would draw the same masks on every rank."""
        return devices.seed(int(torch.randint(1 << 62, (self.ranks,), generator=shared)[self.rank]), self.device)

    def share(self, chosen: np.ndarray) -> np.ndarray:
        """Every rank must take part in every step. Where a batch is too small to go round, each takes all of it."""
        self.copies = self.ranks if len(chosen) < self.ranks else 1
        mine = chosen if self.copies > 1 else chosen[self.rank :: self.ranks]
        self.sizes = len(mine), len(chosen)
        return mine

    def _whole_batch(self, total: Tensor, count: int) -> tuple[Tensor, int]:
        mine, whole = self.sizes
        return _Sum.apply(total.float()) / self.copies, count // mine * whole

    def loss(self, documents: Batch, targets: Targets, scale: float, floor: float) -> Tensor:
        return self.parallel(documents, targets, scale * self.ranks / self.copies, floor)

    def backward(self, documents: Batch, targets: Targets, scale: float, floor: float) -> tuple[Tensor, RowGradients]:
        loss, row_gradients = super().backward(documents, targets, scale, floor)
        for table in self.tables:
            if table in row_gradients:
                row_gradients[table] = _mean_over_ranks(row_gradients[table])
            elif table.grad is not None:
                table.grad = _summed(table.grad).div_(self.ranks)
        return loss, row_gradients

    def batch_losses(self, losses: Tensor) -> list[float]:
        return (_summed(losses) / self.ranks).tolist()

    def validate_once(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        return _from_first(validate() if self.is_first else None)


def launched() -> bool:
    """Whether torchrun started this process as one of several."""
    return dist.is_available() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


def own_device(name: str | None) -> str:
    """This rank's device, given the user's choice. On each machine, rank n takes GPU n."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", "cuda"):
        raise SettingError(
            f"under torchrun, {{}} is cpu or cuda, not {name}; CUDA_VISIBLE_DEVICES picks GPUs", "device"
        )
    return f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" else name


def join(device: torch.device) -> bool:
    """Joins the process group. Returns whether this is the first rank, which is to `lead`. The others `follow`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, rank, ranks = next(dist.rendezvous("env://", timeout=LONGEST_WAIT))
    # After a restart, torchrun's store still has the dead ranks' addresses. Each machine counts restarts by itself.
    if int(os.environ["LOCAL_WORLD_SIZE"]) == ranks:
        store = dist.PrefixStore(f"restart {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=LONGEST_WAIT, world_size=ranks, rank=rank, store=store)
    return rank == 0


def _leave(replica: Replica | None) -> None:
    """Ends this rank's part in the process group.

    Whoever frees the group last waits for gloo's threads, which may be waiting for Python's interpreter lock.
    `destroy_process_group` releases that lock meanwhile. DistributedDataParallel would hang, so it is deleted first.
    """
    if replica:
        del replica.parallel
        gc.collect()
    dist.destroy_process_group()


@contextmanager
def lead() -> Iterator[Callable[[Trainer], int]]:
    """For the first rank. Yields a function that sets the other ranks to work on a trainer, and counts the ranks."""
    waiting, replica = True, None

    def enlist(trainer: Trainer) -> int:
        nonlocal waiting, replica
        torch.save(trainer, stream := io.BytesIO())  # Unlike a plain pickle, this can be loaded onto another GPU.
        waiting = False
        _from_first(stream.getvalue())
        trainer.learner = replica = Replica(trainer)
        return dist.get_world_size()

    try:
        yield enlist
    except Exception as error:
        if waiting:  # The others leave in silence, so that a mistake in the input is reported once.
            _from_first(None)
        if waiting or isinstance(error, SettingError):  # Otherwise the others are in a step, and this could hang.
            _leave(replica)
        raise
    _leave(replica)


def _onto(device: torch.device) -> Callable[[Any, str], Any]:
    """What the first rank has on its GPU goes to this rank's, and what it has on the host stays there."""
    return lambda storage, place: storage if place == "cpu" else storage.to(device=device)


def follow(device: torch.device) -> None:
    """For every other rank. Receives the trainer, and trains in step with the first rank."""
    replica = None
    if pickled := _from_first(None):
        trainer = torch.load(io.BytesIO(pickled), _onto(device), weights_only=False)
        del pickled
        with devices.repeatable(device):
            trainer.learner = replica = Replica(trainer)
            with suppress(SettingError):  # The first rank reports that training diverged.
                while not trainer.finished:
                    trainer.epoch()
                trainer.finish()
    _leave(replica)
