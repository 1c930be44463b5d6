"""How the manifest of each older version of the model folder becomes one of the next version."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tae_fast.classify.data.vocabulary import FIRST_WORD
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.settings import Settings

Manifest = dict[str, Any]
ROW_ORDER = "row_order"  # A migration that moves the embedding's rows lists their old places under this key.


def _from_version_1(old: Manifest) -> Manifest:
    return {"settings": {**old["settings"], "words": "version-1"}, "threshold": None, "runs": []}


def _from_version_2(old: Manifest) -> Manifest:
    return {
        "settings": asdict(Settings()) | old["settings"],  # The default of a newer setting is the older behaviour.
        "calibration": list(Calibration.curve),
        "precisions": [],
        "rarities": [],
        "label_rule": None,
    }


def _from_version_3(old: Manifest) -> Manifest:
    """A run with a "rehearsal" added documents to another model. It predicts as any other, but cannot be resumed."""
    run = dict(old["run"])
    rehearsal = run.pop("rehearsal", None)
    settings = {**old["settings"], "copies_together": False}
    settings.pop("snapshots", None)
    if settings["words"] != "version-1":  # The model keeps the rules by which it split its texts into words.
        settings["words"] = f"version-3-{settings['words']}"
    return {
        "run": run,
        "settings": settings,
        "precisions": [],  # Version 3 chose these thresholds by an unsound bound, so they are withdrawn.
        "resume": None if rehearsal else old["resume"],
        "label_names": {},
        **_in_alphabetical_order(old),
    }


def _in_alphabetical_order(old: Manifest) -> Manifest:
    """Words of equal count were stored in the order of the texts, which saving the model again must not pass on."""
    words, ngrams, idf = old["words"], old["runs"], old["rarities"]
    if not words:  # A pretrained encoder has its own vocabulary.
        return {}
    if len(idf) not in (0, len(words)):
        raise ValueError("'rarities' must have a number for each word")
    word_order, ngram_order = (sorted(range(len(each)), key=each.__getitem__) for each in (words, ngrams))
    first_ngram = FIRST_WORD + len(words)
    return {
        "words": sorted(words),
        "runs": sorted(ngrams),
        "rarities": idf and [idf[place] for place in word_order],
        ROW_ORDER: [
            *range(FIRST_WORD),
            *(FIRST_WORD + place for place in word_order),
            *(first_ngram + place for place in ngram_order),
        ],
    }


# For each old version, the function gives the entries that the next version adds or changes.
MIGRATIONS: dict[int, Callable[[Manifest], Manifest]] = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}
