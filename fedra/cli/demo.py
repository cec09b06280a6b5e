"""`fedra demo`, which trains a small model with a driver and two workers, all on this machine."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np

import fedra as fd
from fedra import extras

_WORKERS = 2
_CLIENTS = 20


@click.command("demo")
def command() -> None:
    """Train a digit classifier by federated averaging, on two workers that keep their own data."""
    digits = extras.require("sklearn.datasets", extra="demo", purpose="The demo").load_digits()
    test, train = np.split(np.random.default_rng(0).permutation(len(digits.target)), [360])
    pixels, labels = digits.data / 16, digits.target
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"site-{site}.npz") for site in range(_WORKERS)]
        owners = np.arange(len(train)) * _CLIENTS // len(train)
        for site, file in enumerate(files):
            own = owners % _WORKERS == site
            np.savez(file, pixels=pixels[train[own]], digit=labels[train[own]], client=owners[own])
        click.echo(
            f"Starting {_WORKERS} workers, with {len(train):,} digits from {_CLIENTS} clients."
        )
        workers = fd.launch_workers(_WORKERS, data={"digits": files}, client_column="client")
        with workers as addresses, fd.connect(addresses):
            model = _train()
    guesses = np.argmax(model(pixels[test]), axis=1)
    click.echo(f"Held-out accuracy: {np.mean(guesses == labels[test]):.1%}")


def _train() -> Any:
    import keras

    classifier = keras.layers.Dense(10, activation="softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((64,)), classifier])
    process = fd.learning.fed_avg(
        model,
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        client_optimizer=fd.learning.sgd(0.5),
    )
    data = fd.held("digits").select(x="pixels", y="digit")
    history = fd.learning.fit(process, data, rounds=30, batch_size=10)
    model.set_weights(process.weights(history.state))
    return model
