"""Table 6 as Markdown, and whether each claim of the paper's section 5.6 holds in it."""

from collections.abc import Iterable
from typing import NamedTuple

from grid import ARCHITECTURES, CORPORA, FAMILIES, PAPERS, REAL_TEXT, VARIANTS, Figures, Variant, parameters
from tae_fast.classify.settings import Settings

MODELS = [model for family in FAMILIES.values() for model in family]
TIE = 1.05  # Times that are closer than this ratio count as a tie.


class Claim(NamedTuple):
    """That `quantity` is less for each of `lesser` than `allowed` times that for `greater`."""

    text: str
    quantity: str
    lesser: tuple[str, ...]
    greater: str
    allowed: float = 1.0


def _of_both_times(text: str, lesser: tuple[str, ...], greater: str, allowed: float = 1.0) -> list[Claim]:
    return [Claim(text.format(mode), mode, lesser, greater, allowed) for mode in ("train", "test")]


OTHER_BASELINES = "xmlcnn", "bilstm-att", "bertxml"
CLAIMS = [
    Claim("TAE-XMLCNN has fewer parameters than XML-CNN", "parameters", ("tae-xmlcnn",), "xmlcnn"),
    Claim("AttentionXML has fewer parameters than TAE-BiLSTM", "parameters", ("attentionxml",), "tae-bilstm"),
    Claim(
        "The CNN and LSTM baselines have fewer parameters than BertXML",
        "parameters",
        ("xmlcnn", "bilstm-att", "attentionxml"),
        "bertxml",
    ),
    Claim("TAE-BertXML has fewer parameters than BertXML", "parameters", ("tae-bertxml",), "bertxml"),
    *_of_both_times("TAE-XMLCNN {}s faster than XML-CNN", ("tae-xmlcnn",), "xmlcnn"),
    *_of_both_times("The other baselines {} faster than AttentionXML", OTHER_BASELINES, "attentionxml"),
    *_of_both_times("TAE-BiLSTM {}s faster than AttentionXML", ("tae-bilstm",), "attentionxml"),
    *_of_both_times("TAE-BertXML {}s faster than BertXML", ("tae-bertxml",), "bertxml"),
    *_of_both_times("TAE costs little: TAE-BiLSTM {}s within 1.25x of BiLSTM-ATT", ("tae-bilstm",), "bilstm-att", 1.25),
]


def _verdict(quantity: str, pairs: list[tuple[float | None, float | None]], allowed: float = 1.0) -> str:
    """Whether in each pair the first figure is less than `allowed` times the second. The worst pair decides."""
    ratios = [lesser / greater for lesser, greater in pairs if lesser and greater]
    if len(ratios) < len(pairs):
        return "not run"
    ratio, margin = max(ratios), 1.0 if quantity == "parameters" else TIE
    word = "holds" if ratio * margin < allowed else "**fails**" if ratio >= allowed * margin else "tie"
    return f"{word}, {ratio:.2f}"


def _judge(figures: Figures, corpus: str, claim: Claim, variant: Variant) -> str:
    *lesser, greater = (figures.get(corpus, claim.quantity, model, variant) for model in (*claim.lesser, claim.greater))
    return _verdict(claim.quantity, [(figure, greater) for figure in lesser], claim.allowed)


def _judge_labels(figures: Figures, variant: Variant) -> str:
    """EUR-Lex and Wiki10-31K differ in nothing but the number of labels."""
    counts = {c: [figures.get(c, "parameters", model, variant) for model in MODELS] for c in ("EUR-Lex", "Wiki10-31K")}
    return _verdict("parameters", list(zip(*counts.values(), strict=True)))


def table(head: list[str], rows: Iterable[list[str]], words: int) -> str:
    """The first `words` columns are set to the left, and the rest to the right."""
    rows = [head, *rows]
    widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]  # Padding suits a terminal too.
    rows.insert(1, ["-" * width if place < words else "-" * (width - 1) + ":" for place, width in enumerate(widths)])
    cells = ([f"{cell:{'<' if at < words else '>'}{widths[at]}}" for at, cell in enumerate(row)] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _rows() -> list[tuple[str, str, list[str]]]:
    """Each baseline once, and each TAE model in each architecture: the model, the architecture, the first cells."""
    return [
        (model, architecture, [Settings(model=model).title, architecture if Settings(model=model).has_topics else ""])
        for model in MODELS
        for architecture in (ARCHITECTURES if Settings(model=model).has_topics else ["default"])
    ]


def _times(figures: Figures, corpus: str, counted: bool) -> str:
    def cell(mode: str, model: str, variant: Variant) -> str:
        seconds = figures.get(corpus, mode, model, variant)
        if variant.fused and not Settings(model=model).has_topics:
            return ""
        return "not run" if seconds is None else f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1}f}"

    columns = [(mode, fused) for mode in ("train", "test") for fused in (False, True)]
    rows = [
        [*cells, *(cell(mode, model, Variant(architecture, fused)) for mode, fused in columns)]
        + [f"{parameters(corpus, model, architecture) / 1e6:.2f}"] * counted
        for model, architecture, cells in _rows()
    ]
    head = ["model", "architecture", "train, plain", "train, fused", "test, plain", "test, fused"]
    return table(head + ["parameters, millions"] * counted, rows, 2)


def time_tables(figures: Figures, parameters: bool = False) -> str:
    parts = []
    for corpus in figures.timed:
        claims = [
            [claim.text, *(_judge(figures, corpus, claim, variant) for variant in VARIANTS)]
            for claim in CLAIMS
            if parameters or claim.quantity != "parameters"
        ]
        length, labels = CORPORA[corpus]
        words = f"{figures.lengths[corpus]:.0f} words on average" if corpus == REAL_TEXT else f"{length} random words"
        parts += [f"### {corpus}", f"Milliseconds for a batch of documents of {words}, with {labels:,} labels."]
        parts += [_times(figures, corpus, parameters), table(["claim", *map(str, VARIANTS)], claims, 5)]
    return "\n\n".join(parts)


def parameter_tables() -> str:
    figures = Figures([])
    counts = [
        [*cells, *(f"{parameters(corpus, model, architecture) / 1e6:.2f}" for corpus in PAPERS)]
        for model, architecture, cells in _rows()
    ]
    variants = [Variant(architecture, True) for architecture in ARCHITECTURES]
    claims = [
        [claim.text, corpus, *(_judge(figures, corpus, claim, variant) for variant in variants)]
        for claim in CLAIMS
        if claim.quantity == "parameters"
        for corpus in PAPERS
    ]
    fewer_labels = ["With fewer labels, every model has fewer parameters", "EUR-Lex over Wiki10-31K"]
    claims.append([*fewer_labels, *(_judge_labels(figures, variant) for variant in variants)])
    return "\n\n".join(
        [
            "Millions of trained parameters. The frozen word vectors are 12 million more.",
            table(["model", "architecture", *PAPERS], counts, 2),
            table(["claim", "corpus", *ARCHITECTURES], claims, 4),
        ]
    )
