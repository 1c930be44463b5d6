"""The optimizers, whose state is plain tensors.

They are not `torch.optim.Optimizer`s: two take a `RowGradient`, and that class spends a second importing a compiler.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from tae_fast.classify import native
from tae_fast.classify.devices import to_device
from tae_fast.classify.networks.rows import RowGradient, RowGradients

BETAS = 0.9, 0.999  # These are torch's defaults for Adam.
EPSILON = 1e-8


class Optimizer:
    """`state` holds for each weight the tensors that a resumed run needs."""

    state: dict[Tensor, dict[str, Tensor]]
    rate: float

    def slow_down(self, factor: float) -> None:
        """Shortens all later steps, the more the larger `factor` is. A factor of 1 changes nothing."""
        self.rate /= factor**2

    def step(self, row_gradients: RowGradients) -> None:
        """Uses up the gradients of its weights: those in `grad`, and the sparse ones in `row_gradients`."""
        raise NotImplementedError


def _moments(weight: Tensor, step: Tensor) -> dict[str, Tensor]:
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


class Adam(Optimizer):
    def __init__(self, weights: Iterable[Tensor], rate: float) -> None:
        self.rate = rate
        self.state = {each: _moments(each, torch.zeros((), device=each.device)) for each in weights}

    @torch.no_grad()
    def step(self, row_gradients: RowGradients) -> None:
        grads = {weight: weight.grad for weight in self.state if weight.grad is not None}
        parts = {name: [self.state[weight][name] for weight in grads] for name in ("exp_avg", "exp_avg_sq", "step")}
        adam(
            params=list(grads),
            grads=list(grads.values()),
            exp_avgs=parts["exp_avg"],
            exp_avg_sqs=parts["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=parts["step"],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=self.rate,
            weight_decay=0.0,
            eps=EPSILON,
            maximize=False,
        )
        for weight in grads:
            weight.grad = None


class RowOptimizer(Optimizer):
    """Trains one table. A row without a gradient costs nothing."""

    def __init__(self, table: Tensor, state: dict[str, Tensor]) -> None:
        self.table, self.state = table, {table: state}

    @torch.no_grad()
    def step(self, row_gradients: RowGradients) -> None:
        table = self.table
        if table.grad is not None:
            self.update(RowGradient.of(torch.arange(len(table)), table.grad), **self.state[table])
            table.grad = None
        if table in row_gradients:
            self.update(row_gradients.pop(table), **self.state[table])

    def update(self, gradient: RowGradient, **state: Tensor) -> None:
        raise NotImplementedError


class RowAdam(RowOptimizer):
    """torch's `SparseAdam`: a row's moments change only in the steps that use it."""

    def __init__(self, table: Tensor, rate: float) -> None:
        super().__init__(table, _moments(table, torch.zeros((), dtype=torch.int64)))
        self.rate = rate

    def update(self, gradient: RowGradient, **state: Tensor) -> None:
        (rows, grad), steps = gradient.summed(), int(state["step"].add_(1))
        rows = to_device(rows, grad.device)
        mean = state["exp_avg"].index_select(0, rows).lerp_(grad, 1 - BETAS[0])
        square = state["exp_avg_sq"].index_select(0, rows).lerp_(grad.square_(), 1 - BETAS[1])
        state["exp_avg"].index_copy_(0, rows, mean)
        state["exp_avg_sq"].index_copy_(0, rows, square)
        size = self.rate * (1 - BETAS[1] ** steps) ** 0.5 / (1 - BETAS[0] ** steps)
        self.table.index_add_(0, rows, mean.div_(square.sqrt_().add_(EPSILON)), alpha=-size)


class RowAdagrad(RowOptimizer):
    """Adagrad with one sum of squares for each row, not one for each number.

    There are no moments to read and write, and the steps shrink by themselves, so that no schedule has to know when
    training will end.
    """

    def __init__(self, table: Tensor, rate: float, epsilon: float) -> None:
        self.rate, self.epsilon, self.squares = rate, epsilon, table.new_zeros(len(table))
        super().__init__(table, {"squares": self.squares})

    def update(self, gradient: RowGradient, **state: Tensor) -> None:
        if native.takes(self.table):
            return gradient.apply_natively(self.table, self.squares, self.rate, self.epsilon)
        rows, grad = gradient.summed()
        rows = to_device(rows, grad.device)
        squares = self.squares.index_select(0, rows) + grad.square().mean(1)
        self.squares.index_copy_(0, rows, squares)
        self.table.index_add_(0, rows, grad.mul_((-self.rate / (squares.sqrt() + self.epsilon))[:, None]))

    def slow_down(self, factor: float) -> None:
        """Raises the sums of squares, so that a row that has had no gradient yet keeps its whole rate."""
        self.squares *= factor**2

    @torch.no_grad()
    def decay(self, strength: float) -> None:
        """Weight decay: follows the gradient of `strength` / 2 times the squared weights, at each row's own rate.

        A row that has had little gradient shrinks most. This passes over every row, so call it once in many steps.
        """
        self.table.mul_((-strength * self.rate / (self.squares.sqrt() + self.epsilon)).exp()[:, None])
