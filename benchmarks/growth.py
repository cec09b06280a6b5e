"""How time and memory grow with the clients, and with the size of a program. Prints JSON."""

import gc
import json
import time

import numpy as np
import tensorflow as tf

import fedra as fd
from benchmarks.memory import PeakMemory
from benchmarks.timing import median_seconds
from fedra.planner.plans import plan_for

_ROWS = 8


def by_clients(count):
    @fd.federated_computation("{float32[?]*}@CLIENTS")
    def mean_total(batches):
        return fd.federated_mean(
            fd.sequence_reduce(batches, 0.0, lambda s, x: s + tf.reduce_sum(x))
        )

    columns = {"x": np.ones(count * _ROWS, np.float32), "id": np.arange(count).repeat(_ROWS)}
    data = fd.ClientData.from_columns(columns, client_column="id").select("x").batch(_ROWS // 2)
    assert mean_total(data.subset(range(10))) == _ROWS
    peak = PeakMemory()
    seconds = median_seconds(lambda: mean_total(data), 1 if count > 10**5 else 3)
    return {"seconds": seconds, "extra_bytes": peak.rise()}


def by_equations(count):
    increment = fd.tf_computation(lambda n: n + 1, "int32")

    def chain(values):
        for _ in range(count // 2):
            values = fd.federated_map(increment, values)
        return fd.federated_sum(values)

    gc.collect()  # A full collection, if one were due, would take longer than what is timed.
    marks = [time.perf_counter()]
    program = fd.federated_computation(chain, "{int32}@CLIENTS")
    marks.append(time.perf_counter())
    plan_for(program.definition)
    marks.append(time.perf_counter())
    fd.dumps(program)
    marks.append(time.perf_counter())
    return dict(zip(("trace", "plan", "save"), np.diff(marks).tolist(), strict=True))


if __name__ == "__main__":
    by_equations(10)
    clients = {count: by_clients(count) for count in (10**3, 10**4, 10**5, 10**6)}
    print(
        json.dumps(
            {"clients": clients, "equations": {n: by_equations(n) for n in (100, 1000, 10_000)}}
        )
    )
