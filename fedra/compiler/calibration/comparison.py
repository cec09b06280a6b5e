"""Measures how much quantization changes a model's tensors.

The driver builds the computation and workers run it. Only sums leave a site.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from fedra.compiler.calibration.feeding import at_clients
from fedra.language.computation import Computation
from fedra.language.decorators import federated_computation
from fedra.language.operators import federated_map, federated_sum, sequence_reduce
from fedra.language.tensorflow_leaves import straight_line_computation


def errors_of(exact: Computation, simulated: Computation) -> Computation:
    """A federated computation of each tensor's relative error.

    `exact` and `simulated` each take a batch, and return the same tuple of the model's tensors.
    """

    def squares(x: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
        is_finite = tf.math.is_finite(x)
        pair = (tf.cast(tf.where(is_finite, each, 0), tf.float64) for each in (rounded - x, x))
        return tf.stack([tf.reduce_sum(tf.square(each)) for each in pair])

    @straight_line_computation
    def add_squares(sums: tf.Tensor, batch: Any) -> tf.Tensor:
        return sums + tf.stack(list(map(squares, exact(batch), simulated(batch))))

    @straight_line_computation
    def relative(sums: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.math.xdivy(sums[:, 0], sums[:, 1]))

    def at_client(batches: Any) -> Any:
        zero = np.zeros((len(exact.type_signature.result.atoms), 2))
        return sequence_reduce(batches, zero, add_squares)

    @federated_computation(at_clients(exact))
    def errors(data: Any) -> Any:
        """For each tensor, the root mean square of its error over that of its values."""
        return federated_map(relative, federated_sum(federated_map(at_client, data)))

    return errors
