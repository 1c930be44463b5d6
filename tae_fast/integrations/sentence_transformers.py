"""TAE as the pooling module of a `SentenceTransformer`."""

from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch.nn.functional import pad

from tae_fast.module import TAE

__all__ = ["TAEPooling"]


class TAEPooling(Pooling):  # `set_pooling_include_prompt` finds the pooling module by this base class.
    """Pools `token_embeddings` of width `dimension` into a `sentence_embedding` of the same width.

    With `include_prompt=False`, the tokens of a prompt get no attention. `options` are the other keywords of
    `tae_fast.TAE`; the gate is "feature" unless it is named.
    """

    def __init__(self, dimension: int, num_topics: int = 30, *, include_prompt: bool = True, **options: Any) -> None:
        super().__init__(dimension, include_prompt=include_prompt)
        self.pooling_mode: Any = "tae"
        self.tae = TAE(dimension, num_topics, **{"gate": "feature", **options})

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        states = features["token_embeddings"]
        prompt = 0 if self.include_prompt else features.get("prompt_length", 0)
        if isinstance(prompt, torch.Tensor):  # In training it is a tensor that holds one length, perhaps repeated.
            prompt = int(prompt[0])
        if "cu_seq_lens_q" in features:  # Under FlashAttention the batch is one row, [1, T, D], with no padding.
            offsets, index = features["cu_seq_lens_q"], None
            if prompt:
                places = torch.arange(states.shape[1], device=states.device)
                index = places[places - offsets[:-1].repeat_interleave(offsets.diff()) >= prompt]
                offsets = pad((offsets.diff() - prompt).clamp(min=0).cumsum(0), (1, 0))
            pooled = self.tae(states[0], offsets=offsets, index=index, max_length=features.get("max_length_q"))
        else:
            mask = features.get("attention_mask")
            if prompt:
                mask = torch.ones_like(states[..., 0]) if mask is None else mask
                mask = mask * (mask.bool().cumsum(1) > prompt)  # Only real tokens count, as padding may come first.
            pooled = self.tae(states, mask)
        features["sentence_embedding"] = pooled
        return features

    def get_config_dict(self) -> dict[str, Any]:
        """The arguments that rebuild this module. The backend is left out, since it belongs to the machine."""
        names = "num_topics", "topic_dim", "attention_dim", "per_topic", "gate", "gate_dim"
        layer = {name: getattr(self.tae, name) for name in names}
        return {"dimension": self.tae.hidden_size, **layer, "include_prompt": self.include_prompt}

    def save(self, output_path: str, *_: Any, safe_serialization: bool = True, **__: Any) -> None:
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", *_: Any, **keywords: Any) -> "TAEPooling":
        """The library's own `load` would restore the configuration alone, and leave the weights random."""
        hub = {
            key: keywords[key] for key in keywords.keys() & {"token", "cache_folder", "revision", "local_files_only"}
        }
        weights = cls.load_torch_weights(model_name_or_path, subfolder, **hub)
        pooling = cls(**cls.load_config(model_name_or_path, subfolder, **hub), device="meta")
        pooling.load_state_dict(weights, assign=True)
        return pooling
