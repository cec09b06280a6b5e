"""Puts the metrics of batches and clients together, so that they equal those of the pooled rows."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf


class Pooling(enum.Enum):
    """How the variables of a metric are put together."""

    SUM = enum.auto()
    """What each batch adds to them is added up."""
    MEAN = enum.auto()
    """The metric averages one number for each batch, so each batch is weighted by its rows."""
    ONE_CLIENT = enum.auto()
    """They can be carried from batch to batch, but not added up, as with a maximum."""
    ONE_BATCH = enum.auto()
    """The metric is right only for a single batch, as with a correlation across its rows."""

    @property
    def is_additive(self) -> bool:
        return self in (Pooling.SUM, Pooling.MEAN)


class Limit(NamedTuple):
    """A case in which a metric would differ from that of the pooled rows.

    Attributes:
        is_exceeded: A function of the sums, and of the numbers of clients and of batches.
        is_of_loss: A loss is reported all the same, with a warning, so that training can go on.
    """

    name: str
    message: str
    is_exceeded: Callable[[Sequence[tf.Tensor], tf.Tensor, tf.Tensor], tf.Tensor]
    is_of_loss: bool = False


@attrs.frozen(eq=False, slots=False)
class Tallies:
    """Keeps the variables of a model's metrics as float64 sums, which clients can add up.

    Where it can, each batch updates the variables from their starts, and only the change is kept.
    So a start is counted once, and a float32 count does not stall at 2**24.

    Attributes:
        starts: The value of each variable before any batch.
        places: For each reported name, the positions of its variables. A loss has none of its own.
        poolings: For each reported name, how it is put together.
    """

    starts: tuple[np.ndarray, ...]
    places: Mapping[str, tuple[int, ...]]
    poolings: Mapping[str, Pooling]

    @functools.cached_property
    def _variables(self) -> list[tuple[np.ndarray, Pooling]]:
        found = {i: self.poolings[name] for name, own in self.places.items() for i in own}
        return [(start, found.get(i, Pooling.SUM)) for i, start in enumerate(self.starts)]

    @property
    def zero_sums(self) -> tuple[np.ndarray, ...]:
        return tuple(
            np.zeros(start.shape) if pooling.is_additive else start.astype(np.float64)
            for start, pooling in self._variables
        )

    def before_batch(self, sums: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The values of the variables that a batch is to update."""
        return [
            tf.constant(start) if pooling.is_additive else tf.cast(total, start.dtype)
            for total, (start, pooling) in zip(sums, self._variables, strict=True)
        ]

    def after_batch(
        self, sums: Sequence[tf.Tensor], values: Sequence[tf.Tensor], rows: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        following = []
        for total, value, (start, pooling) in zip(sums, values, self._variables, strict=True):
            wide = tf.cast(value, tf.float64)
            if pooling.is_additive:
                change = wide - start.astype(np.float64) if start.any() else wide
                wide = total + (rows * change if pooling is Pooling.MEAN else change)
            following.append(with_shape(wide, start.shape))
        return tuple(following)

    def pooled(self, sums: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The values that the variables would have after all the rows."""
        values = []
        for total, (start, pooling) in zip(sums, self._variables, strict=True):
            has_start = pooling.is_additive and start.any()
            wide = total + start.astype(np.float64) if has_start else total
            values.append(tf.cast(wide, start.dtype))
        return values

    @functools.cached_property
    def limits(self) -> list[Limit]:
        limits = []
        for name, pooling in self.poolings.items():
            own = self.places[name]
            if pooling is Pooling.ONE_CLIENT:
                limits.append(_one_client_only(name))
            elif pooling is Pooling.ONE_BATCH:
                limits.append(_one_batch_only(name) if own else _loss_of_whole_batches(name))
            integers = [place for place in own if self.starts[place].dtype.kind in "iu"]
            narrow = [place for place in integers if self.starts[place].itemsize < 8]
            limits += [_must_fit(name, place, self.starts[place].dtype) for place in narrow]
        return limits


def with_shape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """TensorFlow loses track of some shapes, and the next batch needs them."""
    return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)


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
        "for all the rows at once. The loss is a statistic of a whole batch, not a mean over rows.",
        lambda _sums, _clients, batches: batches > 1,
        is_of_loss=True,
    )


def _must_fit(name: str, place: int, dtype: np.dtype) -> Limit:
    return Limit(
        name,
        f"The counts of the metric {name!r} do not fit {dtype}. Make it with dtype='int64'.",
        lambda sums, *_: tf.reduce_sum(tf.abs(sums[place])) > float(np.iinfo(dtype).max),
    )
