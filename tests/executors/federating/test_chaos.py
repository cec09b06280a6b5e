"""Rounds of an integer sum, while workers are killed, restarted, frozen and cut off."""

import asyncio
import collections
import contextlib
import random
import signal

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import WorkerError
from tests.support.computations import busy_for
from tests.support.workers import Relay, Worker

# Any client that is missing or counted twice changes the sum.
HELD = {"a": [1, 10], "b": [100, 1000], "c": [10_000, 100_000]}


@fd.federated_computation("{int64[?]}@CLIENTS", "int64@SERVER")
def scaled_sum(rows, factor):
    """Has two stages, with values that stay at the workers between them."""

    def work(own, scale):
        return tf.reduce_sum(own) * scale * tf.cast(busy_for(0.01), tf.int64)

    local = fd.federated_map(work, (rows, fd.federated_broadcast(factor)))
    first = fd.federated_sum(local)
    return first, fd.federated_sum(local + fd.federated_broadcast(first))


async def disturb(chance, workers, relays):
    index, fault = (
        chance.randrange(3),
        chance.choices(["kill", "freeze", "cut", "none"], [1, 1, 3, 3])[0],
    )
    worker, pause = workers[index], chance.choice([0.2, 4])
    await asyncio.sleep(chance.uniform(0, 0.06))
    if fault == "kill":
        worker.kill()
        worker.start()
    elif fault == "freeze":
        worker.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(pause, worker.send_signal, signal.SIGCONT)
    elif fault == "cut":
        relays[index].cut()
    return fault


@pytest.mark.parametrize(
    "rounds", [16, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
async def test_every_round_is_exact_or_a_clear_error(tmp_path, rounds, record_property):
    chance, seen = random.Random(2), collections.Counter()
    with contextlib.ExitStack() as stack:
        workers = []
        for name, values in HELD.items():
            np.savez(tmp_path / name, n=values, id=values)
            arguments = f"--name={name}", f"--data=d={tmp_path / name}.npz", "--client-column=id"
            workers.append(stack.enter_context(Worker(*arguments)))
        relays = [stack.enter_context(Relay(worker.address)) for worker in workers]
        runtime = stack.enter_context(fd.connect([relay.address for relay in relays], timeout=2))
        everyone = [n for values in HELD.values() for n in values]
        for factor in range(1, rounds + 1):
            if factor % 4 == 1:  # Otherwise most rounds would find workers still starting.
                await asyncio.to_thread(lambda: [worker.ready() for worker in workers])
            is_held, least = chance.random() < 0.7, chance.choice([None, 1, 2])
            data = fd.held("d").select("n") if is_held else [[n] for n in everyone]
            fault = asyncio.create_task(disturb(chance, workers, relays))
            try:
                async with asyncio.timeout(60):
                    result = await runtime.with_options(min_workers=least).run(
                        scaled_sum, data, factor
                    )
            except WorkerError:
                seen["failed"] += 1
            else:
                covered = (
                    [n for name in result.report.workers for n in HELD[name]]
                    if is_held
                    else everyone
                )
                expected = sum(covered) * factor
                assert result.value == (expected, expected * (1 + len(covered)))
                assert len(result.report.workers) + len(result.report.left_out) == 3
                assert len(result.report.workers) >= (least or (3 if is_held else 1))
                seen.update(
                    exact=1,
                    partial=bool(result.report.left_out),
                    retried=result.report.attempts > 1,
                )
            seen[await fault] += 1
    record_property("outcomes", dict(seen))
    assert all(seen[kind] for kind in ("kill", "freeze", "cut", "exact", "retried"))
