"""A small site, and programs of array code to run at it."""

import contextlib
import json

import fedra as fd
from tests.support.workers import Worker, run_command

PATIENTS = "ward,name,age,weight\n7,Ann,30,60\n7,Bo,40,70\n9,Cy,50,80\n"
AGES = fd.held("patients").select("age")
WEIGHTS = fd.held("patients").select("weight")


@fd.federated_computation("{float64[?]}@CLIENTS")
def total(values):
    return fd.federated_sum(fd.federated_map(fd.array_computation(lambda x: x.sum()), values))


@fd.federated_computation("{float64[?]}@CLIENTS")
def spread(values):
    """It has two stages, and keeps the rows between them."""
    mean = fd.federated_broadcast(total(values) / 3)
    squares = fd.array_computation(lambda x, mean: ((x - mean) ** 2).sum())
    return fd.federated_sum(fd.federated_map(squares, (values, mean)))


def worker_in(folder, *flags, rows=PATIENTS, split=("--client-column=ward",)):
    folder.mkdir(exist_ok=True)
    (folder / "patients.csv").write_text(rows)
    own = f"--data=patients={folder}/patients.csv", f"--state-dir={folder}/state"
    return Worker(*own, *split, f"--audit-log={folder}/audit.jsonl", *flags)


@contextlib.contextmanager
def connected_site(folder, *flags, **options):
    with worker_in(folder, *flags, **options) as worker, fd.connect(worker.address):
        yield worker


def events_in(file):
    return [json.loads(line)["event"] for line in file.read_text().splitlines()]


def steward(folder, command, *arguments):
    """What `fedra approvals` prints, if it succeeds."""
    result = run_command("approvals", command, folder / "state", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def requests_in(folder):
    return json.loads(steward(folder, "list", "--json"))
