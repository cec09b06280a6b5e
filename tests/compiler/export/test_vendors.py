"""LiteRT's vendor plugins. Only Intel's, in CPU mode, can work without a vendor's SDK."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compiler import Config
from fedra.compiler.export import vendors
from fedra.errors import BackendError
from tests.backends.models import assert_close, convert
from tests.compiler.networks import DATA, POOLED, W1, W2, mlp, mlp_in_numpy
from tests.support.workers import run_command

pytestmark = pytest.mark.isolated

ON_CPU = "--intel_openvino_graph_backends=cpu"
INTEL = {"chip_maker": "intel", "chip_model": "LNL", "flags": [ON_CPU]}
# OpenVINO computes in bfloat16 where the processor has that.
TOLERANCE = 0.05

needs_openvino = pytest.mark.skipif(
    not importlib.util.find_spec("openvino"), reason="The extra openvino is not installed"
)


def statistics(artifact):
    return [(s.offloaded, s.total, s.partitions) for s in artifact.subgraphs]


@needs_openvino
def test_a_whole_model_is_offloaded_and_runs(tmp_path):
    artifact = fd.compiler.compile(mlp, tmp_path / "m.tflite", input_type="float32[3,12]", **INTEL)
    assert (statistics(artifact), artifact.is_compared) == ([(2, 2, 1)], True)
    assert b"DISPATCH_OP" in artifact.path.read_bytes()
    assert_close(artifact.run(POOLED[:3]), mlp_in_numpy(POOLED[:3]), TOLERANCE)


@needs_openvino
def test_a_partly_offloaded_model_runs(tmp_path):
    @fd.tf_computation("float32[?,12]", "float32[?,40]")
    def stepped(x, y):
        steps = tf.raw_ops.Bucketize(input=tf.abs(y), boundaries=[0.5, 1.5])
        return {"sum": (x @ W1 + tf.cast(steps, tf.float32)) @ W2, "steps": steps}

    artifact = fd.compiler.compile(stepped, tmp_path / "m.tflite", subgraphs=[0], **INTEL)
    ((offloaded, total, partitions),) = statistics(artifact)
    assert (total - offloaded, partitions) == (1, 2)
    assert artifact.subgraphs[0].reasons == {"the plugin did not select op BUCKETIZE": 1}
    x, y = POOLED[:1], np.arange(-20, 20, dtype=np.float32)[None] % 3
    result, steps = artifact.run(x, y), np.digitize(np.abs(y), [0.5, 1.5])
    assert result["steps"].tolist() == steps.tolist()
    assert_close(result["sum"], (x @ W1 + steps) @ W2, TOLERANCE)


@needs_openvino
def test_a_calibrated_model_is_offloaded(tmp_path):
    artifact = fd.compiler.compile(mlp, tmp_path / "m.tflite", data=DATA, **INTEL)
    assert (statistics(artifact), artifact.precision, artifact.is_compared) == (
        [(4, 4, 1)],
        "int8",
        True,
    )


@needs_openvino
def test_a_batch_is_right_without_openvinos_int8_kernels(tmp_path):
    """With them, and with scales by channel, OpenVINO 2026.5 gets a batch of 8 wrong."""
    flags = [ON_CPU, "--intel_openvino_configs_map=LP_TRANSFORMS_MODE=NO"]
    options = INTEL | {"flags": flags, "input_type": "float32[8,12]", "check": False}
    artifact = fd.compiler.compile(mlp, tmp_path / "m.tflite", data=DATA, **options)
    assert_close(artifact.run(POOLED[:8]), mlp_in_numpy(POOLED[:8]), TOLERANCE)


@needs_openvino
def test_the_command_compiles_a_tflite_file(tmp_path):
    (tmp_path / "in.tflite").write_bytes(convert(mlp, tf.TensorSpec([None, 12])))
    chip = [
        "--chip-maker=intel",
        "--chip-model=LNL",
        f"--flag={ON_CPU}",
        "--input-type=float32[4,12]",
    ]
    result = run_command("compile", tmp_path / "in.tflite", "-o", tmp_path / "out.tflite", *chip)
    assert result.output.splitlines()[1:] == [
        "It ran here, and agrees with the model.",
        "subgraph 0: 2 of 2 ops offloaded, in 1 partition",
    ]


def failure_of(tmp_path, **options):
    """The message and the log of a compile that must fail and leave nothing behind."""
    output = tmp_path / "out"
    output.mkdir(exist_ok=True)
    with pytest.raises(BackendError) as caught:
        fd.compiler.compile(mlp, output / "m.tflite", config=Config(debug_dir=tmp_path), **options)
    assert not list(output.iterdir())
    message, _, log = str(caught.value).partition("\n  The full log is ")
    return message, Path(log).read_text()


@pytest.mark.parametrize(
    ("maker", "model", "named"),
    [
        ("qualcomm", "SM8650", "Qualcomm"),
        ("mediatek", "MT6989", "MediaTek"),
        ("google", "Tensor_G5", "Google"),
        ("intel", "LNL", "IntelOpenVINO"),
    ],
)
def test_a_missing_sdk_is_named(maker, model, named, tmp_path):
    message, log = failure_of(tmp_path, chip_maker=maker, chip_model=model)
    assert f"The SDK for {named} is missing" in message
    assert f"--soc_manufacturer={named}" in log
    assert "[LITERT_TOOLS:APPLY]" in log


def test_an_sdk_folder_must_exist_and_is_searched_first(tmp_path):
    assert "there is no folder" in failure_of(tmp_path, sdk=tmp_path / "sdk", **INTEL)[0]
    log = failure_of(tmp_path, sdk=tmp_path, chip_maker="qualcomm", chip_model="SM8650")[1]
    assert log.startswith(f"LD_LIBRARY_PATH={tmp_path}:")


def test_a_failed_tool_is_reported_and_a_flag_stays_one_argument(tmp_path):
    odd = f"--no_such_flag=$(touch {tmp_path}/touched); x"
    message, log = failure_of(tmp_path, **INTEL | {"flags": [odd]})
    assert "failed with status 1. It said: Unknown command line flag 'no_such_flag'" in message
    assert f"'{odd}'" in log
    assert not (tmp_path / "touched").exists()
    with pytest.raises(ValueError, match="Fedra sets that flag itself"):
        fd.compiler.compile(mlp, tmp_path / "m.tflite", **INTEL | {"flags": ["--o=elsewhere"]})
    with pytest.raises(BackendError, match="no subgraph 3"):
        fd.compiler.compile(mlp, tmp_path / "m.tflite", subgraphs=[3], **INTEL)


@pytest.mark.parametrize("writing", ["true", "echo junk", 'head -c 200 "${3#*=}"'])
def test_an_output_that_is_no_model_is_an_error(writing, tmp_path, monkeypatch):
    tool = tmp_path / "tool"
    tool.write_text(f'#!/bin/sh\necho all is well\n{writing} > "${{4#*=}}"\n')
    tool.chmod(0o700)
    monkeypatch.setattr(vendors, "tool", lambda: tool)
    message, log = failure_of(tmp_path, **INTEL)
    assert "something that is not a model" in message
    assert log.endswith("all is well\n")
