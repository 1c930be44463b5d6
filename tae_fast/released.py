"""A replacement for the TAE that the paper's authors released: their constructor, submodules and state dict."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tae_fast import module
from tae_fast.functional import Attention, attention, tae, topic_vectors
from tae_fast.switches import BackendName

__all__ = ["TAE"]

# As in module.py, `torch.fx.symbolic_trace` records each of these as one node.
torch.fx.wrap("tae")
torch.fx.wrap("attention")
torch.fx.wrap("topic_vectors")

# For each parameter of a plain TAE, the authors' key. Those of `_BY_TOPIC` follow "clusterAttList.{topic}.".
_WHOLE = {"topics": "topic_emb.weight", "gate_down": "topc_att.fc.0.weight", "gate_up": "topc_att.fc.2.weight"}
_BY_TOPIC = {
    "query_weight": "attn_Ua.weight",
    "query_bias": "attn_Ua.bias",
    "key_weight": "attn_Wa.weight",
    "score_weight": "v.weight",
}


def _is_unaltered(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `layer.weight` is the weight that a call would apply.

    Pruning, weight norm, LoRA and offloading act only when a layer is called, so under them it can be stale.
    """
    return type(layer) is kind and not layer._forward_pre_hooks and "forward" not in layer.__dict__


def _weight_and_bias(layer: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that a linear layer applies to inputs with the dtype and device of `like`.

    An altered layer is called on an identity matrix and on a row of zeros, which gives them both.
    """
    if _is_unaltered(layer, nn.Linear):
        return layer.weight, layer.bias
    outputs = layer(torch.eye(layer.in_features + 1, layer.in_features, dtype=like.dtype, device=like.device))
    return (outputs[:-1] - outputs[-1]).mT, outputs[-1]


def _weight(layer: Any, like: Tensor) -> Tensor:
    return layer.weight if _is_unaltered(layer, nn.Linear) else _weight_and_bias(layer, like)[0]


class _TopicAttention(nn.Module):
    def __init__(self, topic_dim: int, hidden_size: int, attention_dim: int, **factory: Any) -> None:
        super().__init__()
        self.attn_Ua = nn.Linear(topic_dim, attention_dim, **factory)
        self.attn_Wa = nn.Linear(hidden_size, attention_dim, bias=False, **factory)
        self.v = nn.Linear(attention_dim, 1, bias=False, **factory)


class _Gate(nn.Module):
    def __init__(self, hidden_size: int, gate_dim: int, **factory: Any) -> None:
        super().__init__()
        down = nn.Linear(hidden_size, gate_dim, bias=False, **factory)
        self.fc = nn.Sequential(down, nn.ReLU(), nn.Linear(gate_dim, hidden_size, bias=False, **factory), nn.Sigmoid())


class TAE(nn.Module):
    """TAE with per-topic weights and the feature gate. The weights lie in submodules under the authors' names.

    Unlike theirs, padding draws no attention: the result equals theirs on each document without its padding.

    Args:
        topic_num: the number of topics.
        topic_emb_len: the width of a topic's embedding.
        hidden_size: the width of a token's state.
    """

    def __init__(
        self,
        topic_num: int,
        topic_emb_len: int,
        hidden_size: int,
        *,
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_topics, self.topic_dim, self.hidden_size = topic_num, topic_emb_len, hidden_size
        self.backend = backend
        attention_dim = self._empty_plain().attention_dim  # Building a plain layer also checks the arguments.
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # The submodules are made in the authors' order, because an optimizer's state finds parameters by position.
        self.topic_emb = nn.Embedding(topic_num, topic_emb_len, **factory)
        nn.init.xavier_uniform_(self.topic_emb.weight)
        self.topc_att = _Gate(hidden_size, topic_num, **factory)
        self.clusterAttList = nn.ModuleList(
            _TopicAttention(topic_emb_len, hidden_size, attention_dim, **factory) for _ in range(topic_num)
        )

    def reset_parameters(self) -> None:
        """Topics are Xavier-uniform, and the rest start as in `nn.Linear`."""
        nn.init.xavier_uniform_(self.topic_emb.weight)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def _topics(self) -> Tensor:
        if _is_unaltered(self.topic_emb, nn.Embedding):
            return self.topic_emb.weight
        # An offloaded weight is on the meta device between calls, and its hook moves the input to where it will be.
        device = self.topic_emb.weight.device
        return self.topic_emb(torch.arange(self.num_topics, device="cpu" if device.type == "meta" else device))

    def _weights(self, for_call: bool = True) -> dict[str, Any]:
        """The weights under the names and in the shapes of a plain TAE.

        With `for_call` they need only give the same results, which on a CPU saves half of the copying.
        """
        topics, attentions = self._topics(), list(self.clusterAttList)
        weights = {
            "key_weight": torch.stack([_weight(each.attn_Wa, topics) for each in attentions]),
            "score_weight": torch.cat([_weight(each.v, topics) for each in attentions]),
            "gate_down": _weight(self.topc_att.fc[0], topics),
            "gate_up": _weight(self.topc_att.fc[2], topics),
        }
        query_layers = [_weight_and_bias(each.attn_Ua, topics) for each in attentions]
        if for_call and isinstance(topics, Tensor) and topics.is_cpu:
            # Each query weight meets a single vector, so applying it costs less than copying it, though on a GPU it
            # would cost a launch. The finished queries are passed as the weights of topics that are all the number 1.
            queries = torch.stack([linear(topic, *layer) for topic, layer in zip(topics, query_layers, strict=True)])
            return weights | {"topics": queries.new_ones(len(queries), 1), "query_weight": queries[:, :, None]}
        return weights | {
            "topics": topics,
            "query_weight": torch.stack([weight for weight, _ in query_layers]),
            "query_bias": torch.stack([bias for _, bias in query_layers]),
        }

    def forward(self, inputs: Tensor, masks: Tensor | None = None) -> Tensor:
        """Pools `inputs`, [B, L, D], into [B, D]. `masks`, [B, L], is True or 1 at real tokens."""
        return tae(inputs, masks, **self._weights(), gate="feature", backend=self.backend)

    def attention(self, hidden: Tensor, mask: Tensor | None = None, **layout: Any) -> Attention:
        """As `tae_fast.TAE.attention`."""
        return attention(hidden, mask, **layout, **self._weights(), gate="feature", backend=self.backend)

    def topic_vectors(self, hidden: Tensor, mask: Tensor | None = None, **layout: Any) -> Tensor:
        """As `tae_fast.TAE.topic_vectors`."""
        return topic_vectors(hidden, mask, **layout, **self._weights(), gate="feature", backend=self.backend)

    def _empty_plain(self) -> module.TAE:
        return module.TAE(
            self.hidden_size,
            self.num_topics,
            topic_dim=self.topic_dim,
            per_topic=True,
            gate="feature",
            backend=self.backend,
            device="meta",
        )

    def to_plain(self) -> module.TAE:
        """A `tae_fast.TAE` with a copy of the weights. What is frozen here is frozen there."""
        with torch.inference_mode(False), torch.enable_grad():
            plain, weights = self._empty_plain(), self._weights(for_call=False)
            plain.load_state_dict({name: weight.detach().clone() for name, weight in weights.items()}, assign=True)
        for name, parameter in plain.named_parameters():
            parameter.requires_grad_(weights[name].requires_grad)
        return plain.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.num_topics}, {self.topic_dim}, {self.hidden_size}, backend={self.backend!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Accepts a plain TAE's keys too, by renaming them in torch's copy of the state dict."""
        for name, key in _WHOLE.items():
            if prefix + name in state_dict:
                state_dict[prefix + key] = state_dict.pop(prefix + name)
        for name, key in _BY_TOPIC.items():
            for topic, part in enumerate(state_dict.pop(prefix + name, ())):
                state_dict[f"{prefix}clusterAttList.{topic}.{key}"] = part[None] if name == "score_weight" else part
        if metadata.get("assign_to_params_buffers"):
            # Each parameter gets memory of its own. Slices of one storage would be taken for tied weights when saved.
            for key, value in list(state_dict.items()):
                if key.startswith(f"{prefix}clusterAttList.") and type(value) is Tensor:
                    state_dict[key] = value.detach().clone()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
