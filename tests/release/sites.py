"""Two sites with files and client state of their own."""

import contextlib
import tempfile
from pathlib import Path

import filelock
import numpy as np

import fedra as fd
from tests.release import experiments
from tests.support.workers import Worker

SITES = ("east", "west")
# A saved state knows a worker without a name by its address, so these can never change.
ADDRESSES_WITHOUT_NAMES = ("127.0.0.1:27131", "127.0.0.1:27132")
# Without a client column, a file is one client. Its id was the worker's name, or else the file's.
DATASETS = {
    "named": ("integer_ids", "text_ids", "own_file_name"),
    "unnamed": ("own_file_name", "same_file_name"),
}


def write_files(folder):
    """East has 3 + 4 rows and west has 5 + 6, as two clients each where there is a column."""
    for index, site in enumerate(SITES):
        sizes = [3 + 2 * index, 4 + 2 * index]
        x, y = experiments.rows(sum(sizes), index)
        wards = np.repeat([10 * index + 1, 10 * index + 2], sizes)
        lines = [
            f"{ward},{site} é{ward},{a:.3f},{b:.3f},{outcome:.3f}\n"
            for ward, (a, b), outcome in zip(wards, x, y, strict=True)
        ]
        (folder / site).mkdir(parents=True)
        for name in (f"{site}-rows.csv", "rows.csv"):
            (folder / site / name).write_text("".join(["ward,label,a,b,y\n", *lines]), "utf-8")


def serving(folder, site):
    """The flags with which a worker serves a site's files."""
    return [
        *(f"--data={name}={folder / site}/{site}-rows.csv" for name in DATASETS["named"]),
        f"--data=same_file_name={folder / site}/rows.csv",
        "--client-column=integer_ids=ward",
        "--client-column=text_ids=label",
        "--release=all",
        "--threads=1",
    ]


@contextlib.contextmanager
def connected(kind, files, state):
    """Starts both sites' workers, `named` or `unnamed`, and runs the block's calls on them."""
    with contextlib.ExitStack() as stack:
        if kind == "named":
            identities = [[f"--name={site}"] for site in SITES]
        else:
            # Another run of the tests on this machine may be using the ports.
            stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), "fedra-ports.lock")))
            identities = [["--listen", address] for address in ADDRESSES_WITHOUT_NAMES]
        workers = [
            stack.enter_context(
                Worker(*identity, *serving(files, site), f"--state-dir={state / site}")
            )
            for site, identity in zip(SITES, identities, strict=True)
        ]
        with fd.connect([worker.address for worker in workers]) as runtime:
            yield runtime
