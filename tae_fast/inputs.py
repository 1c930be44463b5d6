"""A call's checked inputs, in the form that both the reference and the backends take."""

from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tae_fast.tokens import Tokens

Each = TypeVar("Each")


@dataclass
class Differentiable(Generic[Each]):
    """The inputs that have a gradient. This is the one list of them: `Inputs`, `Needs` and `Gradients` extend it."""

    values: Each  # [R, D]
    queries: Each  # [N, A]
    key_weight: Each  # [A, D], or [N, A, D] per topic
    score_weight: Each  # [A], or [N, A] per topic
    gate_down: Each  # [G, C], where C is D for the feature gate and N for the topic gate
    gate_up: Each  # [C, G]
    # [T], wide: added to each of the token's scores. It may be minus infinity, and may be anything at padding.
    score_bias: Each | None = None


DIFFERENTIABLE = tuple(field.name for field in fields(Differentiable))


@dataclass(kw_only=True)
class Inputs(Differentiable[Tensor]):
    """The values, which are those of `tokens`, and the weights share one dtype."""

    tokens: Tokens
    feature_gate: bool
    with_vectors: bool = False  # whether the topic vectors take the output's place

    @property
    def per_topic(self) -> bool:
        return self.key_weight.dim() == 3

    def kept_shape(self, training: bool) -> tuple[int, int]:
        """The shape of `Saved.kept`. A graph is traced before its backend is picked, so no backend decides it."""
        topics, attention_dim = self.queries.shape
        if self.per_topic:
            return 0, topics * attention_dim
        return self.values.shape[0] if training else 0, attention_dim


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
