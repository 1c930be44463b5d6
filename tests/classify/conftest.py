import shutil
from typing import NamedTuple

import pytest

from classify.paths import STORED, TINY
from tae_fast.classify.cli.main import main
from tae_fast.classify.storage import plot


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, *causes):
        """One line, which names each cause."""
        assert self.status != 0
        [line] = self.err.splitlines()
        assert line.startswith("tae-fast: error: ")
        for cause in causes:
            assert str(cause) in line
        return True


@pytest.fixture
def cli(capsys):
    def run(command, *arguments):
        capsys.readouterr()
        status = main([command, "--device", "cpu", *map(str, arguments)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def corpus(tmp_path):
    """A copy of the tiny corpus."""
    return shutil.copytree(TINY, tmp_path / "corpus")


@pytest.fixture
def stored(tmp_path):
    """A copy of the model folder of version 1."""
    return shutil.copytree(STORED / "version-1", tmp_path / "stored")


@pytest.fixture
def no_plot(monkeypatch):
    """The plot is the history's text, which is quicker to make."""
    monkeypatch.setattr(plot, "convergence", lambda title, run: repr(run.history).encode())


@pytest.fixture
def train(cli, corpus, no_plot):
    """Trains a very small model, by default on `corpus`."""

    def run(out, *options, data=corpus):
        small = [] if "--vectors" in options else ["--embedding-dim", 8]
        return cli("train", data, "--out", out, "--topics", 2, "--epochs", 2, *small, *options)

    return run


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("no browser is installed; on Debian: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's sandbox does not start for root, as in a container.
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_window_size(1000, 700)
        yield driver
