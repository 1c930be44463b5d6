"""Word vectors in GloVe's text format, plain or gzipped, streamed so that only the vocabulary's rows are held."""

import gzip
import hashlib
import zlib
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tae_fast.classify.errors import InputError
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.vocabulary import FIRST_WORD, Vocabulary
from tae_fast.classify.data.words import normalize


def _parse(numbers: list[str], width: int, place: str) -> Tensor:
    if len(numbers) != width:
        raise InputError(f"{place}: {len(numbers)} numbers, where the first vector has {width}")
    try:
        vector = torch.from_numpy(np.array(numbers, dtype=np.float64)).float()
    except ValueError as error:
        raise InputError(f"{place}: expected a word and then numbers, with spaces between ({error})") from error
    if not vector.isfinite().all():
        raise InputError(f"{place}: a number is not finite")
    return vector


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _select(lines: Iterable[str], wanted: Container[str], path: Path) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    exact: set[str] = set()
    width = 0
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        place = f"{path}, line {number}"
        if not width:
            fields = line.split()
            if number == 1 and len(fields) == 2 and all(map(str.isdecimal, fields)):
                continue  # word2vec and fastText begin with the count and the width
            if len(fields) == 1:
                raise InputError(f"{place}: expected a word and then numbers, with spaces between")
            width = len(_parse(fields[1:], len(fields) - 1, place))
        spelling = line.split(maxsplit=1)[0]
        word = normalize(spelling)
        # In a cased file "paris" takes its own row if it has one, and otherwise the first of "Paris" and "PARIS".
        if word not in wanted or word in exact or (word in found and spelling != word):
            continue
        numbers = line.split()[1:]
        if len(numbers) > width and not _is_number(numbers[0]):
            continue  # a word with spaces in it, as "at name@domain.com" in the 840B file
        found[word] = _parse(numbers, width, place)
        if spelling == word:
            exact.add(word)
    return found


def read_vectors(path: Path, vocabulary: Vocabulary) -> dict[str, Tensor]:
    """The vectors of those of the vocabulary's words that the file has."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            lines = tqdm(read_lines(stream, path), "vectors", unit=" lines", unit_scale=True, leave=False, disable=None)
            with lines:
                found = _select(lines, vocabulary.tokens, path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error})") from error
    if not found:
        raise InputError(f"{path} has a vector for none of the corpus's words")
    return found


def digest(found: dict[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for word in sorted(found):
        hashed.update(word.encode() + found[word].numpy().tobytes())
    return hashed.hexdigest()


def embedding_table(found: dict[str, Tensor], vocabulary: Vocabulary) -> Tensor:
    """[tokens, E]. A word with no vector gets a random one of the same scale; padding and unknown words get zeros."""
    known = torch.stack(list(found.values()))
    table = torch.randn(len(vocabulary), known.shape[1]) * known.square().mean().sqrt()
    table[:FIRST_WORD] = 0
    table[vocabulary.encode(list(found))] = known
    return table
