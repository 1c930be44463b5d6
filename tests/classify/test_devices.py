"""Other devices and processors than the one at hand. Run as a script, this file trains on a claimed device."""

import json
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from classify.paths import TINY, python
from tae_fast.classify import devices, fit, load, native
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.networks import pretrained
from tae_fast.classify.settings import MODELS
from tae_fast.classify.training.loop import Trainer

CORPUS = read_corpus(TINY)
SMALL = {"embedding_dim": 8, "max_length": 3, "batch_size": 4}
TOPICS = {**SMALL, "topics": 2, "attention_dim": 4}
ENCODER = {"encoder": "encoder", "topics": 2, "attention_dim": 4, "batch_size": 4}
CASES = {
    "summed": {**TOPICS, "head": "summed"},
    "topic": {**TOPICS, "head": "topic"},
    "paper": {**TOPICS, "recipe": "paper"},
    "paper, topic": {**TOPICS, "recipe": "paper", "head": "topic"},
    **{model: {**(TOPICS if "tae" in model else SMALL), "model": model} for model in MODELS if model != "vanilla"},
    "encoder": ENCODER,
    "frozen encoder": {**ENCODER, "freeze_encoder": True},
}
on_the_claimed_device = pytest.mark.xdist_group("claimed device")


def whole_path(options, device):
    """Trains and predicts, and for Vanilla-TAE also resumes and loads. Returns some scores."""
    texts, labels, where = CORPUS.texts[::11], CORPUS.labels[::11], {"device": device, "progress": False}
    if "model" in options or "encoder" in options:
        model = fit(texts, labels, epochs=1, validation=(CORPUS.texts[1:3], CORPUS.labels[1:3]), **where, **options)
    else:
        with tempfile.TemporaryDirectory() as out:
            fit(texts, labels, out=out, epochs=1, **where, **options)
            fit(texts, labels, out=out, epochs=2, resume=True, **where)
            model = load(out, device)
    assert torch.device(model.device).type == device
    model.predict([texts[0]], evidence=model.settings.has_topics)
    return model.predict_proba([*texts, ""])


def on_claimed_device():
    import claimed_device

    claimed_device.register()
    results, update, in_steps = {}, Trainer.update, []
    pretrained.MAX_CACHE_BYTES = 4000  # some of the texts
    native.instruction_set = lambda: None  # so that the CPU draws torch's masks for dropout too
    devices.seed = lambda value, device: torch.manual_seed(value)  # The stand-in draws from the global generator.
    devices.COPY_IN_BACKGROUND.add(claimed_device.NAME)
    torch.Tensor.pin_memory = torch.Tensor.clone

    def watched(trainer, *arguments):
        before = len(device.waits)
        loss = update(trainer, *arguments)
        in_steps.extend(device.waits[before:])
        return loss

    Trainer.update = watched
    with claimed_device.Device() as device:
        ones = torch.ones(2, device=claimed_device.NAME)
        ones.sum().item(), ones.nonzero(), ones.tolist(), ones[ones > 0], ones.unique(), torch.ones(2).to(ones.device)
        with pytest.raises(RuntimeError, match="two devices"):
            ones + torch.ones(2)
        assert len(device.waits) == 6, "the stand-in notices each kind of wait"
    for case, options in CASES.items():
        if "encoder" not in case or Path("encoder").exists():
            try:
                with claimed_device.Device() as device:
                    found = whole_path(options, claimed_device.NAME)
                error = float(np.abs(found - whole_path(options, "cpu")).max())
                results[case] = {"waits": sorted(set(in_steps)), "operations": device.operations, "error": error}
            except Exception:
                results[case] = {"failure": traceback.format_exc()}
            in_steps.clear()
    print(json.dumps(results))


@pytest.fixture(scope="module")
def claimed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claimed")
    if find_spec("transformers"):
        from classify.test_encoders import save_encoder

        save_encoder(folder / "encoder", attention_probs_dropout_prob=0.0)
    return json.loads(python(__file__, cwd=folder, CUDA_VISIBLE_DEVICES=""))


@on_the_claimed_device
@pytest.mark.parametrize("case", CASES)
def test_another_device_gives_the_cpu_s_model_and_no_step_waits_for_it(claimed, case):
    if "encoder" in case:
        pytest.importorskip("transformers")
    result = claimed[case]
    assert "failure" not in result, result["failure"]
    assert result["operations"] > 100
    # An encoder of `transformers` looks whether its mask is all ones, to take a faster attention if so.
    assert [wait for wait in result["waits"] if "masking_utils.py" not in wait] == []
    assert result["error"] < 1e-3


def test_seeding_one_gpu_leaves_the_others_alone(monkeypatch):
    generators = [torch.Generator().manual_seed(1) for _ in range(3)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("every GPU was seeded"))
    own = devices.seed(7, torch.device("cuda", 1))
    assert [each.initial_seed() for each in (own, *generators)] == [7, 1, 7, 1]


@pytest.mark.parametrize("name, in_background", [("cuda", True), ("mps", False), ("xpu", False)])
def test_only_a_copy_from_pinned_memory_to_cuda_is_left_unfinished(name, in_background, monkeypatch):
    source, pinned = torch.ones(2), torch.ones(2)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, non_blocking=False: (self is pinned, non_blocking))
    assert devices.to_device(source, torch.device(name)) == (in_background, in_background)


@pytest.mark.parametrize("model, recipe", [*((model, "fast") for model in MODELS), ("vanilla", "paper")])
def test_mixed_precision_follows_float32(model, recipe):
    options = {"model": model, "recipe": recipe, "embedding_dim": 8, "max_length": 4, "batch_size": 4, "epochs": 1}
    losses, documents = {}, (CORPUS.texts[::11], CORPUS.labels[::11])
    for precision in "float32", "bfloat16":
        trained = fit(
            *documents,
            validation=(CORPUS.texts[1:3], CORPUS.labels[1:3]),
            precision=precision,
            progress=False,
            **options,
        )
        assert {str(weight.dtype) for weight in trained.scorer.weights().values()} <= {"float16", "float32"}
        losses[precision] = trained.run.history[0]["loss"]
    assert losses["bfloat16"] != losses["float32"]
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.05)


def test_mixed_precision_needs_no_avx512():
    program = """from classify.test_devices import CORPUS, MODELS
from tae_fast.classify.training.starting import start
for model in MODELS:
    options = {"model": model, "embedding_dim": 8, "max_length": 2, "batch_size": 2, "precision": "bfloat16"}
    print(next(start(options, CORPUS).steps()).item())"""
    losses = python("-c", program, ONEDNN_MAX_CPU_ISA="AVX2", CUDA_VISIBLE_DEVICES="").split()
    assert len(losses) == len(MODELS) and all(0 < float(loss) < 1 for loss in losses)


if __name__ == "__main__":
    on_claimed_device()
