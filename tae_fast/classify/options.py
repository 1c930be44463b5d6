"""The ranges of values that options take, and the check of a value against one."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, NamedTuple

from tae_fast.classify.errors import SettingError


class Range(NamedTuple):
    """The values that an option takes.

    Attributes:
        kind: Their type.
        allows: Whether a value of that type is in the range.
        expected: The range in words, for error messages.
        choices: The values that the command line offers, if they are a fixed set.
    """

    kind: type
    allows: Callable[[Any], bool]
    expected: str
    choices: Collection[str] | None = None

    def check(self, name: str, value: Any) -> Any:
        """The value of the option `name` as a plain `kind`, which JSON can store. Raises an error if it is no such."""
        if getattr(value, "ndim", None) == 0:  # A search over options draws them from arrays, as NumPy's scalars.
            value = value.item()
        family = {int: Integral, float: Real}.get(self.kind, self.kind)
        if isinstance(value, family) and isinstance(value, bool) == (self.kind is bool) and self.allows(value):
            return self.kind(value)
        raise SettingError(f"expected {self.expected}, not {value!r}, for {{}}", name)


def one_of(*choices: str, stored: Collection[str] = ()) -> Range:
    """A fixed set of strings. Those in `stored` are allowed for the old models that have them, but not offered."""
    return Range(str, {*choices, *stored}.__contains__, "one of " + ", ".join(choices), choices)


COUNT = Range(int, lambda value: 1 <= value < 2**31, "a whole number of 1 or more")
WHOLE = Range(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2^63 - 1")
POSITIVE = Range(float, lambda value: 0 < value < math.inf, "a number above 0")
AMOUNT = Range(float, lambda value: 0 <= value < math.inf, "a number of 0 or more")
NUMBER = Range(float, math.isfinite, "a number")
FRACTION = Range(float, lambda value: 0 <= value < 1, "a number from 0 to below 1")
PROBABILITY = Range(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
SWITCH = Range(bool, lambda value: True, "True or False")
NAME = Range(str, lambda value: True, "a name or a folder")
