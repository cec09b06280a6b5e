"""Every metric equals what Keras gives for the pooled rows as one batch, or is refused by name."""

import csv
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from fedra.learning.csv_log import require_distinct
from fedra.learning.history import validation_names
from tests.learning import regression

pytestmark = pytest.mark.filterwarnings("error:.*depends on how the rows are batched")

ROWS = 24
RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(ROWS, 3)).astype(np.float32)
LABELS, WEIGHTS = RANDOM.integers(3, size=ROWS), RANDOM.integers(4, size=ROWS).astype(np.float32)
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]
TOKENS = RANDOM.integers(1, 3, (ROWS, 5)) * (np.arange(5) <= RANDOM.integers(5, size=(ROWS, 1)))


def clients(*columns):
    """Three clients of different sizes, in batches of different sizes."""
    parts = slice(1), slice(1, 8), slice(8, None)
    members = [keras.tree.map_structure(lambda x, part=part: x[part], columns) for part in parts]
    return fd.ClientData(members).batch(5)


def classifier():
    return keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])


def evaluated(model, data, **settings):
    return learning.fed_eval(learning.from_keras(model, **settings))(model.get_weights(), data)


def assert_pooled(model, *columns, **settings):
    actual = evaluated(model, clients(*columns), **settings)
    model.compile(run_eagerly=True, **settings)
    expected = model.test_on_batch(*columns, return_dict=True)
    assert actual.keys() - {"examples", "clients", "non_finite_clients"} == expected.keys()
    for name, value in expected.items():
        assert_allclose(actual[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


ARGUMENTS = {
    "num_classes": 3,
    "target_class_ids": [0, 1],
    "fn": losses.huber,
    **dict.fromkeys(["recall", "precision", "sensitivity", "specificity"], 0.4),
}


def built_in(*, sparse):
    """One of each of Keras's metrics of predictions, for class numbers or for one-hot rows."""
    for name, kind in inspect.getmembers(metrics, inspect.isclass):
        if name not in ("Metric", "Mean", "Sum") and name.startswith("Sparse") == sparse:
            parameters = inspect.signature(kind).parameters.values()
            needed = {p.name: ARGUMENTS[p.name] for p in parameters if p.name in ARGUMENTS}
            yield kind(**needed, **({"k": 2} if "TopK" in name else {}))


@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")
@pytest.mark.parametrize("sparse", [False, True])
def test_every_built_in_metric(sparse):
    weighted = list(built_in(sparse=sparse))
    # These take a weight for each entry, and not for each row.
    plain = [
        metric for metric in weighted if type(metric).__name__ in ("IoU", "MeanIoU", "BinaryIoU")
    ]
    weighted = [metric for metric in weighted if metric not in plain]
    if not sparse:
        plain.append(metrics.R2Score(None, num_regressors=2, name="adjusted"))
    rows = X, LABELS if sparse else ONE_HOT, WEIGHTS
    assert_pooled(
        classifier(), *rows, loss="crossentropy", metrics=plain, weighted_metrics=weighted
    )


def test_each_outputs_loss_with_each_reduction():
    x = keras.Input((3,))
    reductions = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
    hidden = layers.Dense(3, activity_regularizer="l2", kernel_regularizer="l1")(x)
    model = keras.Model(x, {name: layers.Dense(3, name=name)(hidden) for name in reductions})
    assert_pooled(
        model,
        *(X, dict.fromkeys(reductions, ONE_HOT), WEIGHTS),
        loss={name: losses.MeanSquaredError(name) for name in reductions},
        loss_weights=dict(zip(reductions, [2.0, 0.01, 0.5], strict=True)),
    )


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight", None])
def test_the_only_loss_with_each_reduction(reduction):
    assert_pooled(classifier(), X, ONE_HOT, WEIGHTS, loss=losses.MeanSquaredError(reduction))


@pytest.mark.parametrize("by_layer", [True, False], ids=["mask_zero", "ignore_class"])
def test_masked_steps_do_not_count(by_layer):
    embedding = layers.Embedding(3, 4, mask_zero=by_layer, embeddings_initializer="he_normal")
    model = keras.Sequential([keras.Input((5,)), embedding, layers.Dense(3, "softmax")])
    loss = losses.SparseCategoricalCrossentropy(ignore_class=None if by_layer else 0)
    assert_pooled(model, TOKENS, TOKENS, loss=loss, metrics=["accuracy"])


class Smoothed(metrics.Metric):
    """Its variables start at 1 and 2, and its result is a dict."""

    def __init__(self):
        super().__init__(name="smoothed")
        self.hits = self.add_variable((), "ones")
        self.tries = self.add_variable((), keras.initializers.Constant(2))

    def update_state(self, y, predicted, sample_weight=None):
        self.hits.assign_add(ops.sum(y * predicted))
        self.tries.assign_add(ops.sum(y))

    def result(self):
        return {"rate": self.hits / self.tries, "tries": self.tries + 0}


class Tracking(keras.Model):
    def __init__(self, reduce):
        super().__init__()
        self.dense, self.gap, self.reduce = layers.Dense(3), metrics.Mean(name="gap"), reduce
        self(X)

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        self.gap.update_state(self.reduce(ops.abs(y - y_pred)))
        return ops.mean((y - y_pred) ** 2)


def test_custom_metrics_that_can_be_pooled():
    def batch_mean(y, predicted):
        return ops.mean(y * predicted)

    assert_pooled(classifier(), X, ONE_HOT, loss="mse", metrics=[batch_mean, Smoothed()])
    assert_pooled(Tracking(ops.mean), X, ONE_HOT)


def test_what_keras_has_left_in_a_metric_does_not_count():
    model = classifier()
    model.compile(loss="mse", metrics=["mae", Smoothed()], run_eagerly=True)
    model.test_on_batch(X[:3], ONE_HOT[:3])
    expected = model.test_on_batch(X, ONE_HOT, return_dict=True)
    actual = evaluated(model, clients(X, ONE_HOT))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")
def test_counts_go_on_past_the_precision_of_float32():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, bias_initializer="ones")])
    rows = np.zeros((101, 1)), np.ones((101, 1)), np.array([2.0**24, *[1] * 100])
    data = fd.ClientData([rows]).batch(1)
    scores = evaluated(model, data, loss="mse", weighted_metrics=[metrics.TruePositives(name="n")])
    assert scores["n"] == 2**24 + 100
    rows = rows[0][:3], rows[1][:3], np.full(3, 2.0**30)
    overlap = metrics.MeanIoU(2, name="overlap", dtype="int32")
    with pytest.raises(fd.errors.FedraError, match="'overlap' do not fit int32"):
        evaluated(model, fd.ClientData([rows]).batch(1), loss="mse", weighted_metrics=[overlap])


def root_mean_square(y, predicted):
    return ops.sqrt(ops.mean((y - predicted) ** 2))


def rounded_precision(y, predicted):
    return ops.sum(y * ops.round(predicted)) / (ops.sum(ops.round(predicted)) + 1e-7)


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        (root_mean_square, "root_mean_square"),
        (rounded_precision, "rounded_precision"),
        (metrics.PearsonCorrelation(name="pearson", axis=0), "pearson"),
    ],
)
def test_a_statistic_of_a_whole_batch_is_given_only_for_one_batch(metric, name):
    model = classifier()
    evaluate = learning.fed_eval(model, loss="mse", metrics=[metric])
    data = fd.ClientData([(X, ONE_HOT)])
    expected = float(metric(tf.constant(ONE_HOT), model(X)))
    assert evaluate(model.get_weights(), data.batch(ROWS))[name] == pytest.approx(expected, 1e-4)
    with pytest.raises(fd.errors.FedraError, match=f"'{name}' is a statistic of a whole batch"):
        evaluate(model.get_weights(), data.batch(5))


def test_trackers_and_functions_are_refused_too():
    with pytest.raises(fd.errors.FedraError, match="'gap' is a statistic"):
        evaluated(Tracking(ops.max), clients(X, ONE_HOT))
    model = learning.from_function(lambda w, x: (w * w, {"top": tf.reduce_max(x)}), 1.0)
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    state, data = process.initialize(), fd.ClientData([X]).batch(5)
    with pytest.raises(fd.errors.FedraError, match="'top' is a statistic"):
        process.next(state, data)
    assert np.isnan(process.evaluation.computation(data)(state.weights, data)["metrics"][0])


class Least(metrics.Metric):
    def __init__(self):
        super().__init__(name="least")
        self.least = self.add_variable((), keras.initializers.Constant(np.inf))

    def update_state(self, y, predicted, sample_weight=None):
        self.least.assign(ops.minimum(self.least, ops.min(predicted)))

    def result(self):
        return self.least


def test_a_minimum_is_given_only_for_each_client():
    model = classifier()
    evaluate = learning.fed_eval(model, loss="mse", metrics=[Least()])
    each = evaluate.per_client(model.get_weights(), clients(X, ONE_HOT))
    expected = [part.min() for part in np.split(model(X).numpy(), [1, 8])]
    assert [scores["least"] for scores in each] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(fd.errors.FedraError, match="'least' cannot be reported for several"):
        evaluate(model.get_weights(), clients(X, ONE_HOT))


def test_a_metric_without_keras_variables_is_refused():
    class Forgetful(metrics.Metric):
        def update_state(self, y, predicted, sample_weight=None):
            self.last = ops.mean(predicted)

        def result(self):
            return self.last

    with pytest.raises(fd.errors.FedraError, match="'last' keeps no Keras variable"):
        evaluated(classifier(), clients(X, ONE_HOT), loss="mse", metrics=[Forgetful(name="last")])


def test_a_loss_of_a_whole_batch_trains_with_a_warning():
    process = learning.fed_avg(classifier(), loss=losses.Dice(), client_optimizer=learning.sgd(1))
    with pytest.warns(UserWarning, match="'loss' depends on how the rows are batched"):
        assert not process.next(process.initialize(), clients(X, ONE_HOT))[1]["skipped"]


@pytest.mark.parametrize("names", [["loss"], ["round"], ["clients"], ["-a", "'-a"]])
def test_a_metric_cannot_take_the_name_of_a_column(names):
    model = learning.from_function(lambda w, _: (w * w, dict.fromkeys(names, w)), 1.0)
    with pytest.raises(ValueError, match=f"{names[-1]}. is in use"):
        learning.fed_eval(model)(1.0, fd.ClientData([X]).batch(5))


def test_names_that_would_share_a_column_are_refused():
    row = {"round": 1, "loss": 0.5, "mae": 0.1, "non_finite_clients": 0, "skipped": False}
    require_distinct([*row, *validation_names(row), "val_skipped", "'a", "a"])
    for names in ([1, "1"], [*validation_names(row), "val_mae"]):
        with pytest.raises(ValueError, match="is in use"):
            require_distinct(names)
    with pytest.raises(ValueError, match="is in use"):
        learning.History(None, ({"=a": 1}, {"'=a": 2})).to_csv("unwritten.csv")


def test_a_guarded_name_keeps_its_one_column_when_a_log_goes_on(tmp_path):
    process = learning.fed_avg(regression.model(), client_optimizer=learning.sgd(0.1))
    data, path = fd.ClientData(regression.clients()), tmp_path / "log.csv"
    options = {"batch_size": 4, "csv": path, "callbacks": lambda *_: {"-a": 7}, "progress": False}
    first = learning.fit(process, data, rounds=1, **options)
    learning.fit(process, data, rounds=3, state=first.state, **options)
    headers, *rows = csv.reader(path.read_text().splitlines())
    assert headers.count("'-a") == 1
    assert [row[headers.index("'-a")] for row in rows] == ["7"] * 3
