"""Rounds of Fedra equal a plain JAX loop, for several models, optimizers and algorithms."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax import numpy as jnp

import fedra as fd
from tests.learning.jax.architectures import ARCHITECTURES, BATCH_SIZE, mlp
from tests.learning.jax.plain_loop import PlainLoop, assert_same_weights, batches_of, minus
from tests.support.workers import run_python


def fit(process, clients, rounds=2, **options):
    options |= {"batch_size": BATCH_SIZE, "shuffle": False, "progress": False}
    return fd.learning.fit(process, fd.ClientData(clients), rounds=rounds, **options)


@pytest.fixture
def problem():
    loss, weights, clients = mlp()
    return fd.learning.from_jax(loss, weights), clients, PlainLoop(loss, weights, clients)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rounds_equal_a_plain_loop_here_and_on_workers(name, addresses):
    loss, weights, clients = ARCHITECTURES[name]()
    plain = PlainLoop(loss, weights, clients)
    for _ in range(2):
        plain.round(optax.sgd(0.1))
    model = fd.learning.from_jax(loss, weights)
    process = fd.learning.fed_avg(model, client_optimizer=fd.learning.sgd(0.1))
    for runtime in (fd.local(threads=1), fd.connect(addresses)):
        with runtime:
            history = fit(process, clients)
            scores = process.evaluate(history.state, fd.ClientData(clients).batch(BATCH_SIZE))
        assert_same_weights(process.weights(history.state), plain.weights)
        assert history["loss"] == pytest.approx(plain.losses, rel=2e-5)
        expected = plain.scores()
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=2e-5)


def test_optax_works_at_both_ends_with_masks_and_resumes(problem, tmp_path):
    model, clients, plain = problem

    def matrices(tree):
        return jax.tree.map(lambda x: x.ndim == 2, tree)

    at_client = optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(optax.linear_schedule(0.05, 0.01, 3), weight_decay=0.5, mask=matrices),
    )
    at_server = optax.chain(optax.masked(optax.trace(0.9), matrices), optax.adam(0.05, eps=1e-3))
    for _ in range(3):
        plain.round(at_client, at_server)

    def make_process():
        return fd.learning.fed_avg(model, client_optimizer=at_client, server_optimizer=at_server)

    process = make_process()
    whole = process.weights(fit(process, clients, 3).state)
    assert_same_weights(whole, plain.weights)
    assert whole["activation"] is jnp.tanh
    assert whole["inputs"]["order"].tolist() == [2, 0, 4, 1]
    fit(process, clients, 2, checkpoint_dir=tmp_path)
    rounds, again = [], make_process()
    resumed = fit(
        again, clients, 3, checkpoint_dir=tmp_path, callbacks=lambda x, _: rounds.append(x.round)
    )
    assert rounds == [3]
    assert_same_weights(again.weights(resumed.state), whole, 0)


def test_fed_prox_pulls_toward_the_weights_of_the_server(problem):
    model, clients, plain = problem

    def pulled(gradients, weights):
        return jax.tree.map(lambda g, gap: g + 2 * gap, gradients, minus(weights, plain.weights))

    for _ in range(2):
        plain.round(optax.sgd(0.1), corrected=pulled)
    process = fd.learning.fed_prox(model, client_optimizer=optax.sgd(0.1), mu=2.0)
    assert_same_weights(process.weights(fit(process, clients).state), plain.weights)


def test_fed_sgd_steps_by_the_gradient_of_the_pooled_rows(problem):
    model, clients, plain = problem
    pooled, optimizer = tuple(map(np.concatenate, zip(*clients, strict=True))), optax.sgd(0.3, 0.9)
    for _ in range(2):
        plain.step_server(plain.differentiate(plain.weights, pooled)[1], optimizer)
    process = fd.learning.fed_sgd(model, server_optimizer=optimizer)
    assert_same_weights(process.weights(fit(process, clients).state), plain.weights)


def test_scaffold_follows_the_paper(problem):
    model, clients, plain = problem
    shared = jax.tree.map(np.zeros_like, plain.weights)
    own = [shared] * len(clients)
    for _ in range(3):
        trained = []
        for index, rows in enumerate(clients):
            drift, span = minus(own[index], shared), 0.1 * len(batches_of(rows))
            weights, _ = plain.train(rows, optax.sgd(0.1), lambda g, _, d=drift: minus(g, d))
            moved = minus(plain.weights, weights)
            own[index] = jax.tree.map(lambda d, m, span=span: d + m / span, drift, moved)
            trained.append(weights)
        shared = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *own)
        plain.weights = plain.mean(trained)
    process = fd.learning.scaffold(model, client_learning_rate=0.1, population=len(clients))
    assert_same_weights(process.weights(fit(process, clients, 3).state), plain.weights)


def test_dropout_repeats_with_the_seed_and_differs_by_client_batch_and_round(addresses):
    def loss(weights, batch, seed):
        """A batch's gradient is its mask of dropout, in the row of the weights that it names."""
        dropout = nn.Dropout(0.5, deterministic=seed is None)
        return -dropout.apply({}, weights[batch], rngs=seed).sum(-1).mean()

    model = fd.learning.from_jax(loss, np.zeros((4, 64), np.float32))
    process = fd.learning.fed_avg(model, client_optimizer=fd.learning.sgd(1.0))
    data = fd.ClientData([np.array([0, 1]), np.array([2, 3])]).batch(1)

    def masks(seed):
        first, _ = process.next(process.initialize(), data, seed=seed)
        second, _ = process.next(first, data, seed=seed)
        one, two = process.weights(first), process.weights(second)
        assert process.evaluate(second, data)["loss"] == -two.sum() / 4
        return np.concatenate([one, two - one])

    drawn = masks(seed=0)
    assert set(drawn.flat) == {0, 1}
    assert 0.4 < drawn.mean() < 0.6
    assert len(np.unique(np.concatenate([drawn, masks(seed=1)]), axis=0)) == 16
    with fd.connect(addresses):
        np.testing.assert_array_equal(masks(seed=0), drawn)


def test_neither_driver_nor_worker_imports_tensorflow():
    code = """
        import sys
        import numpy as np, optax, psutil
        import fedra as fd

        model = fd.learning.from_jax(lambda w, x: ((x - w) ** 2).mean(), np.zeros((), "float32"))
        process = fd.learning.fed_avg(model, client_optimizer=optax.sgd(0.25))
        data = fd.ClientData([np.array([2, 6])])
        with fd.launch_workers(1) as addresses, fd.connect(addresses):
            history = fd.learning.fit(process, data, rounds=1, batch_size=2, validation_data=data)
            (worker,) = psutil.Process().children()
            files = " ".join(part.path for part in worker.memory_maps())
        print(process.weights(history.state), {"tensorflow", "keras"} & set(sys.modules))
        print("/jaxlib/" in files, "/tensorflow/" in files)
    """
    assert run_python(code).splitlines() == ["2.0 set()", "True False"]
