"""The methods with which a user, on the driver, makes views of `ClientData` and of held data."""

import copy
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from fedra.data import seeds, views
from fedra.data.views import Scalar, View
from fedra.errors import DataError
from fedra.values.client_sources import ClientSource

Key = str | int


class Viewable(ClientSource):
    """A dataset of several clients. Each method gives a new, lazy view and copies no data.

    Columns always go by their original names. Whatever the order of the calls, missing values are
    filled and dropped first, then rows are filtered, categories encoded and columns selected.
    """

    _view: View

    def select(self, /, *columns: Key | Sequence[Key], **named: Key | Sequence[Key]) -> Self:
        """Chooses columns, by name or by position. A list of columns becomes a matrix.

        `select("age")` gives a vector, `select(["age", "bmi"], "outcome")` a tuple of a matrix and
        a vector, and `select(x=["age", "bmi"], y="outcome")` a named struct of the same.
        """
        if self._view.preparation.layout is not None:
            raise DataError("Columns are selected already. Call select() once, with all of them.")
        children = tuple(map(_layout_of, [*columns, *named.values()]))
        if not children:
            raise DataError("select() needs at least one column.")
        group = views.Group((None,) * len(columns) + tuple(named), children)
        return self._prepared(layout=children[0] if group.names == (None,) else group)

    def filter(self, column: Key, comparison: views.Comparison, value: Any) -> Self:
        """Keeps the rows that pass a test, such as `filter("age", ">=", 18)`.

        The comparisons are `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` and `not in`. Text is compared
        without regard to case or surrounding spaces. A client with no rows left is still a client.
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
        chosen = _scalars(ids)
        if not {int, str}.issuperset(map(type, chosen)) or len(set(chosen)) < len(chosen):
            raise DataError("subset() takes distinct ids, each an integer or a string.")
        return self._chosen(views.Subset(typing.cast("tuple[int | str, ...]", chosen)))

    def shuffle(self, seed: seeds.Seed = None) -> Self:
        """Puts each client's rows in a random order, which differs by client and by epoch."""
        if self._view.arrangement.batch_size is not None:
            raise DataError("shuffle() mixes rows, not batches. Call it before batch().")
        return self._arranged(shuffle_seed=seeds.to_seed(seed))

    def batch(self, size: int, *, drop_remainder: bool = False) -> Self:
        """Turns each client's rows into a sequence of batches. The last may be shorter."""
        if self._view.arrangement.batch_size is not None:
            raise DataError("The rows are batched already. Call batch() once.")
        size = _whole_number(size, "batch size", 1)
        return self._arranged(batch_size=size, drop_remainder=bool(drop_remainder))

    def repeat(self, epochs: int) -> Self:
        """Goes over each client's rows several times. No batch spans two epochs."""
        return self._arranged(
            epochs=self._view.arrangement.epochs * _whole_number(epochs, "epochs", 1)
        )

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


def _layout_of(columns: Key | Sequence[Key]) -> views.Layout:
    if isinstance(columns, str | int | np.integer):
        return views.Single(str(columns))
    names = tuple(map(str, _scalars(columns)))
    if not names:
        raise DataError("A matrix needs at least one column.")
    return views.Matrix(names)


def _scalar(value: Any) -> Scalar:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, Scalar):
        raise DataError(f"Expected a number, a bool or a string, but got {value!r:.80}.")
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
