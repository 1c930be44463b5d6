"""A Hugging Face encoder, TAE and a linear head as one `transformers` model.

Importing this file also teaches `AutoModelForSequenceClassification` and `pipeline` to open what the model saves.
"""

import inspect
import os
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_outputs import SequenceClassifierOutput

from tae_fast.module import TAE

__all__ = ["TAEConfig", "TAEForSequenceClassification"]

# By default `from_pretrained` marks a model so that on a GPU, each `train()` and `eval()` may download kernels.
_NO_DOWNLOADS: dict[str, Any] = {"use_kernels": False}
# The keywords that say where each text lies in a batch that has been flattened into one row.
_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"

# These two files go into every saved folder, for a recipient who does not know this package.
_INSTRUCTIONS = """This model needs the package tae_fast, which is not on PyPI. In a checkout of tae_fast, run:

    pip install '.[transformers]'

Then import its model before you open this folder:

    import tae_fast.integrations.transformers
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(folder)
"""
_LOADER_NAME = "needs_tae_fast"
_LOADER = f'''"""{_INSTRUCTIONS}"""

try:
    from tae_fast.integrations.transformers import TAEConfig
except ImportError as error:
    raise ImportError(__doc__) from error
'''


class TAEConfig(PreTrainedConfig):
    """Takes every configuration's keywords too, such as `num_labels`, `id2label` and `problem_type`.

    Args:
        text_config: the encoder's configuration.
        tae: keywords for `tae_fast.TAE`. The gate is "feature" unless it is named here.
        classifier_dropout: the dropout between TAE and the head.
    """

    model_type = "tae_fast"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        tae: dict[str, Any] | None = None,
        classifier_dropout: float = 0.1,
        **keywords: Any,
    ) -> None:
        if text_config is None:
            raise ValueError("the configuration names no encoder. To put TAE on a bare encoder, use `from_encoder`.")
        self.text_config = AutoConfig.for_model(**text_config) if isinstance(text_config, dict) else text_config
        self.tae = {"gate": "feature", **(tae or {})}
        self.classifier_dropout = classifier_dropout
        keywords.setdefault("attn_implementation", {"text_config": self.text_config._attn_implementation})
        super().__init__(**keywords)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> None:
        """Also writes a README, unless there is one, and a loader. Both say what to install and import.

        Given a model type that it does not know, `transformers` tells the user to upgrade it. With the loader named in
        `auto_map`, it points to this folder instead, and under `trust_remote_code=True` it runs the loader.
        """
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{_LOADER_NAME}.py").write_text(_LOADER, "utf-8")
        if not (folder / "README.md").exists():
            (folder / "README.md").write_text(f"# A text classifier with TAE pooling\n\n{_INSTRUCTIONS}", "utf-8")
        self.auto_map = {"AutoConfig": f"{_LOADER_NAME}.TAEConfig"}
        super().save_pretrained(save_directory, *arguments, **keywords)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. `transformers` calls it after the loader, to have this source file copied into later saves."""


def _flattened_lengths(position_ids: Tensor | None, bounds: dict[str, Any]) -> list[int] | None:
    """Each text's length, if texts lie end to end in one row. `DataCollatorWithFlattening` has three ways to say so."""
    if bounds.get("cu_seq_lens_q") is not None:
        return bounds["cu_seq_lens_q"].diff().tolist()
    if bounds.get("seq_idx") is not None:
        return bounds["seq_idx"].unique_consecutive(return_counts=True)[1].tolist()
    if position_ids is None:
        return None
    positions = position_ids[0].tolist()
    starts = [place for place, position in enumerate(positions) if position == positions[0]]
    lengths = [end - start for start, end in pairwise([*starts, len(positions)])]
    counted = [positions[0] + step for length in lengths for step in range(length)]
    return lengths if positions == counted and (len(lengths) > 1 or positions[0] == 0) else None


def _padded(row: Tensor, lengths: list[int]) -> Tensor:
    """Cuts a flattened batch, [1, T, ...], into texts of these lengths, and pads them to [B, L, ...]."""
    return pad_sequence(list(row[0].split(lengths)), batch_first=True)


class TAEForSequenceClassification(PreTrainedModel):
    """Pools an encoder's last states with TAE. Start one with `from_encoder`, and reopen it with `from_pretrained`."""

    config_class = TAEConfig
    base_model_prefix = "model"
    # The loss is a batch's mean, so `Trainer` must divide it when it accumulates gradients.
    accepts_loss_kwargs = False
    # Only the encoder uses these features, and it refuses any that it lacks.
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True

    def __init__(self, config: TAEConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        if config.text_config.is_encoder_decoder:
            raise ValueError(f"TAE pools an encoder's states, but {config.text_config.model_type} has a decoder too")
        self.model: Any = AutoModel.from_config(config.text_config) if encoder is None else encoder
        if "add_pooling_layer" in inspect.signature(type(self.model)).parameters:
            self.model.pooler = None  # It would get no gradient, which DistributedDataParallel refuses.
        width = config.text_config.hidden_size
        factory: dict[str, Any] = {"device": self.model.device, "dtype": self.model.dtype}
        # PEFT knows the parts of a head by their names alone, and `pre_classifier` is one of those names.
        self.pre_classifier = TAE(width, **config.tae, **factory)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(width, len(config.id2label or ()), **factory)
        self.post_init()

    @property
    def pool(self) -> TAE:
        return self.pre_classifier

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> Any:
        """As for any `transformers` model, but `use_kernels` is False by default."""
        return super().from_pretrained(*arguments, **_NO_DOWNLOADS | keywords)

    @classmethod
    def from_encoder(
        cls, name: str | os.PathLike[str], *, encoder_options: dict[str, Any] | None = None, **settings: Any
    ) -> "TAEForSequenceClassification":
        """A new TAE and head on the pretrained encoder of this name or folder.

        Args:
            encoder_options: keywords for `AutoModel.from_pretrained`, such as `dtype` or `revision`.
            settings: keywords for `TAEConfig`, such as `num_labels` and `problem_type`.
        """
        known = {*inspect.signature(TAEConfig).parameters, "num_labels", "id2label", "label2id", "problem_type"}
        if unknown := sorted(settings.keys() - known):  # A configuration would store them without a word.
            raise TypeError(
                f"from_encoder does not take {unknown}. Pass the layer's keywords as `tae={{...}}` and those for "
                "loading the encoder as `encoder_options={...}`."
            )
        encoder = AutoModel.from_pretrained(name, **_NO_DOWNLOADS | (encoder_options or {}))
        return cls(TAEConfig(encoder.config, **settings), encoder).eval()

    def _init_weights(self, module: nn.Module) -> None:
        if module is self.classifier:
            # TAE's output starts at N / 2 times a token's size. Smaller weights keep the logits at their usual size.
            spread = getattr(self.config.text_config, "initializer_range", 0.02)
            nn.init.normal_(self.classifier.weight, std=spread * 2 / self.pool.num_topics)
            nn.init.zeros_(self.classifier.bias)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """In a saved model TAE's weights are under `pool`, and `Trainer` resumes from that file as it is."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}pool.")]:
            state_dict[f"{prefix}pre_classifier.{key.removeprefix(f'{prefix}pool.')}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **keywords: Any,
    ) -> SequenceClassifierOutput | tuple[Any, ...]:
        """`attention_mask` alone says what is padding. `labels` is [B] of classes, or [B, num_labels]."""
        given = {"input_ids": input_ids, "token_type_ids": token_type_ids, "inputs_embeds": inputs_embeds}
        # Not every encoder has all of these keywords, so only those that were given are passed on.
        tokens = {name: value for name, value in given.items() if value is not None}
        one_row = attention_mask is None and {len(value) for value in tokens.values()} == {1}
        if one_row and (lengths := _flattened_lengths(position_ids, keywords)):
            # Left in one row, the texts would attend to each other in many encoders, so they are padded apart.
            # `position_ids` are dropped, because each encoder counts positions in its own way.
            shape = 1, sum(lengths)
            if labels is not None and labels.dim() == 2 and labels[0, 0] == -100:
                # These are the collator's labels, one for each token.
                if self.training or labels.shape != shape:
                    raise ValueError(
                        "DataCollatorWithFlattening makes a language model's labels. After it, set the batch's "
                        "`labels` to those of its texts, [texts] or [texts, num_labels]."
                    )
                labels = None
            real = next(iter(tokens.values())).new_ones(shape, dtype=torch.long)
            tokens = {name: _padded(value, lengths) for name, value in tokens.items()}
            attention_mask = _padded(real, lengths)
            keywords = {name: value for name, value in keywords.items() if name not in _BOUNDS}
        elif position_ids is not None:
            tokens["position_ids"] = position_ids
        encoded = self.model(**tokens, attention_mask=attention_mask, return_dict=True, **keywords)
        logits = self.classifier(self.dropout(self.pool(encoded.last_hidden_state, attention_mask)))
        loss = None
        if labels is not None:
            if labels.shape == logits.shape or self.config.problem_type == "regression":
                labels = labels.to(torch.float32)  # A data set often holds 0 and 1 as integers.
            loss = self.loss_function(labels=labels, pooled_logits=logits.float(), config=self.config)
        output = SequenceClassifierOutput(loss, logits, encoded.get("hidden_states"), encoded.get("attentions"))
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


AutoConfig.register(TAEConfig.model_type, TAEConfig)
AutoModelForSequenceClassification.register(TAEConfig, TAEForSequenceClassification)
register_checkpoint_conversion_mapping(
    TAEConfig.model_type, [WeightRenaming(r"^pool\.", "pre_classifier.")], overwrite=True
)
