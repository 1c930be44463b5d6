"""`start_from` beside training afresh on everything.

python bench/continuing.py CORPUS [OTHER]

With OTHER, its documents are the new ones. Without, they are those of CORPUS that have any of an eighth of its labels.
"""

import random
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from statistics import mean

from accuracy_runs import splits
from tae_fast.classify import fit


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("other", type=Path, nargs="?", metavar="OTHER")
    given = parser.parse_args()
    old = [list(zip(part.texts, part.labels, strict=True)) for part in splits(given.corpus)]
    if given.other:
        new = [list(zip(part.texts, part.labels, strict=True)) for part in splits(given.other)]
    else:
        names = sorted(splits(given.corpus)[0].label_set())
        fresh = set(random.Random(0).sample(names, len(names) // 8))
        new, old = ([[d for d in part if fresh.isdisjoint(d[1]) == kind] for part in old] for kind in (False, True))

    def row(name, documents, **options):
        began = time.process_time()
        model = fit(*zip(*documents, strict=True), progress=False, **options)
        seconds, shares = time.process_time() - began, []
        for texts, truth in (zip(*kind[1], strict=True) for kind in (old, new)):
            shares.append(mean(found.labels[0] in own for found, own in zip(model.predict(texts), truth, strict=True)))
        print(
            f"{name:8}{len(documents):7,} documents: P@1 old {shares[0]:.1%}, new {shares[1]:.1%}; {seconds:.0f} CPU s"
        )
        return model

    row("added", new[0], start_from=row("before", old[0]))
    row("afresh", old[0] + new[0])


if __name__ == "__main__":
    main()
