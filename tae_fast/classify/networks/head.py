"""The label head: logits, the loss and the top k. The last two never hold all of a batch's logits at once.

Features are [B, F]. In a head of G *groups* they are [B, G, F], and label l reads those of group l % G. So the weight,
seen as [labels / G, G, F], is G matrices that take turns.

A *block* is the logits of some labels for all B documents, [labels, B]. That way round, the product reads the large
matrix as it lies, and rearranges only the features.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from tae_fast.classify.networks.rows import RowGradient, deliver, sent
from tae_fast.products import multiplies_bfloat16, prefer_huge_pages, product

CACHED_LOGITS = 1 << 19  # in a block that a CPU passes over several times
MOST_LOGITS = 1 << 22  # in any other block
STRETCH = 32  # labels that share a maximum, in the search for the highest


class Shortlist(NamedTuple):
    """The labels that a step multiplies, in the groups' turns, and what is added to each one's logits."""

    labels: Tensor
    offsets: Tensor


class Targets(NamedTuple):
    """The true labels of a batch, as pairs without repeats, on the host. With a shortlist, they are places in it."""

    documents: Tensor
    labels: Tensor
    shortlist: Shortlist | None = None


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """[labels, X] as [G, labels / G, X], filled up with zeros."""
    missing = -len(rows) % groups
    return (pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(0, (-1, groups)).transpose(0, 1)


def _products(left: Tensor, right: Tensor) -> Tensor:
    return product(left[0], right[0])[None] if len(left) == 1 else torch.bmm(left, right)


def _blocks(
    features: Tensor, weight: Tensor, bias: Tensor, size: int, shortlist: Shortlist | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """`features` are [B, G, F]. The products are in their dtype, and the logits in that of `bias`."""
    documents, groups, _ = features.shape
    count = max(1, size // max(1, documents * groups)) * groups
    if shortlist:
        bias = bias[shortlist.labels] + shortlist.offsets
    for first in range(0, len(bias), count):
        block = slice(first, min(first + count, len(bias)))
        rows = weight.index_select(0, shortlist.labels[block]) if shortlist else weight[block]
        logits = _products(_by_group(rows.to(features.dtype), groups), features.permute(1, 2, 0)).transpose(0, 1)
        logits = logits.to(bias.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
        yield block, logits[: len(rows)].add_(bias[block, None])


class _ExactLoss(torch.autograd.Function):
    """Takes the gradients in the forward, while each block is at hand."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Targets, scale: float) -> Tensor:
        # The loss is softplus(logit) over all pairs, less the logits of the true pairs.
        groups, labels = features.shape[1], sent(targets.labels, weight.device)
        read = sent(targets.documents * groups + targets.labels % groups, weight.device)
        true_rows, true_features, scaled = weight[labels], features.flatten(0, 1)[read], features * scale
        loss = -(true_rows * true_features).sum() - bias[labels].sum()
        grad_features, grad_bias = torch.zeros_like(features), torch.empty_like(bias)
        grad_features.flatten(0, 1).index_add_(0, read, true_rows, alpha=-1)
        prefer_huge_pages(grad_weight := torch.empty_like(weight))
        for block, logits in _blocks(features, weight, bias, CACHED_LOGITS if features.is_cpu else MOST_LOGITS):
            loss += softplus(logits).sum()
            chances = logits.clamp_(min=-60).sigmoid_()  # a subnormal number would slow the products
            grad_bias[block], grouped = chances.sum(1), _by_group(chances, groups)
            grad_features += _products(grouped.mT, _by_group(weight[block], groups)).transpose(0, 1)
            if groups == 1:
                product(chances, scaled[:, 0], grad_weight[block])
            else:
                grad_weight[block] = (grouped @ scaled.transpose(0, 1)).transpose(0, 1).flatten(0, 1)[: len(chances)]
        grad_weight.index_add_(0, labels, true_features, alpha=-scale)
        grad_bias.index_add_(0, labels, bias.new_ones(len(labels)), alpha=-1)
        context.save_for_backward(grad_features * scale, grad_weight, grad_bias * scale)
        return loss * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = grad.is_cpu and grad.item() == 1  # which saves a pass over the weight's gradient
        return *(saved if plain else saved * grad for saved in context.saved_tensors), None, None


@cache
def _thresholds(floor: float, count: int) -> np.ndarray:
    """A logit exceeds a random one of these with probability min(1, sigmoid(logit) / floor)."""
    return torch.logit(floor * torch.rand(count, generator=torch.Generator().manual_seed(0)).float()).numpy()


class _SampledLoss(torch.autograd.Function):
    """Most labels are plainly wrong for most documents. Their tiny gradients are rounded at random to 0 or `floor`,
    which keeps the mean, and leaves so few pairs that the backward's two products cost almost nothing."""

    @staticmethod
    def forward(
        context: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Targets, scale: float, floor: float
    ) -> Tensor:
        count, groups, _ = features.shape
        true = np.sort((targets.labels * count + targets.documents).numpy())  # a pair's place in [labels, B]
        size = max(CACHED_LOGITS, count * groups)
        thresholds = _thresholds(floor, 2 * size)
        narrow = features.bfloat16() if features.dtype == torch.float32 and multiplies_bfloat16() else features
        kept_places, kept_logits = [], []
        for block, logits in _blocks(narrow, weight, bias, size, targets.shortlist):
            first, flat = block.start * count, logits.numpy().ravel()  # numpy is the faster at booleans
            keep = flat > thresholds[int(torch.randint(size, ())) :][: len(flat)]
            keep[true[slice(*true.searchsorted([first, first + len(flat)]))] - first] = True
            found = np.flatnonzero(keep)
            kept_places.append(found + first)
            kept_logits.append(flat[found])
        places, logits = np.concatenate(kept_places), torch.from_numpy(np.concatenate(kept_logits))
        hits = torch.from_numpy(places.searchsorted(true))
        chances = logits.sigmoid()
        slopes = chances.clamp(min=floor)
        losses = softplus(logits) * slopes / chances
        slopes[hits], losses[hits] = chances[hits] - 1, softplus(-logits[hits])
        labels, documents = map(torch.from_numpy, np.divmod(places, count))
        labels = targets.shortlist.labels[labels] if targets.shortlist else labels
        context.save_for_backward(features, labels, documents * groups + labels % groups, slopes * scale)
        context.weight = weight
        return losses.sum() * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, labels, read, slopes = context.saved_tensors
        weight, rows, slopes = context.weight, features.detach().flatten(0, 1), slopes * grad
        grad_features = RowGradient(read, labels, slopes, weight.detach()).dense(len(rows)).view_as(features)
        grad_bias = slopes.new_zeros(len(weight)).index_add_(0, labels, slopes)
        return grad_features, deliver(weight, RowGradient(labels, read, slopes, rows)), grad_bias, None, None, None


def _candidates(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A block's k highest logits for each document, and their rows: two of [B, k].

    `topk` is slow and a maximum is fast, and the k highest lie in the k stretches with the highest maxima.
    """
    count = len(logits) // STRETCH
    rows = torch.arange(len(logits), device=logits.device).expand(logits.shape[1], -1)
    if count > 2 * k:
        best = logits[: count * STRETCH].unflatten(0, (count, STRETCH)).amax(1).T.topk(k, sorted=False).indices
        rows = torch.cat([(best[:, :, None] * STRETCH + rows[0, :STRETCH]).flatten(1), rows[:, count * STRETCH :]], 1)
    values, chosen = logits.T.gather(1, rows).topk(min(k, len(logits)), sorted=False)
    return values, rows.gather(1, chosen)


class LabelHead(nn.Linear):
    """A linear layer from features to a logit for each label."""

    def __init__(self, width: int, labels: int, groups: int = 1, **keywords: Any) -> None:
        super().__init__(width, labels, **keywords)
        self.groups = groups

    def _grouped(self, features: Tensor) -> Tensor:
        return features.to(self.weight.dtype).reshape(len(features), self.groups, self.in_features).contiguous()

    def forward(self, input: Tensor) -> Tensor:
        if self.groups == 1:
            return super().forward(input)
        logits = _by_group(self.weight, self.groups) @ input.permute(1, 2, 0)  # [G, labels / G, B]
        return logits.permute(2, 1, 0).flatten(1)[:, : self.out_features] + self.bias

    def loss(self, features: Tensor, targets: Targets, scale: float = 1.0, floor: float = 0.0) -> Tensor:
        """`scale` times the binary cross-entropy, summed over documents and labels.

        On a CPU, a `floor` above 0 gives unbiased estimates of the loss and its gradients. A shortlist needs one.
        """
        with torch.autocast(features.device.type, enabled=False):
            if floor:
                return _SampledLoss.apply(self._grouped(features), self.weight, self.bias, targets, scale, floor)
            return _ExactLoss.apply(self._grouped(features), self.weight, self.bias, targets, scale)

    def top(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest logits, falling, and their labels: two of [B, k]. Call it without gradients."""
        features, weight, bias = self._grouped(features), self.weight, self.bias
        values, labels = [], []
        for block, logits in _blocks(features, weight, bias, MOST_LOGITS):
            highest, rows = _candidates(logits, k)
            values.append(highest)
            labels.append(rows + block.start)
        highest, chosen = torch.cat(values, 1).topk(k)
        return highest, torch.cat(labels, 1).gather(1, chosen)

    @torch.no_grad()
    def start_at(self, frequencies: Tensor) -> None:
        """Makes features of zero give each label its frequency."""
        self.bias.copy_(frequencies.logit(1e-7))
