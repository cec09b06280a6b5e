"""Trains Keras's ResNet-50, with 24 million weights, on Fashion-MNIST that two workers hold.

    python examples/resnet_on_workers.py

It saves a checkpoint after each round, so a second run with more --rounds goes on from the first.
"""

import argparse
from pathlib import Path

import fashion_mnist
import keras
import numpy as np

import fedra as fd

WORKERS, CLIENTS = 2, 4

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--examples", type=int, default=1024, help="how many images to train on")
parser.add_argument(
    "--out", type=Path, default=Path("resnet_on_workers"), help="a folder for results"
)
options = parser.parse_args()


def site_files():
    """Stands in for the sites, which would have their files already."""
    x, y = (array[: options.examples] for array in fashion_mnist.load("train"))
    x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)])  # ResNet-50 takes 32 by 32 pixels or more.
    client = np.arange(len(y)) % CLIENTS
    paths = [options.out / f"site-{worker}.npz" for worker in range(WORKERS)]
    for worker, path in enumerate(paths):
        own = client % WORKERS == worker
        np.savez(path, x=x[own], y=y[own], client=client[own])
    return paths


keras.utils.set_random_seed(0)
model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 1), classes=10)
process = fd.learning.fed_avg(
    model,
    loss="sparse_categorical_crossentropy",
    metrics=["accuracy"],
    client_optimizer=fd.learning.sgd(0.002),
)

options.out.mkdir(parents=True, exist_ok=True)
with (
    fd.launch_workers(WORKERS, data={"images": site_files()}, client_column="client") as addresses,
    fd.connect(addresses),
):
    history = fd.learning.fit(
        process,
        fd.held("images").select("x", "y"),
        rounds=options.rounds,
        batch_size=32,
        checkpoint_dir=options.out / "checkpoints",
    )
for row in history.rows:
    print(f"Round {row['round']}: loss {row['loss']:.3f}, accuracy {row['accuracy']:.1%}")
