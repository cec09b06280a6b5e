"""Where the release's files are, and how today's results are compared with its own."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np

COMMIT = "5b1ad7c"
DATA = Path(__file__).with_name("data")


def read_json(path):
    return json.loads((DATA / path).read_text())


@functools.cache
def program_files():
    """By path, the bytes of each stored program, and of the arguments and result of one call."""
    with tarfile.open(DATA / "programs" / "files.tar.xz") as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def copy_of(folder, parent):
    """A copy that a test may change. As in the release, only its owner can read it."""
    copy = Path(shutil.copytree(DATA / folder, parent / Path(folder).name))
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
    return copy


def assert_alike(actual, expected, where="the result"):
    """Floats may differ by rounding, as they do between processors. All else must be equal."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for name, part in expected.items():
            assert_alike(actual[name], part, f"{where}[{name!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, part in enumerate(expected):
            assert_alike(actual[index], part, f"{where}[{index}]")
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, err_msg=where)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=where)


def assert_same_training(process, history, expected):
    """Compares a run with a `summary_of` the release's. Today's may have more metrics."""
    weights = [weight.tolist() for weight in process.weights(history.state)]
    assert_alike(weights, expected["weights"], "the weights")
    assert_same_metrics(history.rows, expected["rows"])


def assert_same_metrics(rows, expected):
    pairs = zip(rows, expected, strict=True)
    assert_alike([{name: row[name] for name in old} for row, old in pairs], expected, "the rows")


def summary_of(process, history):
    weights = [weight.tolist() for weight in process.weights(history.state)]
    return {"weights": weights, "rows": list(history.rows)}
