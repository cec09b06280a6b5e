"""Takes one measurement, in a process of its own: SYSTEM JOB FOLDER [OPTION=VALUE...]."""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import Stopwatch, Turn, median_seconds
from benchmarks.workloads import WORKLOADS


def main(system, job, folder, *arguments):
    options = dict(argument.split("=", 1) for argument in arguments)
    # The lock is held until the process has ended.
    turn = Turn(os.open(options.pop("lock"), os.O_RDONLY)) if "lock" in options else None
    module = importlib.import_module(f"benchmarks.systems.with_{system}")
    if job == "small":
        scalar_call, clipped_mean = module.small_calls()
        arrays = [scalar_call(), clipped_mean()]
        figures = {
            "scalar": median_seconds(scalar_call, 500),
            "clip": median_seconds(clipped_mean, 5),
        }
    else:
        stopwatch = Stopwatch(turn)
        arrays = module.train(WORKLOADS[job], stopwatch, **options)
        figures = stopwatch.summary()
    np.savez(Path(folder, "arrays.npz"), *arrays)
    Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
