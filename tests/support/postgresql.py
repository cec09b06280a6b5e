"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.workers import free_address, wait_until

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
PASSWORD = "never-shown"


@contextlib.contextmanager
def postgresql():
    """Gives its URL."""
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    address = free_address()
    host, port = address.split(":")
    url = f"postgresql://site:{PASSWORD}@{address}/postgres"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        setup = ["--username=site", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]
        subprocess.run(
            [PROGRAMS, "data", "--no-sync", "--no-locale", *setup], check=True, **options
        )
        command = [PROGRAMS.with_name("postgres"), "-D", "data", "-h", host, "-p", port, "-k", ""]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                wait_until(lambda: server.poll() is not None or _answers(url))
                yield url
            finally:
                server.send_signal(signal.SIGINT)


def _answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True
