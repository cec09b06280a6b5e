"""The seed settles every draw that a model makes, and draws that should differ do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra import learning
from tests.support.workers import forked_workers

SIZE = 500
TWINS = fd.ClientData([np.zeros(1), np.zeros(1), np.zeros(2)]).batch(1)


def normal():
    return tf.random.normal([SIZE])


@tf.function
def traced_before():
    return normal()


def in_a_loop(draw):
    """The sum of four draws, scaled to the variance of one if they are independent."""
    _, total = tf.while_loop(
        lambda i, _: i < 4, lambda i, total: (i + 1, total + draw()), (0, tf.zeros([SIZE]))
    )
    return total / 2


def in_a_branch(draw, batch):
    return tf.cond(tf.size(batch) > 0, draw, lambda: tf.zeros([SIZE]))


def every_kind_of_draw(batch):
    """For each kind: the draws, and their mean and their variance."""
    ones = tf.ones([SIZE])
    box = tf.image.sample_distorted_bounding_box
    corners = [box([99, 99, 1], [[[0.0, 0, 1, 1]]], area_range=(0.2, 0.3))[2] for _ in range(3)]
    return [
        (normal(), 0, 1),
        (tf.random.normal([SIZE], seed=7), 0, 1),
        (tf.random.uniform([SIZE]), 1 / 2, 1 / 12),
        (tf.random.uniform([SIZE], 0, 10, tf.int32), 4.5, 99 / 12),
        (tf.random.truncated_normal([SIZE]), 0, 0.774),
        (tf.random.categorical([[0.0, 0.0]], SIZE), 1 / 2, 1 / 4),
        (tf.random.shuffle(tf.range(SIZE) % 2), 1 / 2, 1 / 4),
        (tf.random.gamma([SIZE // 2], [3.0, 3.0]), 3, 3),
        (tf.random.poisson([SIZE // 2], [4.0, 4.0]), 4, 4),
        (tf.nn.dropout(ones, 0.5), 1, 1),
        (normal() + 1e-3 * tf.reduce_sum(corners), 0, 1),
        (traced_before() - traced_before(), 0, 2),
        (in_a_loop(normal), 0, 1),
        (in_a_branch(lambda: in_a_loop(lambda: in_a_loop(traced_before)), batch), 0, 1),
    ]


def drawn(process, client, *, seed=0, rounds_done=0):
    """The models here have their draws as their gradient, so a round adds them to the weights."""
    state = process.initialize(TWINS)
    state = learning.State(rounds_done, state.weights, state.optimizer, (), (), None)
    return process.next(state, TWINS.subset([client]), seed=seed)[0].weights.trainable[0]


def assert_seeded(process, means, variances):
    first = drawn(process, 0)
    assert_array_equal(drawn(process, 0), first)
    standard = (first - np.reshape(means, (-1, 1))) / np.sqrt(variances)[:, None]
    assert_allclose(standard.mean(1), 0, atol=0.2)
    assert_allclose(standard.var(1), 1, atol=0.35)
    others = [drawn(process, 1), drawn(process, 0, seed=1), drawn(process, 0, rounds_done=1)]
    correlations = np.corrcoef(np.concatenate([first, *others]))
    assert_allclose(correlations, np.eye(len(correlations)), atol=0.25)
    assert_allclose(drawn(process, 2).var(1) / variances, 2, atol=0.7)


@pytest.fixture(scope="module")
def of_every_kind():
    _, means, variances = zip(*every_kind_of_draw(tf.ones(1)), strict=True)

    def loss(weights, batch):
        rows = [tf.reshape(tf.cast(x, tf.float32), [SIZE]) for x, *_ in every_kind_of_draw(batch)]
        return -tf.reduce_sum(weights * tf.stack(rows))

    model = learning.from_function(loss, np.zeros((len(means), SIZE), np.float32))
    return learning.fed_avg(model, client_optimizer=learning.sgd(1)), means, variances


def test_tensorflows_draws_follow_from_seed_round_client_and_batch(of_every_kind, anywhere):
    assert_seeded(*of_every_kind)


OUTSIDE = keras.random.SeedGenerator(3)
GENERATOR = tf.random.Generator.from_seed(4)


class Drawing(keras.Model):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)
        self.sums = self.add_weight((7, SIZE), "zeros")

    def call(self, x):
        def own():
            return keras.random.normal([SIZE], seed=self.seeds)

        outside = [keras.random.normal([SIZE], seed=seed) for seed in (OUTSIDE, None)]
        rows = [in_a_loop(own), in_a_branch(own, x), own(), normal(), GENERATOR.normal([SIZE])]
        self.add_loss(-tf.reduce_sum(self.sums * tf.stack([*rows, *outside])))
        return x


def test_a_keras_models_draws_do_too():
    assert_seeded(learning.fed_avg(Drawing(), client_optimizer=learning.sgd(1)), [0] * 7, [1] * 7)


def test_a_loop_that_draws_has_the_gradient_of_its_draws():
    def loss(weight, batch):
        product = tf.ones([])
        for _ in tf.range(3):
            product *= weight * tf.random.uniform([], 1, 2)
        return product

    process = learning.fed_sgd(learning.from_function(loss, 1.0), server_optimizer=learning.sgd(1))
    state, metrics = process.next(process.initialize(), TWINS)
    assert process.weights(state) == pytest.approx(1 - 3 * metrics["loss"], rel=1e-5)


def test_a_penalty_is_seeded_but_an_optimizers_noise_is_not():
    class Noisy(learning.Optimizer):
        def step(self, weight, gradient, slots, rate, count):
            return weight - rate * gradient + [[0], [1]] * normal(), ()

    def train(trainer, weights, state, data, seed):
        return trainer.train(weights, data, seed, penalty=lambda w: tf.reduce_sum(w[0] * normal()))

    model = learning.from_function(lambda w, _: 0 * w[0, 0], np.zeros((2, SIZE), np.float32))
    process = learning.Process(model, train, client_optimizer=Noisy(1))
    first, again = drawn(process, 0), drawn(process, 0)
    assert first[0].any()
    assert_array_equal(first[0], again[0])
    assert np.var(first[1] - again[1]) > 1


def test_a_draw_that_cannot_be_seeded_is_named():
    def loss(weight, batch):
        sampled = tf.random.uniform_candidate_sampler([[0]], 1, 2, False, 9).sampled_candidates
        return weight * tf.cast(sampled[0], tf.float32)

    with pytest.warns(UserWarning, match="UniformCandidateSampler, which cannot be given a seed"):
        learning.fed_eval(learning.from_function(loss, 1.0)).computation(TWINS)


@pytest.mark.parametrize(("seeds", "are_alike"), [((7, 7), True), ((7, 8), False)])
def test_layers_with_the_same_seed_draw_alike(seeds, are_alike):
    x = keras.Input((2, 2, 1))
    gap = layers.subtract([layers.RandomFlip(seed=seed)(x) for seed in seeds])
    model = keras.Model(x, layers.Dense(1, kernel_initializer="ones")(gap))
    images = np.arange(128.0).reshape(32, 2, 2, 1)
    process = learning.fed_avg(model, loss="mae", client_optimizer=learning.sgd(0))
    _, metrics = process.next(process.initialize(), fd.ClientData([(images, 0 * images)]).batch(8))
    assert (metrics["loss"] == 0) == are_alike


class Sampling(keras.Model):
    """Its loss has a mean of 2, but only over many independent draws."""

    def __init__(self):
        super().__init__()
        self.seeds, self.tracker = keras.random.SeedGenerator(), keras.metrics.Mean(name="square")
        self.scale = self.add_weight((), "ones")
        self.built = True

    def call(self, x):
        noise = keras.random.normal(tf.shape(x), seed=self.seeds) + tf.random.normal(tf.shape(x))
        self.add_loss(square := tf.reduce_mean((self.scale * noise) ** 2))
        self.tracker.update_state(square)
        return x


@pytest.fixture(scope="module")
def sampling():
    return learning.fed_avg(Sampling(), client_optimizer=learning.sgd(0))


@pytest.mark.parametrize(("clients", "rows"), [(1, 900), (900, 1)])
def test_evaluation_draws_anew_for_each_batch_and_client_yet_repeats(sampling, clients, rows):
    state, data = sampling.initialize(), fd.ClientData([np.zeros(rows)] * clients).batch(1)
    scores = sampling.evaluate(state, data)
    assert scores["loss"] == pytest.approx(2, rel=0.15)
    assert scores["square"] == pytest.approx(scores["loss"])
    assert sampling.evaluate(state, data) == scores


def test_a_site_that_approves_the_saved_evaluation_can_run_it(sampling, tmp_path):
    x = np.arange(400.0)
    np.savez(tmp_path / "site.npz", x=x, client=x.astype(int))
    state, local = sampling.initialize(), fd.ClientData(np.split(x, len(x))).batch(1)
    paths = sampling.save(tmp_path, local)
    expected = fd.load(paths[1])(state.weights, local)["loss"]
    assert expected == pytest.approx(2, rel=0.2)
    with (
        forked_workers(
            1,
            data={"rows": [tmp_path / "site.npz"]},
            client_column="client",
            arguments=[f"--approve={path}" for path in paths],
        ) as addresses,
        fd.connect(addresses),
    ):
        held = fd.held("rows").select("x").batch(1)
        assert [sampling.evaluate(state, held)["loss"] for _ in range(2)] == pytest.approx(
            [expected] * 2
        )
