"""Each optimizer against its published recurrence, at the clients and at the server."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import fedra as fd
from fedra import learning
from tests.learning import regression
from tests.learning.regression import START, average, batches, descend, gradient, run

CLIENTS = regression.clients()


def momentum(nesterov, decay):
    w, velocity = (yield), 0
    while True:
        g = (yield w) + decay * w
        velocity = 0.9 * velocity + g
        w = w - 0.1 * (g + 0.9 * velocity if nesterov else velocity)


def moments(next_second, epsilon):
    w, m, v = (yield), 0, 0
    for t in range(1, 100):
        g = yield w
        m, v = 0.9 * m + 0.1 * g, next_second(v, g**2)
        w = w - 0.1 * np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * m / (np.sqrt(v) + epsilon)


def accumulating():
    w, squares = (yield), 0.1
    while True:
        g = yield w
        squares = squares + g**2
        w = w - 0.1 * g / np.sqrt(squares + 1e-7)


def started(recurrence, w):
    """A function from each gradient to the next weights."""
    steps = recurrence()
    next(steps)
    steps.send(w)
    return steps.send


OPTIMIZERS = {
    "momentum": (
        learning.sgd(0.1, momentum=0.9, weight_decay=0.01),
        lambda: momentum(False, 0.01),
    ),
    "nesterov": (learning.sgd(0.1, momentum=0.9, nesterov=True), lambda: momentum(True, 0)),
    "adam": (
        learning.adam(0.1, beta_2=0.99),
        lambda: moments(lambda v, s: 0.99 * v + 0.01 * s, 1e-7),
    ),
    "yogi": (
        learning.yogi(0.1, beta_2=0.99),
        lambda: moments(lambda v, s: v - 0.01 * np.sign(v - s) * s, 1e-3),
    ),
    "adagrad": (learning.adagrad(0.1), accumulating),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_at_the_clients_and_the_server(name):
    optimizer, recurrence = OPTIMIZERS[name]

    def train(w, client):
        step = started(recurrence, w)
        for x, y in batches(*client):
            w = step(gradient(w, x, y))
        return w

    w, server_step = START, started(recurrence, START)
    for _ in range(4):
        w = server_step(w - average([train(w, client) for client in CLIENTS], CLIENTS))
    process = learning.fed_avg(
        regression.model(), client_optimizer=optimizer, server_optimizer=optimizer
    )
    assert_allclose(run(process, CLIENTS, 4), w, rtol=1e-10)


def test_schedules_count_rounds_and_leave_the_computation_alone():
    w = START
    for done in range(3):
        ends = [descend(w, client, 0.1 / (1 + done)) for client in CLIENTS]
        w = w + 0.5**done * (average(ends, CLIENTS) - w)
    scheduled = learning.fed_avg(
        regression.model(),
        client_optimizer=learning.sgd(lambda done: 0.1 / (1 + done)),
        server_optimizer=learning.sgd(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
    )
    assert_allclose(run(scheduled, CLIENTS, 3), w, rtol=1e-6)
    constant = learning.fed_avg(regression.model(), client_optimizer=learning.sgd(7))
    data = fd.ClientData(CLIENTS).batch(1)
    assert fd.dumps(scheduled.computation(data)) == fd.dumps(constant.computation(data))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(0.1, momentum=0.8, nesterov=True),
        lambda: keras.optimizers.Adam(0.1, beta_1=0.7, epsilon=0.01),
        lambda: keras.optimizers.Adagrad(0.1, initial_accumulator_value=0.5),
    ],
    ids=["sgd", "adam", "adagrad"],
)
def test_a_keras_optimizer_steps_as_in_keras(make):
    variable, optimizer = keras.Variable(START, dtype="float64"), make()
    for x, y in batches(*CLIENTS[1]):
        optimizer.apply([keras.ops.array(gradient(variable.numpy(), x, y))], [variable])
    process = learning.fed_avg(regression.model(), client_optimizer=make())
    assert_allclose(run(process, CLIENTS[1:2], 1), variable.numpy(), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (keras.optimizers.RMSprop, r"Pass fd\.learning\.sgd"),
        (lambda: "adam", r"Pass fd\.learning\.sgd"),
        (lambda: keras.optimizers.Adam(amsgrad=True), r"amsgrad has no equal.*learning\.adam"),
        (lambda: keras.optimizers.SGD(use_ema=True), "use_ema has no equal"),
        (lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1, 9)), "rounds"),
    ],
)
def test_other_optimizers_are_told_what_to_pass(make, message):
    with pytest.raises(TypeError, match=message):
        learning.fed_avg(regression.model(), client_optimizer=make())


def test_settings_are_checked():
    with pytest.raises(ValueError, match="learning_rate must be a number that is at least 0"):
        learning.sgd(np.nan)
    with pytest.raises(ValueError, match=r"momentum must be .* below 1, not 1"):
        learning.sgd(0.1, momentum=1)
    process = learning.fed_sgd(regression.model(), server_optimizer=learning.sgd(lambda n: 2 - n))
    with pytest.raises(ValueError, match="learning rate after 3 rounds"):
        regression.run(process, regression.clients(), 4)


class Scaled(learning.Optimizer):
    def __init__(self, learning_rate, factor):
        super().__init__(learning_rate)
        self.factor = factor

    def step(self, weight, gradient, slots, rate, count):
        return weight - self.factor * rate * gradient, ()


def test_an_optimizer_of_ones_own_may_have_attributes():
    (client,) = regression.clients([6])
    process = learning.fed_avg(regression.model(), client_optimizer=Scaled(0.1, 3))
    expected = regression.descend(regression.START, client, 0.3)
    np.testing.assert_allclose(regression.run(process, [client], 1), expected)


def test_a_step_without_slots_is_explained():
    bare = type("Bare", (learning.Optimizer,), {"step": lambda self, weight, *_: weight})
    process = learning.fed_sgd(regression.model(), server_optimizer=bare(0.1))
    with pytest.raises(TypeError, match="weight and a tuple of slots"):
        regression.run(process, regression.clients(), 1)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_half_precision_weights_are_stepped_in_float32(name, dtype):
    optimizer, recurrence = OPTIMIZERS[name]
    slopes, step = [2.0**-12, 2.0**-13, 2.0**-11], started(recurrence, 0.0)
    model = learning.from_function(
        lambda w, slope: tf.cast(w, tf.float32) * tf.reduce_mean(slope),
        np.zeros((), dtype.as_numpy_dtype),
    )
    process = learning.fed_avg(model, client_optimizer=optimizer)
    state, _ = process.next(process.initialize(), fd.ClientData([np.float32(slopes)]).batch(1))
    assert process.weights(state).dtype == dtype.as_numpy_dtype
    assert float(process.weights(state)) == pytest.approx([*map(step, slopes)][-1], rel=0.01)


def test_a_server_that_keeps_squares_in_half_precision_warns():
    model = learning.from_function(lambda w, _: tf.square(w - 1), np.float16(0))
    process = learning.fed_sgd(model, server_optimizer=learning.adam(0.125))
    with pytest.warns(UserWarning, match="Adam keeps its squared gradients as float16"):
        assert run(process, CLIENTS, 1) == pytest.approx(0.125, rel=0.01)
