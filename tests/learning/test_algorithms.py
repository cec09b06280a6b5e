"""Each algorithm against a few lines of NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from tests.learning import regression
from tests.learning.regression import BATCH, START, average, descend, gradient, run

CLIENTS = regression.clients()
DATA = fd.ClientData(CLIENTS)


@pytest.fixture(scope="module")
def fed_avg():
    return learning.fed_avg(regression.model(), client_optimizer=learning.sgd(0.1))


@pytest.fixture(scope="module")
def scaffold():
    return learning.scaffold(
        regression.model(),
        client_learning_rate=0.1,
        population=3,
        aggregator=fd.aggregators.mean(weighted=False),
    )


def test_fed_avg(fed_avg, anywhere):
    w = START
    for _ in range(3):
        w = average([descend(w, client, 0.1) for client in CLIENTS], CLIENTS)
    assert_allclose(run(fed_avg, CLIENTS, 3), w, rtol=1e-12)


def test_local_epochs(fed_avg):
    twice = [descend(descend(START, client, 0.1), client, 0.1) for client in CLIENTS]
    state, metrics = fed_avg.next(fed_avg.initialize(), DATA.repeat(2).batch(BATCH))
    assert_allclose(fed_avg.weights(state), average(twice, CLIENTS), rtol=1e-12)
    assert metrics["examples"] == 36


def test_fed_sgd_is_gradient_descent_on_the_pooled_rows():
    x, y = map(np.concatenate, zip(*CLIENTS, strict=True))
    w = START
    for _ in range(3):
        w = w - 0.3 * gradient(w, x, y)
    process = learning.fed_sgd(regression.model(), server_optimizer=learning.sgd(0.3))
    assert_allclose(run(process, CLIENTS, 3), w, rtol=1e-12)


def test_fed_prox():
    w = START
    for _ in range(3):
        ends = [descend(w, client, 0.1, lambda v, w=w: 2.0 * (v - w)) for client in CLIENTS]
        w = average(ends, CLIENTS)
    process = learning.fed_prox(regression.model(), client_optimizer=learning.sgd(0.1), mu=2.0)
    assert_allclose(run(process, CLIENTS, 3), w, rtol=1e-12)


def test_scaffold_remembers_clients_that_sit_a_round_out(scaffold, anywhere):
    w, c, own, state = START, np.zeros(3), np.zeros((3, 3)), scaffold.initialize()
    for cohort in ([0, 1], [2], [0, 2], [1, 2, 0]):
        before, ends = own.copy(), []
        for i in cohort:
            ends.append(descend(w, CLIENTS[i], 0.1, lambda _, shift=c - own[i]: shift))
            own[i] += (w - ends[-1]) / (len(regression.batches(*CLIENTS[i])) * 0.1) - c
        w, c = np.mean(ends, axis=0), c + (own - before).sum(axis=0) / 3
        state, _ = scaffold.next(state, DATA.subset(cohort).batch(BATCH))
    assert_allclose(scaffold.weights(state), w, rtol=1e-10)
    assert_allclose(state.shared[0], c, rtol=1e-10)
    assert_allclose([state.clients[i][0] for i in range(3)], own, rtol=1e-10)


def test_metrics_are_means_over_examples(fed_avg):
    x, y = map(np.concatenate, zip(*CLIENTS, strict=True))
    expected = {
        "loss": pytest.approx(np.mean((x @ START - y) ** 2) / 2),
        "absolute": pytest.approx(np.mean(abs(x @ START - y))),
        "examples": 18,
        "clients": 3,
        "non_finite_clients": 0,
    }
    state = fed_avg.initialize()
    assert fed_avg.evaluate(state, DATA.batch(BATCH)) == expected
    assert fed_avg.next(state, DATA.batch(100))[1] == {
        **expected,
        "skipped": False,
        "bytes_to_client": START.nbytes,
        "bytes_from_client": START.nbytes,
    }


def test_evaluation_by_client():
    scores = learning.fed_eval(regression.model()).per_client(2 * START, DATA.batch(BATCH))
    expected = [np.mean(abs(x @ (2 * START) - y)) for x, y in CLIENTS]
    assert [score["absolute"] for score in scores] == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["fed_avg", "scaffold"])
@pytest.mark.parametrize(
    ("rows", "non_finite"),
    [(np.zeros((0, 3)), 0), (np.full((5, 3), np.nan), 1), (np.full((5, 3), np.inf), 1)],
    ids=["empty", "nan", "infinite"],
)
def test_an_empty_or_non_finite_client_has_no_effect(request, algorithm, rows, non_finite):
    process = request.getfixturevalue(algorithm)
    data = fd.ClientData([*CLIENTS, (rows, np.ones(len(rows)))]).batch(BATCH)
    clean, expected = process.next(process.initialize(), DATA.batch(BATCH))
    state, metrics = process.next(process.initialize(), data)
    assert_allclose(process.weights(state), process.weights(clean), rtol=1e-14)
    assert_allclose(state.shared, clean.shared, rtol=1e-14)
    assert metrics == pytest.approx({**expected, "non_finite_clients": non_finite})
    assert state.clients is None or not state.clients[3][0].any()


@pytest.mark.parametrize("aggregator", [None, fd.aggregators.secure_mean(1.0)])
def test_evaluation_leaves_no_client_out(aggregator):
    evaluate = learning.fed_eval(regression.model(), aggregator=aggregator)
    empty, huge = (np.zeros((0, 3)), np.zeros(0)), (np.ones((2, 3)), np.full(2, np.inf))
    unknown = np.full((5, 3), np.nan), np.ones(5)
    clean = evaluate(START, DATA.batch(BATCH))
    assert evaluate(START, fd.ClientData([*CLIENTS, empty]).batch(BATCH)) == pytest.approx(clean)
    np.testing.assert_equal(
        evaluate(START, fd.ClientData([*CLIENTS, huge]).batch(BATCH)),
        {"loss": np.inf, "absolute": np.inf, "examples": 20, "clients": 4, "non_finite_clients": 1},
    )
    data = fd.ClientData([huge, unknown]).batch(BATCH)
    assert np.isnan(evaluate(START, data)["loss"])
    each = [(score["loss"], score["examples"]) for score in evaluate.per_client(START, data)]
    np.testing.assert_equal(each, [(np.inf, 2), (np.nan, 5)])


def test_validation_shows_a_client_that_is_not_finite(fed_avg, capsys):
    broken = fd.ClientData([*CLIENTS, (np.full((5, 3), np.nan), np.ones(5))])
    history = learning.fit(fed_avg, DATA, rounds=1, batch_size=BATCH, validation_data=broken)
    assert np.isnan(history["val_loss"] + history["val_absolute"]).all()
    assert "1 non-finite clients in validation" in capsys.readouterr().err


@pytest.mark.parametrize("aggregator", [None, fd.aggregators.secure_mean(100.0)])
def test_metrics_have_no_say_in_who_trains(aggregator):
    def loss(weights, batch):
        x, y = batch
        error = tf.linalg.matvec(x, weights) - y
        relative = tf.reduce_mean(abs(error / y))
        metrics = {
            "signs": tf.stack([relative, -relative, relative - relative, 1]),
            "vast": 1e300 * weights,
        }
        return tf.reduce_mean(error**2) / 2, metrics

    members = [*CLIENTS, (np.ones((1, 3)), np.zeros(1))]
    model = learning.from_function(loss, START)
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1), aggregator=aggregator)
    state, metrics = process.next(process.initialize(), fd.ClientData(members).batch(BATCH))
    expected = average([descend(START, client, 0.1) for client in members], members)
    assert_allclose(process.weights(state), expected, rtol=1e-6)
    assert_allclose(metrics["signs"], [np.inf, -np.inf, np.nan, 1])
    assert (metrics["clients"], metrics["non_finite_clients"]) == (4, 0)


def test_a_round_without_examples_is_skipped_even_with_momentum():
    process = learning.fed_avg(
        regression.model(), client_optimizer=learning.sgd(0.1), server_optimizer=learning.adam(0.1)
    )
    before, _ = process.next(process.initialize(), DATA.batch(BATCH))
    empty = fd.ClientData([(x[:0], y[:0]) for x, y in CLIENTS])
    broken = fd.ClientData([(x * np.nan, y) for x, y in CLIENTS])
    for data in (empty, broken, DATA.subset([])):
        state, metrics = process.next(before, data.batch(BATCH))
        assert (metrics["skipped"], metrics["clients"], state.round) == (True, 0, 2)
        assert np.isnan([metrics["loss"], metrics["absolute"]]).all()
        np.testing.assert_equal(state.weights, before.weights)
        np.testing.assert_equal(state.optimizer, before.optimizer)


def test_the_aggregator_gets_the_changes():
    process = learning.fed_avg(
        regression.model(),
        client_optimizer=learning.sgd(0.1),
        aggregator=fd.aggregators.quantized(16, fd.aggregators.clipping(0.01)),
    )
    changes = [descend(START, client, 0.1) - START for client in CLIENTS]
    clipped = [0.01 * change / np.linalg.norm(change) for change in changes]
    state, metrics = process.next(process.initialize(), DATA.batch(BATCH))
    assert_allclose(process.weights(state) - START, average(clipped, CLIENTS), atol=1e-6)
    assert metrics["clipped"] == 3


def test_a_custom_gradient_sees_the_true_gradient():
    @tf.custom_gradient
    def with_clipped_gradient(x):
        return tf.identity(x), lambda g: tf.clip_by_value(g, -1, 1)

    model = learning.from_function(lambda w, _: 5 * with_clipped_gradient(w), np.float64(0))
    for process in (
        learning.fed_avg(model, client_optimizer=learning.sgd(0.1)),
        learning.fed_sgd(model, server_optimizer=learning.sgd(0.1)),
    ):
        assert run(process, CLIENTS[2:], 1) == pytest.approx(-0.1)


def test_a_loss_may_take_a_gradient_itself():
    def half_square(weights, x, y):
        return tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2) / 2

    def after_a_step(weights, batch):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            inner = half_square(weights, *batch)
        return half_square(weights - 0.2 * tape.gradient(inner, weights), *batch)

    model = learning.from_function(after_a_step, START)
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    x, y = CLIENTS[2]
    outer = gradient(START - 0.2 * gradient(START, x, y), x, y)
    expected = START - 0.1 * (np.eye(3) - 0.2 * x.T @ x / len(x)) @ outer
    assert_allclose(run(process, CLIENTS[2:], 1), expected, rtol=1e-6)


HALF_PRECISION = {
    "fed_prox": lambda m: learning.fed_prox(m, client_optimizer=learning.adam(0.1), mu=1e-3),
    "fed_sgd": lambda m: learning.fed_sgd(m, server_optimizer=learning.sgd(100, momentum=0.5)),
    "scaffold": lambda m: learning.scaffold(m, client_learning_rate=100, population=3),
}


@pytest.mark.parametrize("name", HALF_PRECISION)
def test_half_precision_weights_follow_the_course_of_wide_ones(name):
    def loss(weights, batch):
        """Its gradients are so small that their squares vanish in float16."""
        x, y = batch
        return 1e-3 * tf.reduce_mean((tf.linalg.matvec(x, tf.cast(weights, x.dtype)) - y) ** 2)

    def trained(dtype):
        model = learning.from_function(loss, START.astype(dtype.as_numpy_dtype))
        weights = run(HALF_PRECISION[name](model), CLIENTS, 3)
        assert weights.dtype == dtype
        return weights.astype(np.float64)

    expected = trained(tf.float32)
    assert np.abs(expected - START).max() > 0.3
    assert_allclose(trained(tf.float16), expected, atol=5e-3)
    assert_allclose(trained(tf.bfloat16), expected, atol=3e-2)


def test_a_function_may_branch_and_draw_and_keeps_its_containers():
    def loss(weights, batch, seed):
        slope = 1.0 if seed is None else tf.random.stateless_uniform([], seed, 2, 3)
        if tf.reduce_sum(batch.x) > 0:
            return slope * weights["b"]
        return slope * weights["a"][0]

    model = learning.from_function(loss, {"b": 1.0, "a": [2.0]})
    process = learning.fed_avg(model, client_optimizer=learning.sgd(1))
    data = fd.ClientData([{"x": np.ones(2)}]).batch(2)
    weights = process.weights(process.next(process.initialize(), data)[0])
    assert list(weights) == ["b", "a"]
    assert -2 < weights["b"] < -1
    assert weights["a"] == [2]
    assert process.evaluate(process.initialize(), data)["loss"] == 1


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda trainer, w, state, data, seed: w, "must return what trainer.train"),
        (
            lambda trainer, w, state, data, seed: trainer.train(w, data, seed).replace(state=seed),
            "state should be <>, like client_state",
        ),
    ],
)
def test_a_wrong_client_update_is_explained(update, message):
    process = learning.Process(regression.model(), update, client_optimizer=learning.sgd(0.1))
    with pytest.raises(TypeError, match=message):
        process.computation(DATA.batch(BATCH))


def test_wrong_arguments_are_explained(fed_avg):
    state = fed_avg.initialize()
    with pytest.raises(TypeError, match=r"Call \.batch"):
        fed_avg.next(state, DATA)
    with pytest.raises(TypeError, match=r"Pass fd\.ClientData"):
        fed_avg.next(state, CLIENTS)
    with pytest.raises(TypeError, match="state, metrics = "):
        fed_avg.next((state, {}), DATA.batch(BATCH))
    with pytest.raises(TypeError, match="from_function"):
        learning.fed_avg(gradient, client_optimizer=learning.sgd(0.1))
    with pytest.raises(TypeError, match="Leave out loss"):
        learning.fed_eval(regression.model(), loss="mse")
    with pytest.raises(TypeError, match="scalar tensor"):
        learning.fed_eval(learning.from_function(lambda w, _: w, START))(START, DATA.batch(BATCH))
