"""A long run with client state and secure sums, while workers are killed, frozen and cut off."""

import collections
import contextlib
import gc
import itertools
import logging
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import fedra as fd
from fedra.errors import TooFewWorkersError, WorkerError
from tests.support.workers import Relay, Worker

HELD = {"a": [1, 2, 3], "b": [10, 20, 30], "c": [100, 200, 300], "d": [1000, 2000, 3000]}
SPARED = "a"  # This worker is never killed, so that a leak in it has the whole run to grow.
MODULUS = 1_000_003
WIDTH = 128  # A state that leaked in each round would come to 10 MB for each client.
TIMEOUT = 2


def mixed(row, state, round_):
    """A client's next state. A round that is lost or counted twice changes all its later ones."""
    return (31 * state + row * round_) % MODULUS


@fd.array_computation("int64[?]", f"int64[{WIDTH}]", "int64")
def step(rows, state, round_):
    return mixed(rows.__array_namespace__().sum(rows), state, round_)


@fd.federated_computation("{int64[?]}@CLIENTS", f"{{int64[{WIDTH}]}}@CLIENTS", "int64@SERVER")
def advance(rows, state, round_):
    after = fd.federated_map(step, (rows, state, fd.federated_broadcast(round_)))
    return {"total": fd.federated_secure_sum(after, max_input=MODULUS), "state": after}


class Site:
    """A worker that keeps its state on disk, behind a link that can be cut."""

    def __init__(self, name, folder, stack):
        np.savez(folder / name, n=HELD[name], id=HELD[name])
        self.state_folder = folder / name
        arguments = f"--name={name}", f"--data=d={folder / name}.npz", "--client-column=id"
        self.worker = stack.enter_context(
            Worker(*arguments, f"--state-dir={self.state_folder}", "--release=secure-sums")
        )
        self.relay = stack.enter_context(Relay(self.worker.address))

    def disturb(self, fault, pause):
        if fault == "cut":
            self.relay.cut()
        elif fault == "freeze":
            with self.worker.frozen():
                time.sleep(pause)
        else:
            self.worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            self.worker.process.wait()
            time.sleep(pause)
            self.worker.restart()


def footprint(site):
    """The memory and the open files of the driver and of a site, and that site's disk space."""
    gc.collect()
    processes = {"driver": psutil.Process(), "worker": psutil.Process(site.worker.pid)}
    files = [path for path in site.state_folder.rglob("*") if path.is_file()]
    return {
        **{f"{name} MB": each.memory_info().rss / 1e6 for name, each in processes.items()},
        **{f"{name} files": each.num_fds() for name, each in processes.items()},
        "disk MB": sum(path.stat().st_size for path in files) / 1e6,
    }


async def run(rounds, fault_rate, folder):
    """Checks each round against plain Python. Gives the outcomes, and ten footprints."""
    chance, seen, footprints = random.Random(0), collections.Counter(), []
    first = np.arange(WIDTH)
    state, expected = fd.ClientState(first), collections.defaultdict(lambda: first)
    with contextlib.ExitStack() as stack:
        sites = {name: Site(name, folder, stack) for name in HELD}
        addresses = [site.relay.address for site in sites.values()]
        runtime = stack.enter_context(fd.connect(addresses, timeout=TIMEOUT))
        faults = {}
        stack.callback(lambda: [fault.join() for fault in faults.values()])
        for round_ in range(1, rounds + 1):
            name = chance.choice(list(sites))
            kind = chance.choice(["freeze", "cut"] + ["kill", "stop"] * (name != SPARED))
            delay, pause = chance.uniform(0, 0.05), chance.choice([0.1, 0.1, 1.5 * TIMEOUT])
            if chance.random() < fault_rate and not (name in faults and faults[name].is_alive()):
                faults[name] = threading.Timer(delay, sites[name].disturb, (kind, pause))
                faults[name].start()
                seen[kind] += 1
            cohort = {site: chance.sample(ids, chance.randint(1, 3)) for site, ids in HELD.items()}
            rows = fd.held("d").select("n").subset(list(itertools.chain(*cohort.values())))
            lenient = runtime.with_options(min_workers=chance.choice([None, 3]))
            try:
                result = await lenient.run(advance, rows, state.updated_by("state"), round_)
            except (WorkerError, TooFewWorkersError) as error:
                seen[type(error).__name__] += 1
            else:
                covered = [id_ for site in result.report.workers for id_ in cohort[site]]
                expected |= {id_: mixed(id_, expected[id_], round_) for id_ in covered}
                assert (result.value["total"] == sum(expected[id_] for id_ in covered)).all()
                state = result.value["state"]
                report = result.report
                seen.update(exact=1, partial=bool(report.left_out), retried=report.attempts > 1)
            if round_ % (rounds // 10) == 0:
                footprints.append(footprint(sites[SPARED]))
                logging.getLogger(__name__).info("Round %d: %s %s", round_, footprints[-1], seen)
    return seen, footprints


async def test_a_short_run(tmp_path):
    seen, _ = await run(30, 0.1, tmp_path)
    assert seen["kill"]
    assert seen["exact"]


@pytest.mark.slow
@pytest.mark.timeout(3 * 3600)
async def test_ten_thousand_rounds(tmp_path):
    seen, footprints = await run(10_000, 0.02, tmp_path)
    assert all(seen[kind] >= 10 for kind in ("kill", "stop", "freeze", "cut", "partial", "retried"))
    assert seen["exact"] >= 9_000
    # By round 3,000, the caches have filled. A leak of 1 kB in each round would add 7 MB more.
    for measure, settled in footprints[2].items():
        assert footprints[-1][measure] <= settled + (5 if "MB" in measure else 20), measure
