"""Trains a Flax network with dropout on Fashion-MNIST, with Optax at the clients and the server.

    python examples/flax_mlp.py

It needs the packages flax and optax.
"""

import argparse

import fashion_mnist
import jax
import optax
from flax import linen as nn

import fedra as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--examples", type=int, default=60000, help="how many images to train on")
parser.add_argument("--width", type=int, default=256, help="how many units a hidden layer has")
parser.add_argument("--backends", help="the backends to prefer, such as xla:device=cuda")
options = parser.parse_args()


class Network(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images, is_training=False):
        x = images.reshape(images.shape[0], -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
            x = nn.Dropout(0.2, deterministic=not is_training)(x)
        return nn.Dense(10)(x)


network = Network(options.width)


def loss(weights, batch, seed):
    """In training, `seed` is a new key for each batch of each client. In evaluation, it is None."""
    images, labels = batch
    logits = network.apply(weights, images, is_training=seed is not None, rngs=seed)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(), {"accuracy": (logits.argmax(-1) == labels).mean()}


x, y = (array[: options.examples] for array in fashion_mnist.load("train"))
test_x, test_y = fashion_mnist.load("t10k")

process = fd.learning.fed_avg(
    fd.learning.from_jax(loss, network.init(jax.random.key(0), x[:1])),
    client_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
    server_optimizer=optax.sgd(1.0, momentum=0.5),
)
with fd.local(backends=options.backends):
    history = fd.learning.fit(
        process,
        fd.learning.partitions.dirichlet((x, y), 20, labels=y, alpha=1.0),
        rounds=options.rounds,
        clients_per_round=5,
        batch_size=32,
        drop_remainder=True,  # XLA compiles the model for each size of batch.
        validation_data=fd.ClientData([(test_x, test_y)]),
    )
for row in history.rows:
    print(f"Round {row['round']}: loss {row['loss']:.3f}, test accuracy {row['val_accuracy']:.1%}")

predicted = network.apply(process.weights(history.state), test_x).argmax(-1)
print(f"In plain Flax: test accuracy {(predicted == test_y).mean():.1%}")
