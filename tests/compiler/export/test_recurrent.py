"""Keras's recurrent layers in a .tflite file, for any size of batch."""

import keras
import numpy as np
import pytest
from keras import layers

import fedra as fd
from tests.compiler.export.files import run_on_integers, run_signature
from tests.compiler.networks import normal, slowly

STEPS = normal(40, 5, 3)


def network(body, shape=(5, 3), dtype="float32"):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, dtype=dtype), *body(), layers.Dense(2)])


def test_each_kind_of_cell_in_float_gives_what_keras_does_for_any_batch_and_length(tmp_path):
    model = network(
        lambda: [
            layers.SimpleRNN(4, return_sequences=True),
            layers.GRU(4, return_sequences=True, go_backwards=True),
            layers.LSTM(4),
        ],
        shape=(None, 3),
    )
    path = fd.compiler.compile(model, tmp_path / "m.tflite").path
    for x in (STEPS[:1], STEPS[:7, :3]):
        np.testing.assert_allclose(run_signature(path, x), model(x), 0, 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda: [layers.Bidirectional(layers.LSTM(4))],
        slowly(lambda: [layers.RNN([layers.LSTMCell(4), layers.GRUCell(3)])]),
        slowly(lambda: [layers.Conv1D(4, 2), layers.SimpleRNN(4, return_sequences=True)]),
    ],
    ids=["bidirectional", "stacked cells", "after a convolution"],
)
def test_a_recurrent_model_takes_and_gives_int8(body, tmp_path):
    model, path = network(body), tmp_path / "m.tflite"
    fd.compiler.compile(model, path, data=fd.ClientData([STEPS]), integer_ports=True)
    expected = model(STEPS).numpy()
    assert np.abs(run_on_integers(path, STEPS) - expected).max() < 0.04 * np.abs(expected).max()


@pytest.mark.slow
def test_padding_stays_masked(tmp_path):
    model = network(lambda: [layers.Embedding(9, 4, mask_zero=True), layers.GRU(4)], (4,), "int32")
    tokens = np.int32([[3, 8, 0, 0], [1, 2, 3, 4], [5, 0, 0, 0]])
    path = fd.compiler.compile(model, tmp_path / "m.tflite").path
    np.testing.assert_allclose(run_signature(path, tokens), model(tokens), 0, 1e-6)
