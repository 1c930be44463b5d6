"""The command line: its options, and how a failure reaches the user."""

import math
import os
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch

from tae_fast.arguments import BACKENDS, GATES
from tae_fast.backends.interface import BackendUnavailable
from tae_fast.classify.errors import InputError
from tae_fast.classify.metrics import Propensity
from tae_fast.classify.settings import MODELS, Settings

EXTRA = "filelock", "matplotlib", "regex", "safetensors", "tqdm"
DATA = "a folder with {0}_raw_texts.txt (a document a line) and {0}_labels.txt (its labels, with spaces between)"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tae-fast: error: {message} (see `{self.prog} --help`)\n")


def _number(kind: type, allowed: Callable[[float], bool], expected: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")

    return convert


_count = _number(int, lambda value: 1 <= value < 2**31, "a whole number of 1 or more")
_seed = _number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2^63 - 1")
_positive = _number(float, lambda value: 0 < value < math.inf, "a number above 0")
_fraction = _number(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")


def _add_train_options(train: ArgumentParser) -> None:
    def setting(group: Any, name: str, meaning: str, **keywords: Any) -> None:
        """Absent from the result unless given, which is how --resume tells a change from a default."""
        default = getattr(Settings, name.replace("-", "_"))
        group.add_argument(f"--{name}", default=SUPPRESS, help=f"{meaning} (default: {default})", **keywords)

    count = {"type": _count, "metavar": "N"}
    train.add_argument("data", type=Path, metavar="DATA", help=DATA.format("train"))
    train.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the model")
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last epoch in DIR, if it has one")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    setting(train, "model", "the classifier", choices=MODELS)
    embedding = train.add_mutually_exclusive_group()
    embedding.add_argument("--vectors", type=Path, metavar="FILE", help="frozen word vectors: GloVe text, or its .gz")
    setting(embedding, "embedding-dim", "the width of the vectors that are learned without --vectors", **count)
    setting(train, "topics", "the number of topics", **count)
    setting(train, "per-topic", "give each topic its own attention weights", action="store_true")
    setting(train, "gate", "what the gate weighs", choices=GATES)
    setting(train, "epochs", "the passes over the data, counting those before a --resume", **count)
    setting(train, "batch-size", "the documents in a batch", **count)
    setting(train, "learning-rate", "Adam's step size", type=_positive, metavar="RATE")
    setting(train, "max-length", "the words read from the start of a document", **count)
    setting(train, "vocabulary-size", "the number of frequent words kept", **count)
    setting(train, "validation-size", "the documents held out to choose the epoch, at most a fifth", **count)
    setting(train, "word-drop", "the share of words removed from training documents", type=_fraction, metavar="SHARE")
    setting(train, "seed", "decides everything random", type=_seed, metavar="N")


def _parser() -> ArgumentParser:
    parser = _Parser(prog="tae-fast", description="Multi-label text classifiers. With no command: a self-check.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        if name != "train":
            subparser.add_argument("folder", type=Path, metavar="DIR", help="a model folder")
        where = subparser.add_argument_group("where it runs")
        where.add_argument("--device", help="as torch names it (default: cuda if there is one, or else cpu)")
        where.add_argument("--backend", choices=BACKENDS, default="auto", help="TAE's kernels (default: auto)")
        return subparser

    _add_train_options(command("train", "train a model on a corpus"))

    evaluate = command("evaluate", "score a model on a corpus's test documents")
    evaluate.add_argument("data", type=Path, metavar="DATA", help=DATA.format("test"))
    evaluate.add_argument("--json", action="store_true", help='print fractions under "P@1", "nDCG@3" and so on')
    evaluate.add_argument(
        "--propensity",
        type=_positive,
        nargs=2,
        default=(Propensity.a, Propensity.b),
        metavar=("A", "B"),
        help=f"the constants of PSP and PSnDCG (default: {Propensity.a} {Propensity.b})",
    )

    predict = command("predict", "read a document a line, and write its labels and scores as a line of JSON")
    predict.add_argument("file", nargs="?", default="-", metavar="FILE", help="(default: standard input)")
    predict.add_argument("--top-k", type=_count, default=5, metavar="K", help="labels for each document (default: 5)")

    explain = command("explain", "write a page that shows each topic's attention over a text's words")
    explain.add_argument("text", metavar="TEXT", help="the document itself")
    explain.add_argument("--out", type=Path, required=True, metavar="FILE", help="the HTML file to write")
    explain.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    return parser


def _fail(message: str, status: int = 1) -> int:
    print(f"tae-fast: error: {message}", file=sys.stderr)
    return status


def main(argv: list[str]) -> int:
    """Runs one command and returns the exit status."""
    parser = _parser()
    try:
        options, rest = parser.parse_known_args(argv)
        # Before Python 3.12, argparse loses an optional positional that follows an option: `DIR --top-k 3 FILE`.
        if getattr(options, "file", None) == "-" and rest and (rest[0] == "-" or not rest[0].startswith("-")):
            options.file = rest.pop(0)
        if rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
    except SystemExit as stop:
        return int(stop.code or 0)
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        return _fail(f"{options.command} needs the `classify` extra; `pip install {' '.join(missing)}` completes it")

    from tae_fast.classify.cli import commands

    try:
        getattr(commands, options.command)(options)
        sys.stdout.flush()
    except (InputError, BackendUnavailable) as error:
        return _fail(str(error))
    except BrokenPipeError:  # the reader has had enough, as `head` does; Python's last flush must not complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if options.command == "predict" else 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except torch.OutOfMemoryError:
        return _fail("the GPU is out of memory; try --device cpu, or train with a lower --batch-size or --max-length")
    except KeyboardInterrupt:
        advice = "; --resume goes on from the last whole epoch" if options.command == "train" else ""
        return _fail(f"interrupted{advice}", 130)
    return 0
