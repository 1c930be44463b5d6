"""The three products of the topic vectors in both GPU backends, apart from the rest of the layer."""

import pytest
import torch

import targets
from accuracy import FLOOR
from problems import every_dtype, every_layout
from tae_fast import backends
from tae_fast.tokens import Tokens

pytestmark = pytest.mark.launches_nothing  # of the forward


@pytest.fixture(params=targets.GPU_CODE, ids=str)
def gpu(request, monkeypatch, poison):
    """Triton's interpreter gets a GPU's blocks. AMD's plan has them without inline PTX."""
    request.node.calls = targets.activate(request.param, monkeypatch)
    if request.param.name == "triton-interpreted":
        monkeypatch.setattr("tae_fast.backends.triton_runtime.hardware", lambda device: "amd")
    return request.param


def make_tokens(gpu, layout, lengths, width, dtype):
    """The tokens, with NaN in every row that none uses, and [B, T]: which real tokens each document has."""
    torch.manual_seed(0)
    lengths = torch.tensor(lengths)
    spans = torch.full_like(lengths, lengths.max()) if layout == "padded" else lengths
    offsets = torch.nn.functional.pad(spans.cumsum(0), (1, 0))
    positions = torch.arange(offsets[-1]) - offsets[:-1, None]
    members = (positions >= (spans - lengths)[:, None]) & (positions < spans[:, None])  # padded on the left
    real = members.any(0)
    index = torch.randint(5, real.shape) * 2 if layout == "indexed" else None
    values = torch.randn(len(real) if index is None else 10, width).to(dtype)
    values[~real if index is None else slice(1, None, 2)] = torch.nan
    parts = (values, None, real, None) if layout == "padded" else (values, offsets, None, index)
    parts = [None if part is None else part.to(gpu.device) for part in parts]
    return Tokens(*parts, len(lengths), int(lengths.max())), members.to(gpu.device)


def assert_right(gpu, calls, tokens, members, topics, weight=1.0, grad_scale=1.0):
    values, real = tokens.values, members.any(0)
    attention = (weight * torch.rand(tokens.total, topics, device=gpu.device, dtype=torch.float64)) * real[:, None]
    attention = attention if values.dtype == torch.float64 else attention.float()
    grad_vectors = grad_scale * values.new_empty(tokens.documents, topics, values.shape[1]).normal_()
    backend = backends.load(gpu.backend, values.device)
    vectors = backend.topic_vectors(tokens, attention)
    grad_attention, grad_values = backend.topic_vectors_backward(tokens, attention, grad_vectors, True)
    assert calls == {"topic_vectors": 1, "topic_vectors_backward": 1}

    rows, exact = values.double().nan_to_num().requires_grad_(), attention.double().requires_grad_()
    true = (members[:, None, :] * exact.T) @ (rows if tokens.index is None else rows[tokens.index])
    of_attention, of_values = torch.autograd.grad(true, (exact, rows), grad_vectors.double())
    pairs = [*zip(vectors, true, strict=True), (grad_attention[real], of_attention[real]), (grad_values, of_values)]
    for found, expected in pairs:
        assert (found - expected).norm() <= FLOOR[values.dtype] * expected.norm()
    assert not grad_values[values.isnan()].any()


@every_dtype
@every_layout
def test_several_ragged_blocks_along_every_axis(gpu, calls, layout, dtype):
    """The interpreter is slow in float64's short steps, whose blocks are small too."""
    length, width, topics = (35, 35, 33) if dtype == torch.float64 else (67, 133, 66)
    assert_right(gpu, calls, *make_tokens(gpu, layout, [length, 0, 3], width, dtype), topics)


@pytest.mark.parametrize(
    "layout, dtype", [("padded", torch.bfloat16), ("packed", torch.float32), ("indexed", torch.half)]
)
def test_long_documents_are_summed_in_parts(gpu, calls, layout, dtype):
    """Neighbours of several parts each, and one that just fits into a single part."""
    lengths = [513, 2] if layout == "padded" else [3, 1030, 513, 0, 512]
    assert_right(gpu, calls, *make_tokens(gpu, layout, lengths, 8, dtype), 4)


def test_attention_under_float16s_range_keeps_its_digits(gpu, calls):
    """As in a document of millions of tokens."""
    tokens, members = make_tokens(gpu, "packed", [40], 8, torch.float16)
    tokens.values.mul_(4096)
    assert_right(gpu, calls, tokens, members, 4, weight=1e-7, grad_scale=4096)


def test_a_nan_gradient_reaches_no_padding_and_no_other_document(gpu):
    tokens, members = make_tokens(gpu, "padded", [3, 9], 8, torch.bfloat16)
    attention, grad_vectors = members.any(0)[:, None].float(), tokens.values.new_ones(2, 1, 8)
    grad_vectors[0] = torch.nan
    backend = backends.load(gpu.backend, attention.device)
    _, grad_values = backend.topic_vectors_backward(tokens, attention, grad_vectors, True)
    assert grad_values[:, 0].nan_to_num(7).tolist() == [0] * 6 + [7] * 3 + [1] * 9
