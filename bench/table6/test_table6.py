"""The paper's Table 6: the eight classifiers' time for a batch. Without --full, at two of the four shapes."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import grid
import real_text
import tables
from grid import CORPORA, REAL_TEXT
from plain import Plain, scorings
from tae_fast import backends, measure
from tae_fast.classify.data.documents import Documents
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import FIRST_WORD, Spellings
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.settings import Settings
from tae_fast.classify.training.loop import SORTED_AT_ONCE
from tae_fast.classify.training.recipes import Recipe

LABELS_EACH = 10  # The number of labels that each document has.


class Printer:
    """Prints a shape's table as soon as its last benchmark has ended."""

    def __init__(self, config):
        self.config, self.infos, self.due = config, [], False

    def pytest_runtest_teardown(self, item, nextitem):
        def corpus(test):
            return test and test.originalname == "test_table6" and test.callspec.params["corpus"]

        self.due = corpus(item) != corpus(nextitem)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        if self.due and self.infos:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            rehearsal = ": a rehearsal at tiny sizes" * self.config.getoption("--quick")
            terminal.write_sep("=", f"Table 6, and the claims of section 5.6{rehearsal}")
            terminal.write_line(tables.time_tables(grid.Figures(self.infos), parameters=True) + "\n")
            self.infos.clear()


@pytest.fixture(scope="module")
def printer(pytestconfig):
    pytestconfig.pluginmanager.register(plugin := Printer(pytestconfig))
    return plugin


def pytest_generate_tests(metafunc):
    corpora = CORPORA if metafunc.config.getoption("--full") else ["CiteULike-t", REAL_TEXT]
    cases = [(corpus, family, mode) for corpus in corpora for family in grid.FAMILIES for mode in ("train", "test")]
    metafunc.parametrize("corpus, family, mode", cases)


def real_batches(texts, size, length):
    """Training sorts some batches' documents by length and cuts them up again. These two lie at the quartiles."""
    documents = sorted(real_text.documents(texts, SORTED_AT_ONCE * size, length), key=len)
    middles = len(documents) // 4, 3 * len(documents) // 4
    return [documents[middle - size // 2 :][:size] for middle in middles]


def prepared(documents, labels):
    """The batch and the targets, on the host, as training hands them to a network."""
    words = np.arange(Settings.vocabulary_size)
    rows = FIRST_WORD + words
    spellings = Spellings.of_rows(rows, words >= 0)
    lists = Lists(torch.cat(documents).numpy() % len(words), np.cumsum([0, *map(len, documents)]))
    true = torch.cat([torch.randperm(labels)[:LABELS_EACH] for _ in documents])
    targets = Targets(torch.arange(len(documents)).repeat_interleave(LABELS_EACH), true)
    return Batch.of(Documents(lists, spellings), np.arange(len(lists))), targets


def networks(model, shape, device, sample):
    """The model's contenders by name. A TAE model's plain forms first show that they give the fused logits."""
    if not Settings(model=model).has_topics:
        yield Settings(model=model).title, grid.network(model, "default", shape).to(device)
        return
    for architecture in grid.ARCHITECTURES:
        # The backend is named, so that it cannot hand over to a slower one.
        fused = grid.network(model, architecture, shape, backends.AUTO_ORDER[device.type][0]).to(device).eval()
        yield grid.contender(model, architecture, "fused"), fused
        for scoring in scorings(fused.encoders[0].per_topic, device):
            plain = deepcopy(fused, {id(fused.embedding): fused.embedding})
            plain.encoders = nn.ModuleList(Plain(layer, scoring) for layer in plain.encoders)
            with torch.compiler.set_stance("force_eager"):
                torch.testing.assert_close(plain.features(sample), fused.features(sample), rtol=1e-3, atol=1e-3)
            yield grid.contender(model, architecture, scoring.__name__), plain


def fastest(calls, device, rounds):
    """The calls take turns. Each leaves the race once it has had its seconds, which bounds the whole run's time."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            close = "," not in name or name.endswith("default, fused")  # These are the baselines and their rivals.
            if sum(times[name]) < (grid.CLOSE_SECONDS if close else grid.SECONDS):
                times[name].append(measure.seconds(call, device))
    return {name: min(each) for name, each in times.items()}, {name: len(each) for name, each in times.items()}


def test_table6(request, benchmark, printer, pytestconfig, device, corpus, family, mode):
    quick, dtype_name = pytestconfig.getoption("--quick"), pytestconfig.getoption("--dtype")
    size, shape = (2, grid.Shape(16, 50)) if quick else (Settings.batch_size, CORPORA[corpus])
    dtype = getattr(torch, dtype_name)
    weight_dtype = torch.promote_types(dtype, torch.float32)  # The half types run under autocast.
    torch.manual_seed(0)
    if corpus == REAL_TEXT:
        documents = real_batches(request.getfixturevalue("texts"), size, shape.length)
    else:
        documents = [list(torch.randint(Settings.vocabulary_size, (size, shape.length)))]
    batches = [prepared(each, shape.labels) for each in documents]
    sample = prepared([torch.randint(9, (length,)) for length in (12, 5)], shape.labels)

    def run(network, optimizers, batches):
        for batch, targets in batches:
            with torch.autocast(device.type, dtype, enabled=dtype != weight_dtype), network.sparse_gradients() as rows:
                if mode == "test":
                    network.top(batch, 5)
                    continue
                loss = network.loss(batch, targets, 1 / (size * shape.labels))
            loss.backward()
            for optimizer in optimizers:
                optimizer.step(rows)

    calls = {}
    for model in grid.FAMILIES[family]:
        for name, network in list(networks(model, shape, device, sample[0])):
            network.to(weight_dtype).train(mode == "train")
            call = partial(run, network, Recipe().optimizers(network, Settings()).each() if mode == "train" else [])
            call(
                batches if name.endswith("compiled") or device.type == "cuda" else [sample]
            )  # This warms the model up.
            calls[name] = partial(call, batches)
    rounds = 1 if quick else grid.ROUNDS[device.type]
    seconds, counts = benchmark.pedantic(fastest, (calls, device, rounds))
    lengths = [len(words) for each in documents for words in each]
    benchmark.extra_info.update(table="6", corpus=corpus, mode=mode, dtype=dtype_name, quick=quick, rounds=counts)
    benchmark.extra_info["seconds"] = {name: time / len(batches) for name, time in seconds.items()}
    benchmark.extra_info["mean_length"] = sum(lengths) / len(lengths)
    printer.infos.append(benchmark.extra_info)
