"""Configurations, and their files."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compiler import Config, Quantize, Scheme
from fedra.errors import FormatError
from fedra.graph import by_name, by_op, by_prefix
from tests.support.workers import run_python

SAMPLE = Path(__file__).parent / "samples/config-1.yaml"


def leaky(op, x):
    return op(x) + tf.minimum(x, 0) / 10


FULL = Config(
    skip="constant_folding",
    quantize=Quantize(activations=Scheme(method="kl", symmetric=True), weight_scales="tensor"),
    transforms={
        by_prefix("head/"): Quantize(
            outputs=Scheme(bits=np.int64(10), signed=False), weight_scales="tile", tile=[64, 32]
        ),
        by_op("Relu"): leaky,
    },
    leave_alone=by_op("Softmax") | by_name("first"),
    float_type="float16",
    bins=1024,
    ignore_empty=True,
    debug_dir="debug",
)


def test_a_file_of_format_1_still_loads():
    assert Config.load(SAMPLE, functions=[leaky]) == FULL
    assert FULL.stages == ("cleanup", "activation_calibration", "output_calibration")


@pytest.mark.parametrize("config", [Config(), Config(quantize=None), FULL])
def test_it_survives_saving(config, tmp_path):
    config.save(tmp_path / "config.yaml")
    assert Config.load(tmp_path / "config.yaml", functions=[leaky]) == config


def test_a_typed_computation_is_saved_whole(tmp_path):
    halve = fd.tf_computation(lambda x: x / 2, "float32[...]")
    Config(transforms={by_op("Relu"): halve}).save(tmp_path / "config.yaml")
    ((_, loaded),) = Config.load(tmp_path / "config.yaml").transforms
    assert loaded([3]).tolist() == [1.5]


def test_what_a_file_leaves_out_has_its_default(tmp_path):
    (tmp_path / "config.yaml").write_text("format: fedra.compiler.config/1\nskip:\nbins: 64\n")
    assert Config.load(tmp_path / "config.yaml") == Config(bins=64)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("config/1", "config/2", "Upgrade Fedra"),
        ("bins:", "bin:", "'bin' is not one of the keys skip, "),
        ("bins: 1024", "bins: many", "bins must be a whole number"),
        ("constant_folding", "folding", "no stage 'folding'"),
        ("method: kl", "method: entropy", "method must be one of 'min_max', "),
        ("signed: false", "signed: false, bits: 4", "line 12 has the duplicate key bits"),
        ("tile: [64, 32]", "tile: 64", r"tile must be \(inputs, outputs\)"),
        ("    tile: [64, 32]\n", "", "go together"),
        ("ignore_empty: true", "ignore_empty: 'no'", "must be one of False, True"),
        ("function: leaky", "function: os.system", r"names the Python function os\.system"),
        ("function: leaky", "functoin: leaky", "has a filter and one of"),
        ("function: leaky", "function: !!python/name:os.system", "could not determine a construc"),
    ],
)
def test_a_mistake_in_a_file_is_named(old, new, problem, tmp_path):
    (tmp_path / "config.yaml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(FormatError, match=f"Cannot read the configuration .*{problem}"):
        Config.load(tmp_path / "config.yaml", functions=[leaky])


def test_mistakes_in_python_are_named(tmp_path):
    with pytest.raises(TypeError, match="leave_alone must be a filter"):
        Config(leave_alone=["Softmax"])
    with pytest.raises(TypeError, match="pairs a filter with a Quantize"):
        Config(transforms={by_op("MatMul"): Quantize})
    with pytest.raises(ValueError, match="bits must be a whole number that is at least 2"):
        Scheme(bits=1)
    rows = {by_op("Sin"): lambda op, x: x, by_op("Cos"): lambda op, x: -x}
    with pytest.raises(ValueError, match="have the same name"):
        Config(transforms=rows).save(tmp_path / "config.yaml")


def test_the_compiler_can_be_imported_without_its_extras():
    code = "import sys, fedra.compiler; print({'ai_edge_litert', 'iree'} & set(sys.modules))"
    assert run_python(code) == "set()"
