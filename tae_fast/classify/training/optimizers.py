"""What changes the weights, and its state as plain tensors.

These are not `torch.optim.Optimizer`s: two take gradients by rows, and that class spends a second importing a compiler.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from tae_fast.classify import native
from tae_fast.classify.networks.rows import RowGradient, inbox, open_inbox, sent

BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's


class Optimizer:
    """`state` holds for each weight the tensors that a resumed run needs. A step uses up the gradients."""

    state: dict[Tensor, dict[str, Tensor]]
    rate: float

    def slow_down(self, factor: float) -> None:
        """From now on, what has been learned changes less."""
        self.rate /= factor**2

    def step(self) -> None:
        raise NotImplementedError


def _moments(weight: Tensor, step: Tensor) -> dict[str, Tensor]:
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


class Adam(Optimizer):
    def __init__(self, weights: Iterable[Tensor], rate: float) -> None:
        self.rate = rate
        self.state = {each: _moments(each, torch.zeros((), device=each.device)) for each in weights}

    @torch.no_grad()
    def step(self) -> None:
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
    """For one table. A row without a gradient costs nothing."""

    def __init__(self, table: Tensor, state: dict[str, Tensor]) -> None:
        self.table, self.state = table, {table: state}
        open_inbox(table)

    @torch.no_grad()
    def step(self) -> None:
        table, box = self.table, inbox(self.table)
        assert box is not None
        if table.grad is not None:
            box.append(RowGradient.of(torch.arange(len(table)), table.grad))
            table.grad = None
        while box:
            self.update(box.pop(), **self.state[table])

    def update(self, gradient: RowGradient, **state: Tensor) -> None:
        raise NotImplementedError


class RowAdam(RowOptimizer):
    """torch's `SparseAdam`: a row's moments change only in the steps that use it."""

    def __init__(self, table: Tensor, rate: float) -> None:
        super().__init__(table, _moments(table, torch.zeros((), dtype=torch.int64)))
        self.rate = rate

    def update(self, gradient: RowGradient, **state: Tensor) -> None:
        (rows, grad), steps = gradient.summed(), int(state["step"].add_(1))
        rows = sent(rows, grad.device)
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
            return gradient.natively(self.table, self.squares, self.rate, self.epsilon)
        rows, grad = gradient.summed()
        rows = sent(rows, grad.device)
        squares = self.squares.index_select(0, rows) + grad.square().mean(1)
        self.squares.index_copy_(0, rows, squares)
        self.table.index_add_(0, rows, grad.mul_((-self.rate / (squares.sqrt() + self.epsilon))[:, None]))

    def slow_down(self, factor: float) -> None:
        """A row that has had no gradient yet keeps its rate."""
        self.squares *= factor**2

    @torch.no_grad()
    def decay(self, strength: float) -> None:
        """Follows the gradient of `strength` / 2 times the sum of squares, at each row's own rate, after some steps.

        A row that has had little gradient shrinks most. This passes over every row, so it is for once in many steps.
        """
        self.table.mul_((-strength * self.rate / (self.squares.sqrt() + self.epsilon)).exp()[:, None])
