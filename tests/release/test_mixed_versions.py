"""The release itself, installed from the history, works with today's version over mutual TLS."""

import contextlib
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedra as fd
from tests.release import driver, sites
from tests.release.stored import (
    COMMIT,
    DATA,
    assert_alike,
    assert_same_metrics,
    copy_of,
    read_json,
)
from tests.support.workers import free_address

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
FILES = DATA / "sites" / "files"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which Python imports the release, and the libraries of this one."""
    folder = tmp_path_factory.mktemp("release")
    source, installed = folder / "fedra.tar", folder / "installed"
    try:
        archive = ["git", "archive", "--prefix=fedra/", f"--output={source}", COMMIT]
        subprocess.run(archive, cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has the commit {COMMIT}")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", installed]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    environment = os.environ | {"PYTHONPATH": f"{installed}{os.pathsep}{ROOT}"}
    where = [sys.executable, "-P", "-c", "import fedra; print(fedra.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(installed))
    return environment


@pytest.fixture(scope="module")
def today():
    return os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture(scope="module")
def expected():
    """From the pooled rows, with no workers."""
    rows = [
        row
        for site in sites.SITES
        for row in csv.DictReader((FILES / site / "rows.csv").read_text("utf-8").splitlines())
    ]
    columns = {name: [float(row[name]) for row in rows] for name in "aby"}
    columns["ward"] = [int(row["ward"]) for row in rows]
    pooled = fd.ClientData.from_columns(columns, client_column="ward").select(x=["a", "b"], y="y")
    return {
        "secure_sum": 49,
        "held_mean": sum(columns["y"]) / len(rows),
        "saved_state": [106, 108, 110, 112],
        **{name: driver.trained_on(pooled, name) for name in driver.PROCESSES},
    }


@contextlib.contextmanager
def worker(environment, *arguments):
    """Gives the address that it listens at, or dials."""
    command = [sys.executable, "-P", "-m", "fedra", "worker", "--until-stdin-closes", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield process.stdout.readline().split()[-1]


def drive(at_driver, at_workers, way, keys):
    hub = free_address()
    endpoint = ["--listen", "127.0.0.1:0"] if way == "connect" else ["--connect", hub]
    with contextlib.ExitStack() as stack:
        addresses = [
            stack.enter_context(
                worker(
                    at_workers, *endpoint, "--credentials", keys / site, *sites.serving(FILES, site)
                )
            )
            for site in sites.SITES
        ]
        arguments = [way, keys / "hub", *(addresses if way == "connect" else [hub])]
        command = [sys.executable, "-P", "-m", "tests.release.driver", *arguments]
        return json.loads(subprocess.check_output(command, env=at_driver, text=True))


def assert_right(outcomes, expected):
    assert [o["error"] for o in outcomes.values() if isinstance(o, dict) and "error" in o] == []
    recorded = read_json(f"sites/named/{driver.DATASET}/expected.json")
    scaffold = outcomes.pop("scaffold")
    assert_alike(scaffold["weights"], recorded["weights"])
    assert_same_metrics(scaffold["rows"], recorded["rows"])
    assert_alike(outcomes, {name: expected[name] for name in outcomes})


@pytest.mark.parametrize("way", ["connect", "listen"])
def test_the_releases_driver_drives_todays_workers(way, release, today, expected, tmp_path):
    assert_right(drive(release, today, way, copy_of("certificates", tmp_path)), expected)


@pytest.mark.parametrize("way", ["connect", "listen"])
def test_todays_driver_drives_the_releases_workers(way, release, today, expected, tmp_path):
    outcomes = drive(today, release, way, copy_of("certificates", tmp_path))
    # A true epsilon may need more of a worker. The driver must then say what to upgrade.
    if "upgrade" in outcomes["private"].get("error", "").lower():
        del outcomes["private"]
    assert_right(outcomes, expected)
