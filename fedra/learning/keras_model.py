"""Runs a Keras 3 model as a pure function of its weights. The model's own are never changed."""

import warnings
from collections.abc import Sequence, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.learning.model import Forward, Model, Objective, Weights, example_of, precision_of
from fedra.types import StructType, Type, containers

_BATCH_FIELDS = ("x", "y", "sample_weight")


def from_keras(
    model: Any,
    *,
    loss: Any = None,
    metrics: Any = None,
    loss_weights: Any = None,
    weighted_metrics: Any = None,
) -> Model:
    """A Keras model with a loss and metrics, which are given as to `model.compile`.

    Without `loss`, the model's own loss is used: that of its `compile` or its `compute_loss`. A
    batch is `(x, y)` or `(x, y, sample_weight)`, by position or by those names, or just `x`.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a Keras 3 model, but got {model!r:.80}. For a function of weights and a "
            "batch, pass fd.learning.from_function(function, weights)."
        )
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError("Fedra traces Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    if loss is not None and _overrides(model, "compute_loss"):
        raise ValueError(
            "The model has its own compute_loss, which loss= would bypass. "
            "Give the loss to model.compile(), and leave it out here."
        )
    if loss is None and loss_weights is not None:
        raise ValueError("loss_weights go with a loss. Pass loss= too, or give both to compile().")
    if _overrides(model, "train_step"):
        warnings.warn(
            "The model's train_step is not used. Put a custom loss in compute_loss, and a custom "
            "step in a client update or an optimizer.",
            stacklevel=2,
        )
    if stateful := [
        layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)
    ]:
        raise ValueError(
            f"The layer {stateful[0].name} is stateful, and nothing carries that state from batch "
            "to batch here. Set stateful=False."
        )
    if isinstance(metrics, str | keras.Metric):
        metrics = [metrics]
    weighting = {"loss_weights": loss_weights, "weighted_metrics": weighted_metrics}
    return KerasModel(model, {"loss": loss, "metrics": metrics, **weighting})


def to_model(model: Any, loss: Any, metrics: Any) -> Model:
    if not isinstance(model, Model):
        return from_keras(model, loss=loss, metrics=metrics)
    if loss is not None or metrics is not None:
        raise TypeError("This model has its loss and metrics already. Leave out loss and metrics.")
    return model


def _overrides(model: keras.Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


class KerasModel(Model):
    def __init__(self, model: keras.Model, settings: dict[str, Any]) -> None:
        super().__init__()
        self._model = model
        self._settings = settings
        self._split: Weights | None = None

    @property
    def precision(self) -> np.dtype:
        return precision_of([self._model.variable_dtype, *(w.dtype for w in self._model.weights)])

    def initial_weights(self) -> Weights:
        return Weights(*(tuple(np.array(v) for v in group) for group in self.variables))

    def export(self, weights: Weights) -> list[np.ndarray]:
        values = dict(zip(map(id, flatten(self.variables)), flatten(weights), strict=True))
        return [np.array(values[id(variable)]) for variable in self._model.weights]

    def adopt(self, exported: Any) -> Weights:
        groups, order = self.variables, self._model.weights
        given = len(exported) if isinstance(exported, Sized) else f"a {type(exported).__name__}"
        if given != len(order):
            raise TypeCheckError(
                f"The model has {len(order)} weights, but got {given}. "
                "Pass them as model.get_weights() gives them."
            )
        values = {id(v): np.asarray(x, v.dtype) for v, x in zip(order, exported, strict=True)}
        return Weights(*(tuple(values[id(v)] for v in group) for group in groups))

    @property
    def variables(self) -> Weights:
        """Which variables are trainable is settled on first use, as `compile` would settle it."""
        if self._split is None:
            model = self._model
            if not (model.built and model.weights):
                raise ValueError(
                    "The model has no weights yet. Give it a keras.Input, call it on a batch, "
                    "or pass the data to initialize()."
                )
            self._split = Weights(
                tuple(model.trainable_weights), tuple(model.non_trainable_weights)
            )
        return self._split

    def _fit_to(self, batch: Type) -> Objective:
        if self._split is None:
            self._model(_unpacked(example_of(batch), batch)[0])
        return KerasObjective(self._model, self.variables, self._settings, batch)


class _Scorer(keras.Model):
    """Holds a model, so as to be compiled in its place."""

    def __init__(self, model: keras.Model, settings: dict[str, Any]) -> None:
        super().__init__(dtype=model.variable_dtype)
        self.model = model
        self.output_names = getattr(model, "output_names", None)
        self.compile(optimizer=None, jit_compile=False, **settings)


class KerasObjective(Objective):
    def __init__(
        self, model: keras.Model, variables: Weights, settings: dict[str, Any], batch: Type
    ) -> None:
        self._model, self._variables, self._batch = model, variables, batch
        is_own = model.compiled and all(value is None for value in settings.values())
        self._scorer = model if is_own else _Scorer(model, settings)
        self._loss_scorer = model if settings["loss"] is None else self._scorer
        weights = {id(variable) for variable in model.weights}
        self._seeds = [variable for variable in model.variables if id(variable) not in weights]
        self._seeds.append(global_seed_generator().state)

        # A trial builds the metrics, and shows which variables a batch assigns to.
        state = [(variable, variable) for variable in model.weights]
        with keras.StatelessScope(state, collect_losses=True) as trial:
            before = {id(variable): trial.get_current_value(variable) for variable in model.weights}
            for training in (True, False):
                self._score(example_of(batch), training)

        def is_assigned(variable: keras.Variable) -> bool:
            return trial.get_current_value(variable) is not before.get(id(variable))

        if assigned := list(filter(is_assigned, variables.trainable)):
            raise ValueError(
                f"The model assigns to its trainable weight {assigned[0].path} as it runs, as "
                "SpectralNormalization does. Give the weight a constraint instead."
            )
        self.moving = tuple(i for i, v in enumerate(variables.non_trainable) if is_assigned(v))
        own = (metric for layer in model._flatten_layers() for metric in layer._metrics)
        metrics = {id(metric): metric for metric in (*self._scorer.metrics, *own)}.values()
        self._metrics = [metric for metric in metrics if any(map(is_assigned, metric.variables))]
        self._sums = [variable for metric in self._metrics for variable in metric.variables]
        if unsummable := [v.path for v in self._sums if v.aggregation not in ("sum", "none", None)]:
            raise ValueError(
                f"Clients' metrics are added up, but the variable {unsummable[0]} is not a sum. "
                "Keep a total and a count instead."
            )
        self.zero_sums = tuple(np.zeros(v.shape, v.dtype) for v in self._sums)
        self.metric_names = tuple(self._named_results(self.zero_sums))

    def forward(
        self, weights: Weights, batch: Any, sums: Sequence[tf.Tensor], seed: tf.Tensor | None
    ) -> Forward:
        # A generator counts its own draws in the second half of its state.
        start = tf.zeros([2], tf.int64) if seed is None else seed
        seeds = [start + [0, index << 16] for index in range(len(self._seeds))]  # noqa: RUF005
        variables = [*flatten(self._variables), *self._sums, *self._seeds]
        state = zip(variables, [*flatten(weights), *sums, *seeds], strict=True)
        with keras.StatelessScope(list(state), collect_losses=True) as scope:
            loss = self._score(batch, training=seed is not None)
        return Forward(
            loss,
            tuple(_value_in(scope, variable) for variable in self.moving_in(self._variables)),
            tuple(_value_in(scope, variable) for variable in self._sums),
        )

    def results(self, sums: Sequence[tf.Tensor], examples: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(self._named_results(sums).values())

    def constrained(self, trainable: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        pairs = zip(self._variables.trainable, trainable, strict=True)
        return tuple(x if v.constraint is None else v.constraint(x) for v, x in pairs)

    def _score(self, batch: Any, training: bool) -> tf.Tensor:
        x, y, sample_weight = _unpacked(batch, self._batch)
        predicted = self._model(x, training=training)
        scorer = self._loss_scorer
        if not (scorer.compiled or scorer.losses or _overrides(scorer, "compute_loss")):
            raise ValueError("The model has no loss. Pass loss=, or compile the model with one.")
        if not scorer.compiled and not _overrides(scorer, "compute_loss"):
            scorer = self._scorer
        loss = scorer._compute_loss(x, y, predicted, sample_weight, training=training)
        self._scorer.compute_metrics(x, y, predicted, sample_weight)
        return tf.reduce_sum(loss) if loss.shape.rank else loss

    def _named_results(self, sums: Sequence[Any]) -> dict[str, tf.Tensor]:
        results = {}
        with keras.StatelessScope(list(zip(self._sums, sums, strict=True))):
            for metric in self._metrics:
                result = metric.result()
                results.update(result if isinstance(result, dict) else {metric.name: result})
            return {name: tf.convert_to_tensor(result) for name, result in results.items()}


def _value_in(scope: keras.StatelessScope, variable: keras.Variable) -> tf.Tensor:
    """What was assigned may have lost the shape, which the next batch needs."""
    value = scope.get_current_value(variable)
    return value if value.shape == variable.shape else tf.ensure_shape(value, variable.shape)


def _unpacked(batch: Any, type_: Type) -> tuple[Any, Any, Any]:
    """The inputs, targets and sample weights, in plain containers."""
    plain = containers.nest(type_, iter(flatten(batch)))
    if not isinstance(type_, StructType):
        return plain, None, None
    fields = _BATCH_FIELDS[: len(type_.names)]
    if isinstance(plain, tuple) and len(plain) == len(fields):
        plain = dict(zip(fields, plain, strict=True))
    if not isinstance(plain, dict) or plain.keys() != set(fields):
        raise TypeCheckError(
            f"A Keras model needs batches of (x, y) or (x, y, sample_weight), but got {type_}. "
            "Choose the columns with .select(x=..., y=...)."
        )
    return plain["x"], plain.get("y"), plain.get("sample_weight")
