"""`TAEForSequenceClassification`."""

import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch.nn import functional

transformers = pytest.importorskip("transformers")

from tae_fast.integrations.transformers import TAEForSequenceClassification  # noqa: E402

from_encoder = TAEForSequenceClassification.from_encoder
BATCH = {
    "input_ids": torch.tensor([[3, 4, 5, 6], [7, 8, 9, 9]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]),
}
families = pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])


@families
def test_it_keeps_the_encoder_and_reopens_the_same(tiny_encoder, family, tmp_path):
    folder = tiny_encoder(family)
    model = from_encoder(folder, num_labels=3, tae={"num_topics": 4, "gate": "topic"})
    encoder = transformers.AutoModel.from_pretrained(folder)
    pooled = model.pool(encoder(**BATCH).last_hidden_state, BATCH["attention_mask"])
    assert torch.equal(model(**BATCH).logits, model.classifier(pooled))
    model.save_pretrained(tmp_path / "saved")
    for kind in TAEForSequenceClassification, transformers.AutoModelForSequenceClassification:
        loaded, report = kind.from_pretrained(tmp_path / "saved", output_loading_info=True)
        assert not any(report.values()) and loaded.pool.num_topics == 4
        assert torch.equal(loaded(**BATCH, return_dict=False)[0], model(**BATCH).logits)


RECIPIENT = """
import sys, pytest
from transformers import AutoModelForSequenceClassification as Auto

with pytest.raises(ValueError, match="inspect the repository content at .*saved"):
    Auto.from_pretrained("saved", trust_remote_code=False)
sys.modules["tae_fast"] = None
with pytest.raises(ImportError, match=r"(?s)pip install '..transformers.'.*import tae_fast.integrations.transformers"):
    Auto.from_pretrained("saved", trust_remote_code=True)
del sys.modules["tae_fast"]
Auto.from_pretrained("saved", trust_remote_code=True).save_pretrained("again")
"""


def test_a_saved_folder_tells_its_recipient_what_to_install_and_import(tiny_encoder, tmp_path):
    model = from_encoder(tiny_encoder())
    model.save_pretrained(tmp_path / "saved")
    readme = tmp_path / "saved" / "README.md"
    assert "pip install" in readme.read_text() and "import tae_fast.integrations.transformers" in readme.read_text()
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", RECIPIENT], cwd=tmp_path, env=environment, check=True)
    assert sorted(os.listdir(tmp_path / "again")) == sorted(os.listdir(tmp_path / "saved"))
    assert torch.equal(TAEForSequenceClassification.from_pretrained(tmp_path / "again")(**BATCH)[0], model(**BATCH)[0])
    readme.write_text("The owner's own card.")
    model.save_pretrained(tmp_path / "saved")
    assert readme.read_text() == "The owner's own card."


@families
def test_padding_comes_from_the_mask_and_every_weight_learns(tiny_encoder, family):
    model = from_encoder(tiny_encoder(family))
    torch.testing.assert_close(model(**BATCH).logits[1:], model(BATCH["input_ids"][1:, :2]).logits)
    pad = model.config.text_config.pad_token_id
    assert not torch.allclose(model(torch.tensor([[7, 8, pad]])).logits, model(torch.tensor([[7, 8]])).logits)
    model.activation_checkpointing_enable()
    model.train()(**BATCH, labels=torch.tensor([0, 1])).loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "problem, size, labels, loss",
    [
        ("single_label_classification", 2, [1, 0], functional.cross_entropy),
        ("multi_label_classification", 2, [[1, 1], [0, 1]], functional.binary_cross_entropy_with_logits),
        ("regression", 1, [0.5, 2.0], functional.mse_loss),
    ],
)
def test_the_loss_follows_the_problem(tiny_encoder, named, problem, size, labels, loss):
    model = from_encoder(tiny_encoder(), num_labels=size, problem_type=problem if named else None)
    output = model(**BATCH, labels=torch.tensor(labels))
    targets = torch.tensor(labels, dtype=torch.long if loss is functional.cross_entropy else torch.float)
    torch.testing.assert_close(output.loss, loss(output.logits.squeeze(1), targets))


def test_the_head_follows_the_encoders_dtype_and_attention(tiny_encoder, tmp_path):
    model = from_encoder(tiny_encoder(), encoder_options={"dtype": torch.bfloat16, "attn_implementation": "eager"})
    assert len(model(**BATCH, output_attentions=True).attentions) == 1
    model.resize_token_embeddings(24, mean_resizing=False)
    model.save_pretrained(tmp_path / "saved")
    loaded = TAEForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert loaded.get_input_embeddings().num_embeddings == 24


def test_a_new_number_of_labels_restarts_the_head_alone(tiny_encoder, tmp_path):
    model = from_encoder(tiny_encoder())
    model.save_pretrained(tmp_path / "saved")
    loaded = TAEForSequenceClassification.from_pretrained(
        tmp_path / "saved", num_labels=5, ignore_mismatched_sizes=True
    )
    torch.testing.assert_close(loaded.pool.state_dict(), model.pool.state_dict(), rtol=0, atol=0)
    assert loaded.classifier.weight.shape == (5, 16) and 0 < loaded.classifier.weight.abs().max() < 0.01


def test_weights_open_under_the_names_that_they_have_always_had(tiny_encoder, tmp_path):
    model = from_encoder(tiny_encoder())
    model.save_pretrained(tmp_path / "saved")
    stored = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    assert {key.split(".")[0] for key in stored} == {"model", "pool", "classifier"}
    other = TAEForSequenceClassification(model.config).eval()
    other.load_state_dict(stored)
    assert torch.equal(other(**BATCH).logits, model(**BATCH).logits)


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"])
def test_a_lora_adapter_trains_and_saves_the_pooling(tiny_encoder, tmp_path, targets):
    peft, folder = pytest.importorskip("peft"), tiny_encoder()
    model = peft.get_peft_model(from_encoder(folder), peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets))
    before = model.pool.key_weight.clone()
    model(**BATCH, labels=torch.tensor([0, 1])).loss.backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert not torch.equal(model.pool.key_weight, before)
    logits = model.eval()(**BATCH).logits
    model.save_pretrained(tmp_path / "adapter")
    torch.manual_seed(1)  # the new model's own TAE and head differ
    loaded = peft.PeftModel.from_pretrained(from_encoder(folder), tmp_path / "adapter")
    assert torch.equal(loaded(**BATCH).logits, logits)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = TAEForSequenceClassification.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**BATCH).logits, logits)


@families
def test_a_flattened_batch_gives_what_each_text_does_alone(tiny_encoder, family):
    model, texts = from_encoder(tiny_encoder(family)), [[3, 4, 5, 6], [7], [8, 9]]
    alone = torch.cat([model(torch.tensor([text])).logits for text in texts])
    for options in (
        {},
        {"position_ids_start": 2},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True, "return_position_ids": False},
    )[:: 1 if family == "roberta" else 4]:
        batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": text} for text in texts])
        torch.testing.assert_close(model(**batch).logits, alone, rtol=1e-4, atol=1e-7)
    labels = torch.tensor([1, 0, 1])
    torch.testing.assert_close(model(**batch | {"labels": labels}).loss, functional.cross_entropy(alone, labels))
    one = transformers.DataCollatorWithFlattening()([{"input_ids": texts[0]}])
    torch.testing.assert_close(model(**one).logits, alone[:1])


def test_the_flattening_collators_labels_are_never_learned_from(tiny_encoder):
    model, flatten = from_encoder(tiny_encoder()), transformers.DataCollatorWithFlattening()
    for training, record in (True, {"input_ids": [3, 4]}), (False, {"input_ids": [3, 4, 5], "labels": [1, 0]}):
        with pytest.raises(ValueError, match="a language model's labels"):
            model.train(training)(**flatten([record]))


def test_positions_of_the_callers_own_are_kept(tiny_encoder):
    model, ids = from_encoder(tiny_encoder()), BATCH["input_ids"][:1]
    for positions in torch.tensor([[5, 6, 7, 8]]), torch.tensor([[0, 2, 0, 1]]):
        expected = model.classifier(model.pool(model.model(ids, position_ids=positions).last_hidden_state))
        assert torch.equal(model(ids, position_ids=positions).logits, expected)


def test_no_kernel_is_sought_on_the_hub_unless_asked_for(tiny_encoder, tmp_path, monkeypatch):
    """The library would look for kernels at each change of mode, for the device that the model is on by then."""
    sought = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels._kernels_kernelize", lambda *_, **how: sought.append(how)
    )
    folder = tiny_encoder()
    from_encoder(folder).train().save_pretrained(tmp_path / "saved")
    transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved").train()
    assert not sought
    from_encoder(folder, encoder_options={"use_kernels": True}).train()
    assert sought


def test_mistakes_are_named(tiny_encoder):
    with pytest.raises(TypeError, match=r"does not take \['num_topics'\].*tae="):
        from_encoder(tiny_encoder(), num_topics=4)
    with pytest.raises(ValueError, match="from_encoder"):
        TAEForSequenceClassification.from_pretrained(tiny_encoder())


def trainer(model, records, folder, **options):
    pytest.importorskip("accelerate")
    collator = options.pop("collator", None)
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **options)
    return transformers.Trainer(model, arguments, train_dataset=records, data_collator=collator)


def test_trainer_accumulates_gradients_as_one_batch_and_resumes(tiny_encoder, tmp_path):
    records = [{"input_ids": [3 + row, 4, 5], "labels": [row % 2, 1]} for row in range(4)]
    folder, states = tiny_encoder(), []
    for size, resume in (4, None), (2, None), (2, str(tmp_path / "run2/checkpoint-1")):
        torch.manual_seed(1 if resume else 0)
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = from_encoder(folder, classifier_dropout=0, encoder_options=no_dropout)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "save_steps": 1}
        options |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 2}
        trainer(model, records, tmp_path / f"run{size}", **options).train(resume)
        states.append(model.state_dict())
    torch.testing.assert_close(states[1], states[0])
    torch.testing.assert_close(states[2], states[0])


def test_a_pretrained_encoder_learns_under_trainer_and_serves_in_a_pipeline(mini_lm, tmp_path):
    texts = ["Shares fell today.", "A late goal won the cup final.", "The bank raised its rate.", "She won the race."]
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(mini_lm)
    model = from_encoder(mini_lm, id2label={0: "money", 1: "sport"})
    model.base_model.requires_grad_(False)
    records = [{**tokenizer(text), "label": row % 2} for row, text in enumerate(texts)]
    options = {"learning_rate": 1e-3, "max_steps": 4, "save_strategy": "no"}
    run = trainer(model, records, tmp_path, collator=transformers.DataCollatorWithPadding(tokenizer), **options)
    run.train()
    assert run.predict(records).predictions.argmax(1).tolist() == [0, 1, 0, 1]
    run.save_model()
    answers = transformers.pipeline("text-classification", str(tmp_path))(["Stocks rose.", "He scored a goal."])
    assert [answer["label"] for answer in answers] == ["money", "sport"]
