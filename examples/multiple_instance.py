"""Multiple-instance learning: only a bag of instances has a label, and attention finds the instances behind it.

The bags differ in size, so they are packed, not padded. A penalty on the attention's entropy makes it pick few of them.
"""

import torch
from torch import Tensor, nn

from tae_fast import TAE

WIDTH, BAGS = 32, 16


def make_bags() -> tuple[Tensor, Tensor, Tensor]:
    """The instances, the bags' boundaries and their labels. In a positive bag, the first instance is unusual."""
    offsets = nn.functional.pad(torch.randint(20, 200, (BAGS,)).cumsum(0), (1, 0))
    instances, labels = torch.randn(int(offsets[-1]), WIDTH), torch.arange(BAGS) % 2.0
    instances[offsets[:-1], :8] += 3 * labels[:, None]
    return instances, offsets, labels


def main() -> None:
    torch.manual_seed(0)
    pool, classify = TAE(WIDTH, num_topics=4, attention_dim=32), nn.Linear(WIDTH, 1)
    optimizer = torch.optim.Adam([*pool.parameters(), *classify.parameters()], lr=1e-2)
    for _ in range(200):
        instances, offsets, labels = make_bags()
        bags, attention = pool(instances, offsets=offsets, return_attention=True)
        weights = attention.weights  # [topics, instances]
        entropy = -(weights * weights.clamp(min=1e-30).log()).sum() / (len(weights) * BAGS)
        loss = nn.functional.binary_cross_entropy_with_logits(classify(bags)[:, 0], labels) + 0.01 * entropy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    instances, offsets, labels = make_bags()
    with torch.no_grad():
        bags, attention = pool(instances, offsets=offsets, return_attention=True)
    shares = attention.share.split(offsets.diff().tolist())
    found = [share.argmax() == 0 for share, label in zip(shares, labels, strict=True) if label]
    print(f"bags labelled right: {((classify(bags)[:, 0] > 0) == labels).sum()} of {BAGS}")
    print(f"unusual instances found: {sum(found)} of {len(found)}")


if __name__ == "__main__":
    main()
