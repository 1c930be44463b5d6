"""Binary cross-entropy through a label head, exact or sampled. Neither holds all of a batch's logits at once."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tae_fast.classify.devices import to_device
from tae_fast.classify.networks import randomness
from tae_fast.classify.networks.head import MAX_LOGITS, LabelHead, by_group, group_products, logit_blocks
from tae_fast.classify.networks.rows import RowGradient, RowGradients, hand_over
from tae_fast.products import multiplies_bfloat16, prefer_huge_pages, product

MIN_GROUP_LABELS = 256  # With fewer in a block, its product would mostly rearrange the features.
CACHED_LOGITS = 1 << 19  # A CPU passes over a block several times, so its blocks are small enough for the cache.


class Shortlist(NamedTuple):
    """A sample of the labels, which stands for all of them in one step.

    The head deals its labels out among G groups, and place i holds a label of group i % G.
    """

    labels: Tensor
    log_weights: Tensor  # Each label's loss counts exp(log_weight) times, for the labels that were left out.


class Targets(NamedTuple):
    """A batch's true labels, as distinct pairs of a document and a label, on the CPU.

    With a shortlist, `labels` are places in it.
    """

    documents: Tensor
    labels: Tensor
    shortlist: Shortlist | None = None


def binary_cross_entropy(
    head: LabelHead,
    features: Tensor,
    targets: Targets,
    scale: float = 1.0,
    floor: float = 0.0,
    row_gradients: RowGradients | None = None,
) -> Tensor:
    """`scale` times the loss of `head(features)`, summed over documents and labels.

    A `floor` above 0 samples the gradients below it, and gives unbiased estimates of the loss and its gradients. That
    runs only on a CPU, and a shortlist needs such a floor. The head's gradient then goes to `row_gradients`, if given.
    """
    with torch.autocast(features.device.type, enabled=False):
        inputs = head.grouped(features), head.weight, head.bias, targets, scale
        return _SampledLoss.apply(*inputs, floor, row_gradients) if floor else _ExactLoss.apply(*inputs)


class _ExactLoss(torch.autograd.Function):
    """The loss is softplus(logit) summed over all pairs of a document and a label, less the logits of the true pairs.

    The forward takes the gradients too, while each block of logits is at hand.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Targets, scale: float) -> Tensor:
        groups, labels = features.shape[1], to_device(targets.labels, weight.device)
        feature_rows = to_device(targets.documents * groups + targets.labels % groups, weight.device)
        true_weights, true_features = weight[labels], features.flatten(0, 1)[feature_rows]
        loss = -(true_weights * true_features).sum() - bias[labels].sum()

        grad_features, grad_bias, scaled = torch.zeros_like(features), torch.empty_like(bias), features * scale
        grad_features.flatten(0, 1).index_add_(0, feature_rows, true_weights, alpha=-1)
        prefer_huge_pages(grad_weight := torch.empty_like(weight))
        for block, logits in logit_blocks(features, weight, bias, CACHED_LOGITS if features.is_cpu else MAX_LOGITS):
            loss += softplus(logits).sum()
            probabilities = logits.clamp_(min=-60).sigmoid_()  # A subnormal number would slow the products.
            grad_bias[block], grouped = probabilities.sum(1), by_group(probabilities, groups)
            grad_features += group_products(grouped.mT, by_group(weight[block], groups)).transpose(0, 1)
            if groups == 1:
                product(probabilities, scaled[:, 0], grad_weight[block])
            else:
                interleaved = (grouped @ scaled.transpose(0, 1)).transpose(0, 1).flatten(0, 1)
                grad_weight[block] = interleaved[: len(probabilities)]
        grad_weight.index_add_(0, labels, true_features, alpha=-scale)
        grad_bias.index_add_(0, labels, bias.new_ones(len(labels)), alpha=-1)
        context.save_for_backward(grad_features * scale, grad_weight, grad_bias * scale)
        return loss * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_one = grad.is_cpu and grad.item() == 1  # This usual case saves a pass over the weight's gradient.
        return *(saved if is_one else saved * grad for saved in context.saved_tensors), None, None


@cache
def _thresholds(floor: float, count: int) -> np.ndarray:
    """Random numbers, each of which a logit exceeds with probability min(1, sigmoid(logit) / floor)."""
    return torch.logit(floor * torch.rand(count, generator=torch.Generator().manual_seed(0)).float()).numpy()


def _sample_pairs(
    features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor | None, true_places: np.ndarray, floor: float
) -> tuple[np.ndarray, Tensor]:
    """Keeps each true pair, and each other with probability min(1, sigmoid(logit) / floor).

    A pair's *place* is its index in the flattened logits, [labels, B]. Returns the kept places, rising, and their
    logits. `true_places` must rise too, and the other arguments are those of `logit_blocks`.
    """
    documents, groups, _ = features.shape
    size = max(CACHED_LOGITS, documents * groups * MIN_GROUP_LABELS)
    thresholds = _thresholds(floor, 2 * size)  # Drawing new ones would cost more than the product.
    if features.dtype == torch.float32 and multiplies_bfloat16():
        features = features.bfloat16()
    kept_places, kept_logits = [], []
    for block, block_logits in logit_blocks(features, weight, bias, size, labels):
        first, logits = block.start * documents, block_logits.numpy().ravel()  # NumPy is the faster with booleans.
        start = int(torch.randint(size, (), generator=randomness.current()))
        keep = logits > thresholds[start : start + len(logits)]
        begin, end = true_places.searchsorted([first, first + len(logits)])
        keep[true_places[begin:end] - first] = True
        kept = np.flatnonzero(keep)
        kept_places.append(kept + first)
        kept_logits.append(logits[kept])
    return np.concatenate(kept_places), torch.from_numpy(np.concatenate(kept_logits))


class _SampledLoss(torch.autograd.Function):
    """Most labels are plainly wrong for most documents, and have a tiny gradient. Only a sample of those pairs is kept,
    each weighted by one over its chance. That leaves so few that the backward's two products cost almost nothing."""

    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Targets,
        scale: float,
        floor: float,
        row_gradients: RowGradients | None,
    ) -> Tensor:
        count, groups, _ = features.shape
        true_places = np.sort((targets.labels * count + targets.documents).numpy())
        listed = targets.shortlist.labels if targets.shortlist else None
        if targets.shortlist:  # A label of weight w should be kept w times as often. Adding ln w nearly does that.
            bias = bias[listed] + targets.shortlist.log_weights
        places, logits = _sample_pairs(features, weight, bias, listed, true_places, floor)
        labels, documents = map(torch.from_numpy, np.divmod(places, count))
        true = torch.from_numpy(places.searchsorted(true_places))

        importance = (floor / logits.sigmoid()).clamp_(min=1)
        if targets.shortlist:
            log_weights, labels = targets.shortlist.log_weights[labels], targets.shortlist.labels[labels]
            logits, importance = logits - log_weights, importance * log_weights.exp()
        losses, grad_logits = softplus(logits) * importance, logits.sigmoid() * importance
        losses[true], grad_logits[true] = softplus(-logits[true]), logits[true].sigmoid() - 1
        context.save_for_backward(features, labels, documents * groups + labels % groups, grad_logits * scale)
        context.weight, context.row_gradients = weight, row_gradients
        return losses.sum() * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, labels, feature_rows, grad_logits = context.saved_tensors
        weight, flat, grad_logits = context.weight, features.detach().flatten(0, 1), grad_logits * grad
        grad_features = RowGradient(feature_rows, labels, grad_logits, weight.detach()).dense(len(flat))
        grad_weight = hand_over(weight, RowGradient(labels, feature_rows, grad_logits, flat), context.row_gradients)
        grad_bias = grad_logits.new_zeros(len(weight)).index_add_(0, labels, grad_logits)
        return grad_features.view_as(features), grad_weight, grad_bias, None, None, None, None
