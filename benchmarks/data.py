"""Training on more data than memory may hold, and what a view of a few rows costs. Prints JSON."""

import itertools
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import fedra as fd
from benchmarks.memory import PeakMemory

_CLIENTS, _ROWS, _FEATURES = 1280, 512, 1024
_DATA_BYTES = 4 * _CLIENTS * _ROWS * _FEATURES
_ALLOWED_BYTES = _DATA_BYTES // 10
_TURNS = 15


def beyond_memory(folder):
    """Two rounds in which every client trains, while the system limits the process's memory."""
    random = np.random.default_rng(0)
    for client in range(_CLIENTS):
        np.save(folder / f"{client}.npy", random.random((_ROWS, _FEATURES), np.float32) - 0.5)

    def load(client):
        x = np.load(folder / f"{client}.npy")
        return x, x[:, :4].argmax(axis=1)

    def rounds_on(clients):
        data = fd.ClientData.from_function(range(clients), load, cache_bytes=_ALLOWED_BYTES // 4)
        return fd.learning.fit(process, data, rounds=2, batch_size=64, progress=False)

    process = fd.learning.fed_avg(
        torch.nn.Linear(_FEATURES, 4),
        loss=torch.nn.functional.cross_entropy,
        metrics=["accuracy"],
        client_optimizer=fd.learning.sgd(1.0),
    )
    rounds_on(2)  # The libraries and the threads that it starts do not count.
    peak, limits = PeakMemory(), resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + _ALLOWED_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
    started = time.perf_counter()
    history = rounds_on(_CLIENTS)
    seconds = (time.perf_counter() - started) / 2
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert history["examples"] == [_CLIENTS * _ROWS] * 2
    assert history["loss"][1] < history["loss"][0]
    return {"data": _DATA_BYTES, "allowed": _ALLOWED_BYTES, "peak": peak.rise(), "round": seconds}


def few_rows():
    """The sum of five rows of 256 MB, and of the same rows in a dataset of their own."""

    @fd.federated_computation("{float32[?,256]}@CLIENTS")
    def total(rows):
        return fd.federated_sum(fd.federated_map(lambda x: x.sum(), rows))

    rows = np.ones((2**17, 256))
    one, many = fd.ClientData([rows]), fd.ClientData(list(rows.reshape(-1, 1, 256)[: 2**17]))
    small, five = fd.ClientData([rows[:5]]), fd.ClientData(list(rows[:5, None]))
    seeds = itertools.count()
    pairs = {
        "`take(5)` of one client": (lambda: one.take(5), lambda: small.take(5)),
        "`take(5)` of one client, as a new view": (
            lambda: one.fill_missing(next(seeds)).take(5),
            lambda: small.fill_missing(next(seeds)).take(5),
        ),
        "Five clients by their ids, as a new view": (
            lambda: many.subset(range(5)).fill_missing(next(seeds)),
            lambda: five.subset(range(5)).fill_missing(next(seeds)),
        ),
    }

    def seconds(make):
        started = time.perf_counter()
        assert total(make()) == 5 * 256
        return time.perf_counter() - started

    turns = {
        name: [list(map(seconds, pair)) for _ in range(_TURNS)] for name, pair in pairs.items()
    }
    return {
        name: list(map(statistics.median, zip(*each, strict=True))) for name, each in turns.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps({"beyond_memory": beyond_memory(Path(name)), "few_rows": few_rows()}))
