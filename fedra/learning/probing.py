"""Finds out how a model's metrics can be pooled, by trying them on made-up rows.

A metric is opaque code. So the rows are scored at once, and again in parts of different sizes, and
the metric gets the first `Pooling` by which the parts give what the whole does.
"""

import abc
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedra.learning.model import Objective
from fedra.learning.pooling import Pooling, Tallies

_PARTS = (2, 3, 7)
# Rows of more entries than this are tried in fewer and smaller parts, to spare memory.
_LARGE_ROW, _PARTS_OF_LARGE_ROWS = 2**16, (1, 2)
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
    """One tensor of the rows that a subject scores. Its shape is that of a single row."""

    shape: tuple[int, ...]
    dtype: tf.DType
    is_prediction: bool = False

    @classmethod
    def like(cls, batch: tf.Tensor, *, is_prediction: bool = False) -> "Column":
        return cls(tuple(batch.shape[1:]), batch.dtype, is_prediction)


class Subject(Objective):
    """An objective whose loss and metrics can be probed, in eager mode.

    Attributes:
        columns: What rows are made of.
        starts: As for `Tallies`.
        places: As for `Tallies`.
        is_half_precision: Whether results may differ by the rounding of 16-bit floats.
    """

    columns: Sequence[Column]
    starts: tuple[np.ndarray, ...]
    places: Mapping[str, tuple[int, ...]]
    is_half_precision: bool

    @abc.abstractmethod
    def score(
        self, rows: Sequence[tf.Tensor], values: Sequence[tf.Tensor], draw: int, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        """The loss of a batch, and the variables after it. `draw` seeds what can be seeded."""


def find_tallies(subject: Subject) -> Tallies:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        samples = []
        for index, fills in enumerate(_FILLS):
            # A model may reject made-up rows in any way. They then say nothing about its metrics.
            with contextlib.suppress(Exception):
                samples.append(_Sample(subject, np.random.default_rng(index), *fills))
        poolings = {name: _pooling_of(name, subject, samples) for name in subject.places}
    return Tallies(subject.starts, subject.places, poolings)


def _pooling_of(name: str, subject: Subject, samples: list["_Sample"]) -> Pooling:
    if not subject.places[name]:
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
    values: Sequence[tf.Tensor]
    loss: tf.Tensor
    examples: tf.Tensor


class _Sample:
    """Some made-up rows, scored whole and in parts."""

    def __init__(self, subject: Subject, random: np.random.Generator, *fills: Fill) -> None:
        self._subject = subject
        is_large = sum(np.prod(column.shape) for column in subject.columns) > _LARGE_ROW
        sizes = _PARTS_OF_LARGE_ROWS if is_large else _PARTS
        rows = [_made_up(column, sum(sizes), random, *fills) for column in subject.columns]
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        self._batches = [rows, *([x[start:stop] for x in rows] for start, stop in bounds)]
        self._scores = functools.cache(self._score_each)
        self._results = functools.cache(self._results_of_each)
        self._pooled = functools.cache(self._pool_parts)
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
        """Whether the parts, so pooled, differ from the whole by more than chance and rounding."""
        each = [results[name] for results in self._results(0)]
        whole, pooled = each[0], self._pooled(pooling)[name]
        scale = np.max([np.nan_to_num(np.abs(x), posinf=0) for x in each], axis=0)
        tolerance = 1e-6 + scale * (3e-2 if self._subject.is_half_precision else 1e-4)
        if (~np.isfinite(whole) | (np.abs(pooled - whole) <= tolerance)).all():
            return False
        return all(
            np.allclose(first, again[name], rtol=1e-6, atol=1e-8, equal_nan=True)
            for draw in range(1, 1 + _REDRAWS)
            for first, again in zip(each, self._results(draw), strict=True)
        )

    def _changes(self, name: str, *, training: bool) -> list[np.ndarray]:
        starts, scores = self._subject.starts, self._scores(0, training)
        return [
            np.array([_wide(scored.values[place]) - _wide(starts[place]) for scored in scores])
            for place in self._subject.places[name]
        ]

    def _score_each(self, draw: int, training: bool) -> list[_Scored]:
        starts = list(map(tf.constant, self._subject.starts))
        return [self._score(batch, starts, draw, training) for batch in self._batches]

    def _score(self, batch: Any, values: Any, draw: int, training: bool) -> _Scored:
        loss, values = self._subject.score(batch, values, draw, training)
        rows = tf.constant(len(batch[0]), tf.float64)
        return _Scored(values, rows * tf.cast(loss, tf.float64), rows)

    def _results_of_each(self, draw: int) -> list[dict[str, np.ndarray]]:
        return [self._results_of(scored) for scored in self._scores(draw, False)]

    def _results_of(self, scored: _Scored) -> dict[str, np.ndarray]:
        return {name: _wide(x) for name, x in self._subject.results(*scored).items()}

    def _pool_parts(self, pooling: Pooling) -> dict[str, np.ndarray]:
        subject, (whole, *parts) = self._subject, self._scores(0, False)
        tallies = Tallies(subject.starts, subject.places, dict.fromkeys(subject.places, pooling))
        sums = tuple(map(tf.constant, tallies.zero_sums))
        for batch, part in zip(self._batches[1:], parts, strict=True):
            values = part.values
            if not pooling.is_additive:
                values = self._score(batch, tallies.before_batch(sums), 0, False).values
            sums = tallies.after_batch(sums, values, part.examples)
        loss = tf.add_n([part.loss for part in parts])
        return self._results_of(_Scored(tallies.pooled(sums), loss, whole.examples))


def _wide(value: Any) -> np.ndarray:
    return np.asarray(value).astype(np.float64)


def _made_up(
    column: Column,
    rows: int,
    random: np.random.Generator,
    floats: Fill,
    integers: Fill,
    predictions: Fill,
) -> tf.Tensor:
    shape = (rows, *column.shape)
    if column.dtype == tf.string:
        return tf.as_string(integers(random, shape))
    if not column.dtype.is_floating:
        return tf.cast(integers(random, shape), column.dtype)
    if not column.is_prediction:
        return tf.cast(floats(random, shape), column.dtype)
    values = predictions(random, shape)
    if column.shape:
        values[..., 2:] /= 100  # The labels are 0 and 1, and some predictions should match them.
    return tf.cast(values, column.dtype)
