"""A Keras model that reads its weights in a `tf.function` trains rightly, or is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import TypeCheckError

X, Y = np.float32([[1], [2]]), np.float32([[2], [4]])
ANY_BATCH = tf.function(input_signature=[tf.TensorSpec([None, 1])])


def trained_slope(decorator, regularizer=None):
    class Scale(keras.layers.Layer):
        def __init__(self):
            super().__init__(name="scale")
            self.slope = self.add_weight((), "ones", name="slope", regularizer=regularizer)
            self.unused = self.add_weight((), "ones", name="unused")

        @decorator
        def scaled(self, x):
            return x * self.slope

        def call(self, x):
            return self.scaled(x)

    model = keras.Sequential([keras.Input((1,)), Scale()])
    process = fd.learning.fed_avg(model, loss="mse", client_optimizer=fd.learning.sgd(0.1))
    state, _ = process.next(process.initialize(), fd.ClientData([(X, Y)]).batch(2))
    return process.weights(state)[0]


def test_a_plain_method_trains():
    assert trained_slope(lambda method: method) == pytest.approx(1 + 0.1 * 2 * np.mean(X * X))


@pytest.mark.parametrize(
    ("decorator", "regularizer"), [(ANY_BATCH, None), (ANY_BATCH, "l2"), (tf.function, None)]
)
def test_weights_that_a_trace_has_frozen_are_refused(decorator, regularizer):
    with pytest.raises(TypeCheckError, match=r"scale/slope would not be trained.*tf\.function"):
        trained_slope(decorator, regularizer)
    assert not tf.config.functions_run_eagerly()
