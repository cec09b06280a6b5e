"""The objective of a model that is a function, whose metrics are each a mean over a batch's rows.

The driver makes one for a TensorFlow function, a JAX function or a PyTorch module.
"""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedra.aggregators.tensors import flatten
from fedra.arrays.array import Array
from fedra.arrays.extensions import scale
from fedra.errors import TypeCheckError
from fedra.learning import probing
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import example_of
from fedra.types import Type, containers


class Counted(NamedTuple):
    """What `counted` gives."""

    mean: Any
    number: Any


def counted(mean: Any, count: Any) -> Counted:
    """Marks a batch's loss or metric as a mean over `count` things, such as tokens, and not rows.

    Return it in place of the mean. What is reported is then the mean over all such things, and a
    loss's count is also the client's weight. A batch whose count is 0 adds nothing to the report.
    """
    return Counted(mean, count)


class Scored(NamedTuple):
    """What a user's function gave for a batch. A loss with a count is among the metrics too."""

    loss: Any
    metrics: Mapping[str, Any]
    outputs: Any = ()


class MeanMetrics(probing.ProbedObjective):
    """An objective whose leaves give each metric's mean over the batch.

    Each metric has one variable: the sum, over the batches, of its value times the batch's rows.
    One with its own count has that count as a second. Those of the loss, if it has any, are last.
    """

    carries_variables = False

    def _find_metrics(self, batch: Type, is_half_precision: bool) -> None:
        """Tries the model, to learn its metrics and how they can be pooled."""
        self._batch, self.is_half_precision = batch, is_half_precision
        example = example_of(batch)
        _, metrics = self._try_batch(example, 0, training=True)
        self.columns = [probing.Column.like(column) for column in flatten(example)]
        self.initial_values = tuple(np.zeros(np.shape(x)) for x in flatten(tuple(metrics.values())))
        numbers = itertools.count()
        self._positions = {
            name: tuple(next(numbers) for _ in flatten(x)) for name, x in metrics.items()
        }
        self.positions_of = {"loss": (), **self._positions} | {"loss": ()}
        self.has_own_count = "loss" in metrics
        self.metric_sums = probing.find_metric_sums(self)

    @abc.abstractmethod
    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        """The loss and the metrics of the initial weights, on a batch of NumPy arrays."""

    def _in_order(self, metrics: Mapping[str, Any]) -> tuple[Any, ...]:
        found = {name: flatten(metrics.get(name, ())) for name in self._positions}
        if missing := [
            name for name, own in self._positions.items() if len(found[name]) != len(own)
        ]:
            raise TypeCheckError(
                f"The function gives the metric {missing[0]!r} in training only. "
                "Give the same metrics in evaluation."
            )
        return tuple(x for own in found.values() for x in own)

    def score(
        self, rows: Sequence[np.ndarray], values: Sequence[np.ndarray], draw: int, training: bool
    ) -> tuple[Any, Sequence[Any]]:
        batch = containers.nest(self._batch, iter(rows), containers.build_for_leaf)
        loss, metrics = self._try_batch(batch, draw, training)
        added = self.updated(list(map(np.asarray, self._in_order(metrics))), len(rows[0]))
        return loss, list(map(np.add, values, added))

    def updated(self, metrics: Sequence[Any], rows: Any) -> Sequence[Any]:
        changes = []
        for own in self._positions.values():
            mean, *count = (metrics[at].astype(np.float64) for at in own)
            changes += [_times(mean, count[0]), count[0]] if count else [rows * mean]
        return changes

    def results(self, values: Sequence[Any], loss: Any, examples: Any) -> dict[str, Any]:
        results = {"loss": loss / examples}
        for name, own in self._positions.items():
            results[name] = values[own[0]] / (values[own[1]] if own[1:] else examples)
        return results


def _times(mean: Any, count: Any) -> Any:
    """The mean of nothing is NaN, and must add nothing."""
    return scale(mean, count) if isinstance(mean, Array) else np.where(count, mean * count, 0)


def to_scored(result: Any, is_scalar: Callable[[Any], bool]) -> Scored:
    """Checks what a user's function gave: a loss, perhaps with metrics, and then with outputs."""
    has_parts = (
        isinstance(result, tuple) and not isinstance(result, Counted) and len(result) in (2, 3)
    )
    loss, metrics, outputs = Scored(*result) if has_parts else Scored(result, {})
    mean = loss.mean if isinstance(loss, Counted) else loss
    if not (is_scalar(mean) and isinstance(metrics, Mapping)):
        raise TypeCheckError(
            "The function must return the batch's mean loss as a scalar tensor, "
            "or a pair of that and a dict of metrics."
        )
    require_distinct(["loss", *metrics])
    metrics = {**metrics, "loss": loss} if isinstance(loss, Counted) else metrics
    for name, metric in metrics.items():
        if isinstance(metric, Counted) and len(getattr(metric.number, "shape", ())):
            raise TypeCheckError(f"The count of {name!r} must be one number for the whole batch.")
    return Scored(mean, metrics, outputs)
