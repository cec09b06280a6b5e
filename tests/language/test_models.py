import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import fedra as fd
from fedra.errors import BackendError, FormatError, TypeCheckError
from tests.backends import models
from tests.backends.models import (
    ARMNN,
    COMPILERS,
    SAMPLES,
    assert_close,
    at_clients,
    backends_in,
    run,
)

TYPE = "(float32[?,12] -> float32[?,4])"
EXPECTED = models.mlp_in_numpy(models.ROWS)


def keras_mlp():
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(16, "relu"),
            layers.Dropout(0.5),
            layers.Dense(4, "softmax", use_bias=False),
        ]
    )
    model.set_weights([models.W1, models.B1, models.W2])
    return model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("models"), keras_mlp()
    model.save(folder / "net.keras")
    model.export(folder / "saved", verbose=False)
    flat = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert()
    (folder / "net.tflite").write_bytes(flat)
    return {
        "keras": model,
        "keras file": folder / "net.keras",
        "saved model": str(folder / "saved"),
        "loaded model": tf.saved_model.load(folder / "saved"),
        "tflite file": folder / "net.tflite",
        "tflite bytes": flat,
    }


@pytest.mark.parametrize(
    "kind", ["keras", "keras file", "saved model", "loaded model", "tflite file", "tflite bytes"]
)
def test_each_kind_has_its_type_and_is_saved_mapped_and_sent(sources, kind, remote):
    computation = fd.from_model(sources[kind], TYPE)
    assert str(computation.type_signature) == TYPE
    loaded = fd.loads(fd.dumps(computation))
    assert_close(loaded(models.ROWS), EXPECTED)
    for value, rows in zip(at_clients(loaded)([models.ROWS[:1], models.ROWS]), (1, 6), strict=True):
        assert_close(value, EXPECTED[:rows])


@pytest.mark.parametrize("backend", [*COMPILERS, ARMNN])
@pytest.mark.parametrize("kind", ["keras", "saved model"])
def test_models_go_to_any_backend(sources, kind, backend):
    assert_close(run(backend, fd.from_model(sources[kind]), models.ROWS)[0], EXPECTED)


@pytest.mark.parametrize("backend", [ARMNN])
def test_a_tflite_file_goes_to_another_engine(sources, backend):
    assert_close(run(backend, fd.from_model(sources["tflite file"]), models.ROWS)[0], EXPECTED)


@pytest.mark.parametrize(
    "given",
    [
        "(float32[?,12] -> float32[?,5])",
        "(float32[2,12] -> float32[?,4])",
        "(float32[?,12] -> float32[?,?])",
        "(float64[?,12] -> float32[?,4])",
    ],
)
@pytest.mark.parametrize("kind", ["keras", "tflite bytes"])
def test_a_type_that_is_not_equivalent_is_refused(sources, kind, given):
    with pytest.raises(TypeCheckError, match="wrong type") as caught:
        fd.from_model(sources[kind], given)
    assert given in str(caught.value)
    assert TYPE in str(caught.value)


@pytest.mark.parametrize("kind", ["keras", "saved model", "tflite"])
def test_named_inputs_and_outputs_go_by_name(kind, tmp_path):
    if kind == "keras":
        z, a = keras.Input((), name="z"), keras.Input((), name="a")
        source = keras.Model([z, a], {"less": z - a, "b": z * a})
    else:
        module = tf.Module()
        specs = [tf.TensorSpec([None], name="z"), tf.TensorSpec([None], name="a")]
        module.f = tf.function(lambda z, a: {"less": z - a, "b": z * a}, input_signature=specs)
        tf.saved_model.save(module, tmp_path, signatures=module.f)
        source = tmp_path
        if kind == "tflite":
            source = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    assert fd.from_model(source)(z=[5], a=[2]) == {"less": [3], "b": [10]}
    given = "(<z=float32[?],a=float32[?]> -> <less=float32[?],b=float32[?]>)"
    assert list(fd.from_model(source, given)([5], [2]).items()) == [("less", [3]), ("b", [10])]


def test_a_saved_model_keeps_its_table_and_offers_its_signatures(tmp_path):
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1
    )
    find = tf.function(module.table.lookup).get_concrete_function(tf.TensorSpec([None], tf.string))
    negate = tf.function(lambda x: -x).get_concrete_function(tf.TensorSpec([]))
    tf.saved_model.save(module, tmp_path, signatures={"find": find, "negate": negate})
    assert fd.from_model(tmp_path, signature="find")(["b", "c"]).tolist() == [2, -1]
    with pytest.raises(FormatError, match="It has find, negate"):
        fd.from_model(tmp_path)


def test_a_subclassed_keras_model_needs_a_type():
    class Doubler(keras.Model):
        def call(self, x):
            return 2 * x

    model = Doubler()
    model(np.ones(1))
    with pytest.raises(TypeCheckError, match="does not say what it takes"):
        fd.from_model(model)
    assert fd.from_model(model, "(float32[?] -> float32[?])")([1, 2]).tolist() == [2, 4]


def test_a_quantized_model_keeps_its_scales():
    model = fd.loads(fd.dumps(fd.from_model(models.int8_conv_net())))
    assert str(model.type_signature) == "(int8[3,8,8,1] -> int8[3,5])"
    into, out_of = fd.backends.quantization_of(model)
    details = Interpreter(model_content=models.int8_conv_net()).get_input_details()
    assert (into.scale, into.zero_point) == details[0]["quantization"]
    logits = out_of.dequantize(model(into.quantize(models.IMAGES)))
    assert_close(logits, models.conv_net_in_numpy(models.IMAGES), 0.05)
    with pytest.raises(TypeCheckError, match=r"Only a \.tflite model"):
        fd.backends.quantization_of(models.mlp)


def test_a_tflite_models_variables_start_afresh_for_each_client(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(10.0)
    add = tf.function(lambda x: module.total.assign_add(x) + 0)
    tf.saved_model.save(module, tmp_path, add.get_concrete_function(tf.TensorSpec([])))
    model = fd.from_model(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert())
    assert run(None, at_clients(model), [1, 2, 3], threads=1)[0] == [11, 12, 13]


@pytest.mark.parametrize(
    ("source", "error", "text"),
    [
        (b"", FormatError, "none of them"),
        (b"\xff\xff\xff\x7fTFL3", FormatError, "damaged"),
        (b"\xff\xff\xff\x7fET12", FormatError, "damaged"),
        (SAMPLES, FormatError, "not a SavedModel"),
        (SAMPLES / "absent.tflite", FileNotFoundError, "absent"),
        (3, TypeCheckError, "from_model takes"),
    ],
)
def test_what_is_no_model_is_refused(source, error, text):
    with pytest.raises(error, match=text):
        fd.from_model(source)


def test_a_pte_file_has_its_type_without_pytorch():
    assert (
        str(fd.from_model(SAMPLES / "mlp.pte").type_signature) == "(float32[?,?] -> float32[?,?])"
    )
    assert (
        str(fd.from_model(SAMPLES / "counter.pte").type_signature) == "(float32[1] -> float32[1])"
    )


@models.needs("executorch")
class TestExecuTorch:
    """`samples/export_programs.py` wrote these files, with the weights of `models`."""

    def test_it_agrees_here_and_on_workers(self, remote):
        mlp, conv_net = (fd.from_model(SAMPLES / f"{name}.pte") for name in ("mlp", "conv_net"))
        value, report = run(None, mlp, models.ROWS)
        assert_close(value, models.mlp(models.ROWS))
        assert backends_in(report) == {"executorch"}
        assert_close(conv_net(models.IMAGES), models.conv_net(models.IMAGES))
        assert_close(at_clients(fd.loads(fd.dumps(mlp)))([models.ROWS[:2]])[0], EXPECTED[:2])
        assert_close(at_clients(conv_net)([models.IMAGES])[0], models.conv_net(models.IMAGES))

    def test_buffers_start_afresh_for_each_client(self):
        counter = at_clients(fd.from_model(SAMPLES / "counter.pte"))
        assert run(None, counter, [[1], [2], [3]], threads=1)[0] == [[11], [12], [13]]

    def test_a_size_beyond_the_programs_bound_is_an_error(self):
        mlp = fd.from_model(SAMPLES / "mlp.pte")
        with pytest.raises(BackendError, match="executorch: the model failed"):
            mlp(np.ones((65, 12)))
        assert_close(mlp(models.ROWS), EXPECTED)


def test_a_keras_models_list_of_inputs_keeps_its_order():
    import keras

    user, item = keras.Input([1], name="user"), keras.Input([1], name="item")
    difference = fd.from_model(keras.Model([user, item], keras.layers.Subtract()([user, item])))
    assert difference([[10]], [[1]]) == difference(item=[[1]], user=[[10]]) == 9
