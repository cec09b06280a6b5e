"""Code as a user of the release wrote it, with subclasses of their own."""

import keras
import numpy as np
import tensorflow as tf

import fedra as fd
from fedra import aggregators, learning

BATCH_SIZE = 3
POPULATION = 4


def rows(count, seed):
    """Two features, and an outcome whose slope differs with the seed."""
    steps = np.arange(count) + 7 * seed
    x = np.stack([np.sin(steps), np.cos(2 * steps)], axis=1).round(3)
    return x.astype(np.float32), (x @ [1 + seed / 4, -2] + 0.5).round(3).astype(np.float32)


def clients():
    tables = [rows(count, seed) for seed, count in enumerate([5, 7, 3, 6])]
    return fd.ClientData([{"x": x, "y": y} for x, y in tables])


def examples(dataset):
    return fd.held(dataset).select(x=["a", "b"], y="y")


def outcomes(dataset):
    return fd.held(dataset).select("y")


@fd.federated_computation("{float32[?]}@CLIENTS", "{int32}@CLIENTS")
def count_rows(outcomes, seen):
    """Adds each client's number of rows to its state."""
    return seen + fd.federated_map(lambda own: tf.size(own), outcomes)


def linear_model():
    def loss(weights, batch):
        slopes, intercept = weights
        error = tf.linalg.matvec(batch["x"], slopes) + intercept - batch["y"]
        return tf.reduce_mean(error**2), {"absolute_error": tf.reduce_mean(abs(error))}

    return learning.from_function(loss, [np.float32([0.5, -1]), np.float32(0)])


def keras_model():
    """It has a frozen layer, moving statistics and trainable weights."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([2]),
            layers.Dense(3, "tanh", trainable=False),
            layers.BatchNormalization(momentum=0.5),
            layers.Dense(1),
        ]
    )
    model.set_weights(
        [
            0.6 + 0.5 * np.sin(index + 2 * np.arange(weight.size)).reshape(weight.shape)
            for index, weight in enumerate(model.get_weights())
        ]
    )
    return learning.from_keras(model, loss="mse", metrics=["mae"])


class RmsProp(learning.Optimizer):
    def __init__(self, learning_rate, decay):
        super().__init__(learning_rate)
        self.decay = decay

    def slots(self, weight):
        return (tf.zeros_like(weight),)

    def step(self, weight, gradient, slots, rate, count):
        squares = self.decay * slots[0] + (1 - self.decay) * tf.square(gradient)
        unbiased = squares / (1 - self.decay**count)
        return weight - rate * gradient * tf.math.rsqrt(unbiased + 0.01), (squares,)


class Damped(aggregators.Aggregator):
    """Shrinks what an inner aggregator gives, more in each round."""

    def __init__(self, inner):
        self.inner = inner

    def initialize(self):
        return {"rounds": np.float32(0), "inner": self.inner.initialize()}

    def aggregate(self, state, inputs):
        @fd.tf_computation
        def shrink(result, rounds):
            factor = tf.math.rsqrt(1 + rounds)
            return tf.nest.map_structure(lambda x: factor * x, result), rounds + 1, factor

        inner = self.inner.aggregate(state["inner"], inputs)
        result, rounds, factor = fd.federated_map(shrink, (inner.result, state["rounds"]))
        following = fd.federated_zip({"rounds": rounds, "inner": inner.state})
        return aggregators.Aggregate(following, result, {**inner.measurements, "factor": factor})


def fed_avg(aggregator=None, server_optimizer=None):
    return learning.fed_avg(
        linear_model(),
        client_optimizer=learning.sgd(0.1),
        server_optimizer=server_optimizer,
        aggregator=aggregator,
    )


def scaffold():
    return learning.scaffold(linear_model(), client_learning_rate=0.1, population=POPULATION)


def ditto():
    def update(trainer, weights, personal, data, seed):
        own = trainer.train(personal, data, seed, penalty=learning.proximal(weights, 0.1))
        return trainer.train(own.weights, data, seed).replace(state=own.weights)

    return learning.Process(
        linear_model(),
        update,
        client_optimizer=learning.sgd(0.1),
        client_state=lambda weights: weights,
    )


def private(**options):
    return aggregators.differentially_private(
        noise_multiplier=0.3, clip_norm=0.5, population=POPULATION, **options
    )


# Between them, these keep state in each optimizer, and in each aggregator that has any.
ALGORITHMS = {
    "fed_avg": lambda: learning.fed_avg(
        keras_model(), client_optimizer=learning.sgd(0.05), server_optimizer=learning.adam(0.05)
    ),
    "fed_prox": lambda: learning.fed_prox(
        linear_model(),
        client_optimizer=learning.sgd(lambda done: 0.1 / (1 + done), momentum=0.5),
        server_optimizer=learning.yogi(0.1),
        mu=0.3,
    ),
    "fed_sgd": lambda: learning.fed_sgd(linear_model(), server_optimizer=learning.adagrad(0.3)),
    "scaffold": scaffold,
    "ditto": ditto,
    "subclasses": lambda: learning.fed_avg(
        linear_model(),
        client_optimizer=RmsProp(0.05, decay=0.8),
        server_optimizer=RmsProp(0.2, decay=0.5),
        aggregator=Damped(aggregators.adaptive_clipping(initial_norm=0.1)),
    ),
    "private": lambda: fed_avg(
        private(quantile=0.5, insecure_seed=5), learning.sgd(1.0, momentum=0.5)
    ),
}


def private_with_secret_draws():
    return fed_avg(private(sampling_rate=0.5))


def train(process, data, rounds, folder=None):
    """Trains until `rounds` are done. With a folder, it resumes from there, and logs there."""
    is_private = process.aggregator.sampling is not None
    return learning.fit(
        process,
        data,
        rounds=rounds,
        batch_size=BATCH_SIZE,
        clients_per_round=None if is_private else 2,
        local_epochs=2,
        seed=3,
        checkpoint_dir=folder,
        keep_checkpoints=1,
        csv=folder and folder / "log.csv",
        progress=False,
    )
