"""A converter's failure is told by the Keras layer and the op, with the whole log beside it."""

import keras
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compiler import Config
from fedra.errors import BackendError


def network(function):
    odd = keras.layers.Lambda(function, name="odd", output_shape=(3,))
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), odd], name="net")


@pytest.mark.parametrize(
    ("backend", "function", "told", "logged"),
    [
        (
            "litert",
            lambda x: tf.math.igamma(x, x),
            "LiteRT cannot convert the op Igamma in the layer net/odd. Write that step with other",
            "tf.Igamma",
        ),
        (
            "iree",
            lambda x: tf.boolean_mask(x, x[:, 0] > 0),
            "IREE cannot convert the op Where in the layer net/odd.* depends on the data",
            "depends on the values",
        ),
    ],
)
def test_the_error_names_the_layer_the_op_and_the_fix(backend, function, told, logged, tmp_path):
    config = Config(debug_dir=tmp_path)
    with pytest.raises(BackendError, match=told) as caught:
        fd.compiler.compile(network(function), tmp_path / "m", backend=backend, config=config)
    assert str(caught.value).endswith(f"The full log is {tmp_path / 'compile.log'}")
    assert len(str(caught.value).splitlines()) <= 3
    assert logged in (tmp_path / "compile.log").read_text()


def test_an_op_that_the_capability_table_rules_out_is_told_by_its_layer(tmp_path):
    with pytest.raises(BackendError, match=r"no float32 on litert.* Atan in the layer net/odd\."):
        fd.compiler.compile(network(tf.atan), tmp_path / "m")
