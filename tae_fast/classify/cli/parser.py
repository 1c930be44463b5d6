"""The command line's options."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tae_fast.classify.cli.file_options import add_file_options
from tae_fast.classify.metrics import Propensity
from tae_fast.classify.options import COUNT, POSITIVE, PROBABILITY, Range
from tae_fast.classify.scoring.calibration import precision_of
from tae_fast.classify.settings import OPTIONS
from tae_fast.switches import BACKENDS


def _documents_help(split: str) -> str:
    return f"a .csv, .tsv, .jsonl or .parquet file, or a folder with {split}_raw_texts.txt and {split}_labels.txt"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tae-fast: error: {message} (see `{self.prog} --help`)\n")


def flag(name: str) -> str:
    """The command line's spelling of one of Python's keywords."""
    return "--" + name.replace("_", "-")


def _within(allowed: Range) -> Callable[[str], Any]:
    """An option's `type` for argparse, which takes the values in this range."""

    def convert(text: str) -> Any:
        try:
            return allowed.check("", allowed.kind(text))
        except ValueError:
            raise ArgumentTypeError(f"expected {allowed.expected}, not {text!r}") from None

    return convert


def _threshold(text: str) -> float | str:
    try:
        return text if text == "auto" or precision_of(text) is not None else PROBABILITY.check("", float(text))
    except ValueError:
        raise ArgumentTypeError(f"expected auto, precision=P or {PROBABILITY.expected}, not {text!r}") from None


def _refuse_from(model: str) -> NoReturn:
    raise ArgumentTypeError(
        "it was removed; train on the old and the new files together, as in `train old.csv new.csv`"
    )


def _add_train_options(train: ArgumentParser) -> None:
    test = _documents_help("test")
    train.add_argument("data", type=Path, nargs="+", metavar="DATA", help=f"{_documents_help('train')}; or several")
    train.add_argument("--from", type=_refuse_from, help=SUPPRESS)
    train.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the model")
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on with the last run that began in DIR")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR once training has ended")
    train.add_argument("--validation", type=Path, metavar="FILE", help=f"to choose the epoch and threshold by: {test}")
    train.add_argument("--test", type=Path, metavar="FILE", help="to score the model on (default: DATA's test files)")
    train.add_argument(
        "--label-names",
        type=Path,
        default=SUPPRESS,
        metavar="FILE",
        help="what the labels are called: a table with the columns id and name, or Annif's subject file",
    )
    train.add_argument("--vectors", type=Path, metavar="FILE", help="frozen word vectors: GloVe text, or its .gz")

    # A setting is absent from the result unless given, which is how the recipe and --resume know what to fill in.
    group = train.add_argument_group("settings", "The recipe chooses those left out.", argument_default=SUPPRESS)

    for name, declared in OPTIONS.items():
        allowed, keywords = declared["range"], {"help": declared["help"]}
        if allowed.kind is bool:
            keywords.update(action=BooleanOptionalAction)
        elif allowed.choices:
            keywords.update(choices=allowed.choices)
        else:
            keywords.update(type=_within(allowed), metavar={int: "N", float: "X", str: "NAME"}[allowed.kind])
        group.add_argument(flag(name), **keywords)


def _parser() -> ArgumentParser:
    parser = _Parser(prog="tae-fast", description="Text classifiers. With no command: a self-check.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        if name != "train":
            subparser.add_argument("folder", type=Path, metavar="DIR", help="a model folder")
        if name != "serve":
            add_file_options(subparser, labelled=name != "explain")
        where = subparser.add_argument_group("where it runs")
        where.add_argument(
            "--device", help="as torch names it (default: cuda if there is one, but a trained Vanilla-TAE takes cpu)"
        )
        where.add_argument("--backend", choices=BACKENDS, default="auto", help="TAE's kernels (default: auto)")
        return subparser

    _add_train_options(command("train", "train a model on labelled documents"))
    threshold: dict[str, Any] = {"type": _threshold, "metavar": "SCORE"}

    evaluate = command("evaluate", "score a model on labelled documents")
    evaluate.add_argument("data", type=Path, metavar="DATA", help=_documents_help("test"))
    evaluate.add_argument("--json", action="store_true", help='print fractions under "P@1", "micro-F1" and so on')
    evaluate.add_argument(
        "--per-label", action="store_true", help="add each label's scores, name and training documents"
    )
    evaluate.add_argument("--threshold", **threshold, help="the score that a label needs, for F1 (default: the tuned)")
    evaluate.add_argument(
        "--propensity",
        type=_within(POSITIVE),
        nargs=2,
        default=(Propensity.a, Propensity.b),
        metavar=("A", "B"),
        help=f"the constants of PSP and PSnDCG (default: {Propensity.a} {Propensity.b})",
    )

    predict = command("predict", "write each document's labels and scores as a line of JSON")
    inputs = (
        "a document a line, a .csv, .tsv, .jsonl or .parquet file, or a folder of test texts (default: standard input)"
    )
    tuned = "a score, auto for the best F1, or precision=0.8 for as many labels as that precision allows"
    predict.add_argument("input", nargs="?", default="-", metavar="FILE", help=inputs)
    predict.add_argument("--top-k", type=_within(COUNT), metavar="K", help="the most labels to give (default: 5, or 1)")
    predict.add_argument("--threshold", **threshold, help=f"give every label that reaches this: {tuned}")
    predict.add_argument("--evidence", action="store_true", help="add the words behind each label, and their places")
    predict.add_argument("--out", type=Path, metavar="FILE", help="write to this file: a table if it is .csv or .tsv")
    predict.add_argument("--overwrite", action="store_true", help="replace that file if it exists")

    explain = command("explain", "write a page that shows the words behind a text's labels")
    explain.add_argument(
        "input", nargs="?", default="-", metavar="TEXT", help="the document, or its file (default: standard input)"
    )
    explain.add_argument(
        "--record", type=_within(COUNT), metavar="N", help="which document or line of the file, counted from 1"
    )
    explain.add_argument("--out", type=Path, required=True, metavar="FILE", help="the HTML file to write")
    explain.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")

    serve = command("serve", "answer over HTTP, with a page on which to try the model")
    port = Range(int, lambda value: 0 <= value <= 65535, "a port from 0 to 65535")
    serve.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine)"
    )
    serve.add_argument("--port", type=_within(port), default=8000, help="0 takes any free port (default: 8000)")
    serve.add_argument(
        "--workers", type=_within(COUNT), default=1, metavar="N", help="processes that answer (default: 1)"
    )
    return parser


def parse(argv: list[str]) -> Namespace:
    """Raises SystemExit after the help or a mistake."""
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    # Before Python 3.12, argparse loses an optional positional that follows an option: `DIR --top-k 3 FILE`.
    if getattr(options, "input", None) == "-" and rest:
        if rest[0] == "--" and len(rest) > 1:
            options.input, rest = rest[1], rest[2:]
        elif rest[0] == "-" or not rest[0].startswith("-") or " " in rest[0]:
            options.input = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options
