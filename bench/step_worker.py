"""A contender of step.py: for each line of input, it does one unit of work and prints the seconds and its peak GB.

`layer`, `padded` and `predict` use only what tae_fast documents, so they run under any release.
"""

import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from cost import spent


def batches(documents, size):
    """The same for every contender."""
    generator = np.random.default_rng(0)
    while True:
        yield generator.choice(documents, size, replace=False)


def padded(texts, labels, size):
    from tae_fast.classify import VanillaTAE

    def words(text):
        return re.findall(r"\w+", text.lower())[:500]

    counts = Counter(word for text in texts[::8] for word in words(text))
    tokens = {word: token for token, (word, _) in enumerate(counts.most_common(40_000), 2)}
    columns = {label: column for column, label in enumerate({label for own in labels for label in own})}
    network = VanillaTAE(torch.nn.Embedding.from_pretrained(0.1 * torch.randn(40_002, 300), False, 0), len(columns))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for chosen in batches(len(texts), size):
        documents = [torch.tensor([tokens.get(word, 1) for word in words(texts[each])]).long() for each in chosen]
        yield  # the clock starts
        targets = torch.zeros(size, len(columns))
        for row, each in zip(targets, chosen, strict=True):
            row[[columns[label] for label in labels[each]]] = 1
        logits = network(torch.nn.utils.rnn.pad_sequence(documents, batch_first=True))
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        del logits, targets
        yield


def layer(batch, length, share, training, repeats):
    """TAE alone, on padded documents of which `share` is real."""
    from tae_fast import TAE

    torch.manual_seed(0)
    tae, hidden = TAE(300), torch.randn(batch, length, 300, requires_grad=True)
    mask = (torch.arange(length) < share * length).expand(batch, -1)
    torch.set_grad_enabled(training)
    while True:
        yield
        for _ in range(repeats):
            output = tae(hidden, mask)
            if training:
                torch.autograd.grad(output.sum(), [hidden, *tae.parameters()])
        yield


def recipe(texts, labels, size, name):
    from tae_fast.classify.data.corpus import Corpus
    from tae_fast.classify.training.loop import start

    trainer = start({"recipe": name, "batch_size": size}, Corpus(texts, labels), Corpus(texts[:1], labels[:1]))
    places = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0)).argsort().numpy()  # its shuffle
    for chosen in batches(len(texts), size):
        yield
        trainer.update(places[chosen])
        yield


def predict(texts, labels, test_texts):
    from tae_fast.classify.folder import load

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train_raw_texts.txt").write_text("".join(f"{text}\n" for text in texts), "utf-8")
        Path(folder, "train_labels.txt").write_text("".join(" ".join(own) + "\n" for own in labels), "utf-8")
        train = "-m", "tae_fast", "train", folder, "--out", f"{folder}/model", "--epochs", "1"
        subprocess.run([sys.executable, *train], check=True, capture_output=True, cwd=folder)
        classifier = load(f"{folder}/model").frozen()
    while True:
        yield
        classifier.predict(test_texts)
        yield


if __name__ == "__main__":
    function, *arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    work = globals()[function](*arguments)
    next(work)
    print("ready", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter(), time.process_time()
        next(work)
        cost = spent(*began)
        next(work)
        print(cost[sys.argv[2]], cost["GB"] or "nan", flush=True)
