"""Groups of clients on XLA get what each client would alone."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import fedra as fd
from fedra.backends.xla import interpreting
from fedra.planner.lockstep.opened import UnsuitableError

FUNCTIONS = {
    "arithmetic": lambda x: jnp.tanh(x @ x.T).sum(0) + jax.nn.logsumexp(x, 1) ** 2,
    "indices": lambda x: jax.grad(lambda y: y[x.argmax(0), 1:].prod())(x),
    "layout": lambda x: jnp.pad(jnp.concat([x[::-1, ::2], x.T[:3]], axis=1), 1) + jnp.arange(7),
    "draws": lambda x: jax.random.bernoulli(jax.random.key(x[0, 0].view("int32")), 0.5, [9]),
    "loop": lambda x: lax.fori_loop(0, x.argmax() % 3, lambda i, y: y.at[i].get() * y, x),
    "constants": lambda x: jnp.where(np.eye(3, 4) > 0, x, -np.inf).astype(jnp.bfloat16) * 1.5,
}


def replayed(function, x):
    return interpreting.as_function(jax.jit(function).lower(x).as_text())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_module_is_replayed_for_a_group(name):
    group = np.random.default_rng(0).standard_normal((5, 3, 4), np.float32)
    (found,) = jax.jit(jax.vmap(replayed(FUNCTIONS[name], group[0])))(group)
    expected = list(map(jax.jit(FUNCTIONS[name]), group))
    np.testing.assert_allclose(np.float32(found), np.float32(expected), rtol=1e-5, atol=1e-6)


def test_an_op_without_a_rule_is_named():
    with pytest.raises(UnsuitableError, match="sort"):
        replayed(jnp.sort, np.ones(3))(np.ones(3))


@pytest.fixture
def replays(monkeypatch):
    texts, as_function = [], interpreting.as_function
    monkeypatch.setattr(interpreting, "as_function", lambda x: texts.append(x) or as_function(x))
    return texts


def test_rounds_in_groups_equal_rounds_one_by_one(replays, caplog):
    def loss(weights, batch, seed):
        hidden = jnp.tanh(batch[0] @ weights[0]) * jax.random.bernoulli(seed, 0.7, [6])
        return jnp.mean((hidden @ weights[1] - batch[1]) ** 2)

    chance = np.random.default_rng(0)
    first = [chance.standard_normal(shape, np.float32) for shape in [(3, 6), 6]]
    process = fd.learning.scaffold(
        fd.learning.from_jax(loss, first), client_learning_rate=0.05, population=301
    )
    sizes = chance.permutation([4] * 150 + [6] * 151)
    clients = [(chance.random((n, 3), np.float32), chance.random(n, np.float32)) for n in sizes]
    clients[5][0][0, 0] = np.nan
    caplog.set_level("INFO", "fedra.backends")

    def trained(backend):
        with fd.local(backends=["numpy", backend], threads=1):
            state = process.initialize()
            for _ in range(2):
                state, metrics = process.next(state, fd.ClientData(clients).batch(4))
        return process.weights(state), metrics

    expected, expected_metrics = trained("xla:lockstep=false")
    assert not replays
    weights, metrics = trained("xla")
    assert replays
    assert caplog.text.count("compiled stage 1 ") == 2
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    for found, wanted in zip(weights, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_leaf_that_cannot_be_batched_goes_one_by_one(replays):
    median = fd.jax_computation(lambda x: jnp.sort(x)[1], "float32[3]")
    medians = fd.federated_computation(
        lambda x: fd.federated_map(median, x), "{float32[3]}@CLIENTS"
    )
    rows = np.random.default_rng(0).random((300, 3), np.float32)
    with fd.local(backends="xla", threads=1):
        np.testing.assert_array_equal(medians(rows), np.median(rows, 1))
    assert replays
