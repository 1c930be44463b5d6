"""TAE with the weights as arguments."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from tae_fast import arguments, autograd, internals, reference
from tae_fast.arguments import DTYPES
from tae_fast.inputs import accumulation_dtype
from tae_fast.ops import Call, Results, without_autocast
from tae_fast.switches import BackendName, Gate
from tae_fast.tokens import real_tokens, unnest

__all__ = ["Attention", "attention", "tae", "topic_vectors"]


class Attention(NamedTuple):
    """Where TAE looked.

    Let `pooled` be the sum of `share * state` over a document's real tokens. TAE's output is `pooled` under the topic
    gate, and `gate * pooled` under the feature gate. Of two shapes below, the first is for padded input, and the second
    for T tokens in any other form.
    """

    weights: Tensor  # [B, N, L] or [N, T]: each topic's attention, which sums to 1 over a document's real tokens
    gate: Tensor  # [B, N] for the topic gate, [B, D] for the feature gate
    share: Tensor  # [B, L] or [T]: each token's share of the output, 0 at padding


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as autocast does for `linear`, which leaves float64 alone. A bad argument is left for the checks."""
    castable = isinstance(tensor, Tensor) and tensor.dtype in DTYPES and tensor.dtype != torch.float64
    return tensor.to(dtype) if castable else tensor


def _exporting_to_onnx() -> bool:
    tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return tracing and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _queries(weights: dict[str, Any], for_cpu_kernels: bool) -> Tensor:
    """The topics' queries. The CPU kernels get them in float32, since rounding them would be their largest error."""
    topics, query_weight, bias = weights["topics"], weights["query_weight"], weights.get("query_bias")
    # Per-topic weights in bfloat16 are left alone, as converting them would take several times as long as the product.
    widen = topics.dtype == torch.float16 or (topics.dtype == torch.bfloat16 and query_weight.dim() == 2)
    if not (widen and for_cpu_kernels):
        return reference.project_topics(topics, query_weight, bias)
    with without_autocast(topics):
        return reference.project_topics(topics.float(), query_weight.float(), None if bias is None else bias.float())


def _encode(
    hidden: Tensor,
    mask: Tensor | None,
    with_vectors: bool,
    weights: dict[str, Any],
    offsets: Tensor | None,
    index: Tensor | None,
    max_length: int | None,
    score_bias: Tensor | None,
    gate: Gate,
    backend: BackendName,
) -> tuple[Call, Results | reference.Encoding]:
    """Checks the arguments and runs the backend, for the topic vectors if `with_vectors` and else for the output."""
    arguments.check_switches(gate, backend)
    if isinstance(hidden, Tensor) and hidden.is_nested:
        arguments.check_nested(hidden, mask, offsets, index)
        hidden, offsets, index = unnest(hidden)
    arguments.check_hidden(hidden)
    if offsets is None:
        arguments.check_padded(hidden, mask, index)
        max_length = None
    else:
        arguments.check_packed(hidden, mask, offsets, index, max_length)
        hidden = hidden.squeeze(0) if hidden.dim() == 3 else hidden

    if (dtype := internals.autocast_dtype(hidden)) is not None:
        hidden = _autocast(hidden, dtype)
        weights = {name: _autocast(weight, dtype) for name, weight in weights.items()}
    arguments.check_weights(hidden, weights, gate == "feature")
    if score_bias is not None:
        arguments.check_score_bias(score_bias, hidden, index)
        score_bias = score_bias.flatten().to(accumulation_dtype(hidden.dtype))

    no_kernels = backend == "auto" and not (hidden.is_cpu or hidden.is_cuda)
    by_reference = backend == "reference" or no_kernels or _exporting_to_onnx()
    if mask is not None and mask.dtype != torch.bool:
        # The reference stays in standard ops wherever it can, so that ONNX can export it.
        as_op = internals.inside_transform() if by_reference else not internals.unobserved(mask)
        mask = real_tokens(mask.detach(), as_op)
    call = Call(
        hidden=hidden.contiguous(),  # Copied here if at all, so that the backward need not copy it again.
        real=mask,
        offsets=offsets,
        index=index,
        queries=_queries(weights, for_cpu_kernels=hidden.is_cpu and not by_reference),
        key_weight=weights["key_weight"],
        score_weight=weights["score_weight"],
        gate_down=weights["gate_down"],
        gate_up=weights["gate_up"],
        max_length=max_length,
        feature_gate=gate == "feature",
        backend=backend,
        with_vectors=with_vectors,
        training=False,
        score_bias=score_bias,
    )
    if not by_reference:
        return call, autograd.encode(call)
    inputs = call.inputs()
    inputs.tokens.check()
    encoding = reference.encode(inputs)
    return call, encoding._replace(output=encoding.output.to(hidden.dtype))  # CUDA's autocast sums in float32.


def _attention_of(call: Call, results: Results | reference.Encoding) -> Attention:
    attention, summary, dtype = results.attention, results.summary, results.output.dtype
    with without_autocast(attention):
        gate = reference.compute_gate(summary, call.gate_down.to(summary.dtype), call.gate_up.to(summary.dtype))
    if call.feature_gate:
        share = attention.sum(-1)
    elif call.offsets is None:
        share = (attention * gate[:, None, :]).sum(-1)
    else:
        documents = call.inputs().tokens.document_of_each()
        # Indexing sums its gradient in a fixed order on CUDA and `embedding` does on a CPU, so a step repeats exactly.
        share = (attention * (gate[documents] if gate.is_cuda else embedding(documents, gate))).sum(-1)
    if call.real is not None:
        share = share.masked_fill(~call.real, 0)  # This keeps a gradient that arrives at padding from the gate.
    return Attention(attention.mT.to(dtype), gate.to(dtype), share.to(dtype))


def _by_name(
    topics: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    score_weight: Tensor,
    gate_down: Tensor,
    gate_up: Tensor,
    query_bias: Tensor | None,
) -> dict[str, Tensor]:
    weights = {
        "topics": topics,
        "query_weight": query_weight,
        "key_weight": key_weight,
        "score_weight": score_weight,
        "gate_down": gate_down,
        "gate_up": gate_up,
    }
    if query_bias is not None:
        weights["query_bias"] = query_bias
    return weights


def tae(
    hidden: Tensor,
    mask: Tensor | None = None,
    *,
    topics: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    score_weight: Tensor,
    gate_down: Tensor,
    gate_up: Tensor,
    query_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    max_length: int | None = None,
    score_bias: Tensor | None = None,
    gate: Gate = "topic",
    backend: BackendName = "auto",
    return_attention: bool = False,
) -> Any:
    """`TAE.forward` with the weights as keywords, named and shaped as the parameters of `TAE`.

    A `key_weight` of three dimensions, [N, A, D], means per-topic weights.
    """
    weights = _by_name(topics, query_weight, key_weight, score_weight, gate_down, gate_up, query_bias)
    call, results = _encode(hidden, mask, False, weights, offsets, index, max_length, score_bias, gate, backend)
    return (results.output, _attention_of(call, results)) if return_attention else results.output


def attention(hidden: Tensor, mask: Tensor | None = None, **keywords: Any) -> Attention:
    """`TAE.attention`, with the keywords of `tae`."""
    _, found = tae(hidden, mask, **keywords, return_attention=True)
    return found


def topic_vectors(
    hidden: Tensor,
    mask: Tensor | None = None,
    *,
    topics: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    score_weight: Tensor,
    gate_down: Tensor,
    gate_up: Tensor,
    query_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    max_length: int | None = None,
    score_bias: Tensor | None = None,
    gate: Gate = "topic",
    backend: BackendName = "auto",
) -> Tensor:
    """`TAE.topic_vectors`, with the keywords of `tae`."""
    weights = _by_name(topics, query_weight, key_weight, score_weight, gate_down, gate_up, query_bias)
    _, results = _encode(hidden, mask, True, weights, offsets, index, max_length, score_bias, gate, backend)
    return results.topic_vectors.to(results.output.dtype)
