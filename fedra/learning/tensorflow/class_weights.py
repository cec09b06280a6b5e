"""Turns Keras's `class_weight` into a weight for each row. It is traced on the driver."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedra import ranges


class ClassWeights:
    """A table of the classes' weights. A class that is not listed has weight 1."""

    def __init__(self, class_weight: Mapping[Any, float]) -> None:
        try:
            by_class = {int(label): weight for label, weight in class_weight.items()}
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                "class_weight must be a dict from class numbers to weights, such as "
                f"{{0: 1.0, 1: 5.0}}, not {class_weight!r:.80}."
            ) from None
        for label, weight in by_class.items():
            ranges.NON_NEGATIVE.check(f"The class_weight of class {label}", weight)
        # A label above all the listed ones finds this extra last entry, and so stays in range.
        self._classes = np.array([*sorted(by_class), np.iinfo(np.int64).max])
        self._weights = np.array([by_class.get(label, 1.0) for label in self._classes], np.float64)

    def for_rows(self, y: Any, sample_weight: Any) -> tf.Tensor:
        """The weight of each row. The labels `y` are class numbers or one-hot rows."""
        if sample_weight is not None:
            raise ValueError(
                "The batches have sample weights, which cannot be combined with class_weight. "
                "Multiply the classes' weights into the sample weights."
            )
        if not tf.is_tensor(y) or y.dtype == tf.string:
            raise ValueError(
                "class_weight needs a model with one output, and class numbers or one-hot rows as "
                "its y. For other models, give the batches a sample_weight."
            )
        if y.shape.rank > 1:
            y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, -1)
        labels = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int64)
        flat = tf.searchsorted(self._classes, tf.reshape(labels, [-1]))
        positions = tf.reshape(flat, tf.shape(labels))
        is_listed = tf.gather(self._classes, positions) == labels
        return tf.where(is_listed, tf.gather(self._weights, positions), 1)
