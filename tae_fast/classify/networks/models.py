"""The paper's four TAE classifiers (its sections 4 and 5.3).

Each maps tokens, [B, L], padded on the right with 0, or a `Batch`, to one logit for each label. Further keywords go to
`TAEClassifier`, and from there to `TAE`: `num_topics`, `per_topic`, `gate`, `backend` and the rest.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tae_fast.classify.devices import to_device
from tae_fast.classify.networks.backbones import BiLSTM, Convolutions, Transformer
from tae_fast.classify.networks.batch import Batch, token_vectors
from tae_fast.classify.networks.dropout import Dropout
from tae_fast.classify.networks.head import LabelHead
from tae_fast.classify.networks.network import Normalize, WordNetwork
from tae_fast.classify.scoring.vanilla import normalization_epsilon
from tae_fast.module import TAE

EncoderInput = tuple[Tensor, dict[str, Any]]  # A TAE's input states, and the keywords that give their layout.
FIRST_PRIOR = 1.0, 1.0, -0.4, 0.3  # These weights of count, IDF, place and title start as TF-IDF, favouring the start.
KEY_INPUT_STD = 0.3  # The key weight starts scaled as if the word vectors had this standard deviation.


class Reasons(NamedTuple):
    contributions: Tensor  # [labels, T]: what each token adds to each label's logit.
    attention: Tensor  # [topics, T]


class TAEClassifier(WordNetwork):
    """Word vectors, a backbone, a TAE for each sequence that the backbone gives, dropout and the label head.

    With `head="summed"`, every label reads TAE's output, as in the paper. With `head="topic"`, label l reads the vector
    of topic l % num_topics, and the gate is not used. `widths` has the width of each of the backbone's sequences.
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
        epsilon = normalization_epsilon(head, topics)
        self.normalize = Normalize((groups, width) if groups > 1 else width, epsilon) if normalize else nn.Identity()
        self.dropout = Dropout(dropout)
        self.output = LabelHead(width, num_labels, groups)

    def encoder_inputs(self, documents: Batch | Tensor) -> list[EncoderInput]:
        """The input of each of the `encoders`."""
        vectors, real = self.padded_vectors(documents)
        return [(self.backbone(vectors, real), {"mask": real})]

    def _pooled(self, inputs: list[EncoderInput]) -> Tensor:
        pairs: Any = zip(self.encoders, inputs, strict=True)
        if self.reads_topics:
            pooled = [encoder.topic_vectors(states, **layout).squeeze(1) for encoder, (states, layout) in pairs]
        else:
            pooled = [encoder(states, **layout) for encoder, (states, layout) in pairs]
        return torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0]

    def features(self, documents: Batch | Tensor) -> Tensor:
        return self.dropout(self.normalize(self._pooled(self.encoder_inputs(documents))))

    @torch.no_grad()
    def reasons(self, documents: Batch, labels: list[list[int]]) -> Iterator[list[Reasons]]:
        """For each document, what each encoder makes of its T tokens. `labels` has the labels to explain for each.

        A logit is linear in the pooled states once the gate and the normalisation's scale are known. So the tokens'
        contributions, over all encoders, add up to the logit less the label's bias. The mean that `Normalize` subtracts
        is charged to the tokens by their shares. Otherwise what all states have in common would pass for a reason.
        """
        encoders: Any = self.encoders
        inputs, head = self.encoder_inputs(documents), self.head
        widths = [states.shape[-1] for states, _ in inputs]
        attended = [each.attention(states, **layout) for each, (states, layout) in zip(encoders, inputs, strict=True)]
        for place, (first, last) in enumerate(pairwise(documents.offsets.tolist())):
            asked = to_device(torch.tensor(labels[place], dtype=torch.int64), head.weight.device)
            label_weights = head.weight[asked].split(widths, 1)
            found, pooled, groups = [], [], asked % head.groups
            for (states, layout), (weights, gate, share), label_weight in zip(
                inputs, attended, label_weights, strict=True
            ):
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
                # A token's vote is the logit that the label would get if that token had all the attention.
                found.append((label_weight @ states.T, shares, weights))
            if isinstance(self.normalize, Normalize):
                scale, means = self.normalize.scale(torch.cat(pooled, 1)), self.normalize.mean.view(head.groups, -1)
                mean_votes = [
                    each.sum(1, keepdim=True) for each in (head.weight[asked] * means[groups]).split(widths, 1)
                ]
                found = [
                    (votes * scale - mean / shares.sum(1, keepdim=True).clamp(min=1e-30), shares, weights)
                    for (votes, shares, weights), mean in zip(found, mean_votes, strict=True)
                ]
            yield [Reasons(votes * shares, weights) for votes, shares, weights in found]


class VanillaTAE(TAEClassifier):
    """TAE straight on the word vectors. `token_dropout` is the paper's, with a mask for each token.

    In a bag of words, a token's score bias is the sum of its features. With `word_prior` they have learned weights.
    """

    backbone: Dropout

    def __init__(
        self,
        embedding: nn.Embedding,
        num_labels: int,
        token_dropout: float = 0.2,
        word_prior: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(embedding, Dropout(token_dropout), [embedding.embedding_dim], num_labels, **keywords)
        self.prior = nn.Parameter(torch.tensor(FIRST_PRIOR)) if word_prior else None

    def prior_weights(self) -> list[nn.Parameter]:
        return [] if self.prior is None else [self.prior]

    def sharpen_attention(self, vector_std: float) -> None:
        if vector_std:
            self.get_parameter("encoders.0.key_weight").mul_(KEY_INPUT_STD / vector_std)

    def encoder_inputs(self, documents: Batch | Tensor) -> list[EncoderInput]:
        if isinstance(documents, Tensor):
            vectors, real = self.padded_vectors(documents)
            return [(self.backbone(vectors), {"mask": real})]
        vectors = self.distinct_vectors(documents)
        layout = {"offsets": to_device(documents.offsets, vectors.device), "max_length": documents.longest}
        if documents.token_features is not None:
            features = to_device(documents.token_features, vectors.device).to(vectors.dtype)
            layout["score_bias"] = (features if self.prior is None else features * self.prior[:, None]).sum(0)
        if self.backbone.training and self.backbone.p:  # With a mask for each token, no two share a state.
            return [(self.backbone(token_vectors(vectors, documents.word_of_token)), layout)]
        return [(vectors, {**layout, "index": to_device(documents.word_of_token, vectors.device)})]


class TAEXMLCNN(TAEClassifier):
    """A TAE on each of XML-CNN's three convolutions."""

    def __init__(self, embedding: nn.Embedding, num_labels: int, dropout: float = 0.5, **keywords: Any) -> None:
        widths = [Convolutions.width] * len(Convolutions.windows)
        super().__init__(
            embedding, Convolutions(embedding.embedding_dim), widths, num_labels, dropout=dropout, **keywords
        )

    def encoder_inputs(self, documents: Batch | Tensor) -> list[EncoderInput]:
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
