"""Finds out how a model's metrics can be pooled, by trying them on made-up rows on the driver.

A metric is opaque code. So the rows are scored all at once, and again in parts of different sizes.
Each metric gets the first `Pooling` under which the parts give the same result as the whole.
"""

import abc
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedra.learning.model import Objective
from fedra.learning.pooling import MetricSums, Pooling
from fedra.types import dtypes

# The number of rows in each part.
_PARTS = (2, 3, 7)
# Rows of more entries than this are tried in fewer and smaller parts, to spare memory.
_LARGE_ROW, _PARTS_OF_LARGE_ROWS = 2**16, (1, 2)
# So are the rows of a model with more weights than this, as even a short row costs it much.
_LARGE_MODEL = 2**25
# How many other seeds are tried, to tell whether a metric is random.
_REDRAWS = 3

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def _fractions(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.random(shape, np.float32)


def _labels(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.integers(2, size=shape, dtype=np.int8)


def _signed(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return 2 * random.standard_normal(shape, np.float32)


def _zeros(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.int8)


# For each sample, what fills the floating columns, the other columns, and the predictions.
_FILLS = [
    (_fractions, _labels, _fractions),
    (_labels, _labels, _fractions),
    (_signed, _zeros, _signed),
]


class Column(NamedTuple):
    """One tensor of the made-up rows. Its shape is that of a single row."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_prediction: bool = False

    @classmethod
    def like(cls, batch: Any, *, is_prediction: bool = False) -> "Column":
        return cls(tuple(batch.shape[1:]), dtypes.to_dtype(batch.dtype), is_prediction)


class ProbedObjective(Objective):
    """An objective whose loss and metrics can be probed, in eager mode.

    Attributes:
        columns: The tensors that `score` takes as `rows`.
        initial_values: As for `MetricSums`.
        positions_of: As for `MetricSums`.
        carries_variables: Whether a metric can do more to its variables than add to them.
        is_half_precision: Whether results may differ by the rounding of 16-bit floats.
        weight_count: How many numbers the model's weights have, or 0 if that is not known.
    """

    columns: Sequence[Column]
    initial_values: tuple[np.ndarray, ...]
    positions_of: Mapping[str, tuple[int, ...]]
    is_half_precision: bool
    carries_variables = True
    weight_count = 0

    @abc.abstractmethod
    def score(
        self, rows: Sequence[np.ndarray], values: Sequence[np.ndarray], draw: int, training: bool
    ) -> tuple[Any, Sequence[Any]]:
        """The loss of a batch, and the variables' values after it. `draw` is a random seed."""


def find_metric_sums(objective: ProbedObjective) -> MetricSums:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        samples = []
        for index, fills in enumerate(_FILLS):
            # A model may reject made-up rows in any way. They then say nothing about its metrics.
            with contextlib.suppress(Exception):
                samples.append(_Sample(objective, np.random.default_rng(index), *fills))
        poolings = {name: _pooling_of(name, objective, samples) for name in objective.positions_of}
    return MetricSums(objective.initial_values, objective.positions_of, poolings)


def _pooling_of(name: str, objective: ProbedObjective, samples: list["_Sample"]) -> Pooling:
    if not objective.positions_of[name] or not objective.carries_variables:
        candidates = [Pooling.SUM]
    elif any(sample.counts_batches(name) for sample in samples):
        candidates = [Pooling.MEAN, Pooling.SUM, Pooling.ONE_CLIENT]
    else:
        candidates = [Pooling.SUM, Pooling.ONE_CLIENT]
    for pooling in candidates:
        if not any(sample.contradicts(name, pooling) for sample in samples):
            return pooling
    return Pooling.ONE_BATCH


class _Scored(NamedTuple):
    """The arguments of `Objective.results`, for some rows."""

    values: Sequence[np.ndarray]
    loss: np.ndarray
    examples: np.ndarray


class _Sample:
    """Some made-up rows, scored whole and in parts."""

    def __init__(
        self, objective: ProbedObjective, random: np.random.Generator, *fills: Fill
    ) -> None:
        self._objective = objective
        is_large = sum(np.prod(column.shape) for column in objective.columns) > _LARGE_ROW
        is_large |= objective.weight_count > _LARGE_MODEL
        sizes = _PARTS_OF_LARGE_ROWS if is_large else _PARTS
        rows = [_made_up(column, sum(sizes), random, *fills) for column in objective.columns]
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        # The first batch has all the rows, and the others are its parts.
        self._batches = [rows, *([x[start:stop] for x in rows] for start, stop in bounds)]
        self._scores = functools.cache(self._score_each)
        self._results = functools.cache(self._results_of_each)
        self._pooled = functools.cache(self._pool_parts)
        # If the model rejects these rows, it must do so here, where the caller expects errors.
        self._results(0)
        self._pooled(Pooling.SUM)

    def counts_batches(self, name: str) -> bool:
        """Whether one of the metric's variables grows by the same for a batch of any size."""
        changes = self._changes(name, training=False)
        if not any(change.any() for change in changes):
            with contextlib.suppress(Exception):
                changes = self._changes(name, training=True)
        return any(change.any() and (change == change[0]).all() for change in changes)

    def contradicts(self, name: str, pooling: Pooling) -> bool:
        """Whether the parts, pooled in this way, differ from the whole by more than rounding.

        A difference does not count if the metric is random, so that it changes with the seed.
        """
        each = [results[name] for results in self._results(0)]
        whole, pooled = each[0], self._pooled(pooling)[name]
        scale = np.max([np.nan_to_num(np.abs(x), posinf=0) for x in each], axis=0)
        tolerance = 1e-6 + scale * (3e-2 if self._objective.is_half_precision else 1e-4)
        if (~np.isfinite(whole) | (np.abs(pooled - whole) <= tolerance)).all():
            return False
        return all(
            np.allclose(first, again[name], rtol=1e-6, atol=1e-8, equal_nan=True)
            for draw in range(1, 1 + _REDRAWS)
            for first, again in zip(each, self._results(draw), strict=True)
        )

    def _changes(self, name: str, *, training: bool) -> list[np.ndarray]:
        """For each of the metric's variables, how much each batch changes it."""
        scores = self._scores(0, training)
        changes = []
        for position in self._objective.positions_of[name]:
            initial = _float64(self._objective.initial_values[position])
            changes.append(np.array([_float64(x.values[position]) - initial for x in scores]))
        return changes

    def _score_each(self, draw: int, training: bool) -> list[_Scored]:
        initial_values = self._objective.initial_values
        return [self._score(batch, initial_values, draw, training) for batch in self._batches]

    def _score(self, batch: Any, values: Any, draw: int, training: bool) -> _Scored:
        loss, values = self._objective.score(batch, values, draw, training)
        rows = np.array(len(batch[0]), np.float64)
        return _Scored(list(map(np.asarray, values)), rows * _float64(loss), rows)

    def _results_of_each(self, draw: int) -> list[dict[str, np.ndarray]]:
        return [self._results_of(scored) for scored in self._scores(draw, False)]

    def _results_of(self, scored: _Scored) -> dict[str, np.ndarray]:
        return {name: _float64(x) for name, x in self._objective.results(*scored).items()}

    def _pool_parts(self, pooling: Pooling) -> dict[str, np.ndarray]:
        objective, (whole, *parts) = self._objective, self._scores(0, False)
        metric_sums = MetricSums(
            objective.initial_values,
            objective.positions_of,
            dict.fromkeys(objective.positions_of, pooling),
        )
        sums = metric_sums.zero_sums
        for batch, part in zip(self._batches[1:], parts, strict=True):
            values = part.values
            if not pooling.is_additive:
                values = self._score(batch, metric_sums.before_batch(sums), 0, False).values
            sums = metric_sums.after_batch(sums, values, part.examples)
        loss = np.sum([part.loss for part in parts])
        return self._results_of(_Scored(metric_sums.pooled(sums), loss, whole.examples))


def _float64(value: Any) -> np.ndarray:
    return np.asarray(value).astype(np.float64)


def _made_up(
    column: Column,
    rows: int,
    random: np.random.Generator,
    floats: Fill,
    integers: Fill,
    predictions: Fill,
) -> np.ndarray:
    shape = (rows, *column.shape)
    if column.dtype == dtypes.STRING:
        return integers(random, shape).astype(bytes).astype(object)
    if not dtypes.is_floating(column.dtype):
        return integers(random, shape).astype(column.dtype)
    if not column.is_prediction:
        return floats(random, shape).astype(column.dtype)
    values = predictions(random, shape)
    if column.shape:
        values[..., 2:] /= 100  # The labels are 0 and 1, and some predictions should match them.
    return values.astype(column.dtype)
