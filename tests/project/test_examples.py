"""What a newcomer runs first: the self-check and the examples."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pretrained import require_encoder
from tae_fast import BackendUnavailable, backends, selfcheck
from tae_fast.backends import cpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def small_selfcheck(monkeypatch):
    monkeypatch.setattr(selfcheck, "LENGTH", 8)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_the_selfcheck_catches_a_wrong_backend(small_selfcheck, monkeypatch, capsys):
    backward = cpu.backward

    def negated(inputs, saved, upstream, needs):
        return backward(inputs, saved, upstream._replace(output=-upstream.output), needs)

    monkeypatch.setattr(cpu, "backward", negated)
    assert selfcheck.main() == 1
    assert "native on cpu: WRONG" in capsys.readouterr().out


def test_the_selfcheck_says_why_a_backend_does_not_run(small_selfcheck, monkeypatch, capsys):
    def refuse(device):
        raise BackendUnavailable("no compiler")

    monkeypatch.setattr(cpu, "check", refuse)
    monkeypatch.setattr(backends, "load", backends.load.__wrapped__)
    assert selfcheck.main() == 0
    printed = capsys.readouterr().out
    assert "native on cpu: unavailable. no compiler" in printed and "plain PyTorch" in printed


def test_the_selfcheck_ends_quietly_when_its_reader_leaves():
    with subprocess.Popen([sys.executable, "-m", "tae_fast"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as check:
        check.stdout.close()
        assert (check.stderr.read(), check.wait()) == (b"", 141)


def test_the_pooling_head_learns_with_the_repository_root_on_the_path():
    require_encoder()
    script = (ROOT / "examples/pooling_head.py").read_text("utf-8")
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    first, *_, last = (float(line.removeprefix("loss ")) for line in printed.splitlines())
    assert last < first / 4


def test_attention_finds_the_instances_behind_a_bags_label(capsys):
    runpy.run_path(str(ROOT / "examples/multiple_instance.py"), run_name="__main__")
    bags, instances = (int(line.split()[-3]) for line in capsys.readouterr().out.splitlines())
    assert bags >= 15 and instances >= 7
