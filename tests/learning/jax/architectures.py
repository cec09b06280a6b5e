"""Small JAX models of several kinds, each with its clients' rows."""

import jax
import numpy as np
import optax
from flax import linen as nn
from jax import numpy as jnp

BATCH_SIZE = 4
# Each client ends with a batch of one row, or has only full batches.
SIZES = (9, 4, 5)


def cross_entropy(logits, y):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return losses.mean(), {"accuracy": (logits.argmax(-1) == y).mean()}


def clients_of(make_x):
    random = np.random.default_rng(0)
    return [(make_x(random, n), random.integers(3, size=n)) for n in SIZES]


def mlp():
    """Its pytree is nested, and has an array of integers and a function among its leaves."""

    def loss(weights, batch):
        x, y = batch
        (w1, b1), (w2, b2) = weights["layers"]
        hidden = weights["activation"](x[:, weights["inputs"]["order"]] @ w1 + b1)
        return cross_entropy(hidden @ w2 + b2, y)

    random = np.random.default_rng(1)
    layers = [
        (random.standard_normal(shape, np.float32) / 2, np.zeros(shape[1], np.float32))
        for shape in [(4, 6), (6, 3)]
    ]
    weights = {
        "layers": layers,
        "inputs": {"order": np.array([2, 0, 4, 1])},
        "activation": jnp.tanh,
    }
    return loss, weights, clients_of(lambda random, n: random.standard_normal((n, 5), np.float32))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(3)(x.reshape(x.shape[0], -1))


class Attentive(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 8)(tokens)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.Dense(3)(x.mean(1))


def of_flax(module, make_x):
    clients = clients_of(make_x)

    def loss(weights, batch):
        return cross_entropy(module.apply(weights, batch[0]), batch[1])

    return loss, jax.jit(module.init)(jax.random.key(0), clients[0][0]), clients


ARCHITECTURES = {
    "mlp": mlp,
    "convolutional": lambda: of_flax(
        Convolutional(), lambda random, n: random.standard_normal((n, 6, 6, 1), np.float32)
    ),
    "attention": lambda: of_flax(Attentive(), lambda random, n: random.integers(11, size=(n, 5))),
}
