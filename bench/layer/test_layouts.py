"""Packed and indexed input, and a loss on the attention."""

from dataclasses import replace

import pytest
import torch

import peers
import real_text
import timing

both_modes = pytest.mark.parametrize("mode", ["forward", "step"])
BAGS = [500, 800, 1_500, 2_500, 4_000, 7_000, 12_000, 20_000]


@both_modes
def test_packed(race, workload, mode):
    work = workload(mode)
    batch, length, _ = work.hidden.shape
    race({"padded, all real": work.ours(), "packed": work.packed([length] * batch).ours()}, rounds=41)


def test_bags(benchmark, workload, device, pytestconfig):
    """Eight bags of very different sizes, as multiple-instance learning has them."""
    lengths = [size // 100 for size in BAGS] if pytestconfig.getoption("--quick") else BAGS
    packed = workload("step", batch=1, length=1, width=1024).packed(lengths)
    hidden = torch.nn.utils.rnn.pad_sequence(packed.hidden.detach().split(lengths), batch_first=True)
    padded = replace(packed, hidden=hidden.requires_grad_(), layout={"mask": hidden.any(2)})
    benchmark.extra_info["input_bytes"] = packed.hidden.nbytes
    timing.measure_memory(benchmark, {"packed": packed.ours(), "padded": padded.ours()}, device)


def test_entropy_loss(race, workload):
    work = workload("step")

    def regularised(layer, hidden):
        output, attention = layer(hidden, return_attention=True)
        return output - (attention.weights * attention.weights.clamp(min=1e-30).log()).sum(2).mean()

    race({"the output alone": work.ours(), "with an entropy loss": work.call(regularised)}, rounds=41)


@both_modes
def test_indexed(race, workload, texts, pytestconfig, mode):
    documents = real_text.documents(texts, *((2, 16) if pytestconfig.getoption("--quick") else (128, 500)))
    layer, lengths = workload(mode, batch=1, length=1), [len(words) for words in documents]
    tokens, indexed = layer.packed(lengths), layer.packed(lengths, torch.cat(documents))
    forms = {
        "plain, each word once": peers.each_word_once,
        "compiled, each word once": peers.each_word_once_compiled,
        "compiled, each token": peers.each_token_compiled,
    }
    ours = {f"{name}, indexed": call for name, call in (indexed.fused() | indexed.with_torchs_product()).items()}
    race(tokens.floors() | ours | {"ours, packed": tokens.ours()} | indexed.agreeing(forms), rounds=9)
