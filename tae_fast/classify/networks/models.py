"""The paper's four TAE classifiers (its sections 4 and 5.3).

Each maps tokens, [B, L], padded on the right with 0, to one logit for each label. Further keywords go to `TAE`:
`num_topics`, `per_topic`, `gate`, `backend` and the rest.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tae_fast.classify.networks.backbones import PADDING, BiLSTM, Convolutions, Transformer
from tae_fast.functional import Attention
from tae_fast.module import TAE


class TAEClassifier(nn.Module):
    """Word vectors, a backbone, a TAE for each sequence that the backbone gives, dropout and a linear layer."""

    def __init__(
        self, embedding: nn.Embedding, backbone: nn.Module, encoders: list[TAE], dropout: float, num_labels: int
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.backbone = backbone
        self.encoders = nn.ModuleList(encoders)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(sum(encoder.hidden_size for encoder in encoders), num_labels)

    def states(self, vectors: Tensor, real: Tensor) -> list[Tensor]:
        """Each encoder's input, [B, L, D]."""
        return [self.backbone(vectors, real)]

    def _inputs(self, tokens: Tensor) -> list[tuple[Any, Tensor, Tensor]]:
        real = tokens != PADDING
        states = self.states(self.embedding(tokens), real)
        return [(encoder, hidden, real) for encoder, hidden in zip(self.encoders, states, strict=True)]

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = [encoder(hidden, real) for encoder, hidden, real in self._inputs(tokens)]
        return self.output(self.dropout(torch.cat(pooled, 1)))

    @torch.no_grad()
    def attention(self, tokens: Tensor) -> list[Attention]:
        """`TAE.attention` of each encoder."""
        return [encoder.attention(hidden, real) for encoder, hidden, real in self._inputs(tokens)]


class VanillaTAE(TAEClassifier):
    """TAE straight on the word vectors."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, **keywords: Any) -> None:
        super().__init__(embedding, nn.Dropout(0.2), [TAE(embedding.embedding_dim, **keywords)], 0.2, num_labels)

    def states(self, vectors: Tensor, real: Tensor) -> list[Tensor]:
        return [self.backbone(vectors)]


class TAEXMLCNN(TAEClassifier):
    """A TAE on each of XML-CNN's three convolutions."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, **keywords: Any) -> None:
        encoders = [TAE(Convolutions.width, **keywords) for _ in Convolutions.windows]
        super().__init__(embedding, Convolutions(embedding.embedding_dim), encoders, 0.5, num_labels)

    def states(self, vectors: Tensor, real: Tensor) -> list[Tensor]:
        return self.backbone(vectors, real)


class TAEBiLSTM(TAEClassifier):
    """TAE on a bidirectional LSTM."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, **keywords: Any) -> None:
        super().__init__(embedding, BiLSTM(embedding.embedding_dim), [TAE(BiLSTM.width, **keywords)], 0.2, num_labels)


class TAEBertXML(TAEClassifier):
    """TAE on a small transformer that is not pretrained."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, max_length: int = 500, **keywords: Any) -> None:
        width = embedding.embedding_dim
        super().__init__(embedding, Transformer(width, max_length), [TAE(width, **keywords)], 0.2, num_labels)
