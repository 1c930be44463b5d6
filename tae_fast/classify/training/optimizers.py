"""What changes the weights: the optimizers of each recipe, and their state as plain tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer, SparseAdam

from tae_fast.classify.networks.batch import sparse_rows
from tae_fast.classify.settings import Settings

# RowAdagrad's rate, as a multiple of Adam's, and its epsilon, for a loss that is summed over documents and labels.
WORDS = 25, 0.3
LABELS = 20, 0.1
TRANSFORMER = 0.1  # its share of the rate: at the whole, with no warm-up, BertXML collapses


class RowAdagrad(Optimizer):
    """Adagrad with one sum of squares for each row of a matrix, not one for each number.

    A row without a gradient costs nothing, there are no moments to read and write, and the steps shrink by themselves,
    so that no schedule has to know when training will end. It uses up the gradients.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["eps"])

    @torch.no_grad()
    def decay(self, strength: float) -> None:
        """Follows the gradient of `strength` / 2 times the sum of squares, at each row's own rate, after some steps.

        A row that has had little gradient shrinks most. This passes over every row, so it is for once in many steps.
        """
        for group in self.param_groups:
            for weight in group["params"]:
                rates = group["lr"] / (self.state[weight]["squares"].sqrt() + group["eps"])
                weight *= (-strength * rates).exp()[:, None]

    def _update(self, weight: Tensor, grad: Tensor, lr: float, eps: float) -> None:
        if not self.state[weight]:
            self.state[weight]["squares"] = weight.new_zeros(len(weight))
        squares = self.state[weight]["squares"]
        rows: Any = slice(None)
        if sparse := grad.is_sparse:
            if not (grad._indices()[0].diff() > 0).all():  # autograd forgets that a gradient was coalesced
                grad = grad.coalesce()
            rows, grad = grad._indices()[0], grad._values()
        squares[rows] += torch.linalg.vector_norm(grad, dim=1).square_() / weight.shape[1]
        grad *= (-lr / (squares[rows].sqrt() + eps))[:, None]
        weight += sparse_rows(rows, grad, weight.shape) if sparse else grad


def optimizers_for(network: Any, settings: Settings) -> list[Optimizer]:
    """Each trained weight is in one of them. Learned word vectors have the first."""
    rate, found = settings.learning_rate, list[Optimizer]()
    tables = [each.weight for each in network.modules() if isinstance(each, nn.Embedding) and each.sparse]
    if tables := [weight for weight in tables if weight.requires_grad]:
        paper = settings.recipe == "paper"
        found.append(SparseAdam(tables, rate) if paper else RowAdagrad(tables, rate * WORDS[0], WORDS[1]))
    if settings.recipe != "paper":
        found.append(RowAdagrad([network.head.weight], rate * LABELS[0], LABELS[1]))
    if settings.encoder and not settings.freeze_encoder:
        found.append(Adam(network.backbone.parameters(), settings.encoder_learning_rate, fused=True))
    if settings.recipe != "paper" and settings.model in ("bertxml", "tae-bertxml") and not settings.encoder:
        others = "embedding.", "encoders.", "output.weight", "output.bias", "output.3."  # the vectors, TAE and the head
        layers = [weight for name, weight in network.named_parameters() if not name.startswith(others)]
        found.append(Adam(layers, rate * TRANSFORMER, fused=True))
    taken = {weight for optimizer in found for weight in optimizer.param_groups[0]["params"]}
    return [*found, Adam([p for p in network.parameters() if p.requires_grad and p not in taken], rate, fused=True)]


def _states(network: nn.Module, optimizers: list[Optimizer]) -> Iterable[tuple[str, Tensor, Optimizer]]:
    names: dict[Tensor, str] = {weight: name for name, weight in network.named_parameters()}
    return ((names[weight], weight, each) for each in optimizers for weight in each.param_groups[0]["params"])


def save_state(network: nn.Module, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    """The buffers and trained weights under "NAME/weight", and beside each the parts of its optimizer's state."""
    return {f"{name}/weight": buffer for name, buffer in network.named_buffers()} | {
        f"{name}/{part}": torch.as_tensor(value)
        for name, weight, optimizer in _states(network, optimizers)
        for part, value in {"weight": weight, **optimizer.state[weight]}.items()
    }


@torch.no_grad()
def load_state(network: nn.Module, optimizers: list[Optimizer], state: Mapping[str, Tensor]) -> None:
    for name, buffer in network.named_buffers():
        buffer.copy_(state[f"{name}/weight"])
    for name, weight, optimizer in _states(network, optimizers):
        weight.copy_(state[f"{name}/weight"])
        for part in "step", "exp_avg", "exp_avg_sq", "squares":
            if (value := state.get(f"{name}/{part}")) is not None:
                counted = part == "step" and isinstance(optimizer, SparseAdam)
                optimizer.state[weight][part] = int(value) if counted else value.to(weight.device, copy=True)
