import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

import targets

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

with torch.device(
    "cpu"
):  # torch lists its constructors at the first such use, and must not see `poison`'s in their place
    torch.empty(0)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # an idle OpenMP thread would spin on a core that another worker needs
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    if reasons:
        terminalreporter.section("skipped, by reason")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:6}  {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that takes a target fails unless that target's own code ran."""
    result = yield
    if hasattr(item, "calls") and not item.get_closest_marker("launches_nothing"):
        assert item.calls["forward"], "the backend under test never ran"
    return result


@pytest.fixture
def poison(monkeypatch):
    """Fills every new buffer with NaN or the largest integer, which exposes what a kernel leaves unwritten."""

    def poisoned(allocate):
        def call(*arguments, **keywords):
            tensor = allocate(*arguments, **keywords)
            if tensor.dtype == torch.bool or tensor.is_complex() or tensor.requires_grad or tensor.is_meta:
                return tensor
            return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

        return call

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


def _activate(request, monkeypatch):
    request.node.calls = targets.activate(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=targets.KERNELS, ids=str)
def kernels(request, monkeypatch, poison):
    """Each compiled variant of each backend, with poisoned buffers."""
    return _activate(request, monkeypatch)


@pytest.fixture(params=targets.BACKENDS, ids=str)
def target(request, monkeypatch):
    """Each backend once."""
    return _activate(request, monkeypatch)


@pytest.fixture
def calls(request):
    """How often the target's `forward` and `backward` have run. List it after `kernels` or `target`."""
    return request.node.calls
