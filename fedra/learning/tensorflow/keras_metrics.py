"""The names, variables and results of a Keras model's metrics, as the driver traces them."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedra.errors import MetricError
from fedra.learning.csv_log import require_distinct


class Metrics:
    """The metrics that a batch updates.

    Args:
        compiled: The model's `CompileMetrics`, or None.
        trackers: The metrics that the model and its layers update themselves.
        is_assigned: Says whether a trial batch assigned to a variable.

    Attributes:
        variables: The variables of all the metrics.
        initial_values: Their values before any batch.
        positions_of: For each reported name, the positions of the variables behind it.
        tracker_names: The names that come from `trackers`.
    """

    def __init__(
        self,
        compiled: Any,
        trackers: Iterable[keras.Metric],
        is_assigned: Callable[[keras.Variable], bool],
    ) -> None:
        given = _named_by_keras(compiled) if compiled is not None and compiled.built else []
        for name, metric in given:
            if not any(map(is_assigned, metric.variables)):
                raise MetricError(
                    f"The metric {name!r} keeps no Keras variable up to date, so clients have "
                    "nothing to add up. Keep its state in variables from self.add_variable(...)."
                )
        known = {id(metric) for _, metric in given}
        own = {
            id(m): m for m in trackers if id(m) not in known and any(map(is_assigned, m.variables))
        }
        self._metrics = [*given, *((metric.name, metric) for metric in own.values())]
        by_id = {}  # A variable that several metrics share is listed once.
        for _, metric in self._metrics:
            values = initial_values_of(metric, is_assigned)
            for variable, initial in zip(metric.variables, values, strict=True):
                by_id[id(variable)] = variable, initial
        self.variables = [variable for variable, _ in by_id.values()]
        self.initial_values = tuple(initial for _, initial in by_id.values())
        positions = {key: position for position, key in enumerate(by_id)}
        with warnings.catch_warnings(action="ignore"):
            reported = [
                (name, metric) for name, metric, _ in self._each_result(self.initial_values)
            ]
        require_distinct(name for name, _ in reported)
        self.positions_of = {
            name: tuple(positions[id(variable)] for variable in metric.variables)
            for name, metric in reported
        }
        self.tracker_names = [name for name, metric in reported if id(metric) in own]
        for name, metric in reported:
            if any(v.aggregation not in ("sum", "none", None) for v in metric.variables):
                raise MetricError(
                    f"Clients' metrics are added up, but a variable of {name!r} is not a sum. "
                    "Keep a total and a count instead."
                )

    def results(self, values: Sequence[Any]) -> dict[str, tf.Tensor]:
        return {name: result for name, _, result in self._each_result(values)}

    def _each_result(self, values: Sequence[Any]) -> list[tuple[str, keras.Metric, tf.Tensor]]:
        with keras.StatelessScope(list(zip(self.variables, values, strict=True))):
            return [
                (name, metric, tf.convert_to_tensor(result))
                for own_name, metric in self._metrics
                for name, result in _flattened(own_name, result_of(metric))
            ]


def _named_by_keras(compiled: Any) -> list[tuple[str, keras.Metric]]:
    with warnings.catch_warnings(action="ignore"):
        names = list(compiled.result())
    if len(names) != len(compiled.metrics):
        raise MetricError(f"Two metrics would share one of the names {names}. Rename one of them.")
    return list(zip(names, compiled.metrics, strict=True))


def _flattened(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(result, Mapping):
        yield name, result
        return
    for inner_name, inner in result.items():
        yield from _flattened(inner_name, inner)


def result_of(metric: keras.Metric) -> Any:
    if type(metric).result is not keras.metrics.R2Score.result or not metric.num_regressors:
        return metric.result()
    # Keras adjusts the R2 score under a Python `if` on the number of rows, which cannot be traced.
    # So Keras gives the unadjusted score, and the adjustment is made here.
    regressors, metric.num_regressors = metric.num_regressors, 0
    try:
        score = metric.result()
    finally:
        metric.num_regressors = regressors
    freedom = tf.cast(metric.num_samples.value, score.dtype) - 1
    adjusted = 1 - (1 - score) * freedom / (freedom - regressors)
    return tf.where(freedom > regressors, adjusted, score)


def initial_values_of(
    metric: keras.Metric, is_assigned: Callable[[keras.Variable], bool]
) -> list[np.ndarray]:
    """The values of a metric's variables before any batch.

    Their present values may differ, if the metric has been used with Keras.
    """
    present = [np.asarray(variable.numpy()) for variable in metric.variables]
    with keras.StatelessScope():
        metric.reset_state()
        reset = [np.asarray(variable.value) for variable in metric.variables]
    if type(metric).reset_state is not keras.Metric.reset_state or not any(map(np.any, present)):
        return reset
    # The inherited `reset_state` gives zeros, whatever a variable's initializer was. So a variable
    # keeps its present value if no batch changes it, or if a new metric has that value too.
    new = _values_of_a_new_metric(metric)
    values = []
    for position, variable in enumerate(metric.variables):
        value, zeros = present[position], reset[position]
        is_initial = not is_assigned(variable) or np.array_equal(value, new.get(position, zeros))
        values.append(value if is_initial else zeros)
    return values


def _values_of_a_new_metric(metric: keras.Metric) -> dict[int, Any]:
    """The values of the variables of a new metric of the same class, by position.

    It is empty if the constructor needs arguments that the metric's configuration does not hold.
    """
    for make in (lambda: type(metric).from_config(metric.get_config()), type(metric)):
        with contextlib.suppress(TypeError):
            return dict(enumerate(variable.numpy() for variable in make().variables))
    return {}
