"""What large models and large populations cost, each at two sizes ten times apart. Prints JSON.

Each case runs in a process of its own, so that its memory owes nothing to the cases before it.
"""

import contextlib
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import fedra as fd
from benchmarks import environments
from benchmarks.memory import PeakMemory
from benchmarks.timing import Stopwatch

_WORKERS, _CLIENTS_AT_EACH, _ROWS = 2, 4, 4
_DENSE_LAYERS = 4
_EMBEDDING_WIDTH, _ADAPTER_OUTPUTS = 256, 370
_STATE_WEIGHTS, _COHORT = 50, 100
_TIMED_ROUNDS = 20


def memory(weights, shards):
    """The peak memory of three rounds of `fed_avg` with checkpoints, in multiples of the model."""
    width = math.isqrt(weights // _DENSE_LAYERS)
    rows = np.random.default_rng(0).normal(size=(_CLIENTS_AT_EACH * _ROWS, width)).astype("f")
    with _sites({"x": rows, "y": rows}, [f"--threads={shards}"]) as (data, folder):
        _fit(_dense([4, width], width), data, 1, folder / "start-up")
        model = _dense([width] * _DENSE_LAYERS, width)
        peaks = [PeakMemory(process.pid) for process in psutil.Process().children()]
        driver = PeakMemory()
        _fit(model, data, 3, folder / "run")
        size = 4 * model.count_params()
        return {"driver": driver.rise() / size, "worker": max(p.rise() for p in peaks) / size}


def frozen_base(megabytes):
    """A round that trains a 0.38 MB layer on a frozen table. The arithmetic is always the same."""
    import keras

    words = max(1, megabytes * 10**6 // (4 * _EMBEDDING_WIDTH))
    table = keras.layers.Embedding(words, _EMBEDDING_WIDTH, trainable=False)
    model = keras.Sequential([keras.Input([], dtype="int32"), table])
    model.add(keras.layers.Dense(_ADAPTER_OUTPUTS))
    generator, count = np.random.default_rng(0), _CLIENTS_AT_EACH * _ROWS
    columns = {
        "x": generator.integers(words, size=count, dtype=np.int32),
        "y": generator.normal(size=(count, _ADAPTER_OUTPUTS)).astype("f"),
    }
    with _sites(columns) as (data, folder):
        meter = _RoundMeter()
        _fit(model, data, _TIMED_ROUNDS, folder / "run", meter)
        return meter.summary()


def client_state(population):
    """A round of SCAFFOLD with a checkpoint, on 100 of some clients that all have a state."""
    import keras

    x = np.random.default_rng(0).normal(size=(population, _STATE_WEIGHTS - 1)).astype("f")
    columns = {"x": x, "y": x[:, :1], "id": np.arange(population)}
    data = fd.ClientData.from_columns(columns, client_column="id").select("x", "y")
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1)])
    process = fd.learning.scaffold(
        model, loss="mse", client_learning_rate=0.01, population=population
    )
    state, _ = process.next(process.initialize(), data.batch(1))
    with tempfile.TemporaryDirectory() as folder:
        meter = _RoundMeter()
        options = {"checkpoint_dir": folder, "callbacks": meter, "progress": False}
        options |= {"clients_per_round": _COHORT, "batch_size": 1, "state": state}
        fd.learning.fit(process, data, rounds=1 + _TIMED_ROUNDS, **options)
        return meter.summary()


class _RoundMeter:
    """A callback that takes the time of each round, and the bytes that it sent and saved."""

    def __init__(self):
        self._stopwatch, self._totals = Stopwatch(), []
        self._stopwatch.start()

    def __call__(self, state, metrics):
        self._stopwatch.lap()
        loopback = psutil.net_io_counters(pernic=True)["lo"]
        self._totals.append((loopback.bytes_sent, psutil.Process().io_counters().write_chars))

    def summary(self):
        sent, saved = np.median(np.diff(self._totals, axis=0), axis=0).tolist()
        return {"round": self._stopwatch.summary()["round"], "sent": sent, "saved": saved}


@contextlib.contextmanager
def _sites(columns, arguments=()):
    """Connects to workers that each hold these rows, and gives the held data and a folder."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{worker}.npz") for worker in range(_WORKERS)]
        for worker, file in enumerate(files):
            clients = np.arange(_CLIENTS_AT_EACH).repeat(_ROWS) + worker * _CLIENTS_AT_EACH
            np.savez(file, id=clients, **columns)
        launch = fd.launch_workers(
            _WORKERS, data={"rows": files}, client_column="id", arguments=arguments
        )
        with launch as addresses, fd.connect(addresses):
            yield fd.held("rows").select("x", "y"), Path(folder)


def _dense(widths, inputs):
    import keras

    layers = [keras.layers.Dense(width, "tanh") for width in widths]
    return keras.Sequential([keras.Input([inputs]), *layers])


def _fit(model, data, rounds, folder, *callbacks):
    process = fd.learning.fed_avg(model, loss="mse", client_optimizer=fd.learning.sgd(0.01))
    options = {"checkpoint_dir": folder, "callbacks": callbacks, "progress": False}
    fd.learning.fit(process, data, rounds=rounds, batch_size=_ROWS // 2, **options)


_CASES = {
    memory: [(weights, shards) for weights in (10**7, 10**8) for shards in (1, 2)],
    frozen_base: [(0,), (68,), (680,)],
    client_state: [(10**4,), (10**5,)],
}


def _in_own_process(case, sizes):
    printed = environments.run(sys.executable, "benchmarks.size", case.__name__, *sizes)
    return {"sizes": sizes, **json.loads(printed)}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        (chosen,) = (case for case in _CASES if case.__name__ == sys.argv[1])
        print(json.dumps(chosen(*map(int, sys.argv[2:]))))
    else:
        runs = {c.__name__: [_in_own_process(c, s) for s in each] for c, each in _CASES.items()}
        print(json.dumps(runs))
