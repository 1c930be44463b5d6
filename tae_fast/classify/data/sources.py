"""Documents as a file or a corpus folder holds them, before their labels are split and spelled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tae_fast.classify.data.layout import Layout, format_by_name
from tae_fast.classify.data.lines import read_lines
from tae_fast.classify.data.parquet import find_parts
from tae_fast.classify.data.records import read_path
from tae_fast.classify.errors import InputError


class Source(NamedTuple):
    """The documents of one file, one folder or one call from Python.

    Attributes:
        name: What an error message calls it.
        texts: Each document's text, stripped.
        cells: Each document's labels: a string that is still to be split, or a list.
        place: Says where the document of an index stands, as in "a.csv, line 7".
        ids: Each document's id or None. It is empty if the format has no ids.
        spaced: Whether the format puts spaces between labels, as a corpus folder and fastText's lines do.
    """

    name: object
    texts: list[str]
    cells: Sequence[Any]
    place: Callable[[int], str]
    ids: Sequence[Any] = ()
    spaced: bool = False


def _split_files(folder: Path, split: str) -> list[Path]:
    """The paths of a split's raw texts, tokenized texts and labels. Each ends in .gz if the file is there only so."""
    paths = (folder / f"{split}_{kind}.txt" for kind in ("raw_texts", "texts", "labels"))
    return [packed if not path.exists() and (packed := Path(f"{path}.gz")).exists() else path for path in paths]


def has_split(path: Path, split: str) -> bool:
    """Whether it is a corpus folder, in AttentionXML's layout, with files for the split "train" or "test"."""
    return path.is_dir() and any(file.exists() for file in _split_files(path, split))


def is_corpus_folder(path: Path, layout: Layout) -> bool:
    """Any folder is taken for one, unless it holds only the parts of a Parquet table."""
    return path.is_dir() and (has_split(path, "train") or has_split(path, "test") or not find_parts(path, layout))


def text_file(folder: Path, split: str) -> Path:
    """The file that holds the texts of a corpus folder's split."""
    raw, tokenized, _ = _split_files(folder, split)
    if not raw.exists() and not tokenized.exists():
        raise InputError(f"{folder} holds neither {raw.name} nor {tokenized.name}; for other files, give their names")
    return raw if raw.exists() else tokenized


def _read_folder(folder: Path, split: str, encoding: str) -> Source:
    def read(path: Path) -> list[str]:
        with path.open("rb") as stream:
            return [line.strip() for line in read_lines(stream, path, encoding)]

    text_path, label_path = text_file(folder, split), _split_files(folder, split)[2]
    texts, lines = read(text_path), read(label_path)
    if len(texts) != len(lines):
        raise InputError(
            f"{text_path} has {len(texts):,} lines but {label_path} has {len(lines):,}; "
            "each document needs one line in both, even an empty one"
        )
    if not texts:
        raise InputError(f"{text_path} is empty")
    return Source(label_path, texts, lines, lambda index: f"{label_path}, line {index + 1}", spaced=True)


def _read_file(path: Path, layout: Layout) -> Source:
    form = "parquet" if path.is_dir() else layout.format_of(path)
    records, unit = list(read_path(path, layout, labelled=True)), "row" if form == "parquet" else "line"
    return Source(
        path,
        texts=[record.text.strip() for record in records],
        cells=[record.labels for record in records],
        place=lambda index: f"{path}, {unit} {records[index].line}",
        ids=[record.id for record in records],
        spaced=form in ("fasttext", "lines"),  # The only lines that have labels are fastText's.
    )


def _layout_in_mix(path: Path, layout: Layout) -> Layout:
    """Among files of several formats, each takes only the options that can be meant for it."""
    form = format_by_name(path) or ("parquet" if path.is_dir() else None)
    if form and not (form == "tsv" and layout.format in ("csv", "tsv-unquoted")):
        layout = replace(layout, format=None)
    if layout.format_of(path) == "jsonl" or form == "parquet":  # These have names for their columns, and no positions.
        options = "text_column", "labels_column", "id_column"
        by_position = [option for option in options if any(map(str.isdecimal, layout.columns(option)))]
        layout = replace(layout, **{option: getattr(Layout, option) for option in by_position})
    return layout


def read_sources(paths: Sequence[Path], split: str, layout: Layout) -> list[Source]:
    """Reads each file, and of each corpus folder the files of `split`, which is "train" or "test"."""
    is_mix = len(set(map(format_by_name, paths))) > 1
    return [
        _read_folder(path, split, layout.encoding)
        if is_corpus_folder(path, layout)
        else _read_file(path, _layout_in_mix(path, layout) if is_mix else layout)
        for path in paths
    ]
