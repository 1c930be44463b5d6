import pytest
import torch

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture
def tiny_encoder(tmp_path):
    """Saves a small random encoder of a family, and returns its folder."""
    transformers = pytest.importorskip("transformers")

    def save(family="bert"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **TINY)
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / family)
        return tmp_path / family

    return save


@pytest.fixture(scope="session")
def mini_lm():
    """The name of a small pretrained encoder, once it is known to be within reach."""
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(MINI_LM)
    except OSError:
        pytest.skip(f"{MINI_LM} cannot be downloaded")
    return MINI_LM
