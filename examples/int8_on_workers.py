"""From federated training to an int8 file, on Fashion-MNIST that two workers hold.

    python examples/int8_on_workers.py

It trains a small convolutional network, calibrates it where the data is, compiles it for LiteRT,
and has the workers score that very file on rows that were in neither step.
"""

import argparse
import asyncio
from pathlib import Path

import fashion_mnist
import keras
import numpy as np
import tensorflow as tf

import fedra as fd

WORKERS, ROWS_PER_CLIENT = 2, 200

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--examples", type=int, default=60_000, help="the most to take of each split")
parser.add_argument(
    "--out", type=Path, default=Path("int8_on_workers"), help="a folder for results"
)
options = parser.parse_args()


def site_files(split):
    """Stands in for the sites, which would have their files already."""
    x, y = (array[: options.examples] for array in fashion_mnist.load(split))
    client = np.arange(len(y)) // ROWS_PER_CLIENT
    paths = [options.out / f"{split}-{worker}.npz" for worker in range(WORKERS)]
    for worker, path in enumerate(paths):
        own = client % WORKERS == worker
        np.savez(path, x=x[own].reshape(-1, 784), y=y[own], client=client[own])
    return paths


def score(runtime, model, data):
    """The accuracy of a model, and the backends that the workers used."""

    @fd.tf_computation
    def tally(counts, logits, labels):
        is_right = tf.argmax(logits, 1, tf.int32) == labels
        return counts + tf.stack([tf.math.count_nonzero(is_right), tf.size(labels, tf.int64)])

    def at_client(batches):
        zero = np.zeros(2, np.int64)
        return fd.sequence_reduce(batches, zero, lambda n, batch: tally(n, model(batch.x), batch.y))

    @fd.federated_computation("{<x=float32[?,784],y=int32[?]>*}@CLIENTS")
    def count_right(data):
        return fd.federated_sum(fd.federated_map(at_client, data))

    result = asyncio.run(runtime.run(count_right, data))
    backends = {backend for stage in result.report.stages for backend in stage.backends}
    return result.value[0] / result.value[1], " and ".join(sorted(backends))


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((784,)),
        keras.layers.Reshape((28, 28, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10),
    ],
    name="cnn",
)
process = fd.learning.fed_avg(
    model,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    client_optimizer=fd.learning.sgd(0.05),
)

options.out.mkdir(parents=True, exist_ok=True)
files = {"train": site_files("train"), "test": site_files("t10k")}
with (
    fd.launch_workers(WORKERS, data=files, client_column="client") as addresses,
    fd.connect(addresses) as runtime,
):
    train, test = fd.held("train"), fd.held("test").select(x="x", y="y").batch(100)
    history = fd.learning.fit(
        process, train.select("x", "y"), rounds=options.rounds, batch_size=20, clients_per_round=10
    )
    model.set_weights(process.weights(history.state))

    exact = fd.compiler.compile(model, options.out / "float32.tflite")
    small = fd.compiler.compile(
        model,
        options.out / "int8.tflite",
        data=train.select("x").sample(10, seed=0),
        config=fd.compiler.Config(debug_dir=options.out / "debug"),
    )
    for name, computation, size in [
        ("float32", fd.from_model(model), exact.size),
        ("int8", fd.from_model(small.path), small.size),
    ]:
        accuracy, backends = score(runtime, computation, test)
        print(f"{name}: {size} bytes, accuracy {accuracy:.2%}, with {backends}")
print(f"The calibration report is {options.out / 'debug' / 'report.html'}")
