"""Word vectors in GloVe's text format, plain or gzipped. The file is streamed, and only the wanted rows are held.

Rows are split as bytes, on ASCII white space alone, because published files hold words with no-break spaces, and words
that are cut in the middle of a character.
"""

import codecs
import gzip
import hashlib
import zlib
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tae_fast.classify.data.lines import LONGEST_RECORD
from tae_fast.classify.data.words import normalize
from tae_fast.classify.errors import InputError

HEAD_LINES = 10  # The width of the vectors is judged from so many lines.


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _find_width(head: list[bytes], path: Path) -> int:
    """How many numbers most of the first rows end in."""
    counts = Counter(len(list(takewhile(_is_number, line.split()[:0:-1]))) for line in head if line.strip())
    width = counts.most_common(1)[0][0] if counts else 0
    if not width and any(b"\0" in line for line in head):
        raise InputError(
            f"{path} is binary or UTF-16; vectors must be UTF-8 text, as in GloVe's .txt or fastText's .vec"
        )
    if not width:
        raise InputError(f"{path}, line 1: expected a word and then numbers, with spaces between")
    return width


def _parse(numbers: list[bytes], width: int) -> np.ndarray:
    if len(numbers) != width:
        raise ValueError(f"{len(numbers)} numbers, where the first vectors have {width}")
    with np.errstate(over="ignore"):  # A number that is too large for float32 is refused below.
        vector = np.array(numbers, dtype=np.float64).astype(np.float32)
    if not np.isfinite(vector).all():
        raise ValueError("a number is not finite")
    return vector


def _select(lines: Iterator[bytes], wanted: Container[str], rules: str, path: Path) -> dict[str, np.ndarray]:
    """The best row for each wanted word. A damaged row is an error only if its word has no other."""
    head = [line.removeprefix(codecs.BOM_UTF8) for line in islice(lines, HEAD_LINES)]
    if head and len(fields := head[0].split()) == 2 and all(map(bytes.isdigit, fields)):
        head[0] = b""  # The files of word2vec and fastText begin with the count and the width.
    width = _find_width(head, path)
    found: dict[str, np.ndarray] = {}
    ranks: dict[str, int] = {}
    faults: dict[str, str] = {}
    for number, line in enumerate(chain(head, lines), 1):
        spelling = b"".join(line.split(maxsplit=1)[:1]).decode(errors="replace")
        word = normalize(spelling, rules)
        # The lowest rank wins: "paris" takes its own row, or else the first of "Paris" and "PARIS", or else the first
        # that normalises to it.
        rank = 0 if spelling == word else 1 if spelling.lower() == word or rules == "version-1" else 2
        if word not in wanted or (word in ranks and ranks[word] <= rank):
            continue
        numbers = line.split()[1:]
        if len(numbers) > width and not all(map(_is_number, numbers[:-width])):
            continue  # The word has spaces in it, as "at name@domain.com" has in GloVe's 840B file.
        if len(numbers) == width - 1 and line[:1].isspace():
            continue  # The word is itself white space.
        try:
            found[word], ranks[word] = _parse(numbers, width), rank
        except ValueError as error:
            faults.setdefault(word, f"{path}, line {number}: {error}")
    for word, fault in faults.items():
        if word not in found:
            raise InputError(f"{fault}, and no other row has the word {word!r}")
    return found


def read_vectors(path: Path, wanted: Container[str], rules: str = "standard") -> dict[str, np.ndarray]:
    """The vectors of those `wanted` words that the file has. `rules` are those by which the words were split."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            lines = iter(lambda: stream.readline(LONGEST_RECORD), b"")
            with tqdm(lines, "vectors", unit=" lines", unit_scale=True, leave=False, disable=None) as counted:
                found = _select(iter(counted), wanted, rules, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error})") from error
    if not found:
        raise InputError(f"{path} has a vector for none of the corpus's words")
    return found


def digest(found: dict[str, np.ndarray]) -> str:
    """A checksum of the vectors, by which a resumed run knows that they are the same."""
    hashed = hashlib.sha256()
    for word in sorted(found):
        hashed.update(word.encode() + found[word].tobytes())
    return hashed.hexdigest()
