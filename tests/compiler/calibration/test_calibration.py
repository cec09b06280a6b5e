"""Calibration and its simulation, in this process."""

import html.parser

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compiler import Config, Quantize, Scheme, calibrate
from fedra.errors import DataError, InvalidValueError, TypeCheckError
from fedra.graph import Graph, by_name, by_op, by_prefix
from tests.compiler import networks
from tests.compiler.networks import (
    B1,
    DATA,
    HIDDEN,
    INPUT,
    POOLED,
    SCORES,
    W1,
    W2,
    mlp,
    normal,
    on_grid,
    rounded,
)

WEIGHTS_ONLY = Config(skip="activation_calibration")


def ops_in(computation):
    plumbing = by_op("Const", "Identity", "NoOp", "Placeholder")
    return [node.op for node in Graph(computation).select(~plumbing)]


@pytest.mark.parametrize(
    ("how", "tiles"),
    [
        (Quantize(), [(12, 1), (40, 1)]),
        (
            Quantize(
                activations=Scheme(bits=5, method="kl", symmetric=True),
                weight_bits=4,
                weight_scales="tensor",
            ),
            [(12, 40), (40, 4)],
        ),
        (
            Quantize(
                activations=Scheme(method="total_variation", signed=False),
                outputs=Scheme(bits=6, symmetric=True),
                weight_scales="tile",
                tile=(8, 3),
            ),
            [(8, 3), (8, 3)],
        ),
    ],
    ids=["channel", "tensor", "tile"],
)
def test_the_simulation_rounds_as_numpy_does(how, tiles):
    calibration = calibrate(mlp, DATA, Config(quantize=how))
    grids, accumulators = calibration.ranges, calibration.output_ranges
    assert list(grids) == [INPUT, HIDDEN, SCORES]
    (w1, scales), (w2, _) = (
        rounded(w, t, how.weight_bits) for w, t in zip((W1, W2), tiles, strict=True)
    )
    np.testing.assert_allclose(calibration.weight_scales["first"], scales.squeeze(), 1e-6)
    first = on_grid(POOLED, grids[INPUT]) @ w1
    if how.outputs:
        assert list(accumulators) == ["first:0", "second:0"]
        assert accumulators["first:0"].scale == pytest.approx(np.abs(first).max() / 31, 1e-4)
        first = on_grid(first, accumulators["first:0"])
    second = on_grid(np.maximum(first + B1, 0), grids[HIDDEN]) @ w2
    second = on_grid(second, accumulators["second:0"]) if how.outputs else second
    assert calibration.simulation.type_signature == mlp.type_signature
    expected = on_grid(second, grids[SCORES])
    networks.assert_within_steps(calibration.simulation(POOLED), expected, grids[SCORES].scale)


@pytest.mark.parametrize(
    ("product", "shape", "summed"),
    [
        (lambda x, w: tf.matmul(x, w, transpose_b=True), (3, 2), (1,)),
        (lambda x, w: tf.matmul(w, x), (3, 2), (1,)),
        (lambda x, w: tf.einsum("...c,dce->...de", x, w), (3, 2, 4), (1,)),
        (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), (3, 3, 2, 5), (0, 1, 2)),
        (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), (3, 3, 2, 4), (0, 1)),
        (lambda x, w: tf.nn.conv2d_transpose(x, w, [1, 2, 2, 5], 1), (3, 3, 5, 2), (0, 1, 3)),
    ],
)
def test_a_channel_is_what_a_product_does_not_sum_over(product, shape, summed):
    weights, x = normal(*shape), normal(1, 2, 2, 2)
    model = fd.tf_computation(
        tf.autograph.experimental.do_not_convert(lambda x: product(x, weights)), "float32[1,2,2,2]"
    )
    calibration = calibrate(model, config=WEIGHTS_ONLY)
    scales = np.abs(weights).max(summed, keepdims=True) / 127
    np.testing.assert_allclose(*calibration.weight_scales.values(), scales.ravel(), 1e-6)
    expected = product(x, np.rint(weights / scales) * scales)
    np.testing.assert_allclose(calibration.simulation(x), expected, atol=1e-5)


def test_the_last_matching_row_wins_and_some_nodes_are_left_alone():
    coarse = Quantize(activations=Scheme(bits=4), weight_bits=None)
    rows = [(by_op("MatMul"), Quantize(weight_bits=3)), (by_name("second"), coarse)]
    calibration = calibrate(mlp, DATA, Config(transforms=rows, bins=16))
    assert [grid.most for grid in calibration.ranges.values()] == [127, 7, 7]
    assert list(calibration.weight_scales) == ["first"]
    np.testing.assert_allclose(calibration.weight_scales["first"], np.abs(W1).max(0) / 3, 1e-6)
    alone = calibrate(mlp, config=Config(skip=WEIGHTS_ONLY.skip, leave_alone=by_name("first")))
    expected = np.maximum(POOLED @ W1 + B1, 0) @ rounded(W2, (40, 1))[0]
    np.testing.assert_allclose(alone.simulation(POOLED), expected, atol=1e-5)


def test_users_transforms_take_the_place_of_nodes():
    def doubled(op, x, weights):
        return op(x, weights) * (2 if op.node.name == "first" else 1)

    rows = {by_op("MatMul"): doubled, by_op("Relu"): fd.tf_computation(lambda x: tf.tanh(x))}
    simulation = calibrate(mlp, config=Config(quantize=None, transforms=rows)).simulation
    np.testing.assert_allclose(simulation(POOLED), np.tanh(2 * POOLED @ W1 + B1) @ W2, atol=1e-5)
    with pytest.raises(TypeCheckError, match=r"gives int32\[\?,40\] for hidden, which should"):
        calibrate(mlp, config=Config(transforms={by_op("Relu"): lambda _, x: tf.cast(x, "int32")}))


@pytest.mark.parametrize("float_type", ["float16", "bfloat16"])
def test_weights_that_stay_float_are_rounded_to_the_float_type(float_type):
    simulation = calibrate(mlp, config=Config(quantize=None, float_type=float_type)).simulation
    w1, w2 = (w.astype(getattr(ml_dtypes, float_type, "float16")).astype("f") for w in (W1, W2))
    np.testing.assert_allclose(simulation(POOLED), np.maximum(POOLED @ w1 + B1, 0) @ w2, atol=1e-5)


def test_each_stage_does_its_work_unless_it_is_skipped():
    kernel, mean, variance, gamma = normal(3, 3, 2, 4), normal(4), normal(4) ** 2, normal(4)

    @tf.autograph.experimental.do_not_convert
    def normalized(x):
        y = tf.stop_gradient(tf.nn.conv2d(x, tf.negative(kernel), 1, "SAME"))
        y = tf.compat.v1.nn.fused_batch_norm(y, gamma, mean, mean, variance, is_training=False)[0]
        return (
            tf.nn.batch_normalization(y, mean, variance, gamma, gamma, 1e-3)
            + tf.zeros([9] * 4)[0, 0, 0, 0]
            + tf.ones([])
        )

    model, x = fd.tf_computation(normalized, "float32[?,5,5,2]"), normal(2, 5, 5, 2)
    found = {}
    for skipped in [(), "cleanup", "constant_folding"]:
        simulation = calibrate(model, config=Config(quantize=None, skip=skipped)).simulation
        np.testing.assert_allclose(simulation(x), normalized(x), rtol=1e-4, atol=1e-3)
        found[skipped] = ops_in(simulation)
    assert found[()] == found["constant_folding"] == ["Conv2D", "BiasAdd"]
    assert {"StopGradient", "FusedBatchNormV3", "Mul", "Fill"} <= set(found["cleanup"])
    assert not {"Neg", "Rsqrt"} & set(found["cleanup"])
    unfolded = Config(quantize=None, skip=["cleanup", "constant_folding"])
    assert calibrate(model, config=unfolded).simulation.definition is model.definition
    no_ranges = Config(
        quantize=Quantize(outputs=Scheme()), skip=["activation_calibration", "output_calibration"]
    )
    assert ops_in(calibrate(mlp, config=no_ranges).simulation) == ops_in(mlp)


def test_an_empty_histogram_is_an_error_unless_it_is_ignored():
    undefined = fd.ClientData([np.full((3, 12), np.nan, np.float32), POOLED[:0]])
    with pytest.raises(DataError, match=r"histogram of fedra_input_0:0 is empty.*ignore_empty"):
        calibrate(mlp, undefined)
    calibration = calibrate(mlp, fd.ClientData([POOLED[:0]]), Config(ignore_empty=True))
    assert not calibration.ranges
    np.testing.assert_allclose(
        calibration.simulation(POOLED), networks.mlp_in_numpy(POOLED), atol=0.1
    )


def test_mistakes_say_the_fix():
    with pytest.raises(DataError, match="activation_calibration needs data"):
        calibrate(mlp)
    with pytest.raises(TypeCheckError, match=r"Pass fd\.held"):
        calibrate(mlp, POOLED)
    with pytest.raises(KeyError, match=r"no node 'secnod'\. Did you mean second"):
        calibrate(mlp, DATA, Config(leave_alone=by_name("secnod")))
    with pytest.raises(KeyError, match=r"starts with 'secnod/'\. Did you mean second"):
        calibrate(mlp, DATA, Config(leave_alone=~by_prefix("secnod/")))
    with pytest.raises(KeyError, match=r"no op 'Matmul'\. Did you mean MatMul"):
        calibrate(mlp, DATA, Config(transforms={by_op("Conv2D", "Matmul"): Quantize()}))
    with pytest.warns(UserWarning, match="nothing to quantize"):
        calibrate(mlp, DATA, Config(leave_alone=by_op("MatMul")))
    huge = fd.tf_computation(lambda x: x @ tf.constant([[1e6]]), "float32[?,1]")
    with pytest.raises(InvalidValueError, match="not finite as float16"):
        calibrate(huge, config=Config(quantize=None, float_type="float16"))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(" ".join(data.split()))


def test_the_report_has_histograms_ranges_and_errors_and_keeps_names_as_text(tmp_path):
    @tf.autograph.experimental.do_not_convert
    def function(x):
        return tf.matmul(x, W1, name="only")

    function.__name__ = "a<script>alert(1)</script>&amp;b"
    config = Config(quantize=Quantize(outputs=Scheme(bits=6)), debug_dir=tmp_path / "new")
    calibration = calibrate(fd.tf_computation(function, "float32[?,12]"), DATA, config)
    exact = POOLED @ W1
    error = np.linalg.norm(calibration.simulation(POOLED) - exact) / np.linalg.norm(exact)
    page = Page((tmp_path / "new/report.html").read_text())
    assert f"Calibration of {function.__name__}" in page.texts
    assert (page.tags.count("svg"), page.tags.count("script")) == (3, 0)
    assert f"{error:.2%}" in page.texts
    assert any(
        text.startswith(f"Range {calibration.ranges[INPUT].low:.4g} to") for text in page.texts
    )
