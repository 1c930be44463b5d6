"""Random inputs in every layout, and how a backend's results are judged."""

from copy import deepcopy
from dataclasses import dataclass, field, replace

import pytest
import torch

from accuracy import misses
from tae_fast import TAE, functional

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
ARCHITECTURES = {
    "shared-topic": {"per_topic": False, "gate": "topic"},
    "shared-feature": {"per_topic": False, "gate": "feature"},
    "per_topic-topic": {"per_topic": True, "gate": "topic"},
    "per_topic-feature": {"per_topic": True, "gate": "feature"},
}
MASKS = ("none", "right", "left", "holes")
LAYOUTS = ("padded", "packed", "indexed")  # and "jagged", which reaches a backend as packed
EXTRAS = ("weights", "gate", "share", "topic_vectors")  # the differentiable results beside the output


def _over_architectures(*names):
    return pytest.mark.parametrize("architecture", [ARCHITECTURES[name] for name in names], ids=names)


every_architecture = _over_architectures(*ARCHITECTURES)
both_weightings = _over_architectures("shared-topic", "per_topic-feature")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@dataclass
class Problem:
    """Stated as a padded batch whatever its layout, and so are its results. The reference takes it padded."""

    tensors: dict  # `hidden`, the weights and perhaps `score_bias`, by their names in `functional.tae`
    mask: torch.Tensor | None
    gate: str
    grad_output: torch.Tensor
    layout: str = "padded"
    index: torch.Tensor | None = None  # [B, L], for the indexed layout: each token's row of `hidden`, then [R, D]
    extras: dict = field(default_factory=dict)  # gradients that come back to some of EXTRAS
    positions: torch.dtype = torch.int64  # of the offsets and the index
    max_length: int | None = None

    @property
    def real(self):
        shape = self.tensors["hidden"].shape[:2] if self.index is None else self.index.shape
        return self.grad_output.new_ones(shape, dtype=torch.bool) if self.mask is None else self.mask != 0

    def states(self, hidden):
        """[B, L, D]. A row's gradients are summed in float64, as the rule asks nothing of torch's indexing."""
        return hidden if self.index is None else hidden.double()[self.index].to(hidden.dtype)

    def arguments(self, hidden, layout):
        if layout == "padded":
            return {"hidden": self.states(hidden), "mask": self.mask}
        real = self.real
        offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).to(self.positions)
        if layout == "jagged":
            return {"hidden": torch.nested.nested_tensor_from_jagged(hidden[real], offsets)}
        rows = {"hidden": hidden[real]} if layout == "packed" else {"hidden": hidden, "index": self.index[real]}
        rows |= {"index": rows["index"].to(self.positions)} if "index" in rows else {}
        return {**rows, "offsets": offsets, "max_length": self.max_length}

    def results(self, tensors, backend, layout):
        """The output and the extras, by name."""
        keywords = {**tensors, **self.arguments(tensors["hidden"], layout), "gate": self.gate, "backend": backend}
        if "score_bias" in tensors and layout != "padded":
            keywords["score_bias"] = tensors["score_bias"][self.real]
        if not self.extras:
            return {"output": functional.tae(**keywords)}
        output, (weights, gate, share) = functional.tae(**keywords, return_attention=True)
        if layout != "padded":
            real = self.real
            weights = weights.new_zeros(*real.shape, len(weights)).index_put((real,), weights.T).mT
            share = share.new_zeros(real.shape).index_put((real,), share)
        extras = {"weights": weights, "gate": gate, "share": share}
        if "topic_vectors" in self.extras:
            extras["topic_vectors"] = functional.topic_vectors(**keywords)
        return {"output": output} | {f"result {name}": extras[name] for name in self.extras}

    def run(self, backend, wanted=None, layout=None):
        """The results and the wanted gradients, by name."""
        leaves = {name: t.detach().requires_grad_(wanted is None or name in wanted) for name, t in self.tensors.items()}
        results = self.results(leaves, backend, layout or ("padded" if backend == "reference" else self.layout))
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        gradients = ()
        if leaves:
            pairs = zip(results.values(), [self.grad_output, *self.extras.values()], strict=True)
            outputs, upstream = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        return {name: result.detach() for name, result in results.items()} | dict(zip(leaves, gradients, strict=True))

    def to(self, where):
        """On another device or in another dtype."""

        def positions(tensor):
            return tensor if tensor is None or isinstance(where, torch.dtype) else tensor.to(where)

        tensors, extras = ({name: t.to(where) for name, t in named.items()} for named in (self.tensors, self.extras))
        moved = {"mask": positions(self.mask), "index": positions(self.index)}
        return replace(self, tensors=tensors, extras=extras, grad_output=self.grad_output.to(where), **moved)


def make_mask(kind, batch, length):
    if kind == "none":
        return None
    if kind == "holes":
        return torch.rand(batch, length) < 0.6
    right = torch.arange(length) < torch.randint(1, max(length, 1) + 1, (batch, 1))
    return right if kind == "right" else right.flip(1)


def _as_if_trained(layer):
    """Attention far from uniform, and a gate that is not half open."""
    with torch.no_grad():
        for name, weight in layer.named_parameters():
            fan_in = {"topics": sum(weight.shape) / 6, "query_bias": layer.topic_dim}.get(name, weight.shape[-1])
            weight.uniform_(-3 * fan_in**-0.5, 3 * fan_in**-0.5)
    return layer


def make_problem(
    target, architecture, *, batch=2, length=9, width=12, topics=3, attention_dim=10, dtype=torch.float32,
    mask="right", scale=1.0, seed=0, layout="padded", rows=None, extras=(), biased=False,
):  # fmt: skip
    torch.manual_seed(seed)
    layer = _as_if_trained(TAE(width, topics, topic_dim=5, attention_dim=attention_dim, gate_dim=4, **architecture))
    rows = rows or batch * length // 3 + 2
    tensors = {"hidden": scale * torch.randn((rows, width) if layout == "indexed" else (batch, length, width))}
    tensors |= {name: weight.detach() for name, weight in layer.named_parameters()}
    problem = Problem(tensors, make_mask(mask, batch, length), architecture["gate"], torch.randn(batch, width), layout)
    if layout == "indexed":
        problem.index = torch.randint(rows, (batch, length))
    shapes = (batch, topics, length), (batch, len(layer.gate_up)), (batch, length), (batch, topics, width)
    problem.extras = {name: torch.randn(shape) for name, shape in zip(EXTRAS, shapes, strict=True) if name in extras}
    if biased:
        tensors["score_bias"] = 2 * torch.randn(batch, length)
    return problem.to(dtype).to(target.device)


def assert_accurate(problem, target, wanted=None, cancelling=False):
    """Pass `cancelling` for a problem in which a gradient's own terms may cancel."""
    found = problem.run(target.backend, wanted)
    missed = misses(found, problem, cancelling)
    assert not missed, missed
    return found


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0, equal_nan=True, msg=name)


def make_layer(target, architecture, dtype=torch.float32, seed=0):
    """A small layer on the target, and its twin on the reference."""
    torch.manual_seed(seed)
    layer = TAE(12, 3, attention_dim=10, gate_dim=4, backend=target.backend, **architecture).to(target.device, dtype)
    twin = deepcopy(_as_if_trained(layer))
    twin.backend = "reference"
    return layer, twin


def make_batch(target, batch=2, length=7, dtype=torch.float32):
    hidden = torch.randn(batch, length, 12).to(target.device, dtype).requires_grad_()
    return hidden, make_mask("right", batch, length).to(target.device)


def make_packed(target, lengths=(4, 0, 7), indexed=False, dtype=torch.float32):
    """The rows, and the keywords that go with them."""
    layout = {"offsets": torch.tensor([0, *lengths]).cumsum(0)}
    rows = sum(lengths) // 2 + 1 if indexed else sum(lengths)
    if indexed:
        layout["index"] = torch.randint(rows, (sum(lengths),))
    hidden = torch.randn(rows, 12).to(target.device, dtype).requires_grad_()
    return hidden, {name: tensor.to(target.device) for name, tensor in layout.items()}


def step(model, hidden, mask, call=None):
    """The output and every gradient of a model, which `call` may stand in for. `mask` may be `make_packed`'s."""
    call = model if call is None else call
    output = call(hidden, **mask) if isinstance(mask, dict) else call(hidden, mask)
    return [output, *torch.autograd.grad(output.square().sum(), [hidden, *model.parameters()])]


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
