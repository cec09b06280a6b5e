"""What a recording from TFF cannot show: random draws, Fedra's own features, and mistakes."""

import asyncio
import pickle
import sqlite3

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.compat import tff
from fedra.errors import DataError, MetricError
from tests.compat import cases
from tests.compat.cases import SPEC, Named, keras_model, sgd
from tests.support.workers import run_python

algorithms, models, datasets = tff.learning.algorithms, tff.learning.models, tff.simulation.datasets
Private = tff.aggregators.DifferentiallyPrivateFactory
MSE = keras.losses.MeanSquaredError()
WIDTH = 64
PAIR = tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None, 1])


def with_dropout():
    """A weight changes in a step only if dropout keeps its input."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input([WIDTH]), keras.layers.Dropout(0.5), dense])


def rows_of_ones(*labels):
    ones = np.ones((len(labels), WIDTH), np.float32)
    return tf.data.Dataset.from_tensor_slices((ones, np.float32(labels)[:, None])).batch(1)


@pytest.mark.parametrize("kind", ["keras", "functional"])
def test_dropout_differs_between_batches_clients_and_rounds_and_a_run_repeats(kind):
    def model_fn():
        return models.from_keras_model(with_dropout(), MSE, PAIR)

    model = (
        model_fn if kind == "keras" else models.functional_model_from_keras(with_dropout, MSE, PAIR)
    )
    process = algorithms.build_weighted_fed_avg(model, sgd(tff, 1e-3))

    def step(state, *data):
        following = process.next(state, list(data)).state
        kernels = (x.global_model_weights.trainable[0] for x in (state, following))
        return following, np.not_equal(*kernels)

    first = process.initialize()
    second, kept = step(first, rows_of_ones(1))
    assert 16 < kept.sum() < 48
    assert (step(first, rows_of_ones(1))[1] == kept).all()
    assert (step(second, rows_of_ones(1))[1] != kept).any()
    assert (step(first, rows_of_ones(2))[1] != kept).any()
    assert step(first, rows_of_ones(*[1] * 6))[1].sum() > 56


def test_noise_has_its_deviation_and_is_new_in_each_call_despite_a_global_seed():
    tf.random.set_seed(1)
    try:
        process = Private.gaussian_fixed(1.5, 4, 2.0).create(tff.TensorType(np.float32, [20_000]))
        state, zeros = process.initialize(), [np.zeros(20_000, np.float32)]
        first, second = (process.next(state, zeros).result for _ in range(2))
    finally:
        tf.random.set_seed(None)
    assert first.std() == pytest.approx(1.5 * 2.0 / 4, rel=0.05)
    assert abs(first.mean()) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


def test_an_adaptive_norm_gets_noise_in_its_votes_and_in_the_values():
    factory = Private.gaussian_adaptive(1.0, 40, initial_l2_norm_clip=1.0, clipped_count_stddev=1.0)
    process = factory.create(tff.TensorType(np.float32, [200]))
    state = process.initialize()
    outputs = [process.next(state, [np.zeros(200, np.float32)] * 2) for _ in range(200)]
    norms = [output.measurements["dp_query_metrics"]["clip"] for output in outputs]
    votes = -np.log(norms) / 0.2 * 40
    assert votes.mean() == pytest.approx(1, abs=0.5)
    assert votes.std() == pytest.approx(1, abs=0.35)
    deviation = np.std([output.result for output in outputs]) * 40
    assert deviation == pytest.approx((1 - 1 / 4) ** -0.5, rel=0.05)


def test_fed_prox_says_that_its_sign_is_not_tffs():
    with pytest.warns(UserWarning, match="opposite sign"):
        algorithms.build_unweighted_fed_prox(keras_model(tff), 0.1, sgd(tff))


def test_clients_go_in_lockstep_on_fedras_data_and_agree_with_datasets():
    def model_fn():
        network = keras.Sequential([keras.Input([WIDTH]), cases.dense(0, WIDTH, WIDTH)])
        return models.from_keras_model(network, MSE, (PAIR[0], PAIR[0]))

    rows = [(cases.numbers(n, 4, WIDTH), cases.numbers(n + 1, 4, WIDTH)) for n in range(9)]
    rows[3][0][0, 0] = np.nan
    process = algorithms.build_weighted_fed_avg(model_fn, sgd(tff))
    state = pickle.loads(pickle.dumps(process.initialize()))
    with fd.local(threads=1) as runtime:
        assert "factors" in repr(runtime.explain(process.next))
        together = process.next(state, fd.ClientData(rows).batch(2))
    with fd.local(backends=["tensorflow:lockstep=false"]):
        alone = process.next(state, [tf.data.Dataset.from_tensor_slices(x).batch(2) for x in rows])
    assert together.metrics["client_work"]["train"]["num_examples"] == 32
    for pair in zip(*map(tf.nest.flatten, (together, alone)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)


def test_a_used_metric_starts_afresh_and_a_keras_models_variables_can_be_set_as_weights():
    used, network = keras.metrics.MeanAbsoluteError(), with_dropout()
    used.update_state([9.0], [0.0])
    process = algorithms.build_fed_eval(
        lambda: models.from_keras_model(with_dropout(), MSE, PAIR, metrics=[used])
    )
    network.set_weights([np.full((WIDTH, 1), 3 / WIDTH)])
    state = process.set_model_weights(process.initialize(), models.ModelWeights.from_model(network))
    metrics = process.next(state, [rows_of_ones(1, 2)]).metrics["client_work"]["eval"]
    expected = Named(mean_absolute_error=1.5, loss=2.5, num_examples=2, num_batches=2)
    assert metrics["current_round_metrics"] == expected


def test_what_tff_leaves_out_of_a_model_is_announced():
    with pytest.warns(UserWarning, match="never reach the server"):
        models.from_keras_model(cases.network(keras.layers.BatchNormalization()), MSE, SPEC)
    regularized = cases.network(keras.layers.Dense(4, kernel_regularizer="l2"))
    with pytest.warns(UserWarning, match="ignores the regularizers"):
        models.functional_model_from_keras(regularized, MSE, SPEC)


async def test_the_training_loop_runs_inside_an_event_loop():
    released = []

    class Log:
        async def release(self, value, key):
            await asyncio.sleep(0)
            released.append((key, value["before"]))

    add = tff.federated_computation(lambda x, y: (x + y, Named(before=x)), np.int32, np.int32)
    process = tff.templates.IterativeProcess(tff.federated_computation(lambda: 0), add)
    assert tff.simulation.run_training_process(process, int, 3, metrics_managers=[Log()]) == 6
    assert released == [(1, 0), (2, 1), (3, 3)]


def test_a_quote_in_a_clients_id_selects_only_that_client(tmp_path):
    ids = ["x' OR ''='", "O'Neil"]
    path = tmp_path / "a ?#.sqlite"
    cases.write_database(path, [("it's", id_, [("n", n)]) for n, id_ in enumerate(ids)])
    data = datasets.load_and_parse_sql_client_data(path, {"n": tf.TensorSpec([], tf.int32)}, "it's")
    found = [cases.elements(data.create_tf_dataset_for_client(id_)) for id_ in ids]
    assert found == [[{"n": 0}], [{"n": 1}]]


def test_mistakes_with_dataset_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"downloads no datasets.*emnist_all\.sqlite\.lzma"):
        datasets.emnist.load_data(cache_dir=tmp_path)
    with pytest.raises(FileNotFoundError, match="no file"):
        datasets.SqlClientData(tmp_path / "absent")
    assert not list(tmp_path.iterdir())
    (tmp_path / "packed").write_bytes(b"not a database" * 20)
    sqlite3.connect(tmp_path / "empty").close()
    for name in ("packed", "empty"):
        with pytest.raises(DataError, match="not one of TFF's SQLite datasets"):
            datasets.SqlClientData(tmp_path / name)
    with pytest.raises(DataError, match=r"no split 'dev'\. Its splits are test, train"):
        datasets.SqlClientData(cases.DATABASE, "dev")


def test_clients_in_memory_are_copied_and_an_unknown_id_is_refused():
    rows = np.zeros(64, np.float32)
    data = datasets.TestClientData({"a": {"x": rows}})
    rows += 1
    assert not any(row["x"] for row in cases.elements(data.create_tf_dataset_for_client("a")))
    with pytest.raises(DataError, match="no client 'b'"):
        data.preprocess(lambda x: x).create_tf_dataset_for_client("b")
    with pytest.raises(fd.errors.FedraError, match="There is no client"):
        data.dataset_computation("b")


class Stateless(keras.Metric):
    pass


class Traced(keras.Model):
    call = tf.function(lambda self, x: x)


class Scale(keras.layers.Layer):
    def __init__(self):
        super().__init__(name="scale")
        self.factors = [tf.Variable(1.0)]

    def call(self, x):
        return x * self.factors[0]


class HalfTracked(keras.metrics.Sum):
    def __init__(self):
        super().__init__()
        self.count = tf.Variable(0.0)


def by_token():
    return models.FunctionalModel(
        initial_weights=((np.ones((2, 1), "float32"),), ()),
        predict_on_batch_fn=lambda w, x, training=True: tf.reshape(x, [-1, 2]) @ w[0][0],
        loss_fn=lambda output, label, sample_weight=None: tf.reduce_mean(output**2),
        input_spec=(tf.TensorSpec([None, None, 2]), tf.TensorSpec([None])),
    )


def compiled():
    network = cases.network()
    network.compile(loss="mse")
    return network


def from_keras(network=cases.network, loss=MSE, spec=SPEC, **options):
    return models.from_keras_model(network(), loss, spec, **options)


def fed_avg(model=from_keras, optimizer=None, **options):
    return algorithms.build_weighted_fed_avg(model, optimizer or sgd(tff), **options)


MISTAKES = {
    "takes no Keras ones": (TypeError, lambda: fed_avg(optimizer=lambda: keras.optimizers.SGD())),
    "model_fn must be a function": (TypeError, lambda: fed_avg(from_keras())),
    "result of model_fn must be": (TypeError, lambda: fed_avg(cases.network)),
    "build the unweighted algorithm": (
        TypeError,
        lambda: fed_avg(model_aggregator=tff.learning.dp_aggregator(0.1, 10)),
    ),
    "client_weighting must be": (TypeError, lambda: fed_avg(client_weighting=len)),
    "is compiled": (ValueError, lambda: from_keras(compiled)),
    "A loss must be": (TypeError, lambda: from_keras(loss="mse")),
    "1 outputs, but there are 2 losses": (ValueError, lambda: from_keras(loss=[MSE, MSE])),
    "go with a list of losses": (ValueError, lambda: from_keras(loss_weights=[2.0])),
    "just the keys x and y": (ValueError, lambda: from_keras(spec={**SPEC, "w": SPEC["y"]})),
    "has no Keras variables": (MetricError, lambda: from_keras(metrics=[Stateless()])),
    "keeps count in a tf.Variable": (MetricError, lambda: from_keras(metrics=[HalfTracked()])),
    "sees its first batch": (MetricError, lambda: from_keras(metrics=[keras.metrics.F1Score()])),
    "scale.factors is a tf.Variable": (
        ValueError,
        lambda: from_keras(lambda: keras.Sequential([keras.Input([4]), Scale()])),
    ),
    "rows of predictions for a batch of": (TypeError, lambda: fed_avg(by_token())),
    "named 'loss'": (MetricError, lambda: from_keras(metrics=[keras.metrics.Sum("loss")])),
    "cannot update the state": (
        ValueError,
        lambda: models.functional_model_from_keras(
            cases.network(keras.layers.BatchNormalization()), MSE, SPEC
        ),
    ),
    "Remove @tf.function": (ValueError, lambda: from_keras(Traced)),
    "2 trainable weights, but there are 1": (
        TypeError,
        lambda: models.ModelWeights([np.zeros((4, 3))], []).assign_weights_to(cases.network()),
    ),
    "beta_2 must be": (ValueError, lambda: tff.learning.optimizers.build_adam(0.1, beta_2=1.5)),
    r"float32\(2,\), but its gradient is float32\(1,\)": (
        ValueError,
        lambda: sgd(tff).next({"learning_rate": 1.0}, tf.ones(2), tf.ones(1)),
    ),
    "floating tensors": (
        TypeError,
        lambda: tff.aggregators.UnweightedMeanFactory().create(np.int32),
    ),
    "clipping_norm must be": (
        ValueError,
        lambda: tff.aggregators.clipping_factory(-1.0, tff.aggregators.SumFactory()),
    ),
    "would spend more privacy": (ValueError, lambda: tff.learning.dp_aggregator(1.0, 10)),
    "gaussian_fixed": (NotImplementedError, lambda: Private(object())),
    "secure_estimation": (
        NotImplementedError,
        lambda: tff.aggregators.PrivateQuantileEstimationProcess.no_noise(
            1.0, 0.5, 0.2, secure_estimation=True
        ),
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    kind, make = MISTAKES[message]
    with pytest.raises(kind, match=message):
        make()


def test_importing_the_module_imports_no_framework():
    code = (
        "import sys; from fedra.compat import tff; print({'tensorflow', 'keras'} & {*sys.modules})"
    )
    assert run_python(code).strip() == "set()"
