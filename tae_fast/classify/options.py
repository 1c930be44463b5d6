"""The values that each option takes, for Python, the command line and a stored model alike."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from tae_fast.arguments import GATES
from tae_fast.classify.data.words import RULES
from tae_fast.classify.errors import SettingError
from tae_fast.classify.settings import MODELS, PRECISIONS, RECIPES


class Range(NamedTuple):
    kind: type
    allows: Callable[[Any], bool]
    expected: str

    def check(self, name: str, value: Any) -> Any:
        """`value` as a plain `kind`, which JSON can store."""
        family = {int: Integral, float: Real}.get(self.kind, self.kind)
        if isinstance(value, family) and isinstance(value, bool) == (self.kind is bool) and self.allows(value):
            return self.kind(value)
        raise SettingError(f"expected {self.expected}, not {value!r}, for {{}}", name)


def one_of(choices: Collection[str]) -> Range:
    return Range(str, choices.__contains__, "one of " + ", ".join(choices))


COUNT = Range(int, lambda value: 1 <= value < 2**31, "a whole number of 1 or more")
WHOLE = Range(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2^63 - 1")
POSITIVE = Range(float, lambda value: 0 < value < math.inf, "a number above 0")
FRACTION = Range(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
PROBABILITY = Range(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
SWITCH = Range(bool, lambda value: True, "True or False")

SETTINGS = {
    "recipe": one_of(RECIPES),
    "model": one_of(MODELS),
    "topics": COUNT,
    "per_topic": SWITCH,
    "gate": one_of(GATES),
    "attention_dim": COUNT,
    "embedding_dim": COUNT,
    "words": one_of(RULES),
    "max_length": COUNT,
    "vocabulary_size": COUNT,
    "letter_runs": WHOLE,
    "epochs": COUNT,
    "patience": WHOLE,
    "batch_size": COUNT,
    "learning_rate": POSITIVE,
    "validation_size": COUNT,
    "word_drop": FRACTION,
    "seed": WHOLE,
    "precision": one_of(PRECISIONS),
    "encoder": Range(str, lambda value: True, "a name or a folder"),
    "freeze_encoder": SWITCH,
    "encoder_learning_rate": POSITIVE,
}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are given. None stands for one that is left out."""
    for name in given:
        if name not in SETTINGS:
            raise TypeError(f"{name!r} is not an option; the settings are {', '.join(SETTINGS)}")
    return {name: SETTINGS[name].check(name, value) for name, value in given.items() if value is not None}
