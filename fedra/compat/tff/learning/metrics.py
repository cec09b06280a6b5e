"""`tff.learning.metrics`: clients report the variables of their metrics, which the server adds up.

TFF calls those variables "unfinalized" metrics, and the function of their sums a "finalizer".
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

import fedra as fd
from fedra.compat import missing_names
from fedra.compat.processes import at_server, measured, require_kind, starting_from
from fedra.compat.tff import types
from fedra.compat.tff.aggregators.basic import given_or_sum
from fedra.compat.tff.aggregators.factories import UnweightedAggregationFactory, process_of
from fedra.compat.tff.templates import AggregationProcess
from fedra.errors import MetricError
from fedra.language import keras_seeds
from fedra.learning.tensorflow import keras_metrics

__all__ = [
    "NumBatchesCounter",
    "NumExamplesCounter",
    "SumThenFinalizeFactory",
    "create_functional_metric_fns",
    "create_keras_metric_finalizer",
    "sum_then_finalize",
]
__getattr__ = missing_names.getattr_for(__name__)

# A finalizer for each name, or one function of all the unfinalized metrics.
Finalizers = Mapping[str, Callable[[Any], Any]] | Callable[[Any], Any]


class NumExamplesCounter(keras.metrics.Sum):
    """Counts the rows of the labels."""

    def __init__(self, name: str = "num_examples", dtype: Any = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Any, y_pred: Any = None, sample_weight: Any = None) -> None:
        super().update_state(tf.shape(tf.nest.flatten(y_true)[0])[0])


class NumBatchesCounter(keras.metrics.Sum):
    """Counts its updates."""

    def __init__(self, name: str = "num_batches", dtype: Any = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Any, y_pred: Any = None, sample_weight: Any = None) -> None:
        super().update_state(1)


def to_metric(given: Any) -> keras.Metric:
    """A Keras metric, from itself or from a function that makes it."""
    metric = given() if callable(given) and not isinstance(given, keras.Metric) else given
    example = "one such as tf.keras.metrics.SparseCategoricalAccuracy()"
    require_kind(metric, keras.Metric, "A metric", example)
    if getattr(metric, "_built", True) is False:
        raise MetricError(
            f"The metric {metric.name!r} makes its variables when it sees its first batch. Call "
            "its update_state on one batch, and then its reset_state, before you pass it."
        )
    if not metric.variables:
        raise MetricError(
            f"The metric {metric.name!r} has no Keras variables, so clients have nothing to add "
            "up. Keep its state in variables from self.add_weight(...)."
        )
    if name := untracked_variable_of(metric):
        raise MetricError(
            f"The metric {metric.name!r} keeps {name} in a tf.Variable, which clients would not "
            "add up. Make it with self.add_weight(...)."
        )
    return metric


def untracked_variable_of(owner: keras.Layer | keras.Metric) -> str | None:
    """The name of an attribute with a `tf.Variable`, which Keras 2 tracked and Keras 3 does not."""
    for name, value in vars(owner).items():
        parts = value.values() if isinstance(value, dict) else value
        parts = parts if isinstance(value, dict | list | tuple) else [value]
        if not name.startswith("_self_") and any(isinstance(x, tf.Variable) for x in parts):
            return name
    return None


def values_of(metric: keras.Metric) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(variable) for variable in metric.variables]


def first_values_of(metric: keras.Metric) -> list[Any]:
    """The values of a metric's variables before any batch, even if it has been used since."""
    return keras_metrics.initial_values_of(metric, is_assigned=lambda _: True)


def create_keras_metric_finalizer(metric: Any) -> Callable[[Sequence[Any]], Any]:
    """The function that gives a Keras metric's result for any values of its variables."""
    own = to_metric(metric)

    def finalize(unfinalized_metric_values: Sequence[Any]) -> Any:
        with _holding(own, unfinalized_metric_values):
            return keras_metrics.result_of(own)

    return finalize


def create_functional_metric_fns(metrics_constructor: Any) -> tuple[Callable[..., Any], ...]:
    """The functions that start, update and finalize the metrics of a `FunctionalModel`.

    It takes a function that gives a dict of Keras metrics, or a dict of functions that give one.
    """
    with keras_seeds.naming_afresh():
        given = metrics_constructor() if callable(metrics_constructor) else metrics_constructor
        metrics = tf.nest.map_structure(to_metric, given)
    first = [first_values_of(metric) for metric in tf.nest.flatten(metrics)]

    def for_each(function: Callable[..., Any], state: Any) -> Any:
        return tf.__internal__.nest.map_structure_up_to(metrics, function, metrics, state)

    def initialize() -> Any:
        return tf.nest.pack_sequence_as(metrics, [tuple(map(tf.constant, own)) for own in first])

    def update(state: Any, labels: Any, batch_output: Any, sample_weight: Any = None) -> Any:
        def updated(metric: keras.Metric, values: Sequence[Any]) -> tuple[tf.Tensor, ...]:
            with _holding(metric, values):
                metric.update_state(y_true=labels, y_pred=batch_output.predictions)
                return tuple(values_of(metric))

        return for_each(updated, state)

    def finalize(state: Any) -> Any:
        return for_each(lambda metric, values: create_keras_metric_finalizer(metric)(values), state)

    return initialize, update, finalize


def sum_then_finalize(
    metric_finalizers: Finalizers, local_unfinalized_metrics_type: Any = None
) -> fd.Computation:
    """A computation from the clients' unfinalized metrics to the metrics of their sums."""
    finalize = _finalizing(metric_finalizers)

    @fd.federated_computation
    def pool_metrics(client_local_unfinalized_metrics: Any) -> Any:
        return fd.federated_map(finalize, fd.federated_sum(client_local_unfinalized_metrics))

    return pool_metrics


class SumThenFinalizeFactory(UnweightedAggregationFactory):
    """Aggregates unfinalized metrics into the metrics of this round, and of all rounds so far."""

    def __init__(
        self,
        metric_finalizers: Finalizers,
        initial_unfinalized_metrics: Any = None,
        inner_summation_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        self._finalize = _finalizing(metric_finalizers)
        self._first = initial_unfinalized_metrics
        self._sums = given_or_sum(inner_summation_factory, "inner_summation_factory")

    def create(self, local_unfinalized_metrics_type: Any) -> AggregationProcess:
        sums, first = self._sums.create(local_unfinalized_metrics_type), self._first
        if first is None:
            first = types.structure_from_tensor_type_tree(
                lambda type_: tf.zeros(type_.shape, type_.dtype).numpy(),
                local_unfinalized_metrics_type,
            )

        def pool_metrics(state: Any, unfinalized_metrics: Any) -> Any:
            this_round = sums.next(state[0], unfinalized_metrics)
            so_far = state[1] + this_round.result
            both = (fd.federated_map(self._finalize, x) for x in (this_round.result, so_far))
            return measured(
                (this_round.state, so_far), at_server(tuple(both)), this_round.measurements
            )

        start = starting_from(lambda: (sums.initialize(), fd.federated_value(first, fd.SERVER)))
        return process_of(start, pool_metrics, local_unfinalized_metrics_type)


def _holding(metric: keras.Metric, values: Sequence[Any]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(metric.variables, values, strict=True)))


def _finalizing(finalizers: Finalizers) -> fd.Computation:
    @fd.tf_computation
    def finalize_metrics(sums: Any) -> Any:
        if callable(finalizers):
            return finalizers(sums)
        _require_same_names(finalizers, sums)
        return OrderedDict([(name, finalize(sums[name])) for name, finalize in finalizers.items()])

    return finalize_metrics


def _require_same_names(finalizers: Mapping[str, Any], sums: Mapping[str, Any]) -> None:
    if set(finalizers) != set(sums):
        raise MetricError(
            f"The clients report the metrics {list(sums)}, but the finalizers are for "
            f"{list(finalizers)}. Give each metric a finalizer of the same name."
        )
