"""Keras models of every kind, against what Keras alone gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra import learning
from fedra.ir.leaf import Leaf
from fedra.ir.program import functions_in
from fedra.types.inference import infer_type
from tests.support.workers import run_python

ROWS = 12
RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(ROWS, 4)), np.arange(ROWS) % 3
TOKENS, TARGETS = RANDOM.integers(0, 7, (ROWS, 5)), RANDOM.normal(size=(ROWS, 1))
CLASSES = "sparse_categorical_crossentropy"


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(5, "tanh"), layers.Dense(3, "softmax")

    def call(self, x):
        hidden = self.hidden(x)
        self.add_loss(0.1 * keras.ops.mean(hidden**2))
        return self.head(hidden)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return keras.ops.mean((x - y_pred) ** 2)


def sequential():
    model = keras.Sequential(
        [
            layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1"),
            layers.BatchNormalization(),
            layers.Dense(3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.5)),
        ]
    )
    return model, (X, LABELS), {"loss": CLASSES, "metrics": ["accuracy"]}


def functional():
    numbers, tokens = keras.Input((4,), name="numbers"), keras.Input((5,), name="tokens")
    text = layers.GRU(3)(layers.Embedding(7, 2, mask_zero=True)(tokens))
    joined = layers.concatenate([numbers, text])
    outputs = [
        layers.Dense(3, "softmax", name="kind")(joined),
        layers.Dense(1, name="size")(joined),
    ]
    settings = {
        "loss": {"kind": CLASSES, "size": "mse"},
        "loss_weights": {"kind": 1.0, "size": 0.3},
        "metrics": {"kind": ["accuracy"], "size": ["mae"]},
    }
    model = keras.Model({"numbers": numbers, "tokens": tokens}, outputs)
    return model, ({"tokens": TOKENS, "numbers": X}, (LABELS, TARGETS)), settings


def subclassed():
    rows = (X, LABELS, np.linspace(0, 2, ROWS))
    return Subclassed(), rows, {"loss": CLASSES, "weighted_metrics": ["accuracy"]}


def autoencoder():
    return Autoencoder(), X, {}


@pytest.mark.parametrize("build", [sequential, functional, subclassed, autoencoder])
def test_one_full_batch_step_is_that_of_keras(build):
    model, rows, settings = build()
    data = fd.ClientData([rows]).batch(ROWS)
    process = learning.fed_avg(
        learning.from_keras(model, **settings), client_optimizer=learning.sgd(0.5)
    )
    state = process.initialize(data)
    before = model.get_weights()
    state, metrics = process.next(state, data)
    np.testing.assert_equal(model.get_weights(), before)
    assert not model.compiled

    model.compile(keras.optimizers.SGD(0.5), run_eagerly=True, **settings)
    expected = model.train_on_batch(
        *(rows if isinstance(rows, tuple) else [rows]), return_dict=True
    )
    for actual, weight in zip(process.weights(state), model.get_weights(), strict=True):
        assert actual.dtype == weight.dtype
        assert_allclose(actual, weight, atol=2e-6)
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(float(value), rel=1e-5)


def test_a_compiled_model_brings_its_loss_and_pooled_metrics():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
    metrics = [keras.metrics.AUC(), keras.metrics.F1Score(threshold=0.5), keras.metrics.R2Score()]
    model.compile(loss="binary_crossentropy", metrics=metrics, run_eagerly=True)
    y = (TARGETS > 0).astype(np.float32)
    data = fd.ClientData([{"y": y[:5], "x": X[:5]}, {"y": y[5:], "x": X[5:]}]).batch(3)
    actual = learning.fed_eval(model)(model.get_weights(), data)
    for name, expected in model.test_on_batch(X, y, return_dict=True).items():
        assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-6)


def test_frozen_weights_stay_and_moving_statistics_are_averaged():
    frozen, normal = layers.Dense(4, trainable=False), layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((4,)), frozen, normal, layers.Dense(1)])
    process = learning.fed_avg(
        model, loss="mse", client_optimizer=learning.sgd(0.1), server_optimizer=learning.adam(1.0)
    )
    clients = [(X[:4] / 100, TARGETS[:4]), (X[4:] / 100, TARGETS[4:])]
    data, state = fd.ClientData(clients).batch(ROWS), process.initialize()
    for _ in range(3):
        state, _ = process.next(state, data)
    before, weights = model.get_weights(), process.weights(state)

    assert [w.tobytes() for w in weights[:2]] == [w.tobytes() for w in before[:2]]
    assert (weights[-2] != before[-2]).all()
    hidden = [x @ before[0] + before[1] for x, _ in clients]
    means, variances = ([f(h, axis=0) for h in hidden] for f in (np.mean, np.var))
    assert_allclose(weights[4], 7 / 8 * np.average(means, 0, [4, 8]), rtol=1e-4, atol=1e-8)
    assert_allclose(weights[5], 1 / 8 + 7 / 8 * np.average(variances, 0, [4, 8]), rtol=1e-5)
    model.set_weights(weights)
    loss = np.mean((model(X / 100) - TARGETS) ** 2)
    assert process.evaluate(state, data)["loss"] == pytest.approx(loss, rel=1e-5)


class Unseeded(layers.Layer):
    def call(self, x, training=False):
        return keras.random.dropout(x, 0.5) if training else x


@pytest.mark.parametrize("dropout", [lambda: layers.Dropout(0.5), Unseeded], ids=["own", "global"])
def test_dropout_repeats_yet_differs_by_client_round_and_batch(dropout):
    head = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((64,)), dropout(), head])
    process = learning.fed_avg(
        model, loss=lambda y, predicted: -predicted, client_optimizer=learning.sgd(0.5)
    )
    data = fd.ClientData([(np.ones((rows, 64)), np.zeros(rows)) for rows in (1, 1, 2)]).batch(1)

    def kept(state, client, seed=0):
        """How many batches kept each input."""
        following, _ = process.next(state, data.subset([client]), seed=seed)
        return process.weights(following)[0] - process.weights(state)[0]

    first = process.initialize()
    second, _ = process.next(first, data)
    assert_array_equal(kept(first, 0), kept(first, 0))
    masks = [kept(first, 0), kept(first, 1), kept(second, 0).round(), kept(first, 0, seed=1)]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert 0.35 < np.mean(masks) < 0.65
    assert set(kept(first, 2).ravel()) == {0, 1, 2}
    total = -process.weights(second)[0].sum()
    assert process.evaluate(second, data)["loss"] == pytest.approx(total)


def test_two_random_layers_draw_apart():
    x = keras.Input((64,))
    gap = layers.subtract([layers.Dropout(0.5)(x), layers.Dropout(0.5)(x)])
    process = learning.fed_avg(
        keras.Model(x, layers.Dense(1, kernel_initializer="ones")(gap**2)),
        loss="mae",
        client_optimizer=learning.sgd(0),
    )
    data = fd.ClientData([(np.ones((8, 64)), np.zeros(8))]).batch(8)
    assert 100 < process.next(process.initialize(), data)[1]["loss"] < 156


_ROUND = """
    import keras, fedra as fd
    model = keras.Sequential([
        keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1), keras.layers.Dense(1, "sigmoid"),
    ])
    process = fd.learning.fed_avg(
        model, loss="binary_crossentropy", metrics=["accuracy", keras.metrics.Precision()],
        client_optimizer=fd.learning.sgd(0.1),
    )
    data = "{<float32[?,4],int64[?]>*}@CLIENTS"
    computations = process.computation(data), process.evaluation.computation(data)
    digests = " ".join(computation.definition.digest for computation in computations)
"""


@pytest.fixture(scope="module")
def traced():
    keras.Sequential([layers.Dense(1), layers.Dropout(0.1)])  # Uses up Keras's first names.
    keras.metrics.Precision()
    scope = {}
    exec(f"if True:{_ROUND}", scope)
    return scope


def test_another_process_traces_the_same_programs(traced):
    assert run_python(f"{_ROUND}    print(digests)") == traced["digests"]


async def test_a_round_is_one_fused_client_stage(traced):
    data = fd.ClientData([(X, LABELS % 2)] * 3).batch(5)
    process = traced["process"]
    state = process.initialize()
    server = (state.weights, state.optimizer, state.aggregator, state.shared)
    settings = {"client_rate": 0.1, "server_rate": 1.0, "entropy": []}
    async with fd.local(threads=1) as runtime:
        result = await runtime.run(
            process.computation(data), server, data, fd.client_seeds(0), (), settings
        )
    assert [(s.path, s.graph_calls) for s in result.report.stages if s.clients] == [("fused", 1)]


def test_mistakes_are_explained():
    data = fd.ClientData([(X, TARGETS)]).batch(4)
    built = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    optimizer = learning.sgd(0.1)
    with pytest.raises(ValueError, match="no weights yet"):
        learning.fed_avg(Subclassed(), loss="mse", client_optimizer=optimizer).initialize()
    with pytest.raises(ValueError, match="no loss"):
        learning.fed_avg(built, client_optimizer=optimizer).initialize(data)
    with pytest.raises(ValueError, match="own compute_loss"):
        learning.from_keras(Autoencoder(), loss="mse")
    with pytest.raises(ValueError, match="loss_weights go with a loss"):
        learning.from_keras(built, loss_weights=[2.0])
    named = fd.ClientData([{"label": TARGETS, "pixels": X}]).batch(4)
    with pytest.raises(TypeError, match=r"select\(x="):
        learning.fed_avg(built, loss="mse", client_optimizer=optimizer).initialize(named)
    with pytest.raises(TypeError, match="has 2 weights, but got 1"):
        learning.fed_eval(built, loss="mse")(built.get_weights()[:1], data)
    with pytest.warns(UserWarning, match="train_step is not used"):
        learning.from_keras(type("Custom", (keras.Model,), {"train_step": tf.no_op})(), loss="mse")


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (lambda: keras.layers.SimpleRNN(2, stateful=True, return_sequences=True), "stateful"),
    ],
)
def test_layers_that_would_train_otherwise_than_in_keras_are_refused(layer, complaint):
    model = keras.Sequential([keras.Input([3, 2], batch_size=2), layer()])
    data = fd.ClientData([(np.ones((2, 3, 2)), np.ones((2, 3, 2)))]).batch(2)
    with pytest.raises(ValueError, match=complaint):
        fd.learning.fed_eval(model, loss="mse")(model.get_weights(), data)


def test_a_models_own_metric_is_reported():
    class Watching(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.seen = keras.layers.Dense(1), keras.metrics.Mean(name="seen")

        def call(self, x):
            self.seen.update_state(x)
            return self.dense(x)

    process = fd.learning.fed_avg(Watching(), loss="mse", client_optimizer=fd.learning.sgd(0.1))
    data = fd.ClientData([(np.full((2, 1), x), np.ones((2, 1))) for x in (1.0, 4.0)]).batch(2)
    assert process.next(process.initialize(data), data)[1]["seen"] == 2.5


class LabelCounts(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="counts")
        self.counts = self.add_variable((3,), "zeros")

    def update_state(self, labels, predicted, sample_weight=None):
        counts = tf.math.bincount(tf.cast(labels, tf.int32), minlength=3, dtype=tf.float32)
        self.counts.assign(tf.concat([self.counts + counts, counts[3:]], 0))

    def result(self):
        return self.counts + 0


def test_a_metric_may_hide_its_shape_from_tensorflow():
    process = fd.learning.fed_avg(
        keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")]),
        loss="sparse_categorical_crossentropy",
        metrics=[LabelCounts()],
        client_optimizer=fd.learning.sgd(0.1),
    )
    _, metrics = process.next(process.initialize(), fd.ClientData([(X, LABELS)] * 2).batch(5))
    assert_array_equal(metrics["counts"], 2 * np.bincount(LABELS))


def one_round(process, rows, batch_size=ROWS):
    data = fd.ClientData([rows]).batch(batch_size)
    state, metrics = process.next(process.initialize(data), data)
    return process.weights(state), metrics


def assert_trains_as_keras_does(model, x, y, *, loss, **options):
    process = learning.fed_avg(model, loss=loss, client_optimizer=learning.sgd(0.5), **options)
    weights, metrics = one_round(process, (x, y))
    evaluated = process.evaluate(process.initialize(), fd.ClientData([(x, y)]).batch(5))
    model.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    assert evaluated["loss"] == pytest.approx(float(model.test_on_batch(x, y)), rel=1e-5)
    assert metrics["loss"] == pytest.approx(float(model.train_on_batch(x, y, **options)), rel=1e-5)
    for actual, expected in zip(weights, model.get_weights(), strict=True):
        assert_allclose(actual, expected, atol=2e-6)


def test_a_dense_layer_over_steps_of_one_feature():
    model = keras.Sequential([keras.Input((4, 1)), layers.Dense(2), layers.Dense(1)])
    assert_trains_as_keras_does(model, X[..., None], X[:, ::-1, None], loss="mse")


class Slope(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "tanh")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            height = self.dense(x)
        return tape.gradient(height, x)


def test_a_layer_may_take_a_gradient_itself():
    model = keras.Sequential([keras.Input((4,)), Slope()])
    assert_trains_as_keras_does(model, X, X[::-1], loss="mse")


class Flattening(keras.Sequential):
    """Its loss is the squared norm of the gradient of the mean squared error."""

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        with tf.GradientTape() as tape:
            kernel = self.kernel_of(self.layers[0], tape)
            error = tf.reduce_mean((self(x) - y) ** 2)
        return tf.reduce_sum(tape.gradient(error, kernel) ** 2)


def test_a_loss_may_take_the_gradient_by_the_values_of_the_weights():
    model = Flattening([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    model.kernel_of = lambda layer, _: layer.kernel
    with pytest.raises(TypeError, match=r"w\.value for w in"):
        one_round(process, (X, TARGETS))

    def watched_value(layer, tape):
        tape.watch(layer.kernel.value)
        return layer.kernel.value

    model.kernel_of = watched_value
    (kernel,), curvature = model.get_weights(), 2 * X.T @ X / ROWS
    slope = curvature @ kernel - 2 * X.T @ TARGETS / ROWS
    (trained,), _ = one_round(process, (X, TARGETS))
    assert_allclose(trained, kernel - 0.1 * 2 * curvature @ slope, atol=1e-5)


@pytest.mark.parametrize(
    ("y", "loss"),
    [(LABELS, CLASSES), (LABELS[:, None] * 1.0, CLASSES), (np.eye(3)[LABELS], "crossentropy")],
    ids=["numbers", "column", "one-hot"],
)
def test_class_weight_weights_training_and_not_evaluation(y, loss):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    assert_trains_as_keras_does(model, X, y, loss=loss, class_weight={1: 4.0, 0: 0.5})


def test_a_wrong_class_weight_is_explained():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    weighted = learning.from_keras(model, loss=CLASSES, class_weight={0: 2.0})
    options = {"server_optimizer": learning.sgd(1)}
    with pytest.raises(ValueError, match="have sample weights"):
        one_round(learning.fed_sgd(weighted, **options), (X, LABELS, np.ones(ROWS)))
    with pytest.raises(TypeError, match="Give class_weight to from_keras"):
        learning.fed_sgd(weighted, class_weight={0: 2.0}, **options)
    with pytest.raises(ValueError, match="dict from class numbers"):
        learning.from_keras(model, loss=CLASSES, class_weight=[1.0, 2.0])
    with pytest.raises(ValueError, match="class 1 must be"):
        learning.from_keras(model, loss=CLASSES, class_weight={1: -1})


@pytest.mark.parametrize("size", [1e-8, 1e6], ids=["underflow", "overflow"])
def test_mixed_float16_gives_the_steps_of_float32(size):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((4,)), dense])

    def loss(y, predicted):
        return size * (y - predicted) ** 2

    process = learning.fed_avg(model, loss=loss, client_optimizer=learning.sgd(0.1 / size))
    expected = np.zeros((4, 1))
    for x, y in zip(np.split(X, 3), np.split(TARGETS, 3), strict=True):
        expected -= 0.1 * 2 * x.T @ (x @ expected - y) / 4
    (kernel,), metrics = one_round(process, (X, TARGETS), 4)
    assert_allclose(kernel, expected, atol=1e-3)
    assert metrics["examples"] == ROWS
    assert one_round(process, (X * np.nan, TARGETS), 4)[1]["non_finite_clients"] == 1


def test_frozen_weights_come_out_of_no_leaf_at_a_client():
    frozen = layers.Dense(7, trainable=False)
    model = learning.from_keras(
        keras.Sequential([keras.Input((4,)), frozen, layers.Dense(1)]), loss="mse"
    )
    assert model.weights_type == infer_type(model.initial_weights())
    batch = fd.types.to_type("<float32[?,4],float32[?,1]>")

    @fd.federated_computation(model.weights_type, "<float32[?,4],float32[?,1]>*", "int64[2]")
    def at_client(weights, data, seed):
        trainer = learning.Trainer(model, batch, learning.sgd(0.1), np.float64(0.1), ())
        return trainer.train(weights, data, seed).change, trainer.descend(
            weights, data, seed
        ).change

    leaves = [f for f in functions_in(at_client.definition) if isinstance(f, Leaf)]
    results = [str(leaf.type_signature.result) for leaf in leaves]
    assert any("[7,1]" in result for result in results)
    assert not any("[4,7]" in result for result in results)
