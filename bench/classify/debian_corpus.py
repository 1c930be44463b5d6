"""Makes a corpus in another language: Debian's translated package descriptions, labelled with the packages' tags.

python bench/classify/debian_corpus.py Packages Translation-sk OUT [--titles]

Both files are unpacked indexes of one Debian release, from main/binary-amd64 and main/i18n.
"""

import zlib
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator
from email import message_from_string
from email.message import Message
from pathlib import Path


def stanzas(path: Path) -> Iterator[Message]:
    return map(message_from_string, path.read_text("utf-8").strip().split("\n\n"))


def documents(packages: Path, translations: Path, titles: bool) -> dict[str, tuple[str, str]]:
    """A text and its labels for each source package. Its binary packages nearly repeat one text, and would leak."""
    texts = {}
    for stanza in stanzas(translations):
        text = next(value for name, value in stanza.items() if name.startswith("Description-") and name[-3:] != "md5")
        texts[stanza["Description-md5"]] = " ".join((text.partition("\n")[0] if titles else text).split())
    found: dict[str, tuple[str, str]] = {}
    for stanza in stanzas(packages):
        if stanza["Tag"] and (text := texts.get(stanza["Description-md5"])):
            source = stanza.get("Source", stanza["Package"]).split()[0]
            found.setdefault(source, (text, " ".join(stanza["Tag"].replace(",", " ").split())))
    return found


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    for name in "packages", "translations", "out":
        parser.add_argument(name, type=Path)
    parser.add_argument("--titles", action="store_true", help="keep only each description's first line")
    given = parser.parse_args(argv)
    found = documents(given.packages, given.translations, given.titles)
    given.out.mkdir(parents=True)
    for split in "train", "test":  # a quarter is for testing, and a package is on the same side in every language
        rows = [row for source, row in found.items() if (zlib.crc32(source.encode()) % 4 == 0) == (split == "test")]
        for column, name in enumerate(("raw_texts", "labels")):
            (given.out / f"{split}_{name}.txt").write_text("".join(row[column] + "\n" for row in rows), "utf-8")
        print(f"{split}: {len(rows):,} documents")


if __name__ == "__main__":
    main()
