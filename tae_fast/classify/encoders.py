"""Classifiers on a Hugging Face encoder: fetching one, and rebuilding it from a model folder with no network."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tae_fast.classify.data.pieces import Pieces
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.errors import InputError, SettingError, is_out_of_memory
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.catalog import keywords_of
from tae_fast.classify.networks.network import WordNetwork
from tae_fast.classify.networks.pretrained import PretrainedTAE
from tae_fast.classify.settings import Settings

# A configuration says which of the library's models to build, and some of those download code or weights. These do not.
FAMILIES = (
    *("albert", "bert", "camembert", "deberta-v2", "distilbert"),
    *("electra", "modernbert", "mpnet", "roberta", "xlm-roberta"),
)
USUAL_LENGTH = 500  # An encoder reads this many tokens of a text, unless it cannot or `max_length` is given.
# A configuration can also name code to download, so neither a source nor a model folder has a say in these.
OUR_CHOICES = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
_DROPPED = {*OUR_CHOICES, "auto_map", "quantization_config", "per_layer_config", "attribute_map", "sub_configs"}


def describe(pieces: Any, network: Any) -> dict[str, Any]:
    """The encoder's configuration and tokenizer, which a model folder needs beside the weights."""
    config = json.loads(network.backbone.model.config.to_json_string(use_diff=False))
    return {"config": _plain(config), "tokenizer": pieces.tokenizer.to_str()}


@contextmanager
def _library() -> Iterator[Any]:
    """Yields `transformers`, with its progress bars off, and its warnings of weights that we leave out on purpose."""
    if not find_spec("transformers"):
        message = "a pretrained encoder needs the `transformers` extra: pip install 'tae_fast[transformers]'"
        raise ModuleNotFoundError(message, name="transformers")
    import transformers

    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with randomness.using(torch.Generator()), randomness.redirected():  # It draws weights that it then replaces.
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _as_input_error(start: str) -> Iterator[None]:
    """The libraries raise many classes for a bad file, down to a bare Exception."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{start}: {' '.join(str(error).split())}") from error


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_") and key not in _DROPPED}


def _config(transformers: Any, values: Mapping[str, Any]) -> Any:
    if (family := values.get("model_type")) not in FAMILIES:
        raise InputError(f"its model_type is {family!r}, and the encoders that work are {', '.join(FAMILIES)}")
    return transformers.AutoConfig.for_model(**_plain(values))


def _positions(model: Any) -> int:
    """The most tokens that the model can read. RoBERTa and its kin start their positions past the padding token."""
    skipped = getattr(getattr(model.embeddings, "position_embeddings", None), "padding_idx", None)
    return model.config.max_position_embeddings - (0 if skipped is None else skipped + 1)


def fetch(name: str, max_length: int | None) -> tuple[Any, Pieces]:
    """The encoder of this name or folder, and its vocabulary."""
    with _library() as transformers, _as_input_error(f"cannot load the encoder {name}"):
        if (Path(name).exists() or name.startswith((".", "/"))) and not Path(name, "config.json").is_file():
            raise InputError("it is not a folder with a config.json")
        try:
            values = transformers.PreTrainedConfig.get_config_dict(name)[0]
        except OSError as error:
            if Path(name).exists():
                raise
            raise InputError(f"it is no folder, and Hugging Face gave no model of that name ({error})") from error
        config = _config(transformers, values)
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, use_kernels=False, **OUR_CHOICES
        )
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise InputError(f"its weights lack {min(missing)}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # The library makes an empty one if it finds no file.
            raise InputError("it has no tokenizer; save one there with `tokenizer.save_pretrained`")
        fewest, most = tokenizer.num_special_tokens_to_add() + 1, _positions(model)
        pieces = Pieces(tokenizer.backend_tokenizer, max_length or min(most, USUAL_LENGTH))
        _check_rows(model, pieces)
    if not fewest <= pieces.limit <= most:
        raise SettingError(f"the encoder reads {fewest} to {most} tokens, so {{}} cannot be {max_length}", "max_length")
    return model, pieces


def _check_rows(model: Any, pieces: Pieces) -> None:
    if len(pieces) > (rows := model.get_input_embeddings().num_embeddings):
        raise InputError(f"its tokenizer has {len(pieces):,} pieces, but its weights have vectors for {rows:,}")


def build(settings: Settings, model: Any, num_labels: int, backend: str) -> PretrainedTAE:
    return PretrainedTAE(model, num_labels, settings.freeze_encoder, **keywords_of(settings, backend))


def restore(
    settings: Settings, described: Mapping[str, Any], num_labels: int, backend: str
) -> tuple[Vocabulary, WordNetwork]:
    """Rebuilds the vocabulary and the network from what `describe` gave. The weights are still to be loaded."""
    with _library() as transformers, _as_input_error("its encoder"):
        from tokenizers import Tokenizer  # type: ignore[import-untyped]
        from transformers.initialization import no_init_weights

        pieces = Pieces(Tokenizer.from_str(described["tokenizer"]), settings.max_length or USUAL_LENGTH)
        with no_init_weights():  # The meta device would lose the buffers that are computed and not stored.
            config = _config(transformers, described["config"])
            model = transformers.AutoModel.from_config(config, dtype=torch.float32, **OUR_CHOICES)
        _check_rows(model, pieces)
        return pieces, build(settings, model, num_labels, backend)
