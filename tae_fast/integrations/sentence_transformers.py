"""TAE as the pooling module of a `SentenceTransformer`."""

from typing import Any

from sentence_transformers.base.modules import Module

from tae_fast.module import TAE

__all__ = ["TAEPooling"]


class TAEPooling(Module):
    """Pools `token_embeddings` of width `dimension` into a `sentence_embedding` of the same width.

    `options` are the other keywords of `tae_fast.TAE`; the gate is "feature" unless it is named.
    """

    def __init__(self, dimension: int, num_topics: int = 30, **options: Any) -> None:
        super().__init__()
        self.tae = TAE(dimension, num_topics, **{"gate": "feature", **options})

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        states = features["token_embeddings"]
        if "cu_seq_lens_q" in features:  # under FlashAttention the batch is one row, [1, T, D], with no padding
            pooled = self.tae(states, offsets=features["cu_seq_lens_q"], max_length=features.get("max_length_q"))
        else:
            pooled = self.tae(states, features.get("attention_mask"))
        features["sentence_embedding"] = pooled
        return features

    def get_embedding_dimension(self) -> int:
        return self.tae.hidden_size

    def get_config_dict(self) -> dict[str, Any]:
        """Without the backend, which belongs to the machine and not to the model."""
        names = "num_topics", "topic_dim", "attention_dim", "per_topic", "gate", "gate_dim"
        return {"dimension": self.tae.hidden_size, **{name: getattr(self.tae, name) for name in names}}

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
