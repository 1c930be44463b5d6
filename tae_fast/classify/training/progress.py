"""How far a long pass has come: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

Step = TypeVar("Step")
Say = Callable[[str], None]
INTERVAL = 30.0  # This many seconds pass between two lines of a log.


def to_standard_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def shown(steps: Iterable[Step], title: str, total: int, say: Say | None) -> Iterator[Step]:
    """Passes on the `total` steps, and shows how many are done. Without `say` it shows nothing."""
    if say and sys.stderr and sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(steps, title, total, leave=False, unit="batch")
        return
    began = said = time.monotonic()
    for done, step in enumerate(steps, 1):
        yield step
        if say and done < total and (now := time.monotonic()) - said >= INTERVAL:
            spent, left = (timedelta(seconds=round((now - began) * share)) for share in (1, total / done - 1))
            say(f"{title}: {done:,} of {total:,} batches, {spent} spent, about {left} left")
            said = now
