"""Federated learning as a plain JAX loop, to compare Fedra with."""

import jax
import numpy as np
import optax

from tests.learning.jax.architectures import BATCH_SIZE


def floats_of(tree):
    """The same pytree, with None in place of all but its floating arrays."""
    return jax.tree.map(lambda x: x if getattr(x, "dtype", None) == np.float32 else None, tree)


def batches_of(rows):
    starts = range(0, len(rows[0]), BATCH_SIZE)
    return [tuple(column[start : start + BATCH_SIZE] for column in rows) for start in starts]


def minus(first, second):
    return jax.tree.map(np.subtract, first, second)


def assert_same_weights(found, expected, tolerance=2e-5):
    def compare(x, y):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)

    jax.tree.map(compare, floats_of(found), floats_of(expected))


class PlainLoop:
    def __init__(self, loss, weights, clients):
        def loss_of(floats, batch):
            return loss(
                jax.tree.map(lambda old, x: old if x is None else x, weights, floats), batch
            )

        self.weights, self.clients, self.losses = floats_of(weights), clients, []
        self.differentiate = jax.jit(jax.value_and_grad(loss_of, has_aux=True))
        self._counts = [len(rows[0]) for rows in clients]
        self._server_state = None

    def train(self, rows, optimizer, corrected=lambda gradients, weights: gradients):
        """One client's weights after training, and its mean loss."""
        weights, state, total = self.weights, optimizer.init(self.weights), 0.0
        for batch in batches_of(rows):
            (loss, _), gradients = self.differentiate(weights, batch)
            updates, state = optimizer.update(corrected(gradients, weights), state, weights)
            weights = optax.apply_updates(weights, updates)
            total += float(loss) * len(batch[0])
        return weights, total / len(rows[0])

    def mean(self, trees):
        def of_leaves(*leaves):
            return np.average(leaves, axis=0, weights=self._counts).astype(np.float32)

        return jax.tree.map(of_leaves, *trees)

    def step_server(self, gradients, optimizer):
        state = self._server_state or optimizer.init(self.weights)
        updates, self._server_state = optimizer.update(gradients, state, self.weights)
        self.weights = optax.apply_updates(self.weights, updates)

    def round(self, client_optimizer, server_optimizer=None, **options):
        results = [self.train(rows, client_optimizer, **options) for rows in self.clients]
        weights, loss = self.mean(results)
        self.losses.append(loss)
        self.step_server(minus(self.weights, weights), server_optimizer or optax.sgd(1.0))

    def scores(self):
        batches = [batch for rows in self.clients for batch in batches_of(rows)]
        results = [self.differentiate(self.weights, batch)[0] for batch in batches]
        sizes = [len(batch[0]) for batch in batches]
        loss, metrics = jax.tree.map(lambda *x: np.average(x, weights=sizes), *results)
        return {"loss": loss, **metrics}
