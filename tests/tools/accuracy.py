"""The accuracy rule of docs/interface.md."""

from dataclasses import replace
from unittest import mock

import torch

from tae_fast import functional, reference

HALVES = torch.bfloat16, torch.float16
FLOOR = {torch.float64: 1e-10, torch.float32: 2e-5, **{half: 2 * torch.finfo(half).eps for half in HALVES}}
FLUSHED = 1e-36  # The CPU kernels count subnormal numbers as 0, which can make all of so small a tensor 0.
ORDERS = 4  # Plain PyTorch is tried in so many further orders of summation.


def misses(found, problem, cancelling=False, flushed=0.0):
    """The tensors that break the rule, each with its error and what was allowed. `found` is `problem.run`'s result.

    The error against float64 may be 4 times plain PyTorch's worst over its orders of summation, or the floor times the
    tensor's own norm. With `cancelling`, a weight's gradient may also have the floor times the size of its terms, but
    never so much that zeros would pass where plain PyTorch is right. A tensor whose true norm is below `flushed` may be
    zeros.
    """
    floor = FLOOR[found["output"].dtype]
    plain, truth = run_plain(problem), problem.to(torch.float64).run("reference")
    for name, tensor in found.items():
        assert tensor.shape == truth[name].shape and tensor.dtype == plain[name].dtype, name
    norms = {name: _norm(truth[name]) for name in found}
    errors = {name: _norm(tensor.double() - truth[name]) for name, tensor in found.items()}
    plain_errors = dict.fromkeys(found, 0.0)
    found = {name: tensor for name, tensor in found.items() if norms[name] >= flushed or tensor.any()}

    def missed_after(plain, truth):
        for name in found:
            if plain[name].isfinite().all():
                plain_errors[name] = max(plain_errors[name], _norm(plain[name].double() - truth[name]))
        allowed = {name: max(floor * norms[name], 4 * plain_errors[name]) for name in found}
        return {name: allowed[name] for name in found if not errors[name] <= allowed[name]}

    missed = missed_after(plain, truth)
    for seed in range(ORDERS):
        if missed:
            other = _reordered(problem, seed)
            missed = missed_after(run_plain(other), other.to(torch.float64).run("reference"))
    if missed and cancelling:
        for name, terms in _sizes_of_terms(problem.to(torch.float64)).items():
            if name in missed:
                plain_is_right = plain_errors[name] < norms[name] / 4
                missed[name] = max(missed[name], min(floor * terms, norms[name] / 2 if plain_is_right else torch.inf))
    return {
        name: f"error {errors[name]:.3g}, allowed {allowed:.3g}, norm {norms[name]:.3g}"
        for name, allowed in missed.items()
        if not errors[name] <= allowed
    }


def _only(document, tensor):
    return tensor * (torch.arange(len(tensor), device=tensor.device) == document).view(-1, *[1] * (tensor.dim() - 1))


def misses_of_one_document(problem, target, document):
    """With a loss on this document only, its results in the batch are judged as if it had been alone."""
    own = slice(document, document + 1)
    extras = {name: _only(document, tensor) for name, tensor in problem.extras.items()}
    found = replace(problem, grad_output=_only(document, problem.grad_output), extras=extras).run(target.backend)
    by_document = {name for name in found if name == "output" or name.startswith("result")}
    by_document |= {"hidden"} if problem.index is None else set()
    alone = replace(
        problem,
        tensors={name: tensor[own] if name in by_document else tensor for name, tensor in problem.tensors.items()},
        extras={name: tensor[own] for name, tensor in problem.extras.items()},
        mask=problem.mask[own],
        index=None if problem.index is None else problem.index[own],
        grad_output=problem.grad_output[own],
    )
    found = {name: tensor[own] if name in by_document else tensor for name, tensor in found.items()}
    return misses(found, alone, cancelling=True, flushed=FLUSHED if target.module == "cpu" else 0.0)


def run_plain(problem):
    """What the rule calls plain PyTorch: the reference, with TF32 in the key projection where torch allows that."""
    hidden = problem.tensors["hidden"]
    switch = torch.backends.cuda.matmul if hidden.is_cuda else torch.backends.mkldnn.matmul
    if hidden.dtype != torch.float32 or switch.fp32_precision not in ("tf32", "bf16"):
        return problem.run("reference")
    with mock.patch.object(reference, "score", _score_in_tf32):
        return problem.run("reference")


def _to_tf32(tensor):
    """Rounds to TF32's 10 bits of mantissa."""
    rounded = ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return rounded.where(tensor.isfinite(), tensor)


class _ProjectionInTF32(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states, weight):
        ctx.factors = states, weight = _to_tf32(states), _to_tf32(weight)
        return states @ weight.T

    @staticmethod
    def backward(ctx, grad_keys):
        (states, weight), grad_keys = ctx.factors, _to_tf32(grad_keys)
        return grad_keys @ weight, grad_keys.T @ states


def _score_in_tf32(hidden, queries, key_weight, score_weight):
    """`reference.score`, with the factors of the key projection and of its two gradients rounded to TF32."""
    keys = _ProjectionInTF32.apply(hidden.flatten(0, 1), key_weight.flatten(0, -2))
    keys = keys.view(*hidden.shape[:2], -1, queries.shape[1])  # [B, L, N or 1, A]
    return ((queries + keys).tanh() * score_weight).sum(3).mT


def _norm(tensor):
    return tensor.norm().item()


def _reordered(problem, seed):
    """The same problem with its tokens, features and attention columns in another order."""
    generator = torch.Generator().manual_seed(seed)
    sizes = {"l": problem.real.shape[1], "d": problem.grad_output.shape[1]}
    sizes["a"] = problem.tensors["score_weight"].shape[-1]
    orders = {axis: torch.randperm(size, generator=generator) for axis, size in sizes.items()}
    gated = "d" if problem.gate == "feature" else "."
    last_axes = {
        "hidden": "ld" if problem.index is None else "d",
        "score_bias": "l",
        "topics": "",
        "query_weight": "a.",
        "query_bias": "a",
        "key_weight": "ad",
        "score_weight": "a",
        "gate_down": gated,
        "gate_up": gated + ".",
        "weights": "l",
        "gate": gated,
        "share": "l",
        "topic_vectors": "d",
    }

    def moved(tensor, axes):
        for dim, axis in enumerate(axes, -len(axes)):
            if tensor is not None and axis != ".":
                tensor = tensor.index_select(dim, orders[axis].to(tensor.device))
        return tensor

    return replace(
        problem,
        tensors={name: moved(tensor, last_axes[name]) for name, tensor in problem.tensors.items()},
        extras={name: moved(tensor, last_axes[name]) for name, tensor in problem.extras.items()},
        mask=moved(problem.mask, "l"),
        index=moved(problem.index, "l"),
        grad_output=moved(problem.grad_output, "d"),
    )


def _sizes_of_terms(problem):
    """For each weight's gradient, the root of the sum of squares of all the products that the chain rule adds up in it.

    This follows the backward with every factor squared, so each variable below holds squares. A difference such as
    1 - tanh^2 counts as two terms.
    """
    tensors, feature_gate = problem.tensors, problem.gate == "feature"
    square = {name: tensor**2 for name, tensor in (tensors | problem.extras).items()}
    hidden = problem.states(tensors["hidden"]).masked_fill(~problem.real[:, :, None], 0)
    keywords = {**tensors, "hidden": hidden, "mask": problem.mask, "gate": problem.gate, "backend": "reference"}
    attention, gate, _ = (tensor**2 for tensor in functional.attention(**keywords))  # [B, N, L] and [B, C]
    states, grad_output, squeezed = hidden**2, problem.grad_output[:, None, :] ** 2, 1 if feature_gate else 2

    vectors = attention @ states
    averaged = vectors.shape[squeezed]  # how many numbers each entry of the summary is the mean of
    summary = vectors.sum(squeezed) / averaged**2
    grad_gate = (grad_output * vectors).sum(squeezed) + square.get("gate", 0)
    grad_attention = square.get("weights", 0)
    if "share" in square:
        grad_attention = grad_attention + square["share"][:, None, :] * (1 if feature_gate else gate[:, :, None])
        grad_gate = grad_gate + (0 if feature_gate else (attention * square["share"][:, None, :]).sum(2))
    grad_logits = grad_gate * gate * (1 + gate)
    grad_bottleneck = grad_logits @ square["gate_up"]
    grad_summary = (grad_bottleneck @ square["gate_down"]).unsqueeze(squeezed) / averaged**2
    grad_vectors = gate.unsqueeze(squeezed) * grad_output + grad_summary + square.get("topic_vectors", 0)
    grad_attention = grad_attention + grad_vectors @ states.mT
    grad_scores = attention * (grad_attention + (attention * grad_attention).sum(2, keepdim=True))

    queries = reference.project_topics(tensors["topics"], tensors["query_weight"], tensors.get("query_bias"))
    key_weight = tensors["key_weight"].expand(len(queries), -1, -1)
    tanh = (queries[:, None, :] + torch.einsum("bld,nad->bnla", hidden, key_weight)).tanh() ** 2
    grad_sums = grad_scores[..., None] * (1 + tanh**2) * square["score_weight"].expand_as(queries)[:, None, :]
    grad_queries = grad_sums.sum((0, 2))
    terms = {
        "topics": (grad_queries[:, None, :] @ square["query_weight"])[:, 0],
        "query_weight": grad_queries[:, :, None] * square["topics"][:, None, :],
        "query_bias": grad_queries,
        "key_weight": torch.einsum("bnla,bld->nad", grad_sums, states),
        "score_weight": torch.einsum("bnl,bnla->na", grad_scores, tanh),
        "score_bias": grad_scores.sum(1),
        "gate_down": grad_bottleneck.T @ summary,
        "gate_up": grad_logits.T @ (summary @ square["gate_down"].T),
    }
    return {name: terms[name].sum().sqrt().item() for name in terms if name in tensors}
