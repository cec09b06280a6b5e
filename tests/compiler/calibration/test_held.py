"""Calibration on data that two real workers hold."""

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compiler import Config, calibrate
from tests.compiler.networks import INPUT, assert_within_steps
from tests.support.workers import forked_workers, run_command

RANDOM = np.random.default_rng(0)
# With eighths, all arithmetic is exact, so NumPy's activations are TensorFlow's to the bit.
WEIGHTS = (RANDOM.integers(-16, 16, (6, 9)) / 8).astype(np.float32)
SITES = [(RANDOM.integers(-60, high, (n, 6)) / 8).astype("f") for n, high in ((301, 20), (97, 90))]
SITES[0][5] = np.inf
POOLED = np.concatenate(SITES)


@fd.tf_computation("float32[?,6]")
def layer(x):
    return tf.nn.relu6(
        tf.matmul(tf.where(tf.math.is_finite(x), x, 0), WEIGHTS), name="out"
    ), x @ WEIGHTS


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("site") / "rows.npz" for _ in SITES]
    for path, rows in zip(paths, SITES, strict=True):
        np.savez(path, x=rows, ward=np.arange(len(rows)) % 4 + len(rows))
    with forked_workers(2, data={"rows": paths}, client_column="ward") as addresses:
        yield addresses


def test_federated_histograms_equal_those_of_the_pooled_data(sites, tmp_path):
    data = fd.held("rows").select("x")
    with fd.connect(sites):
        calibration = calibrate(layer, data, Config(debug_dir=tmp_path))
        again = fd.load(tmp_path / "activation_calibration.fedra")(data.batch(7))
    finite = np.where(np.isfinite(POOLED), POOLED, 0)
    with np.errstate(invalid="ignore"):
        pooled = [finite, np.clip(finite @ WEIGHTS, 0, 6), POOLED, POOLED @ WEIGHTS]
    assert list(calibration.histograms)[1:3] == ["out:0", INPUT]
    for histogram, tensor in zip(calibration.histograms.values(), pooled, strict=True):
        values = tensor[np.isfinite(tensor)].astype(np.float64)
        counts, edges = np.histogram(values, 4096)
        np.testing.assert_array_equal(histogram.counts, counts)
        np.testing.assert_array_equal(histogram.edges, edges)
        assert histogram.zeros == (values == 0).sum()
    assert again["counts"][:, :-1].tolist() == [
        h.counts.tolist() for h in calibration.histograms.values()
    ]
    shown = run_command("inspect", tmp_path / "activation_calibration.fedra").output
    assert shown.endswith("On held data it needs: --release sums,extremes\n")


def test_the_command_calibrates_at_workers(sites, tmp_path):
    fd.save(layer, tmp_path / "layer.fedra")
    workers = [f"--worker={address}" for address in sites]
    output = tmp_path / "layer.tflite"
    result = run_command(
        "compile", tmp_path / "layer.fedra", "-o", output, "--held=rows", "--select=x", *workers
    )
    assert f"{output.stat().st_size:,} bytes, int8" in result.output
    local = calibrate(layer, fd.ClientData([np.delete(POOLED, 5, 0)]))
    actual, expected = (model(SITES[1])[0] for model in (fd.from_model(output), local.simulation))
    assert_within_steps(actual, expected, local.ranges["out:0"].scale)
