"""The four classifiers that the paper compares with (its section 5.3). They are called as the TAE models are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding as rows_at
from torch.nn.functional import pad, scaled_dot_product_attention

from tae_fast.classify.networks.backbones import PADDING, BiLSTM, Convolutions, Transformer, visible


def max_pool(states: Tensor, lengths: Tensor, parts: int) -> Tensor:
    """`adaptive_max_pool1d` over each document's own length: [B, L, D] to [B, parts, D]. Zeros if it is empty."""
    batch, length, _ = states.shape
    edges = torch.arange(parts + 1, device=states.device) * lengths[:, None]  # [B, parts + 1], in 1 / parts of a token
    first, last = edges[:, :-1] // parts, (edges[:, 1:] - 1).clamp(min=0) // parts
    places = (first[:, :, None] + torch.arange(length // parts + 2, device=states.device)).minimum(last[:, :, None])
    places = places + length * torch.arange(batch, device=states.device)[:, None, None]
    return rows_at(places, states.flatten(0, 1)).max(2).values * (lengths > 0)[:, None, None]


class XMLCNN(nn.Module):
    """Convolutions, dynamic max pooling and a bottleneck."""

    parts = 8

    def __init__(self, embedding: nn.Embedding, num_labels: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.backbone = Convolutions(embedding.embedding_dim)
        pooled = len(Convolutions.windows) * self.parts * Convolutions.width
        self.output = nn.Sequential(nn.Linear(pooled, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, num_labels))

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens != PADDING
        pooled = [max_pool(states, real.sum(1), self.parts) for states in self.backbone(self.embedding(tokens), real)]
        return self.output(torch.cat(pooled, 1).flatten(1))


class BiLSTMAttention(nn.Module):
    """BiLSTM-ATT: one additive attention on a bidirectional LSTM."""

    def __init__(self, embedding: nn.Embedding, num_labels: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.backbone = BiLSTM(embedding.embedding_dim)
        self.score = nn.Sequential(nn.Linear(BiLSTM.width, 512), nn.Tanh(), nn.Linear(512, 1, bias=False))
        self.output = nn.Linear(BiLSTM.width, num_labels)

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens != PADDING
        states = self.backbone(self.embedding(tokens), real)
        weights = self.score(states).squeeze(2).masked_fill(~visible(real), -torch.inf).softmax(1) * real
        return self.output((weights[:, None, :] @ states).squeeze(1))


class AttentionXML(nn.Module):
    """AttentionXML-1: one attention for each label on a bidirectional LSTM, with no label tree."""

    def __init__(self, embedding: nn.Embedding, num_labels: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.backbone = BiLSTM(embedding.embedding_dim)
        self.queries = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_labels, BiLSTM.width)))
        self.output = nn.Sequential(nn.Linear(BiLSTM.width, 256), nn.ReLU(inplace=True), nn.Linear(256, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens != PADDING
        states = (self.backbone(self.embedding(tokens), real) * real[:, :, None])[:, None]  # [B, 1 head, L, D]
        queries = self.queries.expand(len(tokens), 1, -1, -1)
        contexts = scaled_dot_product_attention(queries, states, states, visible(real)[:, None, None, :], scale=1.0)
        return self.output(contexts).flatten(1)


class BertXML(nn.Module):
    """A small transformer with five CLS tokens, and one more layer in which only they ask."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, max_length: int = 500) -> None:
        super().__init__()
        width, count = embedding.embedding_dim, 5
        self.embedding = embedding
        self.cls = nn.Parameter(0.02 * torch.randn(count, width))
        self.backbone = Transformer(width, count + max_length)
        self.last = Transformer.layer(width)
        joined = count * width
        self.output = nn.Sequential(nn.ELU(), nn.Linear(joined, joined), nn.ELU(), nn.Linear(joined, num_labels))

    def forward(self, tokens: Tensor) -> Tensor:
        count, last = len(self.cls), self.last
        real = pad(tokens != PADDING, (count, 0), value=True)
        states = self.backbone(torch.cat([self.cls.expand(len(tokens), -1, -1), self.embedding(tokens)], 1), real)
        # `last(states)[:, :count]`, without the work for the other tokens
        cls = states[:, :count]
        cls = last.norm1(cls + last.dropout1(last.self_attn(cls, states, states, ~real, need_weights=False)[0]))
        cls = last.norm2(cls + last.dropout2(last.linear2(last.dropout(last.activation(last.linear1(cls))))))
        return self.output(cls.flatten(1))
