"""`TAEPooling`."""

import pytest
import torch

library = pytest.importorskip("sentence_transformers")

from tae_fast.integrations.sentence_transformers import TAEPooling  # noqa: E402


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_it_saves_and_loads_its_sizes_and_weights(tmp_path, safe_serialization):
    saved = TAEPooling(8, 3, topic_dim=5, attention_dim=4, per_topic=True, gate="topic", gate_dim=2)
    saved.include_prompt = False
    saved.save(str(tmp_path), safe_serialization=safe_serialization)
    loaded = TAEPooling.load(str(tmp_path))
    assert loaded.include_prompt is False
    assert repr(loaded.tae) == repr(saved.tae) and all(weight.requires_grad for weight in loaded.parameters())
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_folder_without_weights_is_refused(tmp_path):
    TAEPooling(8).save_config(str(tmp_path))
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        TAEPooling.load(str(tmp_path))


def test_packed_input_gives_what_padded_input_does():
    from transformers import DataCollatorWithFlattening

    pooling, states, mask = TAEPooling(8), torch.randn(3, 5, 8), torch.arange(5) < torch.tensor([[5], [1], [3]])
    flatten = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)  # the library's own way
    packed = flatten([{"input_ids": [1] * length} for length in (5, 1, 3)]) | {"token_embeddings": states[mask][None]}
    padded = {"token_embeddings": states, "attention_mask": mask.long()}
    torch.testing.assert_close(pooling(packed)["sentence_embedding"], pooling(padded)["sentence_embedding"])


@pytest.mark.parametrize("prompt", [2, torch.tensor([2]), torch.tensor([2, 2, 2])], ids=["int", "once", "each"])
@pytest.mark.parametrize("layout", ["right", "left", "flat"])
def test_a_prompt_is_left_out_when_asked(prompt, layout):
    pooling, texts = TAEPooling(8, include_prompt=False), [torch.randn(length, 8) for length in (5, 1, 3)]
    if layout == "flat":
        features = {"token_embeddings": torch.cat(texts)[None], "cu_seq_lens_q": torch.tensor([0, 5, 6, 9]).int()}
    else:
        states = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side=layout)
        features = {"token_embeddings": states, "attention_mask": states.any(2).long()}
    for pooling.include_prompt, start in (False, 2), (True, 0):
        found = pooling(features | {"prompt_length": prompt})["sentence_embedding"]
        torch.testing.assert_close(found, torch.cat([pooling.tae(text[None, start:]) for text in texts]))


def test_a_pretrained_model_trains_saves_and_loads(mini_lm, tmp_path):
    from sentence_transformers.sentence_transformer import losses, modules

    texts = ["Rain.", "The central bank raised its interest rate."]
    model = library.SentenceTransformer(modules=[modules.Transformer(mini_lm), TAEPooling(384)], device="cpu")
    model[0].requires_grad_(False)
    before = model.encode(texts, convert_to_tensor=True)
    assert model.get_embedding_dimension() == 384
    torch.testing.assert_close(model.encode(texts[0], convert_to_tensor=True), before[0], rtol=0, atol=1e-4)

    model.set_pooling_include_prompt(False)
    states = model.encode(texts[1], prompt="query: ", output_value="token_embeddings")
    found = model.encode(texts[1], prompt="query: ", convert_to_tensor=True)
    torch.testing.assert_close(found, model[1].tae(states[None, 3:].clone())[0])  # after [CLS], "query" and ":"

    pairs = [model.preprocess(texts), model.preprocess(["A goal.", "Fog."])]
    losses.MultipleNegativesRankingLoss(model)(pairs, None).backward()
    torch.optim.Adam(model[1].parameters(), 0.01).step()
    after = model.encode(texts, convert_to_tensor=True)
    assert not torch.allclose(after, before, atol=0.01)

    model.save_pretrained(str(tmp_path), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path), trust_remote_code=True, device="cpu")
    torch.testing.assert_close(loaded.encode(texts, convert_to_tensor=True), after)
