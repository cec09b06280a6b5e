"""The jobs that every system gets. This needs only NumPy, so that all can import it."""

import numpy as np

from benchmarks.workloads.images import Images
from benchmarks.workloads.text import Adapter, Words

WORKLOADS = {
    workload.name: workload
    for workload in [
        Images(
            "devices", cohort_size=1000, batch_size=10, rounds=8, model="linear", population=3000
        ),
        Images("mlp", cohort_size=100, batch_size=10, rounds=10, model="mlp", population=1000),
        Images(
            "uneven", 100, batch_size=10, rounds=10, model="mlp", population=1000, is_uneven=True
        ),
        Images("cnn", cohort_size=10, batch_size=20, rounds=8, model="cnn", population=300),
        Words("words", cohort_size=100, batch_size=10, rounds=10, learning_rate=0.5),
        Adapter(
            "adapter", cohort_size=50, batch_size=10, rounds=8, population=500, learning_rate=0.5
        ),
    ]
}


def vectors_to_clip():
    return list(np.random.default_rng(0).standard_normal((10_000, 100), np.float32))
