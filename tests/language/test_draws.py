"""A draw that is meant to differ between clients and calls does so, or gets a warning."""

import functools
import os
import random
import secrets
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd

pytestmark = pytest.mark.filterwarnings("error:.*draws random numbers")


def draws_of(draw):
    """What four clients get from a draw, in each of two calls."""
    leaf = fd.tf_computation(lambda x: x + draw(), "float32")
    each = fd.federated_computation(lambda x: fd.federated_map(leaf, x), "{float32}@CLIENTS")
    return np.array(each([0.0] * 4) + each([0.0] * 4))


def noise_of(layer):
    return layer(tf.zeros([1]), training=True)[0]


def in_a_loop(generator):
    return tf.map_fn(lambda _: keras.random.normal((), seed=generator), tf.zeros([2]))[1]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: None, lambda seed: keras.random.normal((), seed=seed)),
        (keras.src.random.seed_generator.global_seed_generator, lambda _: keras.random.normal(())),
        (lambda: keras.random.SeedGenerator(1), lambda seed: keras.random.normal((), seed=seed)),
        (lambda: keras.random.SeedGenerator(1), in_a_loop),
        (lambda: keras.layers.GaussianNoise(1.0), noise_of),
        (lambda: None, lambda _: noise_of(keras.layers.GaussianNoise(1.0))),
        (lambda: tf.random.Generator.from_seed(1), lambda generator: generator.normal(())),
    ],
    ids=["first use", "global", "seeded", "loop", "layer", "new layer", "tf.random.Generator"],
)
def test_a_generator_draws_anew_for_each_client_and_call(make, draw):
    keras.backend.clear_session(free_memory=False)
    assert len(set(draws_of(functools.partial(draw, make())))) == 8
    assert np.isfinite(keras.random.normal(()))  # Keras still works outside the leaf.


def test_generators_draw_anew_on_workers(remote):
    assert len(set(draws_of(lambda: keras.random.normal(())))) == 8


def test_only_generators_that_are_in_step_draw_alike():
    first, second, other = (keras.layers.GaussianNoise(1.0, seed=seed) for seed in (7, 7, 8))
    draws = draws_of(lambda: tf.stack([noise_of(first), noise_of(second), noise_of(other)]))
    assert np.array_equal(draws[:, 0], draws[:, 1])
    assert len({*draws[:, 0], *draws[:, 2]}) == 16


@pytest.mark.parametrize(
    "draw",
    [
        lambda: keras.random.normal((), seed=3),
        lambda: keras.random.normal((), seed=keras.random.SeedGenerator(3)),
        lambda: tf.random.Generator.from_seed(3).normal(()),
        lambda: np.float32(np.random.default_rng(3).normal()),
    ],
)
def test_a_seed_that_is_given_inside_the_leaf_is_kept(draw):
    np.testing.assert_allclose(draws_of(draw), [draw()] * 8, rtol=1e-6)


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self):
        return self.sample()

    def sample(self):
        return self.generator.normal()


SETTINGS = types.SimpleNamespace(sources={"noise": random.Random(0)})


@pytest.mark.parametrize(
    "draw",
    [
        np.random.normal,
        random.random,
        np.random.RandomState(0).normal,
        Noise(),
        lambda: SETTINGS.sources["noise"].random(),
        lambda: np.random.default_rng().normal(),
        lambda: secrets.randbelow(9),
        lambda: os.urandom(1)[0],
        lambda: keras.initializers.RandomNormal().seed,
        lambda: keras.layers.Dense(1).units + random.random(),
    ],
)
def test_a_draw_that_becomes_a_constant_gets_a_warning_at_the_function(draw):
    with pytest.warns(match="same numbers.*tf.random") as caught:
        fd.tf_computation(lambda x: x + np.float32(draw()), "float32")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("decorator", [fd.jax_computation, fd.federated_computation])
def test_each_kind_of_computation_warns(decorator):
    with pytest.warns(match="same numbers"):
        decorator(lambda x: x + np.random.normal(), "float32")


def test_a_mapped_function_gets_one_warning():
    def noisy(x):
        return x + np.random.normal()

    with pytest.warns(match="noisy draws") as caught:
        fd.federated_computation(lambda x: fd.federated_map(noisy, x), "{float32}@CLIENTS")
    assert len(caught) == 1


def test_keras_layers_and_metrics_are_built_without_a_warning():
    def mean_output(x):
        metric = keras.metrics.Mean()
        hidden = keras.layers.Dropout(0.5)(keras.layers.Dense(3)(x))
        metric.update_state(keras.layers.Softmax()(hidden))
        return metric.result()

    mapped = fd.federated_computation(
        lambda x: fd.federated_map(mean_output, x), "{float32[1,2]}@CLIENTS"
    )
    assert mapped([[[1.0, 2.0]]]) == [pytest.approx(1 / 3)]
