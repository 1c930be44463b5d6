"""TAE against first-token and mean pooling, on the frozen states of a pretrained encoder.

    python bench/layer/pooling.py cooking.train cooking.valid

Both files hold fastText's lines. A tenth of the first is held out, and each pooling's learning rate is chosen on it.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

from tae_fast import TAE

SCALE = 15  # TAE's output starts at N / 2 times the tokens' mean, and the peers get the same scale
BATCH = 128
FIRST_RATE = 0.001  # it is halved or doubled for as long as that helps
RANKS = 1, 3, 5


@dataclass
class Split:
    states: list[Tensor]  # [length, D] for each document
    targets: Tensor  # [documents, labels], boolean

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = [self.states[row] for row in rows.tolist()]
        hidden, lengths = pad_sequence(states, batch_first=True), torch.tensor([len(one) for one in states])
        return hidden, torch.arange(hidden.shape[1]) < lengths[:, None], self.targets[rows].float()


class FirstToken(nn.Module):
    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return SCALE * hidden[:, 0]


class Mean(nn.Module):
    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return SCALE * hidden.sum(1) / mask.sum(1, keepdim=True)  # padding holds zeros


def with_the_authors_start(width: int) -> TAE:
    layer = TAE(width, gate="feature")
    nn.init.xavier_uniform_(layer.topics)
    nn.init.uniform_(layer.query_weight, -(width**-0.5), width**-0.5)
    return layer


POOLINGS: dict[str, Callable[[int], nn.Module]] = {
    f"first token, times {SCALE}": lambda width: FirstToken(),
    f"mean, times {SCALE}": lambda width: Mean(),
    "TAE": partial(TAE, gate="feature"),
    "TAE, started as the authors' is": with_the_authors_start,
}


def read(path: Path) -> list[tuple[str, list[str]]]:
    lines = [line.split() for line in path.read_text(encoding="utf-8").split("\n") if line]
    return [
        (" ".join(w for w in line if not w.startswith("__label__")), [w for w in line if w.startswith("__label__")])
        for line in lines
    ]


@torch.no_grad()
def encode(name: str, texts: list[str]) -> list[Tensor]:
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    tokens, states = tokenizer(texts, truncation=True)["input_ids"], {}
    for length in set(map(len, tokens)):  # batches of one length need no padding
        for rows in torch.tensor([row for row, one in enumerate(tokens) if len(one) == length]).split(64):
            hidden = encoder(torch.tensor([tokens[row] for row in rows])).last_hidden_state
            states.update(zip(rows.tolist(), hidden, strict=True))
    return [states[row] for row in range(len(texts))]


def load(options: argparse.Namespace) -> list[Split]:
    """Training, validation and test."""
    known, test = read(options.train), read(options.test)
    texts, tags = zip(*known, *test, strict=True)
    if options.states and options.states.exists():
        states = torch.load(options.states)
    else:
        states = encode(options.encoder, list(texts))
        if options.states:
            torch.save(states, options.states)
    columns = {label: column for column, label in enumerate(sorted({label for one in tags for label in one}))}
    targets = torch.zeros(len(texts), len(columns), dtype=torch.bool)
    for row, labels in enumerate(tags):
        targets[row, [columns[label] for label in labels]] = True
    order, held = torch.randperm(len(known), generator=torch.Generator().manual_seed(0)), len(known) // 10
    parts = order[held:], order[:held], torch.arange(len(known), len(texts))
    return [Split([states[row] for row in rows.tolist()], targets[rows]) for rows in parts]


def train(make: Callable[[int], nn.Module], data: Split, rate: float, epochs: int, seed: int) -> nn.ModuleList:
    """Adam with a rate that falls to zero. The head starts at each label's frequency."""
    torch.manual_seed(seed)
    (documents, labels), width = data.targets.shape, data.states[0].shape[1]
    pool, head = model = nn.ModuleList([make(width), nn.Linear(width, labels)])
    nn.init.zeros_(head.weight)
    head.bias.data = ((data.targets.sum(0) + 0.5) / (documents + 1)).logit()
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * math.ceil(documents / BATCH))
    for _ in range(epochs):
        for rows in torch.randperm(documents).split(BATCH):
            hidden, mask, targets = data.batch(rows)
            logits = head(nn.functional.dropout(pool(hidden, mask), 0.1))
            optimizer.zero_grad()
            (labels * nn.functional.binary_cross_entropy_with_logits(logits, targets)).backward()
            optimizer.step()
            schedule.step()
    return model


@torch.no_grad()
def precision(model: nn.ModuleList, data: Split) -> list[float]:
    hits = []
    for rows in torch.arange(len(data.states)).split(BATCH):
        hidden, mask, targets = data.batch(rows)
        hits.append(targets.gather(1, model[1](model[0](hidden, mask)).topk(max(RANKS)).indices))
    return [100 * torch.cat(hits)[:, :rank].mean().item() for rank in RANKS]


@torch.no_grad()
def topic_distance(layer: TAE, data: Split) -> float:
    """The mean total-variation distance between two topics' attention: 0 if all attend alike, and at most 1."""
    weights, topics = layer.attention(*data.batch(torch.arange(len(data.states))[:500])[:2]).weights, layer.num_topics
    return torch.cdist(weights, weights, p=1).sum((1, 2)).mean().item() / (2 * topics * (topics - 1))


def compare(name: str, splits: list[Split], epochs: int, seeds: int) -> str:
    training, validation, test = splits

    @cache
    def fit(doublings: int, seed: int) -> nn.ModuleList:
        return train(POOLINGS[name], training, FIRST_RATE * 2**doublings, epochs, seed)

    @cache
    def score(doublings: int) -> float:
        return statistics.mean(statistics.mean(precision(fit(doublings, seed), validation)) for seed in range(seeds))

    best = 0
    while (better := max(best, best - 1, best + 1, key=score)) != best:
        best = better
    models = [fit(best, seed) for seed in range(seeds)]
    columns = zip(*(precision(model, test) for model in models), strict=True)
    cells = [f"{statistics.mean(runs):.1f} ± {statistics.stdev(runs):.1f}" for runs in columns]
    distances = [topic_distance(pool, test) for pool, _ in models if isinstance(pool, TAE)]
    apart = f"{statistics.mean(distances):.2f}" if distances else ""
    return f"| {name} | {FIRST_RATE * 2**best:g} | {score(best):.1f} | {' | '.join(cells)} | {apart} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--states", type=Path, help="a file that keeps the states for later runs on the same input")
    options = parser.parse_args()
    splits = load(options)
    print("| pooling | rate | validation | P@1 | P@3 | P@5 | distance between topics |", "| --- " * 7 + "|", sep="\n")
    for name in POOLINGS:
        print(compare(name, splits, options.epochs, options.seeds), flush=True)


if __name__ == "__main__":
    main()
