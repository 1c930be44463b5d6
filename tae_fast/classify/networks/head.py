"""The label head: logits, the loss and the top k. The last two never hold all of a batch's logits at once.

A *block* is the logits of some labels for all B documents, [labels, B]. That way round, the product reads the large
matrix as it lies, and rearranges only the features.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tae_fast.backends.extension import load_extension
from tae_fast.backends.interface import BackendUnavailable
from tae_fast.classify.networks.batch import sparse_rows, sums_by_row, weighted_sums
from tae_fast.products import onednn_is_faster, onednn_product, prefer_huge_pages

CACHED_LOGITS = 1 << 19  # in a block that a CPU passes over several times
MOST_LOGITS = 1 << 22  # in any other block
GROUP = 32  # labels


class Targets(NamedTuple):
    """The true labels of a batch, as pairs without repeats."""

    documents: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Targets":
        return Targets(self.documents.to(device), self.labels.to(device))


@cache
def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    """Those in which this processor multiplies faster through oneDNN than `mm` does in float32."""
    try:
        halves = load_extension("_cpu").multiplies_bfloat16() and torch.backends.mkldnn.is_available()
        return (torch.float32,) * onednn_is_faster() + (torch.bfloat16,) * halves
    except BackendUnavailable:
        return ()


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    large = left.numel() * right.shape[1] >= 1 << 24  # oneDNN generates code for each new shape
    if large and left.is_cpu and left.dtype in _onednn_dtypes() and torch.backends.mkldnn.enabled:
        product = onednn_product(left, right)
        return product if out is None else out.copy_(product)
    return torch.mm(left, right, out=out)


def _blocks(features: Tensor, weight: Tensor, bias: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """The products are in the dtype of `features`, and the logits in that of `bias`."""
    count = max(1, size // max(1, len(features)))
    for first in range(0, len(weight), count):
        labels = slice(first, min(first + count, len(weight)))
        yield labels, _product(weight[labels].to(features.dtype), features.T).to(bias.dtype).add_(bias[labels, None])


class _ExactLoss(torch.autograd.Function):
    """Takes the gradients in the forward, while each block is at hand."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Targets, scale: float) -> Tensor:
        # The loss is softplus(logit) over all pairs, less the logits of the true pairs.
        documents, labels = targets
        true_rows, scaled = weight[labels], features * scale
        loss = -(true_rows * features[documents]).sum() - bias[labels].sum()
        grad_features = torch.zeros_like(features).index_add_(0, documents, true_rows, alpha=-1)
        grad_weight, grad_bias = torch.empty_like(weight), torch.empty_like(bias)
        if weight.is_cpu:
            with suppress(BackendUnavailable):
                prefer_huge_pages(grad_weight)
        for block, logits in _blocks(features, weight, bias, CACHED_LOGITS if features.is_cpu else MOST_LOGITS):
            loss += softplus(logits).sum()
            chances = logits.clamp_(min=-60).sigmoid_()  # a subnormal number would slow the products
            grad_features += _product(chances.T, weight[block])
            _product(chances, scaled, grad_weight[block])
            grad_bias[block] = chances.sum(1)
        grad_weight.index_add_(0, labels, scaled[documents], alpha=-1)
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
        count = len(features)
        true = np.sort((targets.labels * count + targets.documents).numpy())  # a pair's place in [labels, B]
        size = max(CACHED_LOGITS, count)
        thresholds = _thresholds(floor, 2 * size)
        narrow = features.dtype == torch.float32 and torch.bfloat16 in _onednn_dtypes()
        kept_places, kept_logits = [], []
        for labels, block in _blocks(features.bfloat16() if narrow else features, weight, bias, size):
            first, flat = labels.start * count, block.numpy().ravel()  # numpy is the faster at booleans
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
        context.save_for_backward(features, weight, *map(torch.from_numpy, np.divmod(places, count)), slopes * scale)
        return losses.sum() * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, labels, documents, slopes = context.saved_tensors
        slopes, count = slopes * grad, len(features)
        grad_weight = sparse_rows(*sums_by_row(labels, documents, slopes, features.detach()), weight.shape)
        grad_bias = slopes.new_zeros(len(weight)).index_add_(0, labels, slopes)
        order = torch.from_numpy(documents.numpy().astype(np.min_scalar_type(count)).argsort(kind="stable"))  # by radix
        starts = nn.functional.pad(documents.bincount(minlength=count).cumsum(0), (1, 0))
        grad_features = weighted_sums(weight.detach(), labels[order], starts, slopes[order])
        return grad_features, grad_weight, grad_bias, None, None, None


def _candidates(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A block's k highest logits for each document, and their rows: two of [B, k].

    `topk` is slow and a maximum is fast, and the k highest lie in the k groups with the highest maxima.
    """
    groups = len(logits) // GROUP
    rows = torch.arange(len(logits), device=logits.device).expand(logits.shape[1], -1)
    if groups > 2 * k:
        best = logits[: groups * GROUP].unflatten(0, (groups, GROUP)).amax(1).T.topk(k, sorted=False).indices
        rows = torch.cat([(best[:, :, None] * GROUP + rows[0, :GROUP]).flatten(1), rows[:, groups * GROUP :]], 1)
    values, chosen = logits.T.gather(1, rows).topk(min(k, len(logits)), sorted=False)
    return values, rows.gather(1, chosen)


class LabelHead(nn.Linear):
    """A linear layer from features, [B, F], to a logit for each label."""

    def loss(self, features: Tensor, targets: Targets, scale: float = 1.0, floor: float = 0.0) -> Tensor:
        """`scale` times the binary cross-entropy, summed over documents and labels.

        On a CPU, a `floor` above 0 gives unbiased estimates of the loss and its gradients. The weight's is then sparse.
        """
        features = features.to(self.weight.dtype).contiguous()
        with torch.autocast(features.device.type, enabled=False):
            if floor and features.is_cpu:
                return _SampledLoss.apply(features, self.weight, self.bias, targets, scale, floor)
            return _ExactLoss.apply(features, self.weight, self.bias, targets, scale)

    @torch.no_grad()
    def top(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest logits, falling, and their labels: two of [B, k]."""
        values, labels = [], []
        for block, logits in _blocks(features, self.weight, self.bias, MOST_LOGITS):
            highest, rows = _candidates(logits, k)
            values.append(highest)
            labels.append(rows + block.start)
        highest, chosen = torch.cat(values, 1).topk(k)
        return highest, torch.cat(labels, 1).gather(1, chosen)

    @torch.no_grad()
    def start_at(self, frequencies: Tensor) -> None:
        """Makes features of zero give each label its frequency."""
        self.bias.copy_(frequencies.logit(1e-7))
