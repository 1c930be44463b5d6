"""The layer as an `nn.Module`."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from tae_fast import per_sample
from tae_fast.arguments import check_switches
from tae_fast.deferred_init import DeferredInit, initialize
from tae_fast.functional import Attention, attention, tae, topic_vectors
from tae_fast.switches import BackendName, Gate

# `torch.fx.symbolic_trace` records each of these as one node: their checks branch on what a trace does not know.
torch.fx.wrap("tae")
torch.fx.wrap("attention")
torch.fx.wrap("topic_vectors")

WEIGHTS = "topics", "query_weight", "query_bias", "key_weight", "score_weight", "gate_down", "gate_up"
QUERY_SPREAD = 1.5  # The standard deviation of the queries in a new layer with shared weights.


def _size(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, but is {value}")
    return int(value)


class TAE(DeferredInit):
    """The topic-aware encoder: pools token states, [B, L, D], into one vector for each document, [B, D].

    Each of N learned topics attends to a document's tokens. A small network, the gate, weighs the N results, and the
    output is their sum.

    Args:
        hidden_size: D, the width of a token state.
        num_topics: N, the number of attentions.
        topic_dim: the width of a topic vector; `hidden_size` by default.
        attention_dim: A, the width of the space in which topics meet tokens.
        per_topic: whether each topic has its own attention weights. That costs N times the projection.
        gate: whether the gate weighs each "topic" or each "feature".
        gate_dim: the gate's bottleneck; by default max(1, N // 2) for the topic gate and N for the feature gate.
        backend: "auto" takes the fastest that can run. "triton", "native" and "reference" run or raise.
    """

    query_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        num_topics: int = 30,
        *,
        topic_dim: int | None = None,
        attention_dim: int = 256,
        per_topic: bool = False,
        gate: Gate = "topic",
        gate_dim: int | None = None,
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_switches(gate, backend)
        self.hidden_size = _size("hidden_size", hidden_size)
        self.num_topics = _size("num_topics", num_topics)
        self.topic_dim = _size("topic_dim", hidden_size if topic_dim is None else topic_dim)
        self.attention_dim = _size("attention_dim", attention_dim)
        if gate_dim is None:
            gate_dim = num_topics if gate == "feature" else max(1, num_topics // 2)
        self.gate_dim = _size("gate_dim", gate_dim)
        self.per_topic = per_topic
        self.gate = gate
        self.backend = backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        rows = (num_topics, attention_dim) if per_topic else (attention_dim,)
        gated = hidden_size if gate == "feature" else num_topics
        self.topics = parameter(num_topics, self.topic_dim)
        self.query_weight = parameter(*rows, self.topic_dim)
        self.register_parameter("query_bias", parameter(*rows) if per_topic else None)
        self.key_weight = parameter(*rows, hidden_size)
        self.score_weight = parameter(*rows)
        self.gate_down = parameter(gate_dim, gated)
        self.gate_up = parameter(gated, gate_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the weights as `nn.Linear` does, and the topics Xavier-uniform.

        With shared weights, the topics and the query weight start larger than that. Near 0 tanh is linear, so a
        small query only adds a constant to a topic's scores, which the softmax removes. Topics that share their
        weights would then all attend alike.
        """
        # The topics and the query weight get the same scale, with which an update moves the queries least.
        spread = math.sqrt(QUERY_SPREAD / math.sqrt(self.topic_dim))
        for name in WEIGHTS:
            if (weight := getattr(self, name)) is None:
                continue
            if name in ("topics", "query_weight") and not self.per_topic:
                initialize(weight, "normal_", 0, spread)
            else:
                fan_in = self.topic_dim if name == "query_bias" else weight.shape[-1]
                bound = math.sqrt(6 / (self.num_topics + fan_in) if name == "topics" else 1 / fan_in)
                initialize(weight, "uniform_", -bound, bound)
        super().reset_parameters()

    def _keywords(self) -> dict[str, Any]:
        """The weights and switches, as the functions of `tae_fast.functional` take them."""
        # `self.topics` would go through `Module.__getattr__`, which for all seven costs a twentieth of a small call.
        # A weight is missing from `_parameters` where pruning or a parametrization has taken its place.
        own = self._parameters
        keywords: dict[str, Any] = {name: own[name] if name in own else getattr(self, name) for name in WEIGHTS}
        keywords["gate"], keywords["backend"] = self.gate, self.backend
        return keywords

    def forward(
        self,
        hidden: Tensor,
        mask: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        index: Tensor | None = None,
        max_length: int | None = None,
        score_bias: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """The output, [B, D]; with `return_attention`, the pair of it and `attention(...)` from one pass.

        Args:
            hidden: padded states, [B, L, D]; a jagged nested tensor, [B, j, D]; or with `offsets`, rows, [R, D].
            mask: [B, L], True or 1 at real tokens: the opposite of torch's `key_padding_mask`.
            offsets: [B + 1]. Document b has the tokens from `offsets[b]` up to `offsets[b + 1]`.
            index: [T]. Token t's state is `hidden[index[t]]`, and each row is scored once. By default it is row t.
            max_length: the longest document's length, as a hint for a GPU's launch. No value gives a wrong result.
            score_bias: [B, L] or [T], added to each of a token's scores. A bias of ln c counts the token c times.
        """
        if per_sample.is_watching(self):
            padded = offsets is None and not hidden.is_nested
            per_sample.record_call(self, padded and not return_attention, mask=mask, score_bias=score_bias)
        return tae(
            hidden,
            mask,
            offsets=offsets,
            index=index,
            max_length=max_length,
            score_bias=score_bias,
            return_attention=return_attention,
            **self._keywords(),
        )

    def attention(self, hidden: Tensor, mask: Tensor | None = None, **layout: Any) -> Attention:
        """Each topic's attention, the gate, and each token's share of the output, for the input of `forward`."""
        found = attention(hidden, mask, **layout, **self._keywords())
        if per_sample.is_watching(self):
            per_sample.refuse_backward(*found)
        return found

    def topic_vectors(self, hidden: Tensor, mask: Tensor | None = None, **layout: Any) -> Tensor:
        """What each topic pools before the gate, [B, N, D], for the input of `forward`."""
        vectors = topic_vectors(hidden, mask, **layout, **self._keywords())
        if per_sample.is_watching(self):
            per_sample.refuse_backward(vectors)
        return vectors

    def extra_repr(self) -> str:
        names = "topic_dim", "attention_dim", "per_topic", "gate", "gate_dim", "backend"
        keywords = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.hidden_size}, {self.num_topics}, {keywords}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}topic_emb.weight" in state_dict:
            # torch raises these errors even under strict=False, which would otherwise load nothing and say nothing.
            errors = arguments[-1]
            errors.append(
                f'"{prefix}topic_emb.weight" is a key of the TAE that the paper\'s authors released. '
                "To load their weights, use `from tae_fast.released import TAE`."
            )
        super()._load_from_state_dict(state_dict, prefix, *arguments)
