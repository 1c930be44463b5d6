"""A seeded run repeats whatever other threads do, and leaves their random numbers alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from classify.paths import TINY
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.settings import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::tae_fast.classify.errors.TextsCut")
CORPUS = read_corpus(TINY)
SMALL = {"embedding_dim": 8, "max_length": 4}
CASES = {
    **{model: {**SMALL, "model": model} for model in MODELS},
    "paper": {**SMALL, "recipe": "paper"},
    "shortlist": {**SMALL, "shortlist": 2},
    "bfloat16": {**SMALL, "precision": "bfloat16"},
    "encoder": {},
}


def scores(options):
    model = fit(CORPUS.texts[::4], CORPUS.labels[::4], epochs=1, device="cpu", progress=False, **options)
    return model.predict_proba(CORPUS.texts[:5])


@pytest.mark.parametrize("case", CASES)
def test_training_neither_reads_nor_changes_the_global_generator(case, tmp_path, monkeypatch):
    options, found = CASES[case], []
    if case == "encoder":
        pytest.importorskip("transformers")
        from classify.test_encoders import save_encoder

        save_encoder(tmp_path)
        options = {"encoder": tmp_path}
    monkeypatch.setattr(torch, "set_rng_state", lambda state: pytest.fail("this would rewind other threads' draws"))
    for seed in 1, 2:
        before = torch.manual_seed(seed).get_state()
        found.append(scores(options))
        assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("case", ["shortlist", "bertxml"])
def test_runs_in_threads_repeat_beside_one_that_draws(case):
    expected, done = scores(CASES[case]), threading.Event()

    def draw():
        while not done.wait(0.001):
            torch.rand(3)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(draw)
        try:
            found = list(pool.map(scores, [CASES[case]] * 3))
        finally:
            done.set()
    np.testing.assert_array_equal(found, [expected] * 3)
    assert not is_in_torch_dispatch_mode()
