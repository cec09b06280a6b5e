"""The ends of a .tflite file: their dtypes, their names and their order, as LiteRT reads them."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import fedra as fd
from fedra.errors import BackendError
from tests.compiler.export.files import kinds_in, run_on_integers
from tests.compiler.networks import normal, slowly

ROWS = normal(100, 6)


def network(*body, shape=(6,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, name="reading"), *(layer() for layer in body)])


def with_integer_ports(model, x, folder):
    """Compiles a model, and checks the file's results against Keras's."""
    path = folder / "m.tflite"
    fd.compiler.compile(model, path, data=fd.ClientData([x]), integer_ports=True)
    expected = model(x).numpy()
    assert np.abs(run_on_integers(path, x) - expected).max() < 0.04 * np.abs(expected).max()
    return path


@pytest.mark.parametrize(
    ("activation", "op"),
    [("softmax", "SOFTMAX"), slowly("sigmoid", "LOGISTIC"), slowly("tanh", "TANH")],
)
def test_a_classifier_is_int8_from_end_to_end(activation, op, tmp_path):
    model = network(lambda: layers.Dense(3, activation))
    path = with_integer_ports(model, ROWS, tmp_path)
    assert kinds_in(path) == ["FULLY_CONNECTED int8", f"{op} int8"]


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (lambda: layers.Normalization(mean=100.0, variance=900.0), "log_softmax"),
        slowly(lambda: layers.Rescaling(1 / 127.5, -1), "gelu"),
    ],
    ids=["normalization", "rescaling"],
)
def test_float_ops_at_either_end_get_ports_of_their_own(first, last, tmp_path):
    model = network(first, lambda: layers.Dense(3, last))
    with_integer_ports(model, 100 + 30 * ROWS, tmp_path)


@pytest.mark.slow
def test_an_input_that_is_transposed_first_has_a_range(tmp_path):
    model = network(lambda: layers.TimeDistributed(layers.Dense(3)), shape=(2, 3))
    with_integer_ports(model, ROWS.reshape(-1, 2, 3), tmp_path)


@pytest.mark.slow
def test_a_calibration_can_get_integer_ports_later_and_stays_as_it_was(tmp_path):
    model = network(lambda: layers.Rescaling(0.1), lambda: layers.Dense(3, "softmax"))
    calibration = fd.compiler.calibrate(model, fd.ClientData([10 * ROWS]))
    before = calibration.ranges
    artifact = fd.compiler.compile(calibration, tmp_path / "m.tflite", integer_ports=True)
    np.testing.assert_allclose(run_on_integers(artifact.path, 10 * ROWS), model(10 * ROWS), 0, 0.02)
    assert calibration.ranges == before
    assert len(artifact.calibration.ranges) == len(before) + 2


def test_features_too_unlike_in_size_for_one_scale_are_refused(tmp_path):
    sizes = np.float32([1, 1, 1, 10, 100, 10_000])
    model = network(
        lambda: layers.Normalization(mean=0 * sizes, variance=sizes**2), lambda: layers.Dense(3)
    )
    calibration = fd.compiler.calibrate(model, fd.ClientData([ROWS * sizes]))
    with pytest.raises(BackendError, match=r"too coarse .* move \S*normalization.* Scale them"):
        fd.compiler.compile(calibration, tmp_path / "m.tflite", integer_ports=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_int8", [False, slowly(True)])
def test_several_inputs_and_outputs_keep_their_names_and_their_order(is_int8, tmp_path):
    keras.utils.set_random_seed(0)
    user, item = keras.Input((6,), name="user"), keras.Input((6,), name="item")
    hidden = layers.Dense(8, "relu")(user - 2 * item)
    outputs = {"score": layers.Dense(2)(hidden), "click": layers.Dense(2, "sigmoid")(hidden)}
    model, other = keras.Model([user, item], outputs), ROWS[::-1].copy()
    data = fd.ClientData([{"user": ROWS, "item": other}]) if is_int8 else None
    artifact = fd.compiler.compile(model, tmp_path / "m.tflite", data=data)
    runner = Interpreter(str(artifact.path)).get_signature_runner("serving_default")
    loaded = fd.from_model(artifact.path, artifact.type_signature)
    assert loaded.type_signature == artifact.type_signature
    for found in (
        runner(item=other, user=ROWS),
        loaded(ROWS, other),
        loaded(item=other, user=ROWS),
    ):
        assert found.keys() == outputs.keys()
        for name, expected in model([ROWS, other]).items():
            np.testing.assert_allclose(found[name], expected, 0, 0.15 if is_int8 else 1e-5)


def test_a_file_that_was_loaded_in_another_order_and_written_again_swaps_nothing(tmp_path):
    leaf = fd.tf_computation(lambda z, a: z - a, "float32[1]", "float32[1]")
    first = fd.compiler.compile(leaf, tmp_path / "first.tflite").path
    swapped = fd.from_model(first, "(<a=float32[1],z=float32[1]> -> float32[1])")
    second = fd.compiler.compile(swapped, tmp_path / "second.tflite").path
    assert swapped([1], [10]) == fd.from_model(second, leaf.type_signature)(z=[10], a=[1]) == [9]


def test_tensors_without_names_are_numbered_and_nested_ones_go_by_their_paths(tmp_path):
    leaf = fd.tf_computation(
        lambda z, pair: (z - pair["b"], {"twice": 2 * pair["a"]}),
        "float32[2]",
        "<b=float32[2],a=float32[2]>",
    )
    path = fd.compiler.compile(leaf, tmp_path / "m.tflite").path
    z, b, a = np.float32([[10, 20], [1, 2], [3, 4]])
    found = Interpreter(str(path)).get_signature_runner()(z=z, pair_a=a, pair_b=b)
    assert {name: x.tolist() for name, x in found.items()} == {
        "output_0": [9, 18],
        "output_1_twice": [6, 8],
    }
    difference, rest = fd.from_model(path, leaf.type_signature)(z, {"a": a, "b": b})
    assert (difference.tolist(), rest["twice"].tolist()) == ([9, 18], [6, 8])
    flat = "(<float32[2],float32[2],float32[2]> -> <float32[2],float32[2]>)"
    for as_released in (fd.from_model(path), fd.from_model(path, flat)):
        assert [x.tolist() for x in as_released(z, b, a)] == [[9, 18], [6, 8]]
