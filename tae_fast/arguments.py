"""The checks on a call's arguments. Native code trusts whatever passes them."""

from functools import lru_cache
from numbers import Integral

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from tae_fast.switches import BACKENDS, GATES

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE = torch.strided


def check_switches(gate: str, backend: str) -> None:
    if gate not in GATES:
        raise ValueError(f"gate must be one of {GATES}, but is {gate!r}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but is {backend!r}")


def _check_dense(name: str, tensor: object, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.layout is not _DENSE:
        raise TypeError(f"{name} must be a dense tensor, but has the layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on hidden's device, {device}, but is on {tensor.device}")


def check_nested(hidden: Tensor, mask: Tensor | None, offsets: Tensor | None, index: Tensor | None) -> None:
    if hidden.layout != torch.jagged:
        raise TypeError("a nested tensor must have the jagged layout: build it with `layout=torch.jagged`")
    if hidden.dim() != 3 or hidden.values().shape[1:] != hidden.shape[2:]:
        raise ValueError(f"a jagged tensor must have the shape [batch, j, hidden_size], but has {list(hidden.shape)}")
    if not (mask is None and offsets is None and index is None):
        raise ValueError("a jagged tensor holds its own offsets, and takes no mask, offsets or index")


def check_hidden(hidden: Tensor) -> None:
    if isinstance(hidden, PackedSequence):
        raise TypeError(
            "hidden is a PackedSequence, which is ordered by time and not by document. Convert it with "
            "`torch.nested.as_nested_tensor(torch.nn.utils.rnn.unpack_sequence(packed), layout=torch.jagged)`, or pad "
            "it with `pad_packed_sequence(packed, batch_first=True)` and pass a mask."
        )
    _check_dense("hidden", hidden, None)
    if hidden.dtype not in DTYPES:
        raise TypeError(f"hidden must have one of the dtypes {DTYPES}, but has {hidden.dtype}")


def check_padded(hidden: Tensor, mask: Tensor | None, index: Tensor | None) -> None:
    if index is not None:
        raise ValueError("index needs offsets, which say where in it each document starts")
    if hidden.dim() != 3:
        raise ValueError(
            f"hidden must have the shape [batch, length, hidden_size], but has {list(hidden.shape)}. "
            "Packed tokens need `offsets`."
        )
    if mask is not None:
        _check_dense("mask", mask, hidden.device)
        if mask.shape != hidden.shape[:2]:
            raise ValueError(
                f"mask must have the shape [batch, length] = {list(hidden.shape[:2])}, but has {list(mask.shape)}"
            )
        if mask.is_complex() or (mask.is_floating_point() and mask.dtype not in DTYPES):
            raise TypeError(f"mask must be boolean, integer or floating-point of 16 bits or more, but is {mask.dtype}")


def _check_positions(name: str, tensor: Tensor, device: torch.device) -> None:
    _check_dense(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, but is {tensor.dtype}")
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, but has the shape {list(tensor.shape)}")


def check_packed(
    hidden: Tensor, mask: Tensor | None, offsets: Tensor, index: Tensor | None, max_length: int | None
) -> None:
    """Checks types and shapes. `Tokens.check` tests the values of `offsets` and `index` later, on their device."""
    if mask is not None:
        raise ValueError("packed tokens have no padding: pass either a mask or offsets")
    if not (hidden.dim() == 2 or (hidden.dim() == 3 and hidden.shape[0] == 1)):
        raise ValueError(
            "with offsets, hidden must have the shape [tokens, hidden_size] or [1, tokens, hidden_size], "
            f"but has {list(hidden.shape)}"
        )
    _check_positions("offsets", offsets, hidden.device)
    if offsets.shape[0] == 0:
        raise ValueError("offsets must hold the B + 1 boundaries of B documents, starting with 0, but is empty")
    if index is not None:
        _check_positions("index", index, hidden.device)
    if not (max_length is None or isinstance(max_length, (int, Integral, torch.SymInt))):
        raise TypeError(f"max_length must be an integer or None, but is a {type(max_length).__name__}")


def check_score_bias(score_bias: Tensor, hidden: Tensor, index: Tensor | None) -> None:
    _check_dense("score_bias", score_bias, hidden.device)
    if score_bias.dtype not in DTYPES:
        raise TypeError(f"score_bias must have one of the dtypes {DTYPES}, but has {score_bias.dtype}")
    tokens = hidden.shape[:-1] if index is None else index.shape
    if score_bias.shape != tokens and not (len(tokens) == 1 and score_bias.shape == (1, *tokens)):
        raise ValueError(
            f"score_bias needs a number for each token, {list(tokens)}, but has the shape {list(score_bias.shape)}"
        )


def check_weights(hidden: Tensor, weights: dict[str, Tensor], feature_gate: bool) -> None:
    device, dtype = hidden.device, hidden.dtype
    for name, weight in weights.items():
        if not (
            isinstance(weight, Tensor) and weight.dtype is dtype and weight.layout is _DENSE and weight.device == device
        ):
            _check_dense(name, weight, device)
            raise TypeError(
                f"hidden is {dtype} but {name} is {weight.dtype}: convert one of them, or call under torch.autocast"
            )
    shapes = tuple([(name, weight.shape) for name, weight in weights.items()])
    # While a graph is traced the sizes may be symbols, which cannot be keys of a cache.
    symbolic = torch.compiler.is_compiling() or type(hidden) is not Tensor or torch.jit.is_tracing()
    width = (_width if symbolic else _cached_width)(shapes, feature_gate)
    if hidden.shape[-1] != width:
        leading = "batch, length" if hidden.dim() == 3 else "tokens"
        raise ValueError(f"hidden must have the shape [{leading}, {width}], but has {list(hidden.shape)}")


def _width(named_shapes: tuple[tuple[str, torch.Size], ...], feature_gate: bool) -> int:
    """Checks that the weights' shapes agree with one another, and returns the width of the states that they take."""
    shapes = dict(named_shapes)
    for name, shape in named_shapes:
        if any(size == 0 for size in shape):
            raise ValueError(f"every size of {name} must be at least 1, but its shape is {list(shape)}")
    for name, ranks in ("topics", (2,)), ("key_weight", (2, 3)), ("gate_down", (2,)):
        if len(shapes[name]) not in ranks:
            allowed = " or ".join(map(str, ranks))
            raise ValueError(f"{name} must have {allowed} dimensions, but its shape is {list(shapes[name])}")

    topics, topic_dim = shapes["topics"]
    *per_topic, attention_dim, width = shapes["key_weight"]
    rows = (topics, attention_dim) if per_topic else (attention_dim,)
    gate_dim, gated = shapes["gate_down"][0], width if feature_gate else topics
    expected = {
        "topics": (topics, topic_dim),
        "query_weight": (*rows, topic_dim),
        "query_bias": rows,
        "key_weight": (*rows, width),
        "score_weight": rows,
        "gate_down": (gate_dim, gated),
        "gate_up": (gated, gate_dim),
    }
    for name, shape in named_shapes:
        if shape != expected[name]:
            kind = "per-topic" if per_topic else "shared"
            raise ValueError(
                f"{name} must have the shape {list(expected[name])} for {kind} weights "
                f"and the {'feature' if feature_gate else 'topic'} gate, but has {list(shape)}"
            )
    return width


_cached_width = lru_cache(maxsize=256)(_width)
