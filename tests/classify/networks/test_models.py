import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.testing import assert_close

from classify.paths import STORED
from tae_fast import TAE
from tae_fast.classify import VanillaTAE, freeze
from tae_fast.classify.data.documents import TOKEN_FEATURES, Documents, Texts
from tae_fast.classify.data.lists import Lists
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.networks.backbones import BiLSTM, Convolutions
from tae_fast.classify.networks.baselines import max_pool
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.catalog import build
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.networks.network import Normalize
from tae_fast.classify.settings import MODELS, Settings

LENGTHS = 19, 0, 1, 7, 8


def small(model, backend="auto", **settings):
    torch.manual_seed(0)
    network = build(Settings(model=model, embedding_dim=6, max_length=30, **{"topics": 3} | settings), 20, 5, backend)
    nn.init.normal_(network.embedding.weight[1:], std=0.1)
    return network.double().eval()


def documents():
    return [torch.randint(1, 20, (length,)) for length in LENGTHS]


def pad_batch(batch):
    return pad_sequence([*batch, torch.zeros(1, dtype=torch.long)], batch_first=True)[:-1]


def packed(batch):
    numbered, words = Lists.number([str(token) for token in document.tolist()] for document in batch)
    spellings = Vocabulary([str(token) for token in range(2, 20)]).spell(words)
    return Batch.of(Documents(numbered, spellings), np.arange(len(batch)))


@pytest.mark.parametrize("model", MODELS)
def test_a_packed_batch_gives_the_padded_logits_loss_and_gradients(model):
    network, batch = small(model, normalize=True, gate="feature"), documents()
    weights, truth = list(network.parameters()), torch.rand(len(batch), 5).round().double()
    logits = network(pad_batch(batch))
    expected = nn.functional.binary_cross_entropy_with_logits(logits, truth)
    gradients = torch.autograd.grad(expected, weights)
    loss = network.loss(packed(batch), Targets(*truth.nonzero().T), 1 / truth.numel())
    assert_close([loss, *torch.autograd.grad(loss, weights)], [expected, *gradients])
    with network.sparse_gradients() as sparse:
        network.loss(packed(batch), Targets(*truth.nonzero().T), 1 / truth.numel()).backward()
    rows = sparse[table := network.embedding.weight]
    assert table.grad is None
    assert_close(rows.dense(len(table)), gradients[[id(weight) for weight in weights].index(id(table))])
    assert_close(tuple(network.top(packed(batch), 2)), tuple(logits.detach().topk(2)))
    assert_close(network(packed(batch[1:2])), logits[1:2])  # a batch with no word at all


@pytest.mark.parametrize("word_dropout", [0.0, 0.5])
def test_vanilla_scores_each_word_once_unless_tokens_have_their_own_dropout(word_dropout):
    network, batch = small("vanilla", word_dropout=word_dropout), packed([torch.tensor([5, 7, 5, 5])])
    assert len(network.encoder_inputs(batch)[0][0]) == 2
    assert len(network.train().encoder_inputs(batch)[0][0]) == (2 if word_dropout else 4)


def test_normalized_features_lose_their_scale_and_what_they_share():
    torch.manual_seed(0)
    layer, features = Normalize(16), 5 * torch.randn(200, 16) + 10
    for _ in range(60):
        trained = layer(features)
    assert trained.mean(0).abs().max() < 0.01
    assert layer(features[:1]).norm() > 0.5  # a batch of one is not its own mean
    layer.eval()
    assert_close(layer(features[:3]), layer(100 * features)[:3], atol=1e-3, rtol=0)
    assert (layer(1e-4 * features) + layer.mean).abs().max() < 0.05


def test_convolutions_are_torch_s_with_zeros_after_the_last_word():
    ours, vectors = Convolutions(6).double(), torch.randn(2, 9, 6).double()
    expected = [each(nn.functional.pad(vectors.mT, (0, each.kernel_size[0] - 1))).relu().mT for each in ours.filters]
    states = ours(vectors, torch.ones(2, 9, dtype=torch.bool))
    assert_close(states, expected)
    assert all(each.is_contiguous() for each in states)


@pytest.mark.parametrize("model", MODELS)
def test_padding_changes_no_logit_and_no_gradient(model):
    network, batch = small(model), documents()
    with torch.no_grad():
        network.embedding.weight[0] = 3  # a user's own embedding need not have zeros there
        for weight in network.parameters():  # a new LayerNorm's output has mean 0: the kink of the topic gate's ReLU
            weight.add_(0.01 * torch.randn_like(weight))
    tokens = nn.functional.pad(pad_batch(batch), (0, 6))
    together = network(tokens)
    alone = torch.cat([network(pad_batch([document])) for document in batch])
    assert_close(together, alone)
    weights = list(network.parameters())
    gradients = torch.autograd.grad(together.square().sum(), weights)
    assert_close(gradients, torch.autograd.grad(alone.square().sum(), weights))
    assert all(gradient.any() for gradient in gradients[:2])
    with torch.no_grad():  # where torch's transformer takes another path
        assert_close(network(tokens), alone)


@pytest.mark.parametrize("model", [model for model in MODELS if Settings(model=model).has_topics])
def test_the_switches_reach_every_encoder(model):
    network = small(model, "reference", per_topic=True, gate="feature")
    encoders = [module for module in network.modules() if isinstance(module, TAE)]
    assert len(encoders) == (3 if model == "tae-xmlcnn" else 1)
    assert {(e.num_topics, e.per_topic, e.gate, e.backend) for e in encoders} == {(3, True, "feature", "reference")}


@pytest.mark.parametrize("model", MODELS)
def test_weights_keep_their_stored_names_and_shapes(model):
    with torch.device("meta"):
        network = build(Settings(model=model), 40_002, 3_956)
    shapes = {name: "x".join(map(str, weight.shape)) for name, weight in network.state_dict().items()}
    assert shapes == json.loads((STORED / "version-1-weights.json").read_text())[model]


def test_bilstm_is_torchs_packed_bidirectional_lstm():
    ours = BiLSTM(6).double().eval()
    theirs = nn.LSTM(6, 256, batch_first=True, bidirectional=True).double()
    leftward = {f"{name}_reverse": weight for name, weight in ours.leftward.state_dict().items()}
    theirs.load_state_dict({**ours.rightward.state_dict(), **leftward})
    vectors, lengths = torch.randn(3, 9, 6).double(), torch.tensor([9, 4, 1])
    real = torch.arange(9) < lengths[:, None]
    expected, _ = pad_packed_sequence(theirs(pack_padded_sequence(vectors, lengths, batch_first=True))[0], True)
    assert_close(ours(vectors, real)[real], expected[real])


def test_max_pool_is_adaptive_pooling_of_each_document():
    for padded in 7, 8, 31, 33:
        states, lengths = torch.randn(padded, padded, 3), torch.arange(1, padded + 1)
        expected = [nn.AdaptiveMaxPool1d(8)(states[row, : row + 1].T).T for row in range(padded)]
        assert torch.equal(max_pool(states, lengths, 8), torch.stack(expected))


def test_bertxml_s_last_layer_is_a_whole_layer_read_at_the_cls_tokens():
    network, tokens = small("bertxml"), torch.randint(1, 20, (1, 9))
    vectors = torch.cat([network.cls[None], network.embedding(tokens)], 1)
    states = network.last(network.backbone(vectors, torch.ones(1, 14, dtype=torch.bool)))
    assert_close(network(tokens), network.output(states[:, :5].flatten(1)))


@pytest.mark.parametrize("options", [{"gate": "topic"}, {"gate": "feature"}, {"head": "topic"}], ids=str)
@pytest.mark.parametrize("per_topic", [False, True])
def test_frozen_vocabulary_is_a_snapshot_with_the_same_logits(per_topic, options, monkeypatch):
    monkeypatch.setattr("tae_fast.classify.networks.frozen.TERMS_AT_ONCE", 7 * 4 * 256)  # 7 words at a time
    torch.manual_seed(0)
    network = VanillaTAE(
        nn.Embedding(20, 6), 5, num_topics=4, per_topic=per_topic, gate_dim=9, normalize=per_topic, **options
    ).double()
    with torch.no_grad():
        network.encoders[0].score_weight.mul_(10)
    tokens = pad_batch(documents())
    frozen = freeze(network)
    expected = network.eval()(tokens)
    assert_close(frozen(tokens), expected)
    for weight in network.parameters():
        weight.detach().add_(1)
    assert_close(frozen(tokens), expected)


def test_only_vanilla_can_be_frozen():
    with pytest.raises(TypeError, match="this is a TAEBiLSTM"):
        freeze(small("tae-bilstm"))


def attended(layer, states, bias=0.0):
    """Equations (2) to (4) on one document: [L, D] to [N, D]."""
    queries = nn.functional.linear(layer.topics, layer.query_weight, layer.query_bias)
    scores = torch.tanh(queries[:, None] + states @ layer.key_weight.T) @ layer.score_weight
    return (scores + bias).softmax(1) @ states


@pytest.mark.parametrize("topics", [1, 3, 8])  # for 5 labels
@pytest.mark.parametrize("model", [model for model in MODELS if Settings(model=model).has_topics])
def test_in_the_topic_head_a_label_reads_its_own_topic(model, topics):
    network, batch = small(model, head="topic", topics=topics), documents()
    rows = []
    for document in batch:
        pairs = zip(network.encoders, network.encoder_inputs(pad_batch([document])), strict=True)
        vectors = torch.cat([attended(layer, states[0, : len(document)]) for layer, (states, _) in pairs], 1)
        rows.append((vectors[torch.arange(5) % topics] * network.head.weight).sum(1) + network.head.bias)
    logits, truth = torch.stack(rows), torch.rand(len(batch), 5).round().double()
    assert_close([network(pad_batch(batch)), network(packed(batch))], [logits] * 2)
    assert_close(network.top(packed(batch), 2), tuple(logits.detach().topk(2)))
    weights = [weight for part in network.parameter_groups() for weight in part]
    assert len(weights) == sum(weight.requires_grad for weight in network.parameters())
    expected = nn.functional.binary_cross_entropy_with_logits(logits, truth, reduction="sum")
    loss = network.loss(packed(batch), Targets(*truth.nonzero().T))
    assert_close([loss, *torch.autograd.grad(loss, weights)], [expected, *torch.autograd.grad(expected, weights)])


def bag(text, **settings):
    vocabulary = Vocabulary(list("abc"), idf=[1.0, 2.0, 5.0])
    return Batch.of(Documents.of(Texts.read([text], vocabulary), vocabulary, Settings(**settings)), np.array([0]))


def test_a_bag_without_a_learned_prior_is_its_words_repeated_as_release_0_2_did():
    network, batch = small("vanilla"), bag("b a" + " c" * 20, damp_repeats=True, leading_words=1)
    assert_close(network(batch), network(torch.tensor([[2, 3, 3, 4, 4, 4, 4]])))


def test_the_learned_prior_weighs_a_bag_s_token_features():
    settings = {"damp_repeats": True, "word_prior": True, "head": "topic", "topics": 5}
    network, batch = small("vanilla", **settings), bag("a a b" + " a" * 20 + " c", **settings)
    nn.init.normal_(network.prior)
    assert batch.token_features.shape == (len(TOKEN_FEATURES), 3)
    expected = attended(
        network.encoders[0], network.embedding.weight[2:5], network.prior @ batch.token_features.double()
    )[None]
    features, grad = network.features(batch), torch.randn_like(expected)
    assert_close(features, expected)
    assert_close(*(torch.autograd.grad(each, network.prior, grad) for each in (features, expected)))
