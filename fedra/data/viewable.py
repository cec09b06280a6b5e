"""The methods with which a user, on the driver, makes views of `ClientData` and of held data."""

import abc
import copy
import datetime
import numbers
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from fedra.data import seeds, views
from fedra.data.arrangement import member_type, rows_type
from fedra.data.row_maps import RowFunction
from fedra.data.schemas import Schemas
from fedra.data.tables import column_types, date_cells, derivations
from fedra.data.tables.headings import fold
from fedra.data.views import Scalar, View
from fedra.errors import DataError
from fedra.types import CLIENTS, FederatedType, Type
from fedra.values.client_sources import ClientSource

Key = str | int
Selection = Key | Sequence["Selection"] | Mapping[str, "Selection"]


class Viewable(ClientSource):
    """A dataset of several clients. Each method gives a new, lazy view and copies no data.

    Columns always go by their original names. Whatever the order of the calls, missing values are
    filled and dropped first, then rows are filtered, categories encoded and columns selected.
    Only `take`, `split` and `derive` heed the order. The first two choose among the rows that are
    left by then.
    """

    _view: View
    _maps: tuple[RowFunction, ...] = ()

    @property
    def type_signature(self) -> FederatedType:
        """The type that the data has when none is declared. Workers tell that of held data."""
        arrangement = self._view.arrangement
        rows = rows_type(self._row_type(), arrangement)
        for function in self._maps:
            rows = function._type_after_map(rows)
        return FederatedType(member_type(rows, arrangement), CLIENTS)

    def select(self, /, *columns: Selection, **named: Selection) -> Self:
        """Chooses columns, by name or by position. A list of columns becomes a matrix.

        `select("age")` gives a vector, `select(["age", "bmi"], "outcome")` a tuple of a matrix and
        a vector, and `select(x=["age", "bmi"], y="outcome")` a named struct of the same. A dict
        nests a struct, as in `select(x={"image": "pixels", "facts": ["age", "bmi"]}, y="label")`.
        """
        if self._maps:
            raise DataError("select() chooses what map() gets. Call it before map().")
        if self._view.preparation.layout is not None:
            raise DataError("Columns are selected already. Call select() once, with all of them.")
        children = tuple(map(_layout_of, [*columns, *named.values()]))
        if not children:
            raise DataError("select() needs at least one column.")
        group = views.Group((None,) * len(columns) + tuple(named), children)
        return self._prepared(layout=children[0] if group.names == (None,) else group)

    def declare(self, types: Any = None, /, **named: Any) -> Self:
        """Says what type to read columns as, whatever their cells look like at each site.

        Write `declare(age="float32", zip="str")`, or pass a dict. `declare("float32")` is for every
        selected column that is not encoded and has no type of its own. A type is a dtype, `date`,
        `datetime` or `time`. A computation gets those three in days: dates since 1970-01-01, and
        times since midnight.
        """
        given = (
            dict(types) if isinstance(types, Mapping) else {} if types is None else {None: types}
        )
        added = tuple(
            views.Declaration(
                None if column is None else str(column), column_types.type_named(each)
            )
            for column, each in (given | named).items()
        )
        if not added:
            raise DataError("declare() needs at least one type.")
        return self._prepared(declarations=self._view.preparation.declarations + added)

    def derive(self, name: str, function: Any, *columns: Key) -> Self:
        """Adds a column that array code makes from others, such as `lambda kg, m: kg / m**2`.

        The new column can be selected, filtered by and used in statistics like any other. It is
        missing where one of its inputs is, or where the function gives NaN.

        Args:
            function: A plain function or an `array_computation`, which works entry by entry. It
                gets each column as float64, unless it or an earlier `declare` gives another dtype.
                Of a column that was encoded earlier, it gets the codes.
            columns: What to pass it. By default, the columns that its parameters are named after.
        """
        steps = self._view.preparation
        declared = {
            fold(each.column): column_types.dtype_of(each.type)
            for each in steps.declarations
            if each.column is not None and each.type not in ("str", *date_cells.KINDS)
        }
        given = list(map(str, columns))
        derivation = derivations.leaves().derivation_of(str(name), function, given, declared)
        derivation = attrs.evolve(derivation, encodings=steps.encodings)
        return self._prepared(derivations=(*steps.derivations, derivation))

    def schema(self) -> Schemas:
        """What each column of the whole dataset holds at each site. It prints side by side.

        `schema()[site][column]` is one type, and `differences` lists the columns that differ.
        """
        return Schemas(self._schemas())

    def filter(self, column: Key, comparison: views.Comparison, value: Any) -> Self:
        """Keeps the rows that pass a test, such as `filter("age", ">=", 18)`.

        The comparisons are `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` and `not in`. The value says how
        to compare: as numbers, as dates if it is one or is written like "2020-01-31", or else as
        text, without regard to case or surrounding spaces. A client with no rows left is still a
        client.
        """
        comparisons = typing.get_args(views.Comparison)
        if comparison not in comparisons:
            raise DataError(f"{comparison!r} is not a comparison. Use one of {comparisons}.")
        values = _scalars(value) if comparison.endswith("in") else (_scalar(value),)
        test = views.Filter(str(column), comparison, values)
        return self._prepared(filters=(*self._view.preparation.filters, test))

    def drop_missing(self, *columns: Key) -> Self:
        """Leaves out rows that lack a value in these columns, or else in any that is used."""
        drops = tuple(map(str, columns)) or (None,)
        return self._prepared(drops=self._view.preparation.drops + drops)

    def fill_missing(self, value: Scalar | Mapping[str, Scalar]) -> Self:
        """Replaces missing values with `value`, or with the value that it gives for each column."""
        if isinstance(value, Mapping):
            fills = tuple(views.Fill(str(column), _scalar(v)) for column, v in value.items())
        else:
            fills = (views.Fill(None, _scalar(value)),)
        return self._prepared(fills=self._view.preparation.fills + fills)

    def encode(self, column: Key, levels: Iterable[Scalar], *, one_hot: bool = False) -> Self:
        """Replaces each category by its position in `levels`, or by a one-hot row.

        A category that is not among the levels is an error.
        """
        encoding = views.Encoding(str(column), _scalars(levels), bool(one_hot))
        if not encoding.levels or len(set(encoding.levels)) < len(encoding.levels):
            raise DataError(f"The levels of {column!r} must be distinct, and at least one.")
        return self._prepared(encodings=(*self._view.preparation.encodings, encoding))

    def pad(
        self, column: Key, value: float = 0, *, mask: str | None = None, length: int | None = None
    ) -> Self:
        """Fills up the rows of a column, which may differ in length, with `value`.

        Args:
            mask: The name of a new column, which is true at the row's own entries.
            length: The length of every row. By default, each batch has its own: that of its longest
                row in any such column, rounded up to one of a few sizes.
        """
        if isinstance(value := _scalar(value), str):  # type: ignore[assignment]
            raise DataError(f"pad() fills rows with a number, not with {value!r:.80}.")
        length = None if length is None else _whole_number(length, "length", 1)
        padding = views.Padding(str(column), value, None if mask is None else str(mask), length)
        paddings = self._view.preparation.paddings
        if padding.column in (each.column for each in paddings):
            raise DataError(f"Column {column!r} is padded already. Call pad() once for a column.")
        return self._prepared(paddings=(*paddings, padding))

    def take(self, count: int) -> Self:
        """Keeps each client's first `count` rows, or after `shuffle` that many at random."""
        seed = self._view.arrangement.shuffle_seed
        return self._of_rows(
            views.Take(self._so_far("take"), _whole_number(count, "count", 0), seed)
        )

    def split(self, fraction: float, *, seed: seeds.Seed = None) -> tuple[Self, Self]:
        """Divides each client's rows at random into two views. The first gets `fraction` of them.

        Their number is rounded to the nearest. No later step can put a row into both views.
        """
        if not isinstance(fraction, numbers.Real) or not 0 <= fraction <= 1:
            raise DataError(f"The fraction must be a number from 0 to 1, not {fraction!r:.80}.")
        # Another key than that of a shuffle with the same seed.
        key = seeds.to_seed((seeds.to_seed(seed), 2))
        first = views.Split(self._so_far("split"), float(fraction), key, is_first=True)
        return self._of_rows(first), self._of_rows(attrs.evolve(first, is_first=False))

    def map(self, computation: RowFunction) -> Self:
        """Passes each batch through a computation, or all of a client's rows if there are none.

        That happens last, wherever the client runs, as part of the program that gets the view. If
        the computation's decorator has no types, its random draws differ by client, batch and round
        of training, and repeat from run to run. JAX code gets its key in a parameter `seed`.
        """
        if not isinstance(computation, RowFunction):
            raise DataError(
                f"map() takes a computation, not {computation!r:.80}. Decorate the function with "
                "fd.array_computation, fd.torch_computation, fd.jax_computation or "
                "fd.tf_computation."
            )
        data = copy.copy(self)
        data._maps = (*self._maps, computation)
        return data

    def sample(
        self, count: int | None = None, *, rate: float | None = None, seed: seeds.Seed = None
    ) -> Self:
        """Draws `count` clients without replacement, or each client with probability `rate`.

        The draw depends only on the seed and the clients' ids, so it is the same however they are
        ordered or spread over workers. For a fresh cohort each round, pass `seed=(seed, round)`.
        """
        if rate is None:
            return self._chosen(views.Sample(_whole_number(count, "count", 0), seeds.to_seed(seed)))
        if count is not None or not 0 <= rate <= 1:
            raise DataError("sample() takes either a count, or a rate from 0 to 1.")
        key = seeds.secret_key() if seed is None else seeds.to_seed(seed)
        return self._chosen(views.PoissonSample(float(rate), key, is_secret=seed is None))

    def subset(self, ids: Iterable[int | str]) -> Self:
        """Keeps the clients that have these ids."""
        return self._chosen(views.Subset(distinct_ids(ids, "subset")))

    def shuffle(self, seed: seeds.Seed = None) -> Self:
        """Puts each client's rows in a random order, which differs by client and by epoch."""
        if self._view.arrangement.batch_size is not None:
            raise DataError("shuffle() mixes rows, not batches. Call it before batch().")
        return self._arranged(shuffle_seed=seeds.to_seed(seed))

    def batch(
        self, size: int, *, drop_remainder: bool = False, steps: int | tuple[int, int] | None = None
    ) -> Self:
        """Turns each client's rows into a sequence of batches. An epoch's last may be shorter.

        With `steps`, each client that has rows gets that many batches, in as many epochs as that
        takes. With a pair, each client gets a random number from the first to the second.
        """
        if self._view.arrangement.batch_size is not None:
            raise DataError("The rows are batched already. Call batch() once.")
        size = _whole_number(size, "batch size", 1)
        bounds = None if steps is None else _range_of(steps)
        data = self._arranged(batch_size=size, drop_remainder=bool(drop_remainder), steps=bounds)
        return data._require_steps_or_epochs()

    def repeat(self, epochs: int) -> Self:
        """Goes over each client's rows several times. No batch spans two epochs."""
        epochs = self._view.arrangement.epochs * _whole_number(epochs, "epochs", 1)
        return self._arranged(epochs=epochs)._require_steps_or_epochs()

    @abc.abstractmethod
    def _schemas(self) -> dict[str, dict[str, str]]:
        """The schema of the table at each site."""

    @abc.abstractmethod
    def _row_type(self) -> Type:
        """The type of one prepared row, before any map."""

    @abc.abstractmethod
    def _bind_rows(self, member: Type, where: str) -> Any:
        """What `_bind` gives for a view that has no maps."""

    def _bind(self, member: Type, where: str) -> Any:
        return Mapped(self, where) if self._maps else self._bind_rows(member, where)

    def _before_maps(self) -> Self:
        """The view that the maps are applied to, in which each batch comes with a seed."""
        data = self._arranged(has_seeds=True)
        data._maps = ()
        return data

    def _require_steps_or_epochs(self) -> Self:
        if self._view.arrangement.steps is not None and self._view.arrangement.epochs > 1:
            raise DataError("The steps take as many epochs as they need. Give only one of the two.")
        return self

    def _so_far(self, method: str) -> views.Preparation:
        """The steps that decide which rows there are at this point, for `take` or `split`."""
        arrangement = self._view.arrangement
        if arrangement.batch_size is not None or arrangement.epochs > 1:
            raise DataError(f"{method}() chooses rows. Call it before batch() and repeat().")
        return attrs.evolve(self._view.preparation, encodings=(), row_choices=())

    def _of_rows(self, choice: views.RowChoice) -> Self:
        if None in choice.among.drops and choice.among.layout is None:
            raise DataError(
                "drop_missing() looks at the columns that are used, which are not known yet. "
                "Name its columns, or call select() before take() and split()."
            )
        return self._prepared(row_choices=(*self._view.preparation.row_choices, choice))

    def _with_view(self, view: View) -> Self:
        data = copy.copy(self)
        data._view = view
        return data

    def _prepared(self, **changes: Any) -> Self:
        preparation = attrs.evolve(self._view.preparation, **changes)
        return self._with_view(attrs.evolve(self._view, preparation=preparation))

    def _chosen(self, choice: views.Choice) -> Self:
        return self._with_view(attrs.evolve(self._view, choices=(*self._view.choices, choice)))

    def _arranged(self, **changes: Any) -> Self:
        arrangement = attrs.evolve(self._view.arrangement, **changes)
        return self._with_view(attrs.evolve(self._view, arrangement=arrangement))


@attrs.frozen
class Mapped:
    """A view with maps, as part of an argument, until its maps are made part of the program.

    Attributes:
        where: What an error calls the argument.
    """

    data: Viewable
    where: str

    def pack(self, member: Type) -> list[np.ndarray]:
        raise DataError("A view with a map has values only in a call. Pass list(view) instead.")


def distinct_ids(ids: Any, method: str) -> tuple[int | str, ...]:
    chosen = _scalars(ids)
    if not {int, str}.issuperset(map(type, chosen)) or len(set(chosen)) < len(chosen):
        raise DataError(f"{method}() takes distinct ids, each an integer or a string.")
    return typing.cast("tuple[int | str, ...]", chosen)


def _layout_of(columns: Selection) -> views.Layout:
    if isinstance(columns, str | int | np.integer):
        return views.Single(str(columns))
    if isinstance(columns, Mapping) and columns:
        return views.Group(tuple(map(str, columns)), tuple(map(_layout_of, columns.values())))
    if isinstance(columns, tuple | list) and any(
        isinstance(x, tuple | list | dict) for x in columns
    ):
        return views.Group((None,) * len(columns), tuple(map(_layout_of, columns)))
    names = tuple(map(str, _scalars(columns)))
    if not names:
        raise DataError("A matrix needs at least one column.")
    return views.Matrix(names)


def _range_of(steps: Any) -> tuple[int, int]:
    least, most = steps if isinstance(steps, tuple | list) and len(steps) == 2 else (steps, steps)
    least = _whole_number(least, "number of steps", 1)
    return least, _whole_number(most, "greatest number of steps", least)


def _scalar(value: Any) -> Scalar:
    if isinstance(value, np.datetime64) and not np.isnat(value):
        return str(np.datetime_as_string(value, "D" if value.dtype == "M8[D]" else "us"))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Scalar):
        raise DataError(f"Expected a number, a bool, a string or a date, but got {value!r:.80}.")
    return value


def _scalars(values: Any) -> tuple[Scalar, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise DataError(f"Expected a list, but got {values!r:.80}.")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu":
        return tuple(values.tolist())
    return tuple(map(_scalar, values))


def _whole_number(number: Any, what: str, least: int) -> int:
    if not isinstance(number, int | np.integer) or number < least:
        raise DataError(f"The {what} must be a whole number from {least} up, not {number!r}.")
    return int(number)
