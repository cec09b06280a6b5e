"""Computes the losses of a Keras model as Keras would report them for the pooled rows.

Keras divides a batch's loss by its number of rows, by its unmasked steps, by its sample weights or
by nothing. So each compiled loss is accumulated as a sum and a divisor. The remainder of the loss,
such as that of regularizers, is a mean over rows. The driver traces this code.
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
    """One call of a compiled loss. `position` says which of the model's losses it is."""

    position: int
    loss: keras.Loss
    y: Any
    predicted: Any
    sample_weight: Any
    value: tf.Tensor

    @property
    def mask(self) -> tf.Tensor | None:
        """The predictions' mask, combined with any that the loss makes, as for `ignore_class`."""
        inputs = keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(x, self.loss.dtype), (self.y, self.predicted)
        )
        masks = [mask_of(x) for x in (self.predicted, self.loss.call(*inputs))]
        found = [mask for mask in masks if mask is not None]
        return functools.reduce(tf.logical_and, found) if found else None

    @property
    def reduction(self) -> str | None:
        """The loss's reduction. A loss with its own `__call__` gives None: a mean over rows."""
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

    def record(position: int, loss: keras.Loss, y: Any, predicted: Any, weight: Any = None) -> Any:
        calls.append(LossCall(position, loss, y, predicted, weight, loss(y, predicted, weight)))
        return calls[-1].value

    terms = compiled._flat_losses
    compiled._flat_losses = [
        term._replace(loss=functools.partial(record, position, term.loss))
        for position, term in enumerate(terms)
    ]
    try:
        yield calls
    finally:
        compiled._flat_losses = terms


class Losses:
    """The variables from which a model's losses are computed.

    The first variable is the sum, over the batches, of the remainder of the loss times the batch's
    rows. Each compiled loss then has a sum and a divisor. If the whole loss is a plain mean over
    rows, there are no variables.

    Args:
        compiled: The model's `CompileLoss`, or None.
        calls: The calls of the compiled losses on a trial batch.
        loss: The loss of that batch, before it is summed to a scalar.
        is_custom: Whether the model has its own `compute_loss`. If so, the whole loss counts as
            the remainder.
    """

    def __init__(
        self, compiled: Any, calls: Sequence[LossCall], loss: tf.Tensor, *, is_custom: bool
    ) -> None:
        self._compiled, self._is_custom = compiled, is_custom
        self._terms = {call.position: call.reduction for call in calls}
        trackers = compiled.metrics if len(self._terms) > 1 else ()
        self._names = {i: tracker.name for i, tracker in enumerate(trackers) if i in self._terms}
        are_means = all(call.reduction in _MEANS and call.mask is None for call in calls)
        is_one_scalar = not self._names and not loss.shape.rank
        is_plain = is_one_scalar and (are_means or is_custom)
        self.initial_values = () if is_plain else (np.zeros(()),) * (1 + 2 * len(self._terms))
        self.output_names = list(self._names.values())

    def recording(self) -> contextlib.AbstractContextManager[list[LossCall]]:
        return recording(self._compiled if self.initial_values else None)

    def updated(
        self, values: Sequence[tf.Tensor], calls: Sequence[LossCall], loss: Any, rows: tf.Tensor
    ) -> list[tf.Tensor]:
        """The values of the variables after a batch."""
        if not self.initial_values:
            return []
        terms = self._by_term(values)
        explained = tf.zeros([], loss.dtype)  # The part of the loss that the compiled losses give.
        for call in calls:
            before = terms[call.position]
            terms[call.position] = tuple(map(tf.add, before, call.sum_and_divisor(rows)))
            if not self._is_custom:
                explained += self._weight(call.position) * tf.cast(call.value, loss.dtype)
        rest = tf.reduce_mean(tf.where(loss == explained, tf.zeros_like(loss), loss - explained))
        return [
            values[0] + rows * tf.cast(rest, tf.float64),
            *keras.tree.flatten([*terms.values()]),
        ]

    def results(
        self, values: Sequence[tf.Tensor], loss: tf.Tensor, examples: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        if not self.initial_values:
            return {"loss": loss / examples}
        pooled = {}
        for position, (total, divisor) in self._by_term(values).items():
            is_sum = self._terms[position] == "sum"
            pooled[position] = total if is_sum else tf.math.divide_no_nan(total, divisor)
        loss = values[0] / examples
        if not self._is_custom:
            loss += sum(self._weight(position) * value for position, value in pooled.items())
        return {"loss": loss, **{name: pooled[position] for position, name in self._names.items()}}

    def _by_term(self, values: Sequence[tf.Tensor]) -> dict[int, tuple[tf.Tensor, ...]]:
        return dict(zip(self._terms, zip(values[1::2], values[2::2], strict=True), strict=True))

    def _weight(self, position: int) -> float:
        weight = self._compiled._flat_losses[position].loss_weights
        return 1.0 if weight is None else float(weight)
