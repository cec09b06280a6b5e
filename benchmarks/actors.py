"""What a round on Ray costs the driver, against the number of actors. Prints JSON."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time

import numpy as np

import fedra as fd
from benchmarks.workloads import WORKLOADS

_WORKLOAD = WORKLOADS["mlp"]
_WARM_UP_ROUNDS, _ROUNDS = 2, 10
# All the actors share this machine's cores.
_RESOURCES = {"CPU": 0.01}


def socket_bytes():
    """What this process has sent and received by TCP. That leaves out the object store."""
    listing = subprocess.check_output(["ss", "--tcp", "--info", "--processes", "-OH"], text=True)
    own = "\n".join(line for line in listing.splitlines() if f"pid={os.getpid()}," in line)
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", own)))


def measured(runtime, next_round):
    """The figures of a warm round."""
    workers, run = [], runtime._stack.run

    async def run_and_note(call, options, recorder):  # A process keeps its reports to itself.
        value = await run(call, options, recorder)
        workers.extend(recorder.report(seconds=0).workers.values())
        return value

    for round_ in range(_WARM_UP_ROUNDS):
        next_round(round_)
    runtime._stack.run = run_and_note
    laps, messages, cpu = [], socket_bytes(), time.process_time()
    for round_ in range(_WARM_UP_ROUNDS, _WARM_UP_ROUNDS + _ROUNDS):
        started = time.perf_counter()
        next_round(round_)
        laps.append(time.perf_counter() - started)
    totals = {
        "cpu": time.process_time() - cpu,
        "messages": socket_bytes() - messages,
        "sent": sum(worker.bytes_sent for worker in workers),
        "received": sum(worker.bytes_received for worker in workers),
    }
    return {"round": statistics.median(laps)} | {k: v / _ROUNDS for k, v in totals.items()}


def training(counts):
    """Federated averaging, which must give the weights that it gives in this process."""
    import keras

    data = fd.ClientData(_WORKLOAD.clients())
    process = fd.learning.fed_avg(
        _WORKLOAD.keras_model(keras),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        client_optimizer=fd.learning.sgd(_WORKLOAD.learning_rate),
    )

    def train(runtime):
        def next_round(round_):
            cohort = data.subset(_WORKLOAD.cohort(round_)).batch(_WORKLOAD.batch_size)
            states.append(process.next(states.pop(), cohort)[0])

        with runtime:
            states = [process.initialize()]
            figures = measured(runtime, next_round)
        return figures, np.concatenate(process.weights(states[0]), axis=None)

    in_process, expected = train(fd.local())
    by_count = {0: in_process}
    for count in counts:
        by_count[count], weights = train(fd.on_ray(workers=count, resources=_RESOURCES))
        np.testing.assert_allclose(weights, expected, atol=1e-3)
    return by_count


def exchange(count):
    """The same model out and its mean back, with one client at each actor and no training."""
    model = _WORKLOAD.initial_weights()
    echo = fd.federated_computation(
        lambda weights, sizes: fd.federated_mean(fd.federated_broadcast(weights), weight=sizes),
        fd.FederatedType([fd.TensorType(w.dtype, w.shape) for w in model], fd.SERVER),
        "{float32}@CLIENTS",
    )

    def next_round(round_):
        weights = [layer + np.float32(round_) for layer in model]
        assert np.allclose(echo(weights, np.ones(count))[-2], weights[-2])

    # Unfused, a program without leaves spares each actor the import of TensorFlow.
    backend = fd.backends.TensorFlow(fuse=False)
    with fd.on_ray(workers=count, resources=_RESOURCES, backends=backend) as runtime:
        figures = measured(runtime, next_round)
    print(f"exchange, {count} actors: {figures}", file=sys.stderr)
    return figures


if __name__ == "__main__":
    # Ray prints its warnings. The idle runtime keeps one cluster up for all the runs.
    with contextlib.redirect_stdout(sys.stderr), fd.on_ray(workers=1, resources=_RESOURCES):
        figures = {
            "training": training([1, 2, 4]),
            "exchange": {count: exchange(count) for count in (1, 2, 4, 8, 16)},
        }
    print(json.dumps(figures))
