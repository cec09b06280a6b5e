"""Compiled files, as LiteRT and IREE themselves read them."""

import platform
import re
import struct
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from iree import runtime

import fedra as fd
from fedra.backends import LiteRT
from fedra.compiler import Config, Quantize, Scheme, calibrate
from fedra.errors import BackendError, TypeCheckError
from fedra.graph import by_name
from tests.backends.models import assert_close
from tests.compiler.export.files import kinds_in, ops_in
from tests.compiler.networks import (
    DATA,
    POOLED,
    SCORES,
    W1,
    assert_within_steps,
    mlp,
    mlp_in_numpy,
    normal,
)
from tests.support.workers import run_command


@pytest.fixture(scope="module")
def calibration():
    return calibrate(mlp, DATA)


@pytest.mark.parametrize(
    "how",
    [
        Quantize(),
        Quantize(activations=Scheme(method="kl", symmetric=True), weight_scales="tensor"),
        Quantize(activations=Scheme(method="total_variation", signed=False)),
        Quantize(activations=Scheme(symmetric=True, signed=False)),
    ],
    ids=["default", "symmetric", "unsigned", "no offset"],
)
def test_an_int8_file_has_the_calibrated_ranges_and_the_simulated_results(how, tmp_path):
    artifact = fd.compiler.compile(
        mlp, tmp_path / "m.tflite", data=DATA, config=Config(quantize=how)
    )
    calibration = artifact.calibration
    assert (artifact.precision, artifact.is_compared) == ("int8", True)
    assert kinds_in(artifact.path) == [
        "QUANTIZE int8",
        *["FULLY_CONNECTED int8"] * 2,
        "DEQUANTIZE float32",
    ]
    ops = ops_in(artifact.path)
    for (_, _, output), grid in zip(ops, calibration.ranges.values(), strict=False):
        offset = grid.zero_point - grid.least - 128
        assert output["quantization"] == pytest.approx((grid.scale, offset), 1e-6)
    for (_, inputs, _), scales in zip(ops[1:], calibration.weight_scales.values(), strict=False):
        np.testing.assert_allclose(inputs[1]["quantization_parameters"]["scales"], scales, 1e-6)
    actual, expected = fd.from_model(artifact.path)(POOLED), calibration.simulation(POOLED)
    assert_within_steps(actual, expected, calibration.ranges[SCORES].scale, 2, share=0.85)


def test_a_keras_network_with_branches_and_normalization_is_int8_throughout(tmp_path):
    keras.utils.set_random_seed(0)
    layers, x = keras.layers, normal(40, 8, 8, 3)
    image = keras.Input((8, 8, 3))
    normalize = layers.BatchNormalization()
    stem = layers.ReLU(6.0)(
        normalize(layers.Conv2D(8, 3, use_bias=False)(layers.ZeroPadding2D()(image)))
    )
    joined = layers.Concatenate()([layers.DepthwiseConv2D(3, padding="same")(stem) + stem, stem])
    rows = layers.Reshape((16, 16))(layers.AveragePooling2D(2)(joined))
    rows = layers.Dense(8, "relu")(
        layers.Conv1D(8, 3, activation="relu", bias_initializer="ones")(rows)
    )
    model = keras.Model(image, layers.Dense(5)(layers.GlobalAveragePooling1D()(rows)))
    # One channel is all but dead, as is common after training.
    normalize.set_weights(
        [np.append(normal(7), 1e-12), normal(8) + 2, normal(8), normal(8) ** 2 + 1]
    )
    artifact = fd.compiler.compile(model, tmp_path / "m.tflite", data=fd.ClientData([x]))
    floats = [kind for kind in kinds_in(artifact.path) if "float" in kind and "PAD" not in kind]
    assert floats == ["DEQUANTIZE float32"]
    step, exact = list(artifact.calibration.ranges.values())[-1].scale, model(x).numpy()
    for kernels in ("xnnpack", "reference"):
        with fd.local(backends=LiteRT(kernels=kernels)):
            actual = fd.from_model(artifact.path)(x)
        assert np.abs(actual - artifact.calibration.simulation(x)).max() < 4 * step
        assert np.linalg.norm(actual - exact) < 0.03 * np.linalg.norm(exact)


def test_attention_multiplies_two_quantized_tensors(tmp_path):
    keras.utils.set_random_seed(0)
    tokens, x = keras.Input((6, 16)), normal(30, 6, 16)
    model = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 8)(tokens, tokens))
    artifact = fd.compiler.compile(model, tmp_path / "m.tflite", data=fd.ClientData([x]))
    actual, exact = fd.from_model(artifact.path)(x), model(x).numpy()
    assert np.linalg.norm(actual - exact) < 0.05 * np.linalg.norm(exact)
    assert not [kind for kind in kinds_in(artifact.path) if "uint8" in kind]


def test_a_recurrent_layer_stays_float_beside_an_int8_head(tmp_path):
    layers, x = [keras.layers.LSTM(4), keras.layers.Dense(2)], normal(20, 5, 3)
    model = keras.Sequential([keras.Input((5, 3), batch_size=2), *layers])
    artifact = fd.compiler.compile(model, tmp_path / "m.tflite", data=fd.ClientData([x]))
    assert kinds_in(artifact.path)[-2:] == ["FULLY_CONNECTED int8", "DEQUANTIZE float32"]
    assert_close(artifact.run(x[:2]), model(x[:2]), 0.02)


def test_a_layer_that_is_left_alone_stays_float(tmp_path):
    config = Config(leave_alone=by_name("second"))
    artifact = fd.compiler.compile(mlp, tmp_path / "m.tflite", data=DATA, config=config)
    assert kinds_in(artifact.path)[1:] == [
        "FULLY_CONNECTED int8",
        "DEQUANTIZE float32",
        "FULLY_CONNECTED float32",
    ]


@pytest.mark.parametrize(
    ("config", "stored", "tolerance"),
    [
        (None, {"float32"}, 1e-5),
        (Config(float_type="float16"), {"float16", "float32"}, 5e-3),
        (Config(skip="activation_calibration"), {"int8", "float32"}, 0.1),
        (
            Config(
                quantize=None,
                transforms={by_name("first"): Quantize(activations=None)},
                float_type="float16",
            ),
            {"int8", "float16", "float32"},
            0.1,
        ),
    ],
    ids=["float32", "float16", "int8 weights", "mixed"],
)
def test_without_data_a_model_computes_in_float(config, stored, tolerance, tmp_path):
    artifact = fd.compiler.compile(mlp, tmp_path / "m.tflite", config=config)
    ops = ops_in(artifact.path)
    assert {t["dtype"].__name__ for _, inputs, _ in ops for t in inputs if t} == stored
    assert all(output["dtype"] == np.float32 for _, _, output in ops)
    assert_close(fd.from_model(artifact.path)(POOLED), mlp_in_numpy(POOLED), tolerance)


def test_integer_ports_and_a_fixed_batch(calibration, tmp_path):
    artifact = fd.compiler.compile(
        calibration, tmp_path / "m.tflite", integer_ports=True, input_type="float32[5,12]"
    )
    assert kinds_in(artifact.path) == ["FULLY_CONNECTED int8"] * 2
    assert str(artifact.type_signature) == "(int8[5,12] -> int8[5,4])"
    model = fd.from_model(artifact.path, artifact.type_signature)
    into, out = fd.backends.quantization_of(model)
    actual = out.dequantize(model(into.quantize(POOLED[:5])))
    assert_within_steps(actual, calibration.simulation(POOLED[:5]), out.scale, share=0.8)
    assert artifact.run(POOLED[:5]).tolist() == actual.tolist()


def test_a_tflite_file_keeps_its_own_precision(calibration, tmp_path):
    files = {
        "int8": fd.compiler.compile(calibration, tmp_path / "a"),
        "float16": fd.compiler.compile(mlp, tmp_path / "b", config=Config(float_type="float16")),
        "float32": fd.compiler.compile(mlp, tmp_path / "c"),
    }
    again = [fd.compiler.compile(each.path, tmp_path / "again") for each in files.values()]
    assert [artifact.precision for artifact in again] == list(files)


def test_data_that_quantizes_nothing_gets_a_warning(tmp_path):
    squash = fd.tf_computation(lambda x: tf.tanh(x), "float32[?,12]")
    with pytest.warns(UserWarning, match="nothing to quantize") as caught:
        assert fd.compiler.compile(squash, tmp_path / "m", data=DATA).precision == "float32"
    assert caught.pop(UserWarning).filename == __file__


def test_paths_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fd.save(mlp, tmp_path / "saved")
    fd.compiler.compile("~/saved", "~/m.tflite", config=Config(debug_dir="~/debug"))
    assert (tmp_path / "m.tflite").is_file()
    assert (tmp_path / "debug" / "report.html").is_file()


def test_an_iree_module_runs_by_itself(tmp_path):
    pair = fd.jax_computation(lambda x, shift: {"y": x @ W1 + shift}, "float32[?,12]", "float32")
    artifact = fd.compiler.compile(pair, tmp_path / "m.vmfb", backend="iree")
    assert str(artifact.type_signature.parameter) == "<x=float32[1,12],shift=float32>"
    module = runtime.load_vm_flatbuffer(artifact.path.read_bytes(), driver="local-sync")
    assert_close(module.main(POOLED[:1], np.array(2, "f")).to_host(), POOLED[:1] @ W1 + 2)
    assert_close(artifact.run(POOLED[:1], shift=2)["y"], POOLED[:1] @ W1 + 2)


@pytest.mark.parametrize(("architecture", "machine"), [("aarch64", 183), ("riscv64", 243)])
def test_iree_compiles_for_other_processors(architecture, machine, tmp_path):
    artifact = fd.compiler.compile(
        mlp, tmp_path / "m.vmfb", backend="iree", architecture=architecture
    )
    content = artifact.path.read_bytes()
    assert struct.unpack_from("<H", content, content.index(b"\x7fELF") + 18) == (machine,)
    assert not artifact.is_compared
    with pytest.raises(BackendError, match="for other hardware"):
        artifact.run(POOLED[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "code"),
    [
        ("x86_64", b"embedded-elf-x86_64"),
        ("vmvx", b"vmvx-bytecode"),
        ("cuda", b".target sm_"),
        ("vulkan", b"\x03\x02\x23\x07"),
    ],
)
def test_iree_compiles_for_other_devices_and_runs_what_it_can(architecture, code, tmp_path):
    artifact = fd.compiler.compile(mlp, tmp_path / "m", backend="iree", architecture=architecture)
    assert code in artifact.path.read_bytes()
    assert artifact.is_compared == (architecture in ("vmvx", platform.machine()))


def test_a_failure_points_at_the_log_and_leaves_the_old_file(tmp_path):
    output, config = tmp_path / "m.vmfb", Config(debug_dir=tmp_path / "debug")
    output.write_text("old")
    with pytest.raises(BackendError, match="The full log is") as caught:
        fd.compiler.compile(mlp, output, backend="iree", flags=["--no-such-flag"], config=config)
    assert "Unknown command line argument" in Path(str(caught.value).split()[-1]).read_text()
    assert (output.read_text(), sorted(p.name for p in tmp_path.iterdir())) == (
        "old",
        ["debug", "m.vmfb"],
    )


def test_a_file_that_gives_other_results_is_not_written(tmp_path, monkeypatch):
    from fedra.backends.edge.litert import conversion

    negated, convert = fd.tf_computation(lambda x: -mlp(x), "float32[?,12]"), conversion.model_of
    monkeypatch.setattr(conversion, "model_of", lambda _, *rest: convert(negated.definition, *rest))
    with pytest.raises(BackendError, match="result 0 differs from the model's"):
        fd.compiler.compile(mlp, tmp_path / "m.tflite", config=Config(debug_dir=tmp_path))
    assert not (tmp_path / "m.tflite").exists()
    assert not fd.compiler.compile(mlp, tmp_path / "m.tflite", check=False).is_compared


def only(**how):
    # Nothing serves this dataset, so the refusal must come before any client is asked.
    return {"config": Config(quantize=Quantize(**how)), "data": fd.held("nowhere")}


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        (only(weight_scales="tile", tile=(4, 4)), BackendError, "cannot have scales by tile"),
        (only(activations=Scheme(bits=4)), BackendError, "cannot have 4 bits for fedra_input_0"),
        (only(outputs=Scheme()), BackendError, "a range for what first:0 accumulates"),
        (only() | {"backend": "iree"}, BackendError, "Only litert gives an int8 file"),
        (only(weight_scales="tensor") | {"data": None}, ValueError, "needs data"),
        ({"backend": "xla"}, BackendError, "Use litert or iree"),
        ({"config": Config(float_type="bfloat16")}, ValueError, "litert cannot honour precision"),
        ({"architecture": "aarch64"}, ValueError, "That choice is for iree"),
        ({"chip_maker": "intel"}, ValueError, "both the chip's maker and its model"),
        ({"chip_maker": "acme", "chip_model": "X"}, ValueError, "It has google, intel, "),
        ({"sdk": "."}, ValueError, "are for a chip"),
        ({"integer_ports": True}, ValueError, "needs calibrated activations"),
        ({"input_type": "float32[1,13]"}, TypeCheckError, "input_type"),
    ],
)
def test_what_cannot_be_done_is_refused(options, error, problem, tmp_path):
    with pytest.raises(error, match=problem):
        fd.compiler.compile(mlp, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_op_that_the_target_lacks_is_named(tmp_path):
    with pytest.raises(BackendError, match="op Atan has no float32 on litert"):
        fd.compiler.compile(fd.tf_computation(lambda x: tf.atan(x), "float32"), tmp_path / "out")


def test_the_command_compiles_a_keras_file_with_a_table_of_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.save("model.keras")
    Path("rows.csv").write_text("id;a;b\n1;-1,5;0\n2;0,25;3,6\n")
    Config(bins=64).save("config.yaml")
    data = ["--data=rows.csv", "--decimal=,", "--select=a,b", "--config=config.yaml"]
    result = run_command("compile", "model.keras", "-o", "m.tflite", *data, "--debug-dir=debug")
    assert re.fullmatch(
        r"Wrote m.tflite: [\d,]+ bytes, int8, \(float32\[\?,2\] -> float32\[\?,3\]\)\n"
        r"It ran here, and agrees with the model.\nThe report is debug/report.html\n",
        result.output,
    )
    assert ops_in("m.tflite")[0][2]["quantization"] == pytest.approx((5.1 / 255, -53))
    for arguments, problem in [
        (["model.keras", "-o", "model.keras"], "is the model itself"),
        (["model.keras", "-o", "rows.csv", "--data=rows.csv"], "is one of the inputs"),
        (["model.keras", "-o", "no/m.tflite"], "a folder that exists"),
        (["rows.csv", "-o", "out"], "Cannot read the model rows"),
        (["m.tflite", "-o", "out", *data], "this needs a TensorFlow graph"),
        (["model.keras", "-o", "out", "--held=rows"], "--held needs at least one --worker"),
    ]:
        failed = run_command("compile", *arguments)
        assert failed.exit_code
        assert problem in failed.output
