"""A call's checked inputs, in the form that both the reference and the backends take."""

from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tae_fast.tokens import Tokens

Each = TypeVar("Each")


@dataclass
class Differentiable(Generic[Each]):
    """An entry for each input that has a gradient. `Inputs`, and the backends' `Needs` and `Gradients`, extend it.

    Shapes use R rows of width D, T tokens, N topics, the attention size A and the gate's bottleneck G.
    """

    values: Each  # [R, D]
    queries: Each  # [N, A]
    key_weight: Each  # [A, D], or [N, A, D] per topic
    score_weight: Each  # [A], or [N, A] per topic
    gate_down: Each  # [G, C], where C is D for the feature gate and N for the topic gate
    gate_up: Each  # [C, G]
    # [T], in the accumulation dtype. It is added to each of the token's scores. It may be minus infinity, and may
    # hold anything at padding.
    score_bias: Each | None = None


DIFFERENTIABLE_INPUTS = tuple(field.name for field in fields(Differentiable))


@dataclass(kw_only=True)
class Inputs(Differentiable[Tensor]):
    """The tensors of one call. `values` is `tokens.values`, and it has the same dtype as the weights."""

    tokens: Tokens
    feature_gate: bool
    # The queries before they were rounded to a half type, where the caller computed them in float32.
    unrounded_queries: Tensor | None = None
    with_vectors: bool = False  # Whether the topic vectors are wanted in place of the output.

    @property
    def per_topic(self) -> bool:
        return self.key_weight.dim() == 3

    @property
    def best_queries(self) -> Tensor:
        """The queries for a backend that takes them in either dtype."""
        return self.queries if self.unrounded_queries is None else self.unrounded_queries

    def kept_shape(self, training: bool) -> tuple[int, int]:
        """The shape of the keys that a forward keeps for its backward.

        A graph is traced before its backend is picked, so every backend must keep the same shape.
        """
        topics, attention_dim = self.queries.shape
        if self.per_topic:
            return 0, topics * attention_dim
        return self.values.shape[0] if training else 0, attention_dim


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
