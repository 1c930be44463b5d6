"""The paper's Table 6: the eight classifiers' time for a batch. Without --full, at CiteULike-t's shape alone."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import peers
import table6
import table6_tables
from tae_fast import backends
from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.loop import adam, step


class Plain(nn.Module):
    """A TAE's weights, run by one of the plain forms."""

    def __init__(self, layer, form):
        super().__init__()
        self.layer, self.form = layer, form

    def forward(self, hidden, mask):
        return self.form(self.layer, hidden.contiguous(), mask)  # or every topic would copy a convolution's output


class Summary:
    """Ends the run with the tables and the claims."""

    def __init__(self):
        self.infos = []

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("Table 6, and the claims of section 5.6")
        terminalreporter.line(table6_tables.time_tables(table6.Figures(self.infos)))
        terminalreporter.line(f"\n{table6_tables.parameter_tables()}")


@pytest.fixture(scope="module")
def summary(pytestconfig):
    pytestconfig.pluginmanager.register(plugin := Summary())
    return plugin


def pytest_generate_tests(metafunc):
    metafunc.parametrize("corpus", table6.CORPORA if metafunc.config.getoption("--full") else ["CiteULike-t"])


def networks(model, shape, device, forms):
    """The model's contenders by name. A TAE model's plain forms first show that they give the fused logits."""
    if not Settings(model).has_topics:
        yield Settings(model).title, table6.network(model, "default", shape).to(device)
        return
    sample = torch.randint(FIRST_WORD, table6.TOKENS, (2, 8), device=device)
    for architecture in table6.ARCHITECTURES:
        # The backend is named, so that it cannot hand over to a slower one.
        fused = table6.network(model, architecture, shape, backends.AUTO_ORDER[device.type][0]).to(device).eval()
        yield table6.contender(model, architecture, "fused"), fused
        for form in forms:
            plain = deepcopy(fused, {id(fused.embedding): fused.embedding})
            plain.encoders = nn.ModuleList(Plain(layer, form) for layer in plain.encoders)
            torch.testing.assert_close(plain(sample), fused(sample), rtol=1e-3, atol=1e-3)
            yield table6.contender(model, architecture, form.__name__), plain


@pytest.mark.parametrize("mode", ["train", "test"])
@pytest.mark.parametrize("family", table6.FAMILIES)
def test_table6(race, benchmark, summary, pytestconfig, device, corpus, family, mode):
    quick, dtype_name = pytestconfig.getoption("--quick"), pytestconfig.getoption("--dtype")
    batch, shape = (2, table6.Shape(16, 50)) if quick else (Settings.batch_size, table6.CORPORA[corpus])
    dtype = getattr(torch, dtype_name)
    weight_dtype = torch.promote_types(dtype, torch.float32)  # the half types run under autocast
    torch.manual_seed(0)
    tokens = torch.randint(FIRST_WORD, table6.TOKENS, (batch, shape.length), device=device)
    targets = (torch.rand(batch, shape.labels, device=device) < 10 / shape.labels).to(weight_dtype)
    forms = [peers.loop, peers.broadcast] if device.type == "cuda" else [peers.loop]  # on a CPU the loop is the faster

    contenders = {}
    for model in table6.FAMILIES[family]:
        for name, network in list(networks(model, shape, device, forms)):
            network.to(weight_dtype).train(mode == "train")
            if mode == "train":
                call = partial(step, network, adam(network, Settings.learning_rate), tokens, targets)
            else:
                call = torch.no_grad()(partial(network, tokens))
            contenders[name] = torch.autocast(device.type, dtype)(call) if dtype != weight_dtype else call
    race(contenders, rounds=2 if mode == "train" and family in ("lstm", "transformer") else 3)
    benchmark.extra_info.update(table="6", corpus=corpus, mode=mode, dtype=dtype_name, quick=quick)
    summary.infos.append(benchmark.extra_info)
