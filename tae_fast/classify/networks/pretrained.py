"""TAE on a pretrained encoder from the `transformers` library."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tae_fast.classify.networks.backbones import visible
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.models import Call, TAEClassifier
from tae_fast.classify.networks.rows import sent

REMEMBERED_BYTES = 2 << 30  # of a frozen encoder's states, in the host's memory


class Encoder(nn.Module):
    """A backbone. It is given vectors, not tokens, so that the mask alone can tell it what is padding."""

    def __init__(self, model: Any, frozen: bool) -> None:
        super().__init__()
        self.model, self.frozen = model.requires_grad_(not frozen), frozen

    def train(self, mode: bool = True) -> "Encoder":
        return super().train(mode and not self.frozen)

    def forward(self, vectors: Tensor, real: Tensor) -> Tensor:
        return self.model(inputs_embeds=vectors, attention_mask=visible(real), return_dict=True).last_hidden_state


def _keys(batch: Batch) -> list[bytes]:
    """Each document's pieces. A piece is one row."""
    return [each.numpy().tobytes() for each in batch.rows[batch.word_of_token].split(batch.offsets.diff().tolist())]


class Memory(dict[bytes, Tensor]):
    """A frozen encoder's states for some documents, [length, D] each, which no epoch need compute again."""

    size = 0

    @torch.no_grad()
    def add(self, network: "PretrainedTAE", batch: Batch) -> bool:
        """Returns False, and adds nothing, if the batch does not fit."""
        size = len(batch.word_of_token) * network.head.weight[0].nbytes
        if self.size + size > REMEMBERED_BYTES:
            return False
        self.size += size
        states = network.backbone(*network.padded_vectors(batch)).cpu()
        for key, each, length in zip(_keys(batch), states, batch.offsets.diff().tolist(), strict=True):
            self[key] = each[:length].clone()
        return True


class PretrainedTAE(TAEClassifier):
    """Takes over `model`, whose table of vectors becomes `embedding` and is never trained."""

    backbone: Encoder
    memory: Memory | None = None

    def __init__(self, model: Any, num_labels: int, frozen: bool, **keywords: Any) -> None:
        table = model.get_input_embeddings().requires_grad_(False)
        model.set_input_embeddings(nn.Identity())
        if hasattr(model, "pooler"):
            model.pooler = None  # TAE takes its place
        super().__init__(table, Encoder(model, frozen), [model.config.hidden_size], num_labels, **keywords)

    def transformer_weights(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())

    def calls(self, documents: Batch | Tensor) -> list[Call]:
        if not (self.memory and isinstance(documents, Batch) and documents.longest):
            return super().calls(documents)
        words, real = documents.rectangle()
        found: list[Any] = [self.memory.get(key) for key in _keys(documents)]
        blank, device = torch.zeros(0, self.head.in_features), self.head.weight.device
        known = pad_sequence([blank if each is None else each for each in found], batch_first=True)
        states = sent(nn.functional.pad(known, (0, 0, 0, documents.longest - known.shape[1])), device)
        if missing := [place for place, each in enumerate(found) if each is None]:
            vectors = self.embedding(sent(documents.rows[words[missing]], device))
            fresh = self.backbone(vectors, sent(real[missing], device))
            states.index_copy_(0, sent(torch.tensor(missing), device), fresh.to(states.dtype))
        return [(states, {"mask": sent(real, device)})]
