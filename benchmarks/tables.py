"""The memory for a large CSV file, and the time for a wide one. Prints JSON.

Each file is read in a fresh process, which has made a small call of the same kind before.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fedra as fd
from benchmarks.memory import PeakMemory

_LARGE_ROWS, _WIDE_ROWS, _WIDE_COLUMNS = 1_000_000, 200, 2000


def write_large(path):
    """A registry's export of 85 MB: ids, codes, dates, whole numbers and measurements."""
    random, size = np.random.default_rng(0), _LARGE_ROWS // 20
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for start in range(0, _LARGE_ROWS, size):
            columns = {
                "patient": [f"P{number:08}" for number in range(start, start + size)],
                "ward": random.integers(0, 500, size),
                "sex": random.choice(["female", "male"], size),
                "diagnosis": [f"C{code / 10:04.1f}" for code in random.integers(0, 999, size)],
                "admitted": np.datetime64("2015-01-01") + random.integers(0, 3000, size),
                "age": random.integers(18, 100, size),
                **{f"flag{n}": random.integers(0, 2, size) for n in range(3)},
                **{f"lab{n}": random.normal(100, 20, size).round(2) for n in range(6)},
            }
            writer.writerows([] if start else [columns])
            writer.writerows(zip(*(np.asarray(x).tolist() for x in columns.values()), strict=True))


def write_wide(path):
    values = np.random.default_rng(0).normal(size=(_WIDE_ROWS, _WIDE_COLUMNS))
    header = ",".join(f"gene{number}" for number in range(_WIDE_COLUMNS))
    np.savetxt(path, values, "%.3f", ",", header=header, comments="")


def measure(path, client_column=None):
    fd.learning.analytics.count(fd.ClientData([[1.0]]))
    size, peak, marks = Path(path).stat().st_size, PeakMemory(), [time.perf_counter()]
    data = fd.ClientData.from_file(path, client_column=client_column)
    data.schema()
    marks.append(time.perf_counter())
    after_reading = peak.rise()
    rows = fd.learning.analytics.count(data.drop_missing())["rows"]
    marks.append(time.perf_counter())
    with Path(path).open(newline="") as file:
        assert rows == sum(1 for _ in csv.reader(file)) - 1
    marks.append(time.perf_counter())
    read, count, plain = np.diff(marks).tolist()
    return {
        "megabytes": size / 1e6,
        "peak_over_file_after_reading": after_reading / size,
        "peak_over_file_after_counting_all_columns": peak.rise() / size,
        "seconds_to_read": read,
        "seconds_to_count": count,
        "read_over_plain_csv_reader": read / plain,
        "count_over_read": count / read,
    }


def in_fresh_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.tables", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


if __name__ == "__main__":
    if sys.argv[1:]:
        figures = measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_large(large := Path(folder, "large.csv"))
            write_wide(wide := Path(folder, "wide.csv"))
            figures = {"large": in_fresh_process(large, "ward"), "wide": in_fresh_process(wide)}
    print(json.dumps(figures, indent=2))
