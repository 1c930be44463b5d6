"""TAE on a pretrained encoder from the `transformers` library."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tae_fast.classify.devices import to_device
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.backbones import visible
from tae_fast.classify.networks.batch import Batch
from tae_fast.classify.networks.models import EncoderInput, TAEClassifier

MAX_CACHE_BYTES = 2 << 30  # A frozen encoder's cached states may take this much of the CPU's memory.


class Encoder(nn.Module):
    """The pretrained model as a backbone. It takes vectors, not tokens, so only the mask tells it what is padding."""

    def __init__(self, model: Any, frozen: bool) -> None:
        super().__init__()
        self.model, self.frozen = model.requires_grad_(not frozen), frozen

    def train(self, mode: bool = True) -> "Encoder":
        return super().train(mode and not self.frozen)

    def forward(self, vectors: Tensor, real: Tensor) -> Tensor:
        with randomness.redirected(vectors.device):
            output = self.model(inputs_embeds=vectors, attention_mask=visible(real), return_dict=True)
        return output.last_hidden_state


def _keys(batch: Batch) -> list[bytes]:
    """Each document's key in the cache: its tokens, each of which is one row of the embedding."""
    return [each.numpy().tobytes() for each in batch.rows[batch.word_of_token].split(batch.offsets.diff().tolist())]


class StateCache(dict[bytes, Tensor]):
    """A frozen encoder's states for some documents, [length, D] each, which no epoch need compute again."""

    size = 0  # This counts bytes.

    def __deepcopy__(self, memo: Any) -> "StateCache":
        return self  # The copies of a network have the same frozen encoder.

    @torch.no_grad()
    def add(self, network: "PretrainedTAE", batch: Batch) -> bool:
        """Returns False, and adds nothing, if the batch does not fit."""
        size = len(batch.word_of_token) * network.head.weight[0].nbytes
        if self.size + size > MAX_CACHE_BYTES:
            return False
        self.size += size
        states = network.backbone(*network.padded_vectors(batch)).cpu()
        for key, each, length in zip(_keys(batch), states, batch.offsets.diff().tolist(), strict=True):
            self[key] = each[:length].clone()
        return True


class PretrainedTAE(TAEClassifier):
    """Takes over `model`, whose table of vectors becomes `embedding` and is never trained."""

    backbone: Encoder

    def __init__(self, model: Any, num_labels: int, frozen: bool, **keywords: Any) -> None:
        table = model.get_input_embeddings().requires_grad_(False)
        model.set_input_embeddings(nn.Identity())
        if hasattr(model, "pooler"):
            model.pooler = None  # TAE takes its place.
        super().__init__(table, Encoder(model, frozen), [model.config.hidden_size], num_labels, **keywords)
        self.cache, self.wants_cache = StateCache(), frozen

    def cache_states(self, batch: Batch) -> bool:
        return self.cache.add(self, batch)

    def clear_cache(self) -> None:
        self.cache = StateCache()

    def transformer_weights(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())

    def encoder_inputs(self, documents: Batch | Tensor) -> list[EncoderInput]:
        if not (self.cache and isinstance(documents, Batch) and documents.longest):
            return super().encoder_inputs(documents)
        words, real = documents.padded()
        found: list[Any] = [self.cache.get(key) for key in _keys(documents)]
        blank, device = torch.zeros(0, self.head.in_features), self.head.weight.device
        known = pad_sequence([blank if each is None else each for each in found], batch_first=True)
        states = to_device(nn.functional.pad(known, (0, 0, 0, documents.longest - known.shape[1])), device)
        if missing := [place for place, each in enumerate(found) if each is None]:
            vectors = self.embedding(to_device(documents.rows[words[missing]], device))
            fresh = self.backbone(vectors, to_device(real[missing], device))
            states.index_copy_(0, to_device(torch.tensor(missing), device), fresh.to(states.dtype))
        return [(states, {"mask": to_device(real, device)})]
