"""The loss of a Keras model and of each of its outputs, as Keras gives them for the pooled rows.

Keras divides a batch's loss by its rows, by its unmasked steps, by its sample weights or by
nothing. So each compiled loss is pooled as a sum and a divisor. The rest, such as regularizers, is
a mean over rows.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.losses.loss import apply_mask

_MEANS = ("mean", "sum_over_batch_size")


class LossCall(NamedTuple):
    """One call of one of the compiled losses."""

    place: int
    loss: keras.Loss
    y: Any
    predicted: Any
    sample_weight: Any
    value: tf.Tensor

    @property
    def mask(self) -> tf.Tensor | None:
        """That of the predictions, and that which the loss makes, as for `ignore_class`."""
        inputs = keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(x, self.loss.dtype), (self.y, self.predicted)
        )
        masks = [mask_of(x) for x in (self.predicted, self.loss.call(*inputs))]
        found = [mask for mask in masks if mask is not None]
        return functools.reduce(tf.logical_and, found) if found else None

    @property
    def reduction(self) -> str | None:
        """A loss with a `__call__` of its own is taken for a mean over rows, and gives None."""
        if type(self.loss).__call__ is not keras.Loss.__call__:
            return None
        return self.loss.reduction or "none"

    def sum_and_divisor(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        value = tf.cast(self.value, tf.float64)
        if self.reduction == "sum" or value.shape.rank:
            return tf.reduce_sum(value), tf.cast(tf.size(value), tf.float64)
        weights = self.mask if self.reduction else None
        if self.reduction == "mean_with_sample_weight":
            weights = apply_mask(self.sample_weight, weights, "float64", self.reduction)
        divisor = rows if weights is None else tf.reduce_sum(tf.cast(weights, tf.float64))
        return value * divisor, divisor


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


@contextlib.contextmanager
def recording(compiled: Any) -> Iterator[list[LossCall]]:
    """Collects the calls that a model's `CompileLoss`, if it has one, makes of its losses."""
    calls: list[LossCall] = []
    if compiled is None or not compiled.built:
        yield calls
        return

    def record(place: int, loss: keras.Loss, y: Any, predicted: Any, weight: Any = None) -> Any:
        calls.append(LossCall(place, loss, y, predicted, weight, loss(y, predicted, weight)))
        return calls[-1].value

    terms = compiled._flat_losses
    compiled._flat_losses = [
        term._replace(loss=functools.partial(record, place, term.loss))
        for place, term in enumerate(terms)
    ]
    try:
        yield calls
    finally:
        compiled._flat_losses = terms


class Losses:
    """Keeps the variables from which the losses follow. A plain mean over rows needs none.

    They are the sum of rows * the rest of the loss, and a sum and a divisor for each compiled loss.

    Args:
        compiled: The model's `CompileLoss`, or None.
        calls: Those of a trial.
        loss: That of the trial, before any sum over it.
        is_custom: Whether the model has its own `compute_loss`. Then all of the loss is the rest.
    """

    def __init__(
        self, compiled: Any, calls: Sequence[LossCall], loss: tf.Tensor, *, is_custom: bool
    ) -> None:
        self._compiled, self._is_custom = compiled, is_custom
        self._terms = {call.place: call.reduction for call in calls}
        trackers = compiled.metrics if len(self._terms) > 1 else ()
        self._names = {i: tracker.name for i, tracker in enumerate(trackers) if i in self._terms}
        are_means = all(call.reduction in _MEANS and call.mask is None for call in calls)
        is_plain = not (self._names or loss.shape.rank) and (are_means or is_custom)
        self.starts = () if is_plain else (np.zeros(()),) * (1 + 2 * len(self._terms))
        self.output_names = list(self._names.values())

    def recording(self) -> contextlib.AbstractContextManager[list[LossCall]]:
        return recording(self._compiled if self.starts else None)

    def updated(
        self, values: Sequence[tf.Tensor], calls: Sequence[LossCall], loss: Any, rows: tf.Tensor
    ) -> list[tf.Tensor]:
        if not self.starts:
            return []
        terms, explained = self._by_term(values), tf.zeros([], loss.dtype)
        for call in calls:
            terms[call.place] = tuple(map(tf.add, terms[call.place], call.sum_and_divisor(rows)))
            if not self._is_custom:
                explained += self._weight(call.place) * tf.cast(call.value, loss.dtype)
        rest = tf.reduce_mean(tf.where(loss == explained, tf.zeros_like(loss), loss - explained))
        return [
            values[0] + rows * tf.cast(rest, tf.float64),
            *keras.tree.flatten([*terms.values()]),
        ]

    def results(
        self, values: Sequence[tf.Tensor], loss: tf.Tensor, examples: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        if not self.starts:
            return {"loss": loss / examples}
        pooled = {
            place: total if self._terms[place] == "sum" else tf.math.divide_no_nan(total, divisor)
            for place, (total, divisor) in self._by_term(values).items()
        }
        loss = values[0] / examples
        if not self._is_custom:
            loss += sum(self._weight(place) * value for place, value in pooled.items())
        return {"loss": loss, **{name: pooled[place] for place, name in self._names.items()}}

    def _by_term(self, values: Sequence[tf.Tensor]) -> dict[int, tuple[tf.Tensor, ...]]:
        return dict(zip(self._terms, zip(values[1::2], values[2::2], strict=True), strict=True))

    def _weight(self, place: int) -> float:
        weight = self._compiled._flat_losses[place].loss_weights
        return 1.0 if weight is None else float(weight)
