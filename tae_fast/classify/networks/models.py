"""The paper's four TAE classifiers (its sections 4 and 5.3).

Each maps tokens, [B, L], padded on the right with 0, or a `Batch`, to one logit for each label. Further keywords go to
`TAEClassifier`, and from there to `TAE`: `num_topics`, `per_topic`, `gate`, `backend` and the rest.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tae_fast.classify.networks.backbones import BiLSTM, Convolutions, Transformer
from tae_fast.classify.networks.batch import Batch, spread
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.network import Normalize, WordNetwork
from tae_fast.classify.networks.rows import sent
from tae_fast.classify.scoring.vanilla import normalization_epsilon
from tae_fast.module import TAE

Call = tuple[Tensor, dict[str, Any]]  # a TAE's states, and the keywords that give their layout


class Reasons(NamedTuple):
    contributions: Tensor  # [labels, T]: what each token adds to each label's logit
    attention: Tensor  # [N, T]


class TAEClassifier(WordNetwork):
    """Word vectors, a backbone, a TAE for each sequence that the backbone gives, dropout and the label head.

    With `head="summed"`, every label reads TAE's output, as in the paper. With `head="topic"`, label l reads the vector
    of topic l % num_topics, and the gate is not used.
    """

    def __init__(
        self,
        embedding: nn.Embedding,
        backbone: nn.Module,
        widths: list[int],
        num_labels: int,
        *,
        head: Literal["summed", "topic"] = "summed",
        dropout: float = 0.2,
        word_dropout: float = 0.0,
        normalize: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(embedding, word_dropout)
        if head not in ("summed", "topic"):
            raise ValueError(f"head must be 'summed' or 'topic', not {head!r}")
        self.backbone, self.reads_topics = backbone, head == "topic"
        encoders = [TAE(width, **keywords) for width in widths]
        self.encoders = nn.ModuleList(encoders)
        topics, width = encoders[0].num_topics, sum(widths)
        groups = topics if self.reads_topics else 1
        for encoder in encoders if self.reads_topics else ():
            encoder.gate_down.requires_grad = encoder.gate_up.requires_grad = False
        knee = normalization_epsilon(head, topics)
        self.normalize = Normalize((groups, width) if groups > 1 else width, knee) if normalize else nn.Identity()
        self.dropout = Dropout(dropout)
        self.output = LabelHead(width, num_labels, groups)

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        """Each encoder's input."""
        vectors, real = self.padded_vectors(documents)
        return [(self.backbone(vectors, real), {"mask": real})]

    def _pooled(self, calls: list[Call]) -> Tensor:
        pairs: Any = zip(self.encoders, calls, strict=True)
        if self.reads_topics:
            pooled = [encoder.topic_vectors(states, **layout).squeeze(1) for encoder, (states, layout) in pairs]
        else:
            pooled = [encoder(states, **layout) for encoder, (states, layout) in pairs]
        return torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0]

    def features(self, documents: Batch | Tensor) -> Tensor:
        return self.dropout(self.normalize(self._pooled(self.calls(documents))))

    @torch.no_grad()
    def reasons(self, documents: Batch, labels: list[list[int]]) -> Iterator[list[Reasons]]:
        """For each document and some labels of its own, what each encoder makes of its T tokens.

        A logit is linear in the pooled states once the gate and the normalisation's scale are known. So the tokens'
        contributions, over all encoders, add up to the logit less the label's bias. What `Normalize` takes away is
        taken from the tokens by their shares, or else what all states have in common would pass for a reason.
        """
        encoders: Any = self.encoders
        calls, head = self.calls(documents), self.head
        widths = [states.shape[-1] for states, _ in calls]
        attended = [each.attention(states, **layout) for each, (states, layout) in zip(encoders, calls, strict=True)]
        for place, (first, last) in enumerate(pairwise(documents.offsets.tolist())):
            asked = sent(torch.tensor(labels[place], dtype=torch.int64), head.weight.device)
            readers = head.weight[asked].split(widths, 1)
            found, pooled, groups = [], [], asked % head.groups
            for (states, layout), (weights, gate, share), reader in zip(calls, attended, readers, strict=True):
                if "index" in layout:
                    states = states.index_select(0, layout["index"][first:last])
                    weights, share = weights[:, first:last], share[first:last]
                else:
                    length = last - first
                    states, weights, share = states[place, :length], weights[place, :, :length], share[place, :length]
                if not self.reads_topics and encoders[0].gate == "feature":
                    states = states * gate[place]
                shares = weights[groups] if self.reads_topics else share[None]  # [labels or 1, T]
                pooled.append(shares @ states)
                found.append((reader @ states.T, shares, weights))
            if isinstance(self.normalize, Normalize):
                scale, means = self.normalize.scale(torch.cat(pooled, 1)), self.normalize.mean.view(head.groups, -1)
                usual = [each.sum(1, keepdim=True) for each in (head.weight[asked] * means[groups]).split(widths, 1)]
                found = [
                    (votes * scale - mean / shares.sum(1, keepdim=True).clamp(min=1e-30), shares, weights)
                    for (votes, shares, weights), mean in zip(found, usual, strict=True)
                ]
            yield [Reasons(votes * shares, weights) for votes, shares, weights in found]


class VanillaTAE(TAEClassifier):
    """TAE straight on the word vectors. `token_dropout` is the paper's, with a mask for each token.

    In bags of words, a token's score bias is the sum of its traits, which have learned weights if `traits` is set.
    """

    backbone: Dropout

    def __init__(
        self, embedding: nn.Embedding, num_labels: int, token_dropout: float = 0.2, traits: int = 0, **keywords: Any
    ) -> None:
        super().__init__(embedding, Dropout(token_dropout), [embedding.embedding_dim], num_labels, **keywords)
        self.prior = nn.Parameter(torch.ones(traits)) if traits else None

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        if isinstance(documents, Tensor):
            vectors, real = self.padded_vectors(documents)
            return [(self.backbone(vectors), {"mask": real})]
        vectors = self.distinct_vectors(documents)
        layout = {"offsets": sent(documents.offsets, vectors.device), "max_length": documents.longest}
        if documents.traits is not None:
            traits = sent(documents.traits, vectors.device).to(vectors.dtype)
            layout["score_bias"] = (traits if self.prior is None else traits * self.prior[:, None]).sum(0)
        if self.backbone.training and self.backbone.p:  # then no two tokens have the same state
            return [(self.backbone(spread(vectors, documents.word_of_token)), layout)]
        return [(vectors, {**layout, "index": sent(documents.word_of_token, vectors.device)})]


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

    def transformer_weights(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())
