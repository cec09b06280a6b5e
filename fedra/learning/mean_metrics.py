"""The objective of a model that is a function, whose metrics are each a mean over a batch's rows.

The driver makes one for a TensorFlow function, a JAX function or a PyTorch module.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.learning import probing
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import example_of
from fedra.types import Type, containers


class MeanMetrics(probing.ProbedObjective):
    """An objective whose leaves give each metric's mean over the batch.

    Each metric has one variable: the sum, over the batches, of its value times the batch's rows.
    """

    carries_variables = False

    def _find_metrics(self, batch: Type, is_half_precision: bool) -> None:
        """Tries the model, to learn its metrics and how they can be pooled."""
        self._batch, self.is_half_precision = batch, is_half_precision
        example = example_of(batch)
        _, metrics = self._try_batch(example, 0, training=True)
        require_distinct(["loss", *metrics])
        self.columns = [probing.Column.like(column) for column in flatten(example)]
        self.initial_values = tuple(np.zeros(np.shape(metric)) for metric in metrics.values())
        self.positions_of = {"loss": (), **{name: (index,) for index, name in enumerate(metrics)}}
        self.metric_sums = probing.find_metric_sums(self)

    @abc.abstractmethod
    def _try_batch(self, batch: Any, draw: int, training: bool) -> tuple[Any, Mapping[str, Any]]:
        """The loss and the metrics of the initial weights, on a batch of NumPy arrays."""

    def _in_order(self, metrics: Mapping[str, Any]) -> tuple[Any, ...]:
        names = [name for name in self.positions_of if name != "loss"]
        if missing := [name for name in names if name not in metrics]:
            raise TypeCheckError(
                f"The function gives the metric {missing[0]!r} in training only. "
                "Give the same metrics in evaluation."
            )
        return tuple(metrics[name] for name in names)

    def score(
        self, rows: Sequence[np.ndarray], values: Sequence[np.ndarray], draw: int, training: bool
    ) -> tuple[Any, Sequence[Any]]:
        batch = containers.nest(self._batch, iter(rows), containers.build_for_leaf)
        loss, metrics = self._try_batch(batch, draw, training)
        added = self.updated(list(map(np.asarray, self._in_order(metrics))), len(rows[0]))
        return loss, list(map(np.add, values, added))

    def updated(self, metrics: Sequence[Any], rows: Any) -> Sequence[Any]:
        return [rows * metric.astype(np.float64) for metric in metrics]

    def results(self, values: Sequence[Any], loss: Any, examples: Any) -> dict[str, Any]:
        pairs = zip(self.positions_of, [loss, *values], strict=True)
        return {name: total / examples for name, total in pairs}


def loss_and_metrics(
    result: Any, is_scalar: Callable[[Any], bool]
) -> tuple[Any, Mapping[str, Any]]:
    """Checks what a user's function gave, which is a loss or a pair of that and the metrics."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (is_scalar(loss) and isinstance(metrics, Mapping)):
        raise TypeCheckError(
            "The function must return the batch's mean loss as a scalar tensor, "
            "or a pair of that and a dict of metrics."
        )
    return loss, metrics
