"""Combines the metrics of batches and clients, so that they equal the metrics of the pooled rows.

The driver traces this code into both client and server steps, and also runs it on NumPy arrays.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np


class Pooling(enum.Enum):
    """A way to combine the variables of a metric across batches and clients."""

    SUM = enum.auto()
    """The changes that the batches make to the variables are added up."""
    MEAN = enum.auto()
    """The metric averages one number for each batch, so each batch is weighted by its rows."""
    ONE_CLIENT = enum.auto()
    """The variables can be carried from batch to batch, but not added up, as with a maximum."""
    ONE_BATCH = enum.auto()
    """The metric is right only for a single batch, as with a correlation across its rows."""

    @property
    def is_additive(self) -> bool:
        return self in (Pooling.SUM, Pooling.MEAN)


class Limit(NamedTuple):
    """A case in which a metric would differ from that of the pooled rows.

    Attributes:
        is_exceeded: A function of the sums, and of the numbers of clients and of batches.
        is_of_loss: Whether the metric is a loss. A loss is still reported, with a warning, so that
            training can go on. Any other metric raises an error.
    """

    name: str
    message: str
    is_exceeded: Callable[[Sequence[Any], Any, Any], Any]
    is_of_loss: bool = False


@attrs.frozen(eq=False, slots=False)
class MetricSums:
    """The rules for keeping a model's metric variables as float64 sums, which clients can add up.

    If a variable is additive, each batch updates it from its initial value, and only the change is
    added to its sum. So the initial value is counted once, and a float32 count does not stall at
    2**24.

    Attributes:
        initial_values: The value of each variable before any batch.
        positions_of: For each reported name, the positions of its variables. A loss has none.
        poolings: For each reported name, how its variables are combined.
    """

    initial_values: tuple[np.ndarray, ...]
    positions_of: Mapping[str, tuple[int, ...]]
    poolings: Mapping[str, Pooling]

    @functools.cached_property
    def _variables(self) -> list[tuple[np.ndarray, Pooling]]:
        found = {i: self.poolings[name] for name, own in self.positions_of.items() for i in own}
        return [
            (initial, found.get(i, Pooling.SUM)) for i, initial in enumerate(self.initial_values)
        ]

    @property
    def zero_sums(self) -> tuple[np.ndarray, ...]:
        return tuple(
            np.zeros(initial.shape) if pooling.is_additive else initial.astype(np.float64)
            for initial, pooling in self._variables
        )

    def before_batch(self, sums: Sequence[Any]) -> list[Any]:
        """The values of the variables that a batch is to update."""
        return [
            initial if pooling.is_additive else total.astype(initial.dtype)
            for total, (initial, pooling) in zip(sums, self._variables, strict=True)
        ]

    def after_batch(self, sums: Sequence[Any], values: Sequence[Any], rows: Any) -> tuple[Any, ...]:
        """The new sums, given the `values` of the variables after a batch of `rows` rows."""
        following = []
        for total, value, (initial, pooling) in zip(sums, values, self._variables, strict=True):
            wide = value.astype(np.float64)
            if pooling.is_additive:
                change = wide - initial.astype(np.float64) if initial.any() else wide
                wide = total + (rows * change if pooling is Pooling.MEAN else change)
            following.append(wide)
        return tuple(following)

    def pooled(self, sums: Sequence[Any]) -> list[Any]:
        """The values that the variables would have after all the rows."""
        values = []
        for total, (initial, pooling) in zip(sums, self._variables, strict=True):
            wide = total
            if pooling.is_additive and initial.any():
                wide = total + initial.astype(np.float64)
            values.append(wide.astype(initial.dtype))
        return values

    @functools.cached_property
    def limits(self) -> list[Limit]:
        limits = []
        for name, pooling in self.poolings.items():
            own = self.positions_of[name]
            if pooling is Pooling.ONE_CLIENT:
                limits.append(_one_client_only(name))
            elif pooling is Pooling.ONE_BATCH:
                limits.append(_one_batch_only(name) if own else _loss_of_whole_batches(name))
            for position in own:
                dtype = self.initial_values[position].dtype
                if dtype.kind in "iu" and dtype.itemsize < 8:
                    limits.append(_must_fit(name, position, dtype))
        return limits


def _one_client_only(name: str) -> Limit:
    return Limit(
        name,
        f"The metric {name!r} cannot be reported for several clients together, since its variables "
        "are not sums over the rows. Have it keep sums, such as a total and a count, or get it for "
        "each client with fed_eval(...).per_client.",
        lambda _sums, clients, _batches: clients > 1,
    )


def _one_batch_only(name: str) -> Limit:
    return Limit(
        name,
        f"The metric {name!r} is a statistic of a whole batch, so its value for all the rows does "
        "not follow from those of several batches. Use one that is a mean of a value for each row, "
        "or a Keras metric that keeps sums, such as RootMeanSquaredError or F1Score.",
        lambda _sums, _clients, batches: batches > 1,
    )


def _loss_of_whole_batches(name: str) -> Limit:
    return Limit(
        name,
        f"What is reported as {name!r} depends on how the rows are batched, and is not the value "
        "for all the rows at once. The loss is a statistic of a whole batch, not a mean over rows. "
        "If it is a mean over something else, such as tokens, return fd.learning.counted(loss, n).",
        lambda _sums, _clients, batches: batches > 1,
        is_of_loss=True,
    )


def _must_fit(name: str, position: int, dtype: np.dtype) -> Limit:
    return Limit(
        name,
        f"The counts of the metric {name!r} do not fit {dtype}. Make it with dtype='int64'.",
        lambda sums, *_: abs(sums[position]).sum() > float(np.iinfo(dtype).max),
    )
