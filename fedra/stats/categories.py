"""Makes a column's levels, on the driver, from the ways in which the sites spell them."""

import collections
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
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
        if level in self.levels:  # Levels that were listed may differ only in case.
            return self.levels.index(level)
        for position, own in enumerate(self.levels):
            if fold(str(own)) == fold(str(level)):
                return position
        raise DataError(
            f"Column {column!r} has no level {level!r}.", detail=f"It has {self.levels}."
        )


def of_spellings(
    column: str,
    counts: Mapping[str, int],
    *,
    is_text: bool,
    is_asked: bool,
    is_text_at_a_site: Callable[[], bool],
) -> Categories:
    """Numbers in their order, or else text in its order. Of spellings, the commonest is shown.

    Args:
        is_text: Whether the column is declared as text.
        is_asked: Whether the user has said that it is categorical.
        is_text_at_a_site: Asks the sites, which is needed only if a number has two spellings.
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
        if not is_text:
            _require_one_spelling(column, _grouped(counts, _without_notation).values())
        return _of_text(column, counts)
    by_number = _grouped(counts, _number_of)
    # In a column of numbers, 1.0 is just how some programs write 1.
    _require_one_spelling(
        column,
        (
            spellings
            for spellings in by_number.values()
            if len(spellings) > 1
            and (len(set(map(_without_notation, spellings))) > 1 or is_text_at_a_site())
        ),
    )
    return Categories(tuple(sorted(by_number)))


def _of_text(column: str, counts: Mapping[str, int]) -> Categories:
    groups = list(_grouped(counts, fold).values())
    if merged := [spellings for spellings in groups if len(spellings) > 1]:
        advice = "List the levels with encode(), which keeps apart any that differ only in case."
        if len(groups) == 1:
            raise DataError(
                f"The categories of column {column!r} differ only in case, so they could be one "
                f"level or several. {advice}",
                detail=f"They are {merged[0]!r:.200}.",
            )
        warnings.warn(
            f"In column {column!r}, spellings that differ only in case count as one level: "
            f"{merged!r:.200}. {advice}",
            stacklevel=1,
        )
    shown = [max(spellings, key=counts.__getitem__) for spellings in groups]
    # The order is that of pandas, unless it would turn on which spelling happens to be shown.
    return Categories(tuple(sorted(shown, key=fold if merged else str)))


def _require_one_spelling(column: str, numbers: Iterable[list[str]]) -> None:
    for spellings in numbers:
        if len(set(map(fold, spellings))) > 1:
            raise DataError(
                f"Column {column!r} has categories that differ as text but are equal as numbers. "
                "To say which is meant, declare() it as str or, once any words are filtered out, "
                "as float64.",
                detail=f"They include {spellings}.",
            )


def _without_notation(text: str) -> str:
    """A number without what only its file decides: the decimal mark, and decimals that are zero."""
    plain = fold(text).replace(",", ".")
    is_number = number_cells.PLAIN_NUMBER.matches(plain.encode())
    return re.sub(r"\.0*$", "", plain) if is_number else text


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
