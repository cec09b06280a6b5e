"""Descriptions of how to select, prepare and batch clients' data.

They hold no data, so the driver can send them to the workers that have the rows.
"""

from __future__ import annotations

from typing import Literal

import attrs
from attrs import validators

Scalar = bool | int | float | str
Comparison = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]


@attrs.frozen
class Single:
    """The layout of one column, as it is."""

    column: str


@attrs.frozen
class Matrix:
    """The layout of several columns side by side, as one matrix."""

    columns: tuple[str, ...]


@attrs.frozen
class Group:
    """A struct of layouts."""

    names: tuple[str | None, ...]
    children: tuple[Layout, ...]


Layout = Single | Matrix | Group


@attrs.frozen
class Filter:
    """A test that a row must pass to be kept."""

    column: str
    comparison: Comparison
    values: tuple[Scalar, ...]


@attrs.frozen
class Fill:
    """A replacement for missing values."""

    column: str | None  # None stands for every column that is used.
    value: Scalar


@attrs.frozen
class Encoding:
    """The mapping of a column's categories to their positions in `levels`, or to one-hot rows."""

    column: str
    levels: tuple[Scalar, ...]
    one_hot: bool


@attrs.frozen
class Preparation:
    """The steps that choose and clean rows and columns. They apply in the order of the fields."""

    fills: tuple[Fill, ...] = ()
    drops: tuple[str | None, ...] = ()  # None stands for every column that is used.
    filters: tuple[Filter, ...] = ()
    encodings: tuple[Encoding, ...] = ()
    layout: Layout | None = None


@attrs.frozen
class Sample:
    """A sample of fixed size: the `count` clients whose ids draw the lowest random numbers."""

    count: int = attrs.field(validator=validators.ge(0))
    seed: int


@attrs.frozen
class PoissonSample:
    """A sample that has each client with probability `rate`, independently of the others.

    A secret seed is the key of a cryptographic generator, and each site gets one of its own.
    """

    rate: float
    seed: int
    is_secret: bool = False


@attrs.frozen
class Subset:
    """A choice of clients by their ids."""

    ids: tuple[int | str, ...]


Choice = Sample | PoissonSample | Subset


@attrs.frozen
class Arrangement:
    """The order and the batching of each client's rows."""

    shuffle_seed: int | None = None
    batch_size: int | None = attrs.field(
        default=None, validator=validators.optional(validators.ge(1))
    )
    drop_remainder: bool = False
    epochs: int = attrs.field(default=1, validator=validators.ge(1))


@attrs.frozen
class View:
    """A whole view: which rows and columns, of which clients, and in what batches."""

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
