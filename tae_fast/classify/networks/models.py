"""The paper's four TAE classifiers (its sections 4 and 5.3).

Each maps tokens, [B, L], padded on the right with 0, or a `Batch`, to one logit for each label. Further keywords go to
`TAEClassifier`, and from there to `TAE`: `num_topics`, `per_topic`, `gate`, `backend` and the rest.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tae_fast.classify.networks.backbones import BiLSTM, Convolutions, Transformer
from tae_fast.classify.networks.batch import Batch, spread
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.network import Normalize, WordNetwork
from tae_fast.functional import Attention
from tae_fast.module import TAE

Call = tuple[Tensor, dict[str, Any]]  # a TAE's states, and the keywords that give their layout


class TAEClassifier(WordNetwork):
    """Word vectors, a backbone, a TAE for each sequence that the backbone gives, dropout and the label head."""

    def __init__(
        self,
        embedding: nn.Embedding,
        backbone: nn.Module,
        widths: list[int],
        num_labels: int,
        *,
        dropout: float = 0.2,
        word_dropout: float = 0.0,
        normalize: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(embedding, word_dropout)
        self.backbone = backbone
        encoders = [TAE(width, **keywords) for width in widths]
        self.encoders = nn.ModuleList(encoders)
        # TAE's output is a sum over the topics, so the knee grows with them.
        self.normalize = Normalize(sum(widths), encoders[0].num_topics / 300) if normalize else nn.Identity()
        self.dropout = Dropout(dropout)
        self.output = LabelHead(sum(widths), num_labels)

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        """Each encoder's input."""
        vectors, real = self.padded_vectors(documents)
        return [(self.backbone(vectors, real), {"mask": real})]

    def features(self, documents: Batch | Tensor) -> Tensor:
        calls = zip(self.encoders, self.calls(documents), strict=True)
        return self.dropout(
            self.normalize(torch.cat([encode(states, **layout) for encode, (states, layout) in calls], 1))
        )

    @torch.no_grad()
    def attention(self, documents: Batch | Tensor) -> list[Attention]:
        """`TAE.attention` of each encoder."""
        calls: Any = zip(self.encoders, self.calls(documents), strict=True)
        return [encoder.attention(states, **layout) for encoder, (states, layout) in calls]


class VanillaTAE(TAEClassifier):
    """TAE straight on the word vectors. `token_dropout` is the paper's, with a mask for each token."""

    backbone: Dropout

    def __init__(self, embedding: nn.Embedding, num_labels: int, token_dropout: float = 0.2, **keywords: Any) -> None:
        super().__init__(embedding, Dropout(token_dropout), [embedding.embedding_dim], num_labels, **keywords)

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        if isinstance(documents, Tensor):
            vectors, real = self.padded_vectors(documents)
            return [(self.backbone(vectors), {"mask": real})]
        vectors, words = self.distinct_vectors(documents), documents.word_of_token
        layout = {"offsets": documents.offsets, "max_length": documents.longest}
        if self.backbone.training and self.backbone.p:  # then no two tokens have the same state
            return [(self.backbone(spread(vectors, words)), layout)]
        return [(vectors, {**layout, "index": words})]


class TAEXMLCNN(TAEClassifier):
    """A TAE on each of XML-CNN's three convolutions."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, dropout: float = 0.5, **keywords: Any) -> None:
        widths = [Convolutions.width] * len(Convolutions.windows)
        super().__init__(
            embedding, Convolutions(embedding.embedding_dim), widths, num_labels, dropout=dropout, **keywords
        )

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        vectors, real = self.padded_vectors(documents)
        return [(states, {"mask": real}) for states in self.backbone(vectors, real)]


class TAEBiLSTM(TAEClassifier):
    """TAE on a bidirectional LSTM."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, **keywords: Any) -> None:
        super().__init__(embedding, BiLSTM(embedding.embedding_dim), [BiLSTM.width], num_labels, **keywords)


class TAEBertXML(TAEClassifier):
    """TAE on a small transformer that is not pretrained."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, max_length: int = 500, **keywords: Any) -> None:
        width = embedding.embedding_dim
        super().__init__(embedding, Transformer(width, max_length), [width], num_labels, **keywords)
