"""A layer and a batch, and the calls on them that are timed."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import peers
from tae_fast import TAE, BackendUnavailable, backends
from tae_fast.backends import cpu, cpu_chunks, cpu_products
from tae_fast.inputs import Inputs
from tae_fast.tokens import Tokens

Call = Callable[[], object]
AUTHORS = {"per_topic": True, "gate": "feature"}


@dataclass
class Workload:
    layer: TAE
    hidden: Tensor
    layout: dict[str, Tensor]  # The call's keywords: a mask, or offsets and perhaps an index.
    training: bool  # Whether a call is a training step, which takes every gradient.
    method: peers.Form = TAE.__call__  # The layer's method that is timed.

    def call(self, form: peers.Form, layer: TAE | None = None) -> Call:
        """A forward or a training step of `form`, with this workload's layer unless another is given."""
        layer = self.layer if layer is None else layer
        if not self.training:
            return torch.no_grad()(lambda: form(layer, self.hidden, **self.layout))
        leaves = [self.hidden, *layer.parameters(), *(given for given in self.layout.values() if given.requires_grad)]
        gradient = torch.randn_like(form(layer, self.hidden, **self.layout))
        return lambda: torch.autograd.grad(form(layer, self.hidden, **self.layout), leaves, gradient, allow_unused=True)

    def agreeing(self, forms: dict[str, peers.Form]) -> dict[str, Call]:
        """The forms' calls, once each form has shown that it computes TAE."""
        tolerance = max(1e-3, 8 * torch.finfo(self.hidden.dtype).eps)
        with torch.set_grad_enabled(self.training):
            expected = self.method(self.layer, self.hidden, **self.layout).detach().float()
            for name, form in forms.items():
                found = form(self.layer, self.hidden, **self.layout).detach().float()
                assert (found - expected).norm() <= tolerance * expected.norm(), name
        return {name: self.call(form) for name, form in forms.items()}

    def fused(self) -> dict[str, Call]:
        """Each backend that can run here, by name, so that none can hand over to another."""
        calls = {}
        for name in backends.AUTO_ORDER[self.hidden.device.type]:
            try:
                backends.load(name, self.hidden.device)
            except BackendUnavailable:
                if name == "native" and not calls:
                    raise
                continue
            layer = copy(self.layer)
            layer.backend = name
            calls[name] = self.call(self.method, layer)
        return calls

    def ours(self) -> Call:
        return next(iter(self.fused().values()))

    def to(self, dtype: torch.dtype) -> "Workload":
        """The same weights and states, rounded to another dtype."""
        return replace(
            self, layer=deepcopy(self.layer).to(dtype), hidden=self.hidden.detach().to(dtype).requires_grad_()
        )

    def packed(self, lengths: list[int], index: Tensor | None = None) -> "Workload":
        """The same layer on documents of these lengths."""
        layout = {"offsets": self.hidden.new_tensor([0, *lengths], dtype=torch.long).cumsum(0)}
        if index is not None:
            layout["index"] = index.to(self.hidden.device)
        rows = sum(lengths) if index is None else int(index.max()) + 1
        return replace(
            self, hidden=self.hidden.new_empty(rows, self.hidden.shape[-1]).normal_().requires_grad_(), layout=layout
        )

    def with_torchs_product(self) -> dict[str, Call]:
        """On a CPU, where ours may multiply by another route: ours with the product of `nn.Linear` and the peers."""
        if not self.hidden.is_cpu:
            return {}
        ours, choose_route = self.ours(), cpu_products.choose_route

        def call() -> None:
            cpu_products.choose_route = lambda *arguments: cpu_products.Route.TORCH
            ours()
            cpu_products.choose_route = choose_route

        return {"native, torch's product": call}

    def replayed(self) -> dict[str, Call]:
        """On a GPU, each backend as a CUDA graph, which takes next to no time on the host."""
        graphs = {}
        for name, call in self.fused().items() if self.hidden.is_cuda else ():
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                call()  # This compiles and loads the kernels, which is not allowed during a capture.
            with torch.cuda.graph(graph, stream=side):
                call()
            graphs[f"{name}, CUDA graph"] = graph.replay
        return graphs

    def floors(self) -> dict[str, Call]:
        """The key projection as a layer, and its bare products, by our route, into memory that is already mapped."""
        states, weight = self.hidden.detach().flatten(0, -2), self.layer.key_weight.detach().flatten(0, -2)
        bare = _cpu_products(self.layer, states, self.training) if states.is_cpu else _mm(states, weight, self.training)
        return {"nn.Linear": self.call(peers.projection), "bare products": bare}


def _mm(states: Tensor, weight: Tensor, training: bool) -> Call:
    keys, grad_states, grad_weight = states @ weight.T, torch.zeros_like(states), torch.zeros_like(weight)

    def call() -> None:
        torch.mm(states, weight.T, out=keys)
        if training:
            torch.mm(keys, weight, out=grad_states)
            torch.mm(keys.T, states, out=grad_weight)

    return call


def _cpu_products(layer: TAE, states: Tensor, training: bool) -> Call:
    """The products that the CPU backend takes for these rows, in its own chunks and by its own route."""
    queries, tokens = states.new_zeros(layer.num_topics, layer.attention_dim), Tokens.of(states[None], *[None] * 4)
    weights = (weight.detach() for weight in (layer.key_weight, layer.score_weight, layer.gate_down, layer.gate_up))
    inputs = Inputs(states, queries, *weights, tokens=tokens, feature_gate=False)
    chunks = cpu_chunks.Chunks(inputs, cpu.instruction_set())
    grad_states, grad_weight = (torch.zeros_like(like, dtype=chunks.wide) for like in (states, layer.key_weight))

    def call() -> None:
        for begin, end in chunks.slot_ranges():
            for topics, weight in chunks.topic_ranges():
                keys = chunks.key_buffer(end - begin, weight)
                chunks.products.project(begin, end, weight, keys)
                if training:
                    chunks.products.project_backward(begin, end, weight, keys, grad_states[begin:end], topics.start > 0)
                    chunks.products.add_weight_gradient(begin, end, keys, chunks.rows_of_topics(grad_weight, topics))

    return call


def make_workload(
    device: torch.device,
    dtype: torch.dtype,
    training: bool,
    batch: int,
    length: int = 500,
    width: int = 300,
    topics: int = 30,
    real: float = 1.0,
    **architecture: object,
) -> Workload:
    """`real` is the share of tokens that are not padding."""
    torch.manual_seed(0)
    layer = TAE(width, topics, device=device, dtype=dtype, **architecture)
    hidden = torch.randn(batch, length, width, device=device, dtype=dtype, requires_grad=True)
    layout = {}
    if real < 1:  # The lengths are spread evenly from half their mean to one and a half times it.
        lengths = torch.linspace(0.5, 1.5, batch, device=device)[torch.randperm(batch)] * real * length
        layout["mask"] = torch.arange(length, device=device) < lengths.round().clamp(min=1)[:, None]
    return Workload(layer, hidden, layout, training)
