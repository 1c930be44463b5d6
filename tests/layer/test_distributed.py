"""DistributedDataParallel and FSDP2 on two gloo ranks. Run as a script, this file is one rank."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import targets
from problems import ARCHITECTURES, assert_near, make_batch, make_layer

CASES = list(product(["shared-topic", "per_topic-feature"], ["ddp", "fsdp"]))
ON_THE_CPU = [target for target in targets.BACKENDS if target.device == "cpu"]


class Model(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.embed, self.encoder, self.head = nn.Linear(12, 12), encoder, nn.Linear(12, 2)

    def forward(self, hidden, mask):
        return self.head(self.encoder(self.embed(hidden), mask))


def train(model, rows):
    """Two steps on these rows of four documents. The last two, which are the second rank's, are all padding."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(2):
        torch.manual_seed(seed)
        hidden, mask = make_batch(targets.CPU, 4)
        mask[2:] = False
        optimizer.zero_grad()
        (model(hidden[rows], mask[rows]) - 1).square().mean().backward()
        optimizer.step()


def distribute(model, how):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model.encoder, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_rank(folder):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for target, (name, how) in product(ON_THE_CPU, CASES):
        with pytest.MonkeyPatch.context() as monkeypatch:
            try:
                calls = targets.activate(target, monkeypatch)
            except pytest.skip.Exception as skip:
                results[target.name, name, how] = skip.msg
                continue
            model, fresh = (distribute(Model(make_layer(target, ARCHITECTURES[name], seed=s)[0]), how) for s in (0, 1))
            train(model, slice(2 * rank, 2 * rank + 2))
        checkpoint = f"{folder}/{target}-{name}-{how}"
        dcp.save(get_model_state_dict(model), checkpoint_id=checkpoint)
        state = get_model_state_dict(fresh)
        dcp.load(state, checkpoint_id=checkpoint)
        set_model_state_dict(fresh, state)
        whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in get_model_state_dict(fresh).items()}
        results[target.name, name, how] = whole, calls["backward"]
    torch.save(results, f"{folder}/rank{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    subprocess.run([*torchrun, *rendezvous, __file__, folder], check=True, timeout=600, env=environment)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.xdist_group("distributed")
@pytest.mark.parametrize("where", ON_THE_CPU, ids=str)
@pytest.mark.parametrize("name, how", CASES)
def test_two_ranks_and_a_checkpoint_match_one_process(ranks, where, name, how):
    alone = Model(make_layer(where, ARCHITECTURES[name])[1])
    train(alone, slice(None))
    for results in ranks:
        if isinstance(result := results[where.name, name, how], str):
            pytest.skip(result)
        state, backward_calls = result
        assert backward_calls == 2
        assert_near(state, dict(alone.state_dict()))


if __name__ == "__main__":
    run_rank(sys.argv[1])
