"""The four classifiers that the paper compares with (its section 5.3). They are called as the TAE models are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding as look_up
from torch.nn.functional import pad, scaled_dot_product_attention, softplus

from tae_fast.classify.devices import to_device
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.backbones import BiLSTM, Convolutions, Transformer, visible
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.losses import Targets
from tae_fast.classify.networks.network import Normalize, WordNetwork


def _normalization(normalize: bool, width: int) -> nn.Module:
    return Normalize(width) if normalize else nn.Identity()


def max_pool(states: Tensor, lengths: Tensor, parts: int) -> Tensor:
    """`adaptive_max_pool1d` over each document's own length: [B, L, D] to [B, parts, D]. An empty one gives 0."""
    batch, length, _ = states.shape
    edges = torch.arange(parts + 1, device=states.device) * lengths[:, None]  # These count in 1 / parts of a token.
    first, last = edges[:, :-1] // parts, (edges[:, 1:] - 1).clamp(min=0) // parts
    places = (first[:, :, None] + torch.arange(length // parts + 2, device=states.device)).minimum(last[:, :, None])
    places = places + length * torch.arange(batch, device=states.device)[:, None, None]
    return look_up(places, states.flatten(0, 1)).max(2).values * (lengths > 0)[:, None, None]


class XMLCNN(WordNetwork):
    """Convolutions, dynamic max pooling and a bottleneck."""

    segments = 8  # A document is cut into this many segments, each with its own maximum.
    output: nn.Sequential

    def __init__(
        self, embedding: nn.Embedding, num_labels: int, *, word_dropout: float = 0.0, normalize: bool = False
    ) -> None:
        super().__init__(embedding, word_dropout)
        self.backbone = Convolutions(embedding.embedding_dim)
        pooled = len(Convolutions.windows) * self.segments * Convolutions.width
        activation = nn.Sequential(nn.ReLU(), _normalization(normalize, 512))
        self.output = nn.Sequential(nn.Linear(pooled, 512), activation, Dropout(0.5), LabelHead(512, num_labels))

    def features(self, documents: Batch | Tensor) -> Tensor:
        vectors, real = self.padded_vectors(documents)
        pooled = [max_pool(states, real.sum(1), self.segments) for states in self.backbone(vectors, real)]
        return self.output[:-1](torch.cat(pooled, 1).flatten(1))


class BiLSTMAttention(WordNetwork):
    """BiLSTM-ATT: one additive attention on a bidirectional LSTM."""

    def __init__(
        self, embedding: nn.Embedding, num_labels: int, *, word_dropout: float = 0.0, normalize: bool = False
    ) -> None:
        super().__init__(embedding, word_dropout)
        self.backbone = BiLSTM(embedding.embedding_dim)
        self.score = nn.Sequential(nn.Linear(BiLSTM.width, 512), nn.Tanh(), nn.Linear(512, 1, bias=False))
        self.normalize = _normalization(normalize, BiLSTM.width)
        self.output = LabelHead(BiLSTM.width, num_labels)

    def features(self, documents: Batch | Tensor) -> Tensor:
        vectors, real = self.padded_vectors(documents)
        states = self.backbone(vectors, real)
        weights = self.score(states).squeeze(2).masked_fill(~visible(real), -torch.inf).softmax(1) * real
        return self.normalize((weights[:, None, :] @ states).squeeze(1))


class AttentionXML(WordNetwork):
    """AttentionXML-1: one attention for each label on a bidirectional LSTM, with no label tree.

    Each label has features of its own, so here alone memory grows as batch x labels. As published, all labels share
    one output vector, and only their attention tells them apart. `own_outputs` gives each a vector and a bias.
    """

    output: nn.Sequential

    def __init__(
        self,
        embedding: nn.Embedding,
        num_labels: int,
        *,
        word_dropout: float = 0.0,
        normalize: bool = False,
        own_outputs: bool = False,
    ) -> None:
        super().__init__(embedding, word_dropout)
        self.backbone = BiLSTM(embedding.embedding_dim)
        self.queries = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_labels, BiLSTM.width)))
        self.normalize = _normalization(normalize, BiLSTM.width)
        head = LabelHead(256, num_labels if own_outputs else 1)
        self.output = nn.Sequential(nn.Linear(BiLSTM.width, 256), nn.ReLU(inplace=True), head)

    def sharpen_attention(self, vector_std: float) -> None:
        self.queries.normal_()  # Small queries would all attend alike.

    def features(self, documents: Batch | Tensor) -> Tensor:
        vectors, real = self.padded_vectors(documents)
        states = (self.backbone(vectors, real) * real[:, :, None])[:, None]  # [B, 1 head, L, D]
        queries = self.queries.expand(len(real), 1, -1, -1)
        contexts = scaled_dot_product_attention(queries, states, states, visible(real)[:, None, None, :], scale=1.0)
        return self.output[:-1](self.normalize(contexts[:, 0]))  # [B, labels, 256]

    def forward(self, documents: Batch | Tensor) -> Tensor:
        return torch.linalg.vecdot(self.features(documents), self.head.weight) + self.head.bias

    def loss(self, documents: Batch | Tensor, targets: Targets, scale: float = 1.0, floor: float = 0.0) -> Tensor:
        logits = self(documents).to(self.queries.dtype)
        return scale * (
            softplus(logits).sum()
            - logits[to_device(targets.documents, logits.device), to_device(targets.labels, logits.device)].sum()
        )

    @torch.no_grad()
    def top(self, documents: Batch | Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self(documents).topk(k)


class BertXML(WordNetwork):
    """A small transformer with five CLS tokens, and one more layer whose queries come from those alone."""

    output: nn.Sequential

    def __init__(
        self,
        embedding: nn.Embedding,
        num_labels: int,
        max_length: int = 500,
        *,
        word_dropout: float = 0.0,
        normalize: bool = False,
    ) -> None:
        super().__init__(embedding, word_dropout)
        width, count = embedding.embedding_dim, 5
        self.cls = nn.Parameter(torch.empty(count, width).normal_(std=0.02))
        self.backbone = Transformer(width, count + max_length)
        self.last = Transformer.layer(width)
        joined = count * width
        activation = nn.Sequential(nn.ELU(), _normalization(normalize, joined))
        self.output = nn.Sequential(nn.ELU(), nn.Linear(joined, joined), activation, LabelHead(joined, num_labels))

    def transformer_weights(self) -> list[nn.Parameter]:
        return [self.cls, *self.backbone.parameters(), *self.last.parameters(), *self.output[:-1].parameters()]

    def features(self, documents: Batch | Tensor) -> Tensor:
        count, last = len(self.cls), self.last
        vectors, real = self.padded_vectors(documents)
        real = pad(real, (count, 0), value=True)
        states = self.backbone(torch.cat([self.cls.expand(len(real), -1, -1), vectors], 1), real)
        # This is `last(states)[:, :count]`, without the work for the other tokens.
        cls = states[:, :count]
        with randomness.redirected(cls.device):
            cls = last.norm1(cls + last.dropout1(last.self_attn(cls, states, states, ~real, need_weights=False)[0]))
            cls = last.norm2(cls + last.dropout2(last.linear2(last.dropout(last.activation(last.linear1(cls))))))
        return self.output[:-1](cls.flatten(1))
