"""What `tae-fast serve` adds to a prediction, how it bears many clients, and whether its memory stays flat.

    python bench/classify/serving.py MODEL CORPUS [--workers N]
    python bench/classify/serving.py MODEL CORPUS --endurance 50000

It starts its own server on 127.0.0.1, and sends it the corpus's test texts, one a request. See docs/serving.md.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from tae_fast.classify import Classifier, load
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.server.limits import MAX_BODY_BYTES

# For each length of a text in words, how many requests are timed. The last length goes to the second process.
LENGTHS = {10: 2000, 200: 2000, 5000: 200, 50_000: 40}
ROUNDS = 10  # The server and the direct call take turns, so that a noisy machine slows both alike.
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextmanager
def serving(model: Path, workers: int) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "tae_fast", "serve", str(model), "--port", "0", "--workers", str(workers)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stderr.readline().rpartition(":")[2]), psutil.Process(server.pid)
        finally:
            server.terminate()


def request_for(text: str, **options: object) -> bytes:
    body = json.dumps({"texts": [text], **options}).encode()
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def client(port: int, requests: Iterable[bytes]) -> list[float]:
    """The seconds of each request, on one connection. An HTTP library would take more time than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    seconds = []
    for request in requests:
        began = perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
        seconds.append(perf_counter() - began)
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"a request failed: {head + body!r}")
    writer.close()
    return seconds


async def clients(port: int, requests: Iterable[bytes], count: int) -> list[float]:
    queue = iter(requests)
    return [each for own in await asyncio.gather(*(client(port, queue) for _ in range(count))) for each in own]


def texts_of(words: list[str], length: int, count: int) -> list[str]:
    stream = cycle(words)
    return [" ".join(islice(stream, length)) for _ in range(count)]


async def speed(port: int, model: Classifier, words: list[str]) -> None:
    print(" words  direct ms  1 client ms  added ms   /s | 16 clients ms    p99     /s")
    for length, count in LENGTHS.items():
        texts = texts_of(words, length, count)
        requests, direct, alone = list(map(request_for, texts)), [], []
        await clients(port, requests[: count // 4], 16)  # A process may still be starting.
        for turn in range(ROUNDS):
            for text in texts[turn::ROUNDS]:
                began = perf_counter()
                model.predict([text])
                direct.append(perf_counter() - began)
            alone += await client(port, requests[turn::ROUNDS])
        began = perf_counter()
        together = await clients(port, requests, 16)
        rate = count / (perf_counter() - began)
        own, one, many = (1e3 * np.median(each) for each in (direct, alone, together))
        print(
            f"{length:6}{own:11.2f}{one:13.2f}{one - own:10.2f}{count / sum(alone):6.0f} |"
            f"{many:13.1f}{1e3 * np.percentile(together, 99):7.1f}{rate:7.0f}"
        )


async def beside_the_longest(port: int, words: list[str]) -> None:
    [text] = texts_of(words, MAX_BODY_BYTES // 4, 1)
    text = text[: int(0.99 * len(text) * MAX_BODY_BYTES / len(json.dumps(text)))]
    await client(port, [request_for(text[: 1 << 18])])  # The first long request starts a process.
    for evidence in False, True:
        longest = asyncio.create_task(client(port, [request_for(text, evidence=evidence)]))
        small = cycle([HEALTH, request_for(" ".join(words[:10]))])
        seconds = await client(port, iter(lambda task=longest, small=small: None if task.done() else next(small), None))
        print(
            f"beside {len(text) / 1e6:.1f} MB{' with evidence' * evidence}, which took {(await longest)[0]:.2f} s: "
            f"{len(seconds)} health checks and short requests, median {1e3 * np.median(seconds):.1f} ms, "
            f"slowest {1e3 * max(seconds):.0f} ms"
        )


async def endure(port: int, server: psutil.Process, words: list[str], count: int) -> None:
    """Each text has a word that no other has, which would fill any cache that has no limit."""
    texts, options = texts_of(words, 50, 1000), [{}, {"threshold": 0.2}, {"evidence": True}]
    for numbers in np.array_split(np.arange(count), 10):
        requests = (request_for(f"{texts[n % len(texts)]} word{n:x}", **options[n % 3]) for n in numbers.tolist())
        await clients(port, requests, 16)
        memory = sum(each.memory_info().rss for each in (server, *server.children(recursive=True)))
        print(f"{numbers[-1] + 1:7,} requests, none failed: {memory / 1e6:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("corpus", type=Path, help="a file, or a folder with test_raw_texts.txt and test_labels.txt")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--endurance", type=int, metavar="N", help="send N requests and watch the memory instead")
    options = parser.parse_args()
    words = " ".join(read_corpus(options.corpus, "test").texts).split()
    with serving(options.model, options.workers) as (port, server):
        if options.endurance:
            asyncio.run(endure(port, server, words, options.endurance))
        else:
            asyncio.run(speed(port, load(options.model).frozen(), words))
            asyncio.run(beside_the_longest(port, words))


if __name__ == "__main__":
    main()
