"""TAE on a pretrained encoder from the `transformers` library."""

from typing import Any

from torch import Tensor, nn

from tae_fast.classify.networks.backbones import visible
from tae_fast.classify.networks.models import TAEClassifier


class Encoder(nn.Module):
    """A backbone. It is given vectors, not tokens, so that the mask alone can tell it what is padding."""

    def __init__(self, model: Any, frozen: bool) -> None:
        super().__init__()
        self.model, self.frozen = model.requires_grad_(not frozen), frozen

    def train(self, mode: bool = True) -> "Encoder":
        return super().train(mode and not self.frozen)

    def forward(self, vectors: Tensor, real: Tensor) -> Tensor:
        return self.model(inputs_embeds=vectors, attention_mask=visible(real), return_dict=True).last_hidden_state


class PretrainedTAE(TAEClassifier):
    """Takes over `model`, whose table of vectors becomes `embedding` and is never trained."""

    def __init__(self, model: Any, num_labels: int, frozen: bool, **keywords: Any) -> None:
        table = model.get_input_embeddings().requires_grad_(False)
        model.set_input_embeddings(nn.Identity())
        if hasattr(model, "pooler"):
            model.pooler = None  # TAE takes its place
        super().__init__(table, Encoder(model, frozen), [model.config.hidden_size], num_labels, **keywords)
