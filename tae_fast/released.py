"""A replacement for the TAE that the paper's authors released: their constructor, submodules and state dict."""

from typing import Any

import torch
from torch import Tensor, nn

from tae_fast import module
from tae_fast.arguments import BackendName
from tae_fast.functional import Attention, attention, tae, topic_vectors

__all__ = ["TAE"]

torch.fx.wrap("tae")
torch.fx.wrap("attention")
torch.fx.wrap("topic_vectors")

# The names in a plain TAE, and theirs.
_WHOLE = {"topics": "topic_emb.weight", "gate_down": "topc_att.fc.0.weight", "gate_up": "topc_att.fc.2.weight"}
_BY_TOPIC = {
    "query_weight": "attn_Ua.weight",
    "query_bias": "attn_Ua.bias",
    "key_weight": "attn_Wa.weight",
    "score_weight": "v.weight",
}


def _is_unaltered(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Pruning, weight norm, LoRA and offloading act only when a layer is called, so its `weight` can be stale."""
    return type(layer) is kind and not layer._forward_pre_hooks and "forward" not in layer.__dict__


def _read(linear: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that `linear` applies. If it is altered, they come from its images of a basis and of zero."""
    if _is_unaltered(linear, nn.Linear):
        return linear.weight, linear.bias
    images = linear(torch.eye(linear.in_features + 1, linear.in_features, dtype=like.dtype, device=like.device))
    return (images[:-1] - images[-1]).mT, images[-1]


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
    """Per-topic weights and the feature gate, held in submodules under the authors' names and stacked for each call.

    Unlike theirs, padding draws no attention: the result equals theirs on each document without its padding.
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
        attention_dim = self._empty_plain().attention_dim  # which also checks the arguments
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # In the authors' order, by which an optimizer's state finds its parameters.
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

    def _weights(self) -> dict[str, Any]:
        """Named and shaped as in a plain TAE."""
        if _is_unaltered(self.topic_emb, nn.Embedding):
            topics = self.topic_emb.weight
        else:  # an offloaded weight is on the meta device between calls, and its hook moves the input
            device = self.topic_emb.weight.device
            topics = self.topic_emb(torch.arange(self.num_topics, device="cpu" if device.type == "meta" else device))
        queries = [_read(topic.attn_Ua, topics) for topic in self.clusterAttList]
        return {
            "topics": topics,
            "query_weight": torch.stack([weight for weight, _ in queries]),
            "query_bias": torch.stack([bias for _, bias in queries]),
            "key_weight": torch.stack([_read(topic.attn_Wa, topics)[0] for topic in self.clusterAttList]),
            "score_weight": torch.cat([_read(topic.v, topics)[0] for topic in self.clusterAttList]),
            "gate_down": _read(self.topc_att.fc[0], topics)[0],
            "gate_up": _read(self.topc_att.fc[2], topics)[0],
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
            plain, weights = self._empty_plain(), self._weights()
            plain.load_state_dict({name: weight.detach().clone() for name, weight in weights.items()}, assign=True)
        for name, parameter in plain.named_parameters():
            parameter.requires_grad_(weights[name].requires_grad)
        return plain.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.num_topics}, {self.topic_dim}, {self.hidden_size}, backend={self.backend!r}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """Also takes a plain TAE's keys. `state_dict` is torch's copy, from which the submodules then read."""
        for name, key in _WHOLE.items():
            if prefix + name in state_dict:
                state_dict[prefix + key] = state_dict.pop(prefix + name)
        for name, key in _BY_TOPIC.items():
            for topic, part in enumerate(state_dict.pop(prefix + name, ())):
                state_dict[f"{prefix}clusterAttList.{topic}.{key}"] = part[None] if name == "score_weight" else part
        if metadata.get("assign_to_params_buffers"):  # slices of one storage would be taken for tied weights when saved
            for key, value in list(state_dict.items()):
                if key.startswith(f"{prefix}clusterAttList.") and type(value) is Tensor:
                    state_dict[key] = value.detach().clone()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if stacked := dict(self.named_parameters(recurse=False)):  # a whole layer pickled by release 0.1.0
            training = self.training
            TAE.__init__(self, self.num_topics, self.topic_dim, self.hidden_size, backend=self.backend, device="meta")
            self.train(training).load_state_dict({name: weight.data for name, weight in stacked.items()}, assign=True)
