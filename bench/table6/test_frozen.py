"""Vanilla-TAE's encoder at inference, from tokens to a document's vector: the table of scores beside the layer."""

import pytest
import torch
from torch.nn.functional import embedding

import grid
import peers
from tae_fast import TAE, backends
from tae_fast.classify.networks.frozen import FrozenEncoder


@pytest.mark.parametrize("architecture", grid.ARCHITECTURES)
@torch.no_grad()
def test_frozen(race, benchmark, pytestconfig, device, architecture):
    batch, length, words = (2, 16, 50) if pytestconfig.getoption("--quick") else (40, 500, grid.TOKENS)
    dtype = getattr(torch, pytestconfig.getoption("--dtype"))
    torch.manual_seed(0)
    backend = backends.AUTO_ORDER[device.type][0]
    layer = TAE(300, backend=backend, device=device, dtype=dtype, **grid.ARCHITECTURES[architecture])
    vectors = torch.randn(words, 300, device=device, dtype=dtype)
    tokens = torch.randint(1, words, (batch, length), device=device)  # uniform, so the caches help least
    frozen = FrozenEncoder(layer, vectors)
    contenders = {
        "frozen": lambda: frozen(tokens),
        "fused": lambda: layer(embedding(tokens, vectors), tokens != 0),
        "loop": lambda: peers.loop(layer, embedding(tokens, vectors), tokens != 0),
    }
    found, expected = contenders["frozen"]().float(), contenders["loop"]().float()
    assert (found - expected).norm() <= max(1e-4, 8 * torch.finfo(dtype).eps) * expected.norm()
    race(contenders, rounds=5)
    benchmark.extra_info.update(table="frozen", architecture=architecture)
