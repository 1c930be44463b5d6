"""Training under torchrun, on two gloo ranks. Run as a script, this file is one rank."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from classify.paths import TINY
from tae_fast.classify.cli.main import main
from tae_fast.classify.errors import SettingError
from tae_fast.classify.networks import losses
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.storage import plot
from tae_fast.classify.training import distributed, loop, optimizers, recipes
from tae_fast.classify.training.shortlist import Shortlists

# Of 71 training documents, batches of 35 are shared unevenly, and the last is too small to go round.
SMALL = ["--device", "cpu", "--batch-size", "35", "--epochs", "2"]
WORDS = ["--embedding-dim", "8"]
CASES = {
    "fast": WORDS,
    "paper": [*WORDS, "--recipe", "paper"],
    "sparse head": [*WORDS, "--head", "summed"],
    "topic head": [*WORDS, "--head", "topic", "--topics", "3"],
    "shortlist": [*WORDS, "--head", "topic", "--topics", "2", "--shortlist", "2"],
    "convolutions": [*WORDS, "--model", "tae-xmlcnn", "--topics", "2"],
    "encoder": ["--encoder", "encoder"],
}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
KILLING = "the second rank kills itself"
on_two_ranks = pytest.mark.xdist_group("classifier ranks")


@contextmanager
def without_chance(case):
    """Ranks draw other random numbers than one process does, so this takes them out of the steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plot, "convergence", lambda title, run: b"")
        for kind in nn.Dropout, Dropout:
            patch.setattr(kind, "forward", lambda self, input: input)
        # At its own epsilon, Adam turns the rounding error of a gradient near zero into a step.
        patch.setattr(optimizers, "EPSILON", 1e-4)
        if case == "sparse head":  # labels above a fixed chance have a gradient
            patch.setattr(recipes, "MANY_LABELS", 1)
            patch.setattr(losses, "_thresholds", lambda floor, count: torch.full((count,), -1.0).numpy())
        if case == "shortlist":  # all labels, by way of a list, since each rank draws its own
            patch.setattr(losses, "_thresholds", lambda floor, count: torch.full((count,), -1.0).numpy())
            patch.setattr(loop, "Shortlists", lambda shares, _, groups: Shortlists(shares, len(shares), groups))
        yield


def train(out, *options, data=TINY):
    return main(["train", str(data), "--out", str(out), *SMALL, *options])


def tensors(folder):
    manifest = json.loads((folder / "model.json").read_bytes())
    return {kind: safetensors.torch.load_file(folder / manifest[kind]) for kind in ("weights", "resume")}


def run_rank():
    """Several commands in one process, since starting Python takes longer than they do. The last is killed."""
    rank, calls = os.environ["RANK"], iter(range(100))
    with pytest.MonkeyPatch.context() as patch:
        join, epoch, seen = distributed.join, loop.Trainer.epoch, {}

        def join_as_if_restarted(device):
            patch.setenv("TORCHELASTIC_RESTART_COUNT", str(next(calls)))
            return join(device)

        generators, own_generator = [], distributed.Replica.own_generator

        def watched_generator(replica, shared):
            generators.append(own_generator(replica, shared))
            return generators[-1]

        def watched_epoch(trainer, say=None):
            result = epoch(trainer, say)
            seen.update(weights=trainer.network.state_dict(), draw=generators[-1].initial_seed())
            return result

        def destroy_as_last_owner(destroy=torch.distributed.destroy_process_group):
            assert nn.parallel.DistributedDataParallel not in map(type, gc.get_objects()), "this may hang, now and then"
            destroy()

        patch.setattr(torch.distributed, "destroy_process_group", destroy_as_last_owner)
        patch.setattr(distributed, "join", join_as_if_restarted)
        patch.setattr(distributed.Replica, "own_generator", watched_generator)
        patch.setattr(loop.Trainer, "epoch", watched_epoch)
        data = TINY if rank == "0" else "only the first rank reads"
        for case, options in CASES.items():
            if case != "encoder" or Path("encoder").exists():
                with without_chance(case):
                    assert train(f"{case}-{rank}", *options, data=data) == 0
        patch.setattr(plot, "convergence", lambda title, run: b"")
        for name, options in ("dropout", WORDS), ("drawn", CASES["shortlist"]):
            assert train(name, *options) == 0
            torch.save(seen, f"{name}{rank}.pt")
        assert train("mixed", *WORDS, "--precision", "bfloat16") == 0
        assert train("missing", data="no-such-file.csv") == (rank == "0")
        assert train("diverged", *WORDS, "--recipe", "paper", "--learning-rate", "1e30") == (rank == "0")
        update = loop.Trainer.update

        def fatal_update(trainer, chosen, generator):
            if rank == "1" and trainer.run.history and len(chosen) == 1:  # within the second epoch
                print(KILLING, file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            return update(trainer, chosen, generator)

        patch.setattr(loop.Trainer, "update", fatal_update)
        train("killed", *WORDS)


def torchrun(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    path = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, *map(str, arguments)]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    if find_spec("transformers"):
        from classify.test_encoders import save_encoder

        save_encoder(folder / "encoder", attention_probs_dropout_prob=0.0)
    result = torchrun(folder, __file__)
    assert result.returncode != 0 and KILLING in result.stderr, result.stderr
    (folder / "stderr").write_text(result.stderr.partition(KILLING)[0])
    return folder


@on_two_ranks
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_process(ranks, monkeypatch, case):
    if case == "encoder":
        pytest.importorskip("transformers")
    monkeypatch.chdir(ranks)
    with without_chance(case):
        assert train(f"{case}-alone", *CASES[case]) == 0
    together, alone = ranks / f"{case}-0", ranks / f"{case}-alone"
    torch.testing.assert_close(tensors(together), tensors(alone), rtol=2e-3, atol=1e-4)  # float16 tables
    losses = [
        [e["loss"] for e in json.loads((f / "model.json").read_bytes())["run"]["history"]] for f in (together, alone)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert not (ranks / f"{case}-1").exists()


@on_two_ranks
@pytest.mark.parametrize("name", ["dropout", "drawn"])
def test_ranks_draw_their_own_dropout_and_shortlist_and_keep_the_same_weights(ranks, name):
    first, second = (torch.load(ranks / f"{name}{rank}.pt") for rank in range(2))
    assert first["draw"] != second["draw"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@on_two_ranks
def test_each_message_comes_once(ranks):
    messages = (ranks / "stderr").read_text()
    assert messages.count("no-such-file.csv") == messages.count("diverged") == messages.count("dropout holds") == 1
    assert "Traceback" not in messages


@on_two_ranks
def test_a_run_resumes_after_a_rank_is_killed(ranks, no_plot):
    assert len(json.loads((ranks / "killed" / "model.json").read_bytes())["run"]["history"]) == 1
    assert train(shutil.copytree(ranks / "killed", ranks / "killed-alone"), "--resume") == 0
    result = torchrun(ranks, "-m", "tae_fast", "train", TINY, "--out", "killed", "--device", "cpu", "--resume")
    assert result.returncode == 0 and "resuming after epoch 1" in result.stderr, result.stderr
    assert result.stdout.count("micro-F1") == 1
    assert (ranks / "killed" / "model.json").read_bytes() == (ranks / "dropout" / "model.json").read_bytes()


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert distributed.own_device("cuda") == "cuda:3"
    with pytest.raises(SettingError, match="CUDA_VISIBLE_DEVICES"):
        distributed.own_device("cuda:0")


if __name__ == "__main__":
    run_rank()
