"""Makes a column's levels, on the driver, from the ways in which the sites spell them."""

import collections
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs

from fedra.data.tables import date_cells, number_cells
from fedra.data.tables.headings import fold
from fedra.data.views import Scalar
from fedra.errors import DataError

ADVICE = (
    "If it holds numbers or dates, declare() it as such, and the error will name the site at which "
    "a value is not one. schema() shows where it is text."
)


@attrs.frozen
class Categories:
    """The levels of a column, in the order of their codes."""

    levels: tuple[Scalar, ...]

    def __len__(self) -> int:
        return len(self.levels)

    def position_of(self, level: Scalar, column: str) -> int:
        for position, own in enumerate(self.levels):
            if own == level or fold(str(own)) == fold(str(level)):
                return position
        raise DataError(
            f"Column {column!r} has no level {level!r}.", detail=f"It has {self.levels}."
        )


def of_spellings(
    column: str, counts: Mapping[str, int], *, is_text: bool, is_asked: bool
) -> Categories:
    """Numbers in their order, or else text in its order. Of spellings, the commonest is shown.

    Args:
        is_text: Whether the column is declared as text.
        is_asked: Whether the user has said that it is categorical.
    """
    truths = [text for text in counts if number_cells.TRUTH.matches(text.encode())]
    numbers = [text for text in counts if number_cells.PLAIN_NUMBER.matches(text.encode())]
    is_numeric = len(truths) + len(numbers) == len(counts) and "nan" not in map(fold, counts)
    if not is_text and truths and is_numeric and set(map(_number_of, counts)) <= {0, 1}:
        return Categories(tuple(sorted({bool(_number_of(text)) for text in counts})))
    if not (is_text or is_asked) and 2 * sum(map(_is_like_a_value, counts)) >= len(counts) > 0:
        raise DataError(
            f"Column {column!r} is text, but much of it looks like numbers or dates. If it holds "
            f"categories, declare() it as str. {ADVICE}"
        )
    # Digits beyond what a number holds exactly are a code.
    if is_text or not is_numeric or any(text.isdigit() and len(text) > 15 for text in counts):
        spellings = _grouped(counts, fold).values()
        shown = [max(own, key=counts.__getitem__) for own in spellings]
        # The order is that of pandas, unless it would turn on which spelling happens to be shown.
        return Categories(tuple(sorted(shown, key=str if len(shown) == len(counts) else fold)))
    by_number = _grouped(counts, _number_of)
    for spellings_of_one in by_number.values():
        if len({re.sub(r"\.0*$", "", fold(text)) for text in spellings_of_one}) > 1:
            raise DataError(
                f"Column {column!r} has categories that differ as text but are equal as numbers. "
                "To say which is meant, declare() it as str or as float64.",
                detail=f"They include {spellings_of_one}.",
            )
    return Categories(tuple(sorted(by_number)))


def _grouped(counts: Mapping[str, int], key: Callable[[str], Hashable]) -> dict[Any, list[str]]:
    groups = collections.defaultdict(list)
    for text in sorted(counts):
        groups[key(text)].append(text)
    return groups


def _number_of(text: str) -> float | int | None:
    whole = number_cells.number_in(text.encode(), "int64")
    return number_cells.number_in(text.encode()) if whole is None else whole


def _is_like_a_value(text: str) -> bool:
    digits = text.replace(",", "").replace(".", "").encode()
    return bool(number_cells.NUMBER.matches(digits) or date_cells.kind_of_value(text))
