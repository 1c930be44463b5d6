"""The label head: the last layer, which turns a document's features into a logit for each label.

Features are [B, F]. In a head of G *groups* they are [B, G, F], and label l reads those of group l % G. So the weight,
seen as [labels / G, G, F], is G interleaved matrices.

With many labels, a batch's logits would not fit in memory at once. They are computed in *blocks*: the logits of some
labels for all B documents, [labels, B]. That way round, the product reads the large weight as it lies in memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tae_fast.products import product

MAX_LOGITS = 1 << 22  # A block holds at most this many logits.
SEGMENT = 32  # The search for the highest logits first takes the maximum of each segment of this many labels.


def by_group(rows: Tensor, groups: int) -> Tensor:
    """Rearranges [labels, X] as [G, labels / G, X], padded with zeros."""
    missing = -len(rows) % groups
    return (pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(0, (-1, groups)).transpose(0, 1)


def group_products(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, by a faster route where there is only one group."""
    return product(left[0], right[0])[None] if len(left) == 1 else torch.bmm(left, right)


def logit_blocks(
    features: Tensor, weight: Tensor, bias: Tensor, size: int, labels: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yields blocks of about `size` logits, each with the slice of `bias` that it covers.

    `features` are [B, G, F]. `labels`, if given, selects rows of `weight`, and `bias` then has an entry for each of
    those. The products are taken in the dtype of `features`, and the logits have that of `bias`.
    """
    documents, groups, _ = features.shape
    count = max(1, size // max(1, documents * groups)) * groups
    for first in range(0, len(bias), count):
        block = slice(first, min(first + count, len(bias)))
        rows = weight[block] if labels is None else weight.index_select(0, labels[block])
        logits = group_products(by_group(rows.to(features.dtype), groups), features.permute(1, 2, 0)).transpose(0, 1)
        logits = logits.to(bias.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
        yield block, logits[: len(rows)].add_(bias[block, None])


def _top_of_block(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A block's k highest logits for each document, and their rows in the block. Both are [B, k].

    `topk` is slow and a maximum is fast, and the k highest logits lie in the k segments with the highest maxima.
    """
    segments = len(logits) // SEGMENT
    rows = torch.arange(len(logits), device=logits.device).expand(logits.shape[1], -1)
    if segments > 2 * k:
        maxima = logits[: segments * SEGMENT].unflatten(0, (segments, SEGMENT)).amax(1)
        best = maxima.T.topk(k, sorted=False).indices
        in_best_segments = (best[:, :, None] * SEGMENT + rows[0, :SEGMENT]).flatten(1)
        rows = torch.cat([in_best_segments, rows[:, segments * SEGMENT :]], 1)
    values, chosen = logits.T.gather(1, rows).topk(min(k, len(logits)), sorted=False)
    return values, rows.gather(1, chosen)


class LabelHead(nn.Linear):
    """A linear layer from `width` features to a logit for each of `labels`, which are dealt out among `groups`."""

    def __init__(self, width: int, labels: int, groups: int = 1, **keywords: Any) -> None:
        super().__init__(width, labels, **keywords)
        self.groups = groups

    def grouped(self, features: Tensor) -> Tensor:
        """The features as [B, G, F], in the weight's dtype."""
        return features.to(self.weight.dtype).reshape(len(features), self.groups, self.in_features).contiguous()

    def forward(self, input: Tensor) -> Tensor:
        if self.groups == 1:
            return super().forward(input)
        logits = by_group(self.weight, self.groups) @ input.permute(1, 2, 0)  # [G, labels / G, B]
        return logits.permute(2, 1, 0).flatten(1)[:, : self.out_features] + self.bias

    def top(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest logits, in falling order, and their labels. Both are [B, k]. Call it without gradients."""
        values, labels = [], []
        for block, logits in logit_blocks(self.grouped(features), self.weight, self.bias, MAX_LOGITS):
            highest, rows = _top_of_block(logits, k)
            values.append(highest)
            labels.append(rows + block.start)
        highest, chosen = torch.cat(values, 1).topk(k)
        return highest, torch.cat(labels, 1).gather(1, chosen)

    @torch.no_grad()
    def start_at(self, frequencies: Tensor) -> None:
        """Sets the bias so that features of zero give each label its frequency."""
        self.bias.copy_(frequencies.logit(1e-7))
