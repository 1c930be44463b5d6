"""What lies between the word vectors and the pooling, shared by each TAE model and its baseline.

Each takes vectors, [B, L, E], and `real`, [B, L], which is False for the padding on the right. A real token's state
does not depend on the padding; a padding token's state is finite and means nothing.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.dropout import Dropout

PADDING = 0  # This token fills up a batch's shorter documents.


def visible(real: Tensor) -> Tensor:
    """`real` with the first place set, so that a softmax over an empty document is not 0 / 0."""
    return pad(real[:, 1:], (1, 0), value=True)


class Convolutions(nn.Module):
    """XML-CNN's three convolutions. Each gives [B, L, 128]: a state for the window that starts at each token."""

    windows = 2, 4, 8
    width = 128

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Conv1d(embedding_dim, self.width, window) for window in self.windows)

    def forward(self, vectors: Tensor, real: Tensor) -> list[Tensor]:
        # Seen as an image with channels last, [B, E, 1, L], the vectors need no permuting, and nor do the states.
        signal = pad(vectors * real[:, :, None], (0, 0, 0, max(self.windows) - 1))  # Zeros follow the last word.
        image = signal[:, None].permute(0, 3, 1, 2)
        filters: Any = self.filters
        maps = (conv2d(image, each.weight[:, :, None], each.bias) for each in filters)
        return [each.permute(0, 2, 3, 1)[:, 0, : real.shape[1]].relu() for each in maps]


class BiLSTM(nn.Module):
    """A bidirectional LSTM, which gives [B, L, 512].

    It is two LSTMs, of which one reads each document reversed. torch's own way, packed sequences, is slow on a CPU.
    """

    width = 512

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.before = Dropout(0.2)
        self.rightward = nn.LSTM(embedding_dim, self.width // 2, batch_first=True)
        self.leftward = nn.LSTM(embedding_dim, self.width // 2, batch_first=True)
        self.after = Dropout(0.5)

    def forward(self, vectors: Tensor, real: Tensor) -> Tensor:
        places = torch.arange(real.shape[1], device=real.device)
        mirrored = torch.where(real, real.sum(1, keepdim=True) - 1 - places, places)  # [B, L]

        def reverse(states: Tensor) -> Tensor:
            return states.gather(1, mirrored[:, :, None].expand_as(states))

        vectors = self.before(vectors)
        # Under autocast, cuDNN would take float16, whose gradients underflow, and oneDNN fails without AVX-512.
        with torch.autocast(vectors.device.type, enabled=False):
            vectors = vectors.to(self.rightward.weight_ih_l0.dtype)
            return self.after(torch.cat([self.rightward(vectors)[0], reverse(self.leftward(reverse(vectors))[0])], 2))


class Transformer(nn.Module):
    """Two BERT layers as wide as the word vectors, with learned positions. They give [B, L, E]."""

    heads = 2
    dropout = 0.1

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        if width % self.heads:
            raise ValueError(f"the transformer's {self.heads} heads need word vectors of even width, not {width}")
        self.positions = nn.Parameter(torch.empty(max_length, width).normal_(std=0.02))
        self.before = nn.Sequential(nn.LayerNorm(width), Dropout(self.dropout))
        self.layers = nn.ModuleList(self.layer(width) for _ in range(2))

    @classmethod
    def layer(cls, width: int) -> nn.TransformerEncoderLayer:
        return nn.TransformerEncoderLayer(width, cls.heads, 2 * width, cls.dropout, "gelu", batch_first=True)

    def forward(self, vectors: Tensor, real: Tensor) -> Tensor:
        length = real.shape[1]
        if length > len(self.positions):
            raise ValueError(f"the batch is {length} long, but the transformer has {len(self.positions)} positions")
        states, padding = self.before(vectors + self.positions[:length]), ~visible(real)
        with randomness.redirected(states.device):
            for layer in self.layers:
                states = layer(states, src_key_padding_mask=padding)
        return states
