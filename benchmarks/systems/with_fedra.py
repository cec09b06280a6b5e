import contextlib
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import fedra as fd
from benchmarks.workloads import vectors_to_clip


def train(workload, stopwatch, workers=None, clip_norm=None):
    clients = workload.clients()
    source = (
        _held(clients, int(workers)) if workers else contextlib.nullcontext(fd.ClientData(clients))
    )
    with source as data:
        stopwatch.start()
        process = fd.learning.fed_avg(
            workload.keras_model(keras),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            client_optimizer=fd.learning.sgd(workload.learning_rate),
            aggregator=clip_norm and fd.aggregators.secure_mean(float(clip_norm)),
        )
        state = process.initialize()
        for round_ in range(workload.rounds):
            state, _ = process.next(
                state, data.subset(workload.cohort(round_)).batch(workload.batch_size)
            )
            stopwatch.lap()
        return process.weights(state)


@contextlib.contextmanager
def _held(clients, workers):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.npz") for index in range(workers)]
        for index, file in enumerate(files):
            pixels, labels = zip(*clients[index::workers], strict=True)
            ids = np.repeat(np.arange(len(clients))[index::workers], list(map(len, labels)))
            np.savez(file, x=np.concatenate(pixels), y=np.concatenate(labels), id=ids)
        with (
            fd.launch_workers(workers, data={"images": files}, client_column="id") as addresses,
            fd.connect(addresses),
        ):
            yield fd.held("images").select("x", "y")


def small_calls():
    increment, vectors = fd.tf_computation(lambda n: n + 1, "int32"), vectors_to_clip()

    @fd.federated_computation("{float32[100]}@CLIENTS")
    def clipped_mean(values):
        return fd.federated_mean(fd.federated_map(lambda v: tf.clip_by_norm(v, 1.0), values))

    return lambda: increment(1), lambda: clipped_mean(vectors)
