"""Checks that a numeric setting of a driver or a worker is in range, and says what is allowed."""

import math
import numbers
from typing import Any

import attrs


@attrs.frozen
class Range:
    """An interval of numbers, which can also serve as an attrs validator.

    `has_least` and `has_most` say whether each end belongs to the interval.
    """

    least: float
    most: float = math.inf
    has_least: bool = True
    has_most: bool = False
    is_whole: bool = False

    def check(self, name: str, value: Any) -> Any:
        is_number = isinstance(value, numbers.Integral if self.is_whole else numbers.Real)
        if not (is_number and not isinstance(value, bool) and self._contains(value)):
            raise ValueError(f"{name} must be {self}, not {value!r:.80}.")
        return value

    def __call__(self, _: object, attribute: Any, value: Any) -> None:
        self.check(attribute.name, value)

    def __str__(self) -> str:
        kind = "a whole number" if self.is_whole else "a number"
        low = f"{'at least' if self.has_least else 'above'} {self.least:,}"
        high = f" and {'at most' if self.has_most else 'below'} {self.most:,}"
        return f"{kind} that is {low}{high if self.most < math.inf else ''}"

    def _contains(self, value: float) -> bool:
        return (
            self.least < value < self.most
            or (self.has_least and value == self.least)
            or (self.has_most and value == self.most)
        )


POSITIVE = Range(0, has_least=False)
NON_NEGATIVE = Range(0)
FRACTION = Range(0, 1)
PROBABILITY = Range(0, 1, has_most=True)
PROPER_FRACTION = Range(0, 1, has_least=False)
COUNT = Range(1, is_whole=True)
INDEX = Range(0, is_whole=True)
