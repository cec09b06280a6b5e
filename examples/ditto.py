"""Ditto (Li, Hu, Beirami and Smith, 2021): each client trains a model of its own beside FedAvg.

The clients hold handwritten digits (scikit-learn's copy of the UCI set), and each mixes up a
different pair of labels, which one global model cannot follow.
"""

import keras
import numpy as np
from sklearn.datasets import load_digits

import fedra as fd

CLIENTS, PULL = 5, 0.01


def ditto(trainer, weights, personal, data, seed):
    own = trainer.train(personal, data, seed, penalty=fd.learning.proximal(weights, PULL))
    return trainer.train(weights, data, seed).replace(state=own.weights)


pixels, digits = load_digits(return_X_y=True)
train, test = [], []
for client, (x, y) in enumerate(fd.learning.partitions.iid((pixels / 16, digits), CLIENTS)):
    labels = np.where(y // 2 == client, y ^ 1, y)
    train.append((x[100:], labels[100:]))
    test.append((x[:100], labels[:100]))

keras.utils.set_random_seed(0)
process = fd.learning.Process(
    keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, activation="softmax")]),
    ditto,
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
    client_optimizer=fd.learning.sgd(0.3),
    client_state=lambda weights: weights,
)
state = fd.learning.fit(process, fd.ClientData(train), rounds=30, batch_size=10).state

test_data = fd.ClientData(test).batch(100)
shared = process.evaluation.per_client(state.weights, test_data)
personal = process.evaluation.per_client(state.clients, test_data)
for client, one, own in zip(test_data.ids, shared, personal, strict=True):
    print(f"Client {client}: global {one['accuracy']:.0%}, personal {own['accuracy']:.0%}")
