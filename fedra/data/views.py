"""Descriptions of how to select, prepare and batch clients' data.

They hold no data, so the driver can send them to the workers that have the rows.
"""

from __future__ import annotations

from typing import ClassVar, Literal

import attrs
from attrs import validators

from fedra.types import TensorType

Scalar = bool | int | float | str
Comparison = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]


def _with_classes(scalars: Scalar | tuple[Scalar, ...]) -> object:
    """A key for comparing steps. Python takes 1, 1.0 and True as equal, but a table does not."""
    return scalars, tuple(map(type, scalars)) if isinstance(scalars, tuple) else type(scalars)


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


@attrs.frozen
class Spelled:
    """The layout of a column's text as numbers, from which array code can find its categories.

    A row is the UTF-8 of its value, filled up with zeros, as little-endian words.
    """

    BYTES: ClassVar[int] = 96
    row_type: ClassVar[TensorType] = TensorType("int64", [BYTES // 8])

    spelled: str


@attrs.frozen
class Complete:
    """The layout that tells of each row only whether it has a value in each of some columns."""

    row_type: ClassVar[TensorType] = TensorType("bool")

    complete: tuple[str, ...] = attrs.field(validator=validators.min_len(1))


Layout = Single | Matrix | Group | Spelled | Complete


@attrs.frozen
class Declaration:
    """The type that a column is read as: the name of a dtype, or date, datetime or time."""

    column: str | None  # None stands for every column that is selected, and not encoded.
    type: str


@attrs.frozen
class Derivation:
    """A column that an array leaf makes from others.

    Attributes:
        signature: The notation of the leaf's type.
        payload: The leaf's payload, in Base64.
        encodings: Those that were given before it. They apply to its inputs.
    """

    name: str
    columns: tuple[str, ...]
    leaf_name: str
    signature: str
    payload: str
    encodings: tuple[Encoding, ...] = ()


@attrs.frozen
class Filter:
    """A test that a row must pass to be kept."""

    column: str
    comparison: Comparison
    values: tuple[Scalar, ...] = attrs.field(eq=_with_classes)


@attrs.frozen
class Fill:
    """A replacement for missing values."""

    column: str | None  # None stands for every column that is used.
    value: Scalar = attrs.field(eq=_with_classes)


@attrs.frozen
class Encoding:
    """The mapping of a column's categories to their positions in `levels`, or to one-hot rows."""

    column: str
    levels: tuple[Scalar, ...] = attrs.field(eq=_with_classes)
    one_hot: bool


@attrs.frozen
class Padding:
    """The filling up of a column's rows, to `length` or else to a length for each batch.

    Attributes:
        mask: The name of a new column that is true where the rows have values of their own.
    """

    column: str
    value: bool | int | float = attrs.field(eq=_with_classes)
    mask: str | None
    length: int | None = attrs.field(validator=validators.optional(validators.ge(1)))


@attrs.frozen
class Take:
    """A choice of each client's first rows, which are shuffled first if there is a seed.

    Attributes:
        among: The steps that came before it, less any other choices of rows.
    """

    among: Preparation
    count: int = attrs.field(validator=validators.ge(0))
    seed: int | None


@attrs.frozen
class Split:
    """A choice of a random `fraction` of each client's rows, or else of all the others."""

    among: Preparation
    fraction: float = attrs.field(validator=[validators.ge(0), validators.le(1)])
    seed: int
    is_first: bool


RowChoice = Take | Split


@attrs.frozen
class Preparation:
    """The steps that choose and clean rows and columns.

    Rows are chosen first, and padded next. Then come fills, drops and filters, first for the
    table's own columns and then for each derived one. Encodings and the layout are last.
    """

    fills: tuple[Fill, ...] = ()
    drops: tuple[str | None, ...] = ()  # None stands for every column that is used.
    filters: tuple[Filter, ...] = ()
    encodings: tuple[Encoding, ...] = ()
    layout: Layout | None = None
    row_choices: tuple[RowChoice, ...] = ()
    paddings: tuple[Padding, ...] = ()
    declarations: tuple[Declaration, ...] = ()
    derivations: tuple[Derivation, ...] = ()

    @property
    def with_earlier(self) -> list[Preparation]:
        """Itself, and the steps that its choices of rows were made among."""
        return [self, *(each for choice in self.row_choices for each in choice.among.with_earlier)]

    @property
    def all_derivations(self) -> list[Derivation]:
        return list(dict.fromkeys(each for own in self.with_earlier for each in own.derivations))

    @property
    def all_filters(self) -> list[Filter]:
        """Its own filters, and those that its choices of rows were made among."""
        return list(dict.fromkeys(test for own in self.with_earlier for test in own.filters))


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
    """The order and the batching of each client's rows.

    Attributes:
        steps: In place of epochs, the fewest and the most batches that a client gets.
        round_seed: What stands for the round of training that the view is passed to.
        has_seeds: Whether each batch comes in a pair with a seed of its own, for a `map`.
        is_poisson: Whether batches are drawn as for DP-SGD. See `poisson`.
        poisson_seed: None for draws that are secret from the driver.
        has_row_count: Whether a client's batches come in a pair with its number of rows.
    """

    shuffle_seed: int | None = None
    batch_size: int | None = attrs.field(
        default=None, validator=validators.optional(validators.ge(1))
    )
    drop_remainder: bool = False
    epochs: int = attrs.field(default=1, validator=validators.ge(1))
    steps: tuple[int, int] | None = attrs.field(default=None)
    round_seed: int = 0
    has_seeds: bool = False
    is_poisson: bool = False
    poisson_seed: int | None = None
    has_row_count: bool = False

    @steps.validator
    def _require_range(self, _: object, steps: tuple[int, int] | None) -> None:
        if steps is not None and not (self.batch_size and 1 <= steps[0] <= steps[1]):
            raise ValueError("The steps must be a range of batches, from 1 up.")

    @property
    def seeds(self) -> tuple[int, int]:
        """What the number of a client's batches follows from, and so do the batches' seeds."""
        return self.shuffle_seed or 0, self.round_seed

    @property
    def is_extended(self) -> bool:
        """Whether it has anything that Fedra's first release would ignore."""
        return self.steps is not None or self.has_seeds or self.is_poisson or self.has_row_count


@attrs.frozen
class View:
    """A whole view: which rows and columns, of which clients, and in what batches.

    Attributes:
        accepts_noise: Whether the driver knows that a site may add noise to the results.
        statistic: If the view is for a program of `fd.stats`, the text of its description.
    """

    preparation: Preparation = Preparation()
    choices: tuple[Choice, ...] = ()
    arrangement: Arrangement = Arrangement()
    accepts_noise: bool = False
    statistic: str = ""

    @property
    def chooses_rows(self) -> bool:
        """Whether a driver could use it to single out a row by its position."""
        arrangement = self.arrangement
        is_foreseen = arrangement.steps is not None or arrangement.poisson_seed is not None
        return bool(self.preparation.row_choices) or is_foreseen


def columns_in(layout: Layout) -> list[str]:
    match layout:
        case Single():
            return [layout.column]
        case Matrix():
            return list(layout.columns)
        case Spelled():
            return [layout.spelled]
        case Complete():
            return list(layout.complete)
    return [column for child in layout.children for column in columns_in(child)]
