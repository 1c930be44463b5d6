"""The small pretrained model that tests download."""

import pytest


def require_encoder():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError as error:
        pytest.skip(f"the model is neither cached nor reachable: {error}")
