"""The default network predicts without importing torch, and the layer's ops are there whenever torch is."""

import os

import pytest
import torch

from classify.paths import STORED, TINY, python
from tae_fast import TAE

PREDICTOR = """import sys
from tae_fast.classify import load
from tae_fast.classify.cli.main import main
page, corpus, *folders = sys.argv[1:]
for folder in folders:
    for backend in "auto", "reference":
        model = load(folder, backend=backend).frozen()
        assert any(model.predict(["rain and wind"], evidence=True)[0].evidence)
        model.predict_proba(["rain"]), model.evaluate(["rain"], ["weather"]), model.explain("rain")
    for arguments in ["predict", folder, corpus, "--evidence"], ["evaluate", folder, corpus, "--device", "cpu"]:
        assert main(arguments) == 0
    assert main(["explain", folder, "rain and wind", "--out", page, "--overwrite"]) == 0
print(*sys.modules)
"""


def test_no_stored_version_needs_torch_or_training_code(tmp_path):
    folders = [path.parent for path in STORED.glob("*/model.json")]
    modules = python("-c", PREDICTOR, tmp_path / "page.html", TINY, *folders).splitlines()[-1].split()
    assert len(folders) >= 3 and "tae_fast._scoring" in modules
    assert not [name for name in modules if name.startswith(("torch", "tae_fast.classify.training", "tae_fast._cpu"))]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "layer.pt2"
    torch.export.save(torch.export.export(TAE(4, 2, attention_dim=3), (torch.ones(2, 3, 4),)), path)
    return path


def test_an_exported_program_loads_after_a_bare_import_that_came_before_torch(exported):
    code = (
        "import importlib.util, sys, tae_fast; importlib.reload(tae_fast); importlib.util.find_spec('torch')\n"
        "assert 'torch' not in sys.modules\n"
        "import torch; print(torch.export.load(sys.argv[1]).module()(torch.ones(2, 3, 4)).shape, torch.__loader__)"
    )
    printed = python("-c", code, exported)
    assert "torch.Size([2, 4])" in printed and "SourceFileLoader" in printed


@pytest.mark.parametrize("imports", ["torch, tae_fast", "tae_fast.tokens, torch", "tae_fast.backends.cpu, torch"])
def test_the_ops_are_registered_whatever_is_imported_first(imports):
    assert python("-c", f"import {imports}; print(torch.ops.tae_fast.encode)") == "tae_fast.encode\n"


FORKING = """import os, signal, sys
from tae_fast.classify import load
model, texts = load(sys.argv[1]), open(sys.argv[2]).read().splitlines()
for parent in "has loaded", "has predicted":
    if not os.fork():
        signal.alarm(60), model.predict(texts), model.predict_proba(texts), os._exit(0)
    assert os.wait()[1] == 0, f"the child hung, of a parent that {parent}"
    model.predict(texts), model.predict_proba(texts)
print(type(model.scorer).__name__)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.parametrize("network, scorer", [("vanilla", "NativeScorer"), ("tae-xmlcnn", "NetworkScorer")])
def test_a_server_may_fork(train, tmp_path, network, scorer):
    train(tmp_path / "model", "--model", network, "--epochs", 1)
    variables = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE", "CUDA_VISIBLE_DEVICES": ""}
    assert python("-c", FORKING, tmp_path / "model", TINY / "train_raw_texts.txt", **variables).strip() == scorer


DAEMON = """import sys, threading, time
from tae_fast.classify import load
scorer, texts = load(sys.argv[1]).scorer, [["rain", "wind"] * 50] * 10
def work():
    while True:
        scorer.top(texts, 1)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
print("ended")
"""


def test_a_process_ends_well_while_a_daemon_thread_predicts():
    assert python("-c", DAEMON, STORED / "version-3") == "ended\n"
