"""Runs a Keras 3 model as a pure function of its weights and a batch, for the driver to trace."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.tensorflow_leaves import from_numpy, straight_line_computation
from fedra.learning import probing
from fedra.learning.csv_log import require_distinct
from fedra.learning.model import Forward, Weights, example_of
from fedra.learning.tensorflow import keras_losses
from fedra.learning.tensorflow.class_weights import ClassWeights
from fedra.learning.tensorflow.keras_losses import Losses, mask_of
from fedra.learning.tensorflow.keras_metrics import Metrics
from fedra.learning.tensorflow.keras_scope import ModelScope, SeedStreams
from fedra.learning.tensorflow.objective import FIRST_LOSS_SCALE, TensorFlowObjective, with_shape
from fedra.types import StructType, Type, containers

_BATCH_FIELDS = ("x", "y", "sample_weight")


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


class _Scorer(keras.Model):
    """A wrapper that is compiled in place of the user's model, which so stays unchanged."""

    def __init__(self, model: keras.Model, settings: dict[str, Any]) -> None:
        super().__init__(dtype=model.variable_dtype)
        self.model = model
        self.output_names = getattr(model, "output_names", None)
        self.compile(optimizer=None, jit_compile=False, **settings)


class KerasObjective(TensorFlowObjective, probing.ProbedObjective):
    """The objective of a `KerasModel`. Its variables are the metrics', followed by the losses'."""

    def __init__(
        self,
        model: keras.Model,
        variables: Weights,
        settings: dict[str, Any],
        class_weights: ClassWeights | None,
        batch: Type,
    ) -> None:
        self._model, self._variables, self._batch = model, variables, batch
        self._class_weights = class_weights
        self._streams = SeedStreams(model)
        uses_own_settings = model.compiled and all(value is None for value in settings.values())
        self._scorer = model if uses_own_settings else _Scorer(model, settings)
        has_own_loss = model.compiled or overrides(model, "compute_loss")
        self._loss_scorer = model if settings["loss"] is None and has_own_loss else self._scorer
        self._needs_added_losses = settings["loss"] is None and not has_own_loss
        layers = model._flatten_layers()
        is_mixed_float16 = any(
            (layer.compute_dtype, layer.variable_dtype) == ("float16", "float32")
            for layer in layers
        )
        trains_float16 = any(variable.dtype == "float16" for variable in variables.trainable)
        if is_mixed_float16 and not trains_float16:
            self.first_loss_scale = FIRST_LOSS_SCALE
        self.is_half_precision = any(str(x.compute_dtype).endswith("float16") for x in layers)
        self._run_trial_batch()
        losses, metrics = self._losses, self._metrics
        self.initial_values = (*metrics.initial_values, *losses.initial_values)
        compiled = [name for name in metrics.positions_of if name not in metrics.tracker_names]
        names = ["loss", *compiled, *losses.output_names, *metrics.tracker_names]
        require_distinct(names)
        self.positions_of = {name: metrics.positions_of.get(name, ()) for name in names}
        self.metric_sums = probing.find_metric_sums(self)

    def _run_trial_batch(self) -> None:
        """Runs a batch of zeros, to build the losses and metrics and see which variables change."""
        model, example = self._model, example_of(self._batch, from_numpy)
        compiled_loss = self._loss_scorer._compile_loss
        with self._trial_scope(0) as trial, _running_functions_as_python():
            before = {id(variable): trial.get_current_value(variable) for variable in model.weights}
            with trial.noting_reads() as read_in_training:
                predicted = self._predict(example, training=True)
            self._compute(example, predicted, training=True)
            with trial.noting_reads() as read_in_evaluation:
                predicted = self._predict(example, training=False)
            self._ids_needed = {True: read_in_training, False: read_in_evaluation}
            with keras_losses.recording(compiled_loss) as calls:
                loss = self._compute(example, predicted, training=False)
            is_custom = overrides(self._loss_scorer, "compute_loss")
            self._losses = Losses(compiled_loss, calls, loss, is_custom=is_custom)

        def is_assigned(variable: keras.Variable) -> bool:
            return trial.get_current_value(variable) is not before.get(id(variable))

        self.assigned = tuple(i for i, v in enumerate(self._variables.trainable) if is_assigned(v))
        self.moving = tuple(
            i for i, v in enumerate(self._variables.non_trainable) if is_assigned(v)
        )
        self._metrics = Metrics(self._scorer._compile_metrics, self._trackers(), is_assigned)

        # The probe makes up the predictions too, since an untrained model's may all be alike. It
        # runs the model only if the loss or a metric may depend on more than the predictions.
        self._probe_runs_model = bool(is_custom or trial.losses or self._metrics.tracker_names)
        self._predicted = predicted
        outputs = _per_row_outputs(predicted, len(flatten(example)[0]))
        masks = [mask_of(output) for output in outputs if mask_of(output) is not None]
        self._made_up = [*outputs, *masks]
        self.columns = [
            *map(probing.Column.like, flatten(example)),
            *(probing.Column.like(tensor, is_prediction=True) for tensor in self._made_up),
        ]

    def _trackers(self) -> list[keras.Metric]:
        """The metrics that the model and its layers may update themselves."""
        scorer = self._scorer
        of_outputs = scorer._compile_loss.metrics if scorer._compile_loss else ()
        compiled = {id(metric) for metric in (scorer._compile_metrics, *of_outputs)}
        of_layers = (metric for layer in self._model._flatten_layers() for metric in layer._metrics)
        return [metric for metric in (*scorer.metrics, *of_layers) if id(metric) not in compiled]

    def forward(
        self,
        weights: Weights,
        batch: Any,
        values: Sequence[tf.Tensor],
        seed: tf.Tensor,
        *,
        training: bool,
    ) -> Forward:
        state = zip(flatten(self._variables), flatten(weights), strict=True)
        with ModelScope(state, self._streams, seed) as scope, _explaining_gradients_by_variables():
            loss, values, outputs = self._update(scope, values, batch, training)

        def current(variables: Iterable[keras.Variable]) -> tuple[tf.Tensor, ...]:
            return tuple(with_shape(scope.get_current_value(v), v.shape) for v in variables)

        return Forward(
            loss,
            current(self.moving_in(self._variables)),
            tuple(map(with_shape, values, (x.shape for x in self.initial_values))),
            current(self._variables.trainable[at] for at in self.assigned),
            outputs,
        )

    def score(
        self, rows: Sequence[Any], values: Sequence[Any], draw: int, training: bool
    ) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
        remaining, values = map(from_numpy, rows), list(map(from_numpy, values))
        batch = containers.nest(self._batch, remaining, containers.build_for_leaf)
        stand_ins = dict(zip(map(id, self._made_up), remaining, strict=True))

        def stand_in_for(output: Any) -> Any:
            stand_in = stand_ins.get(id(output), output)
            if id(mask_of(output)) in stand_ins:
                stand_in._keras_mask = stand_ins[id(mask_of(output))]
            return stand_in

        predicted = keras.tree.map_structure(stand_in_for, self._predicted)
        with self._trial_scope(draw) as scope:
            return self._update(scope, values, batch, training, predicted)[:2]

    def results(
        self, values: Sequence[tf.Tensor], loss: tf.Tensor, examples: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        count, values = len(self._metrics.variables), list(map(tf.convert_to_tensor, values))
        losses = self._losses.results(values[count:], loss, examples)
        return losses | self._metrics.results(values[:count])

    def leaf_for_results(self, function: Callable[..., Any]) -> Computation:
        return straight_line_computation(function)

    def constrained(self, trainable: Any) -> Any:
        constraints = [variable.constraint for variable in self._variables.trainable]

        @straight_line_computation
        def constrain(weights: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
            pairs = zip(constraints, weights, strict=True)
            return tuple(
                x if apply is None else with_shape(apply(x), x.shape) for apply, x in pairs
            )

        return constrain(trainable) if any(constraints) else trainable

    def _trial_scope(self, seed: int) -> ModelScope:
        """A scope in which the model runs with its own weights, but cannot change them."""
        state = [(variable, variable) for variable in self._model.weights]
        return ModelScope(state, self._streams, tf.constant([seed, 0], tf.int64))

    def _update(
        self,
        scope: ModelScope,
        values: Sequence[tf.Tensor],
        batch: Any,
        training: bool,
        made_up: Any = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor], Any]:
        """The batch's loss, the values of the variables after it, and the predictions.

        The probe passes `made_up` predictions, which are scored in place of the model's.
        """
        variables = self._metrics.variables
        for update in zip(variables, values, strict=False):
            scope.add_update(update)
        predicted = made_up
        if made_up is None:
            with scope.noting_reads() as ids_read:
                predicted = self._predict(batch, training)
            self._require_weights_read(self._ids_needed[training] - ids_read)
        elif self._probe_runs_model:
            self._predict(batch, training)
        with self._losses.recording() as calls:
            loss = self._compute(batch, predicted, training)
        rows = tf.cast(tf.shape(flatten(batch)[0])[0], tf.float64)
        of_losses = self._losses.updated(values[len(variables) :], calls, loss, rows)
        total = tf.reduce_sum(loss) if loss.shape.rank else loss
        return total, [*map(scope.get_current_value, variables), *of_losses], predicted

    def _require_weights_read(self, ids_missed: set[int]) -> None:
        """Refuses a model that used an earlier trace, with the weights as they were then."""
        for variable in self._variables.trainable:
            if id(variable) in ids_missed:
                raise TypeCheckError(
                    f"The weight {variable.path} would not be trained, because the model reads it "
                    "in a tf.function that has already been traced with its first value. Remove "
                    "@tf.function from that method: Fedra traces the whole model in any case."
                )

    def _predict(self, batch: Any, training: bool) -> Any:
        return self._model(unpacked(batch, self._batch)[0], training=training)

    def _compute(self, batch: Any, predicted: Any, training: bool) -> tf.Tensor:
        """Has Keras compute the loss, and update the metrics."""
        x, y, sample_weight = unpacked(batch, self._batch)
        if training and self._class_weights is not None:
            weights = self._class_weights.for_rows(y, sample_weight)
            sample_weight = tf.cast(weights, keras.config.floatx())
        if self._needs_added_losses and not self._model.losses:
            raise ValueError("The model has no loss. Pass loss=, or compile the model with one.")
        loss = self._loss_scorer._compute_loss(x, y, predicted, sample_weight, training=training)
        if overrides(self._scorer, "compute_metrics"):
            self._scorer.compute_metrics(x, y, predicted, sample_weight)
        elif self._scorer._compile_metrics is not None:
            # Keras's compute_metrics would also work out the results, which no step needs.
            self._scorer._compile_metrics.update_state(y, predicted, sample_weight)
        return loss


@contextlib.contextmanager
def _running_functions_as_python() -> Iterator[None]:
    """Has each `tf.function` run its code, which an earlier trace of it would skip."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def _explaining_gradients_by_variables() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if error.name != "handle":
            raise
        raise TypeCheckError(
            "The model takes a gradient by its variables, but here its weights are tensors. "
            "Have the tape watch, and differentiate by, [w.value for w in self.trainable_weights]."
        ) from error


def _per_row_outputs(predicted: Any, rows: int) -> list[tf.Tensor]:
    outputs = {id(x): x for x in keras.tree.flatten(predicted) if tf.is_tensor(x)}
    return [output for output in outputs.values() if output.shape[:1] == [rows]]


def unpacked(batch: Any, type_: Type) -> tuple[Any, Any, Any]:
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
