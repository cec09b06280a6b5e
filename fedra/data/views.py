"""Descriptions of how to look at client data. They hold no data, so they travel freely."""

from __future__ import annotations

from typing import Literal

import attrs
from attrs import validators

Scalar = bool | int | float | str
Comparison = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]


@attrs.frozen
class Single:
    """One column, as it is."""

    column: str


@attrs.frozen
class Matrix:
    """Several columns, side by side."""

    columns: tuple[str, ...]


@attrs.frozen
class Group:
    """A struct of layouts."""

    names: tuple[str | None, ...]
    children: tuple[Layout, ...]


Layout = Single | Matrix | Group


@attrs.frozen
class Filter:
    column: str
    comparison: Comparison
    values: tuple[Scalar, ...]


@attrs.frozen
class Fill:
    column: str | None  # None is every column that is used.
    value: Scalar


@attrs.frozen
class Encoding:
    column: str
    levels: tuple[Scalar, ...]
    one_hot: bool


@attrs.frozen
class Preparation:
    """Which rows and columns to use, and how. The steps apply in the order of the fields."""

    fills: tuple[Fill, ...] = ()
    drops: tuple[str | None, ...] = ()  # None is every column that is used.
    filters: tuple[Filter, ...] = ()
    encodings: tuple[Encoding, ...] = ()
    layout: Layout | None = None


@attrs.frozen
class Sample:
    """The `count` clients whose ids draw the lowest numbers."""

    count: int = attrs.field(validator=validators.ge(0))
    seed: int


@attrs.frozen
class PoissonSample:
    """Each client with probability `rate`.

    A secret seed is the key of a cryptographic generator, and each site gets one of its own.
    """

    rate: float
    seed: int
    is_secret: bool = False


@attrs.frozen
class Subset:
    ids: tuple[int | str, ...]


Choice = Sample | PoissonSample | Subset


@attrs.frozen
class Arrangement:
    """How each client's rows are ordered and batched."""

    shuffle_seed: int | None = None
    batch_size: int | None = attrs.field(
        default=None, validator=validators.optional(validators.ge(1))
    )
    drop_remainder: bool = False
    epochs: int = attrs.field(default=1, validator=validators.ge(1))


@attrs.frozen
class View:
    preparation: Preparation = Preparation()
    choices: tuple[Choice, ...] = ()
    arrangement: Arrangement = Arrangement()


def columns_in(layout: Layout) -> list[str]:
    match layout:
        case Single():
            return [layout.column]
        case Matrix():
            return list(layout.columns)
    return [column for child in layout.children for column in columns_in(child)]
