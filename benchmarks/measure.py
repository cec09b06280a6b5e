"""Takes one measurement, in a process of its own: SYSTEM JOB FOLDER [OPTION=VALUE...]."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import Stopwatch, median_seconds
from benchmarks.workloads import WORKLOADS


def main(system, job, folder, *options):
    module = importlib.import_module(f"benchmarks.systems.with_{system}")
    if job == "small":
        scalar_call, clipped_mean = module.small_calls()
        arrays = [scalar_call(), clipped_mean()]
        figures = {
            "scalar": median_seconds(scalar_call, 500),
            "clip": median_seconds(clipped_mean, 5),
        }
    else:
        stopwatch = Stopwatch()
        arrays = module.train(WORKLOADS[job], stopwatch, **dict(o.split("=", 1) for o in options))
        figures = stopwatch.summary()
    np.savez(Path(folder, "arrays.npz"), *arrays)
    Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
