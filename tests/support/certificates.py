"""Credentials for tests, and a worker that rereads its own when it is told to."""

import shutil
import signal

import fedra as fd
from fedra.runtime.certificates import Issuer, certificates_in
from tests.support.workers import Worker, run_command, wait_until

total = fd.federated_computation(fd.federated_sum, "{int32}@CLIENTS")

_REREAD_ON_SIGNAL = """
import asyncio, os, signal, sys
from fedra.cli.worker.endpoint import Endpoint
from fedra.executors.remote import credentials, reminders

credentials._UPKEEP_SECONDS, reminders._REPEAT_SECONDS = 0.05, 0.2
serving = Endpoint.serving

def reread(endpoint):
    try:
        endpoint.reread()()
        print("Reread: done", file=sys.stderr, flush=True)
    except ValueError as error:
        print("Reread:", error, file=sys.stderr, flush=True)

def serving_and_rereading(endpoint, worker):
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, reread, endpoint)
    return serving(endpoint, worker)

Endpoint.serving = serving_and_rereading
"""


class RereadingWorker(Worker):
    """A worker that calls `Endpoint.reread` on a signal, and for which a day is 0.2 seconds."""

    script = _REREAD_ON_SIGNAL + Worker.script

    def reread(self):
        """Gives "done", or the message of the error."""
        count = self.ready().log.count("Reread: ")
        self.send_signal(signal.SIGUSR1)
        wait_until(lambda: self.log.count("Reread: ") > count and self.log.endswith("\n"))
        return self.log.rpartition("Reread: ")[2].splitlines()[0]


def certs(*arguments):
    """What a successful `fedra certs` prints."""
    result = run_command("certs", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def new_keys(folder):
    certs(folder, "--driver=hub", "--worker=east", "--worker=west")
    return folder


def sent_away(folder):
    """A copy of a party's folder, which its authority's later revocation lists do not reach."""
    return shutil.copytree(folder, folder.parents[1] / f"{folder.name}-{serial_in(folder)}")


def serial_in(folder):
    return certificates_in(folder / "tls.crt")[0].serial


def issue_expired(keys, name, role):
    with Issuer.opened(keys) as issuer:
        issuer.issue(name, role, days=-0.02)
    return keys / name
