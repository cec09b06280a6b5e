"""`fedra demo`."""

import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.progress import Progress

import fedra as fd
from fedra import extras
from fedra.cli import terminal

_WORKERS, _CLIENTS, _ROUNDS, _BATCH_SIZE = 2, 20, 60, 10
_MODEL = "<weights=float32[64,10],bias=float32[10]>"
_BATCH = "<pixels=float32[?,64],digit=int32[?]>"


@click.command("demo")
def command() -> None:
    """Train a digit classifier by federated averaging, on two workers that keep their own data."""
    digits = extras.require("sklearn.datasets", extra="demo", purpose="The demo").load_digits()
    test, train = np.split(np.random.default_rng(0).permutation(len(digits.target)), [360])
    pixels, labels = digits.data / 16, digits.target
    terminal.import_tensorflow_quietly()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"site-{site}.npz") for site in range(_WORKERS)]
        owners = np.arange(len(train)) * _CLIENTS // len(train)
        for site, file in enumerate(files):
            own = owners % _WORKERS == site
            np.savez(file, pixels=pixels[train[own]], digit=labels[train[own]], client=owners[own])
        click.echo(
            f"Starting {_WORKERS} workers, with {len(train):,} digits from {_CLIENTS} clients."
        )
        with (
            fd.launch_workers(
                _WORKERS, data={"digits": files}, client_column="client"
            ) as addresses,
            fd.connect(addresses),
        ):
            model = _train()
    guesses = np.argmax(pixels[test] @ model["weights"] + model["bias"], axis=1)
    click.echo(f"Held-out accuracy: {np.mean(guesses == labels[test]):.1%}")


def _train() -> Any:
    train_round = _federated_averaging()
    model: Any = {"weights": np.zeros((64, 10)), "bias": np.zeros(10)}
    with Progress() as progress:
        for number in progress.track(range(_ROUNDS), description="Training"):
            model = train_round(model, fd.held("digits").shuffle(seed=number).batch(_BATCH_SIZE))
    return model


def _federated_averaging() -> fd.Computation:
    import tensorflow as tf

    @fd.tf_computation(_MODEL, _BATCH)
    def step(model: Any, batch: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(model)
            logits = batch.pixels @ model.weights + model.bias
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(batch.digit, logits)
            )
        return tf.nest.map_structure(lambda w, g: w - 0.5 * g, model, tape.gradient(loss, model))

    @fd.federated_computation(f"{_MODEL}@SERVER", f"{{{_BATCH}*}}@CLIENTS")
    def train_round(model: Any, data: Any) -> Any:
        return fd.federated_mean(fd.sequence_reduce(data, fd.federated_broadcast(model), step))

    return train_round
