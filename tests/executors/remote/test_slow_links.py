"""A slow link is not taken for a dead one, and a frozen peer is still noticed on it."""

import asyncio
import contextlib

import numpy as np
import pytest

import fedra as fd
from fedra.errors import WorkerError
from tests.support.workers import Relay, Worker, free_address, wait_until

RATE = 100_000
TIMEOUT = 1
# It takes three timeouts to reach the worker, and as long to come back.
VECTOR = np.arange(3 * TIMEOUT * RATE // 4, dtype=np.int32)

greatest = fd.federated_computation(fd.federated_max, f"{{int32[{len(VECTOR)}]}}@CLIENTS")


@contextlib.contextmanager
def slow_link(way, at_driver=TIMEOUT, at_worker=TIMEOUT):
    """Gives a runtime and its worker. Each end has the given timeout."""
    with contextlib.ExitStack() as stack:
        if way == "connect":
            worker = stack.enter_context(Worker("--timeout", at_worker))
            relay = stack.enter_context(Relay(worker.address, RATE))
            runtime = fd.connect(relay.address, timeout=at_driver)
        else:
            address = free_address()
            relay = stack.enter_context(Relay(address, RATE))
            flags = ["--connect", relay.address, "--name=east", "--timeout", at_worker]
            worker = stack.enter_context(Worker(*flags)).ready()
            runtime = fd.listen(address, workers=["east"], timeout=at_driver)
        yield stack.enter_context(runtime), worker


@pytest.mark.parametrize(
    ("way", "at_driver", "at_worker"), [("connect", TIMEOUT, 30), ("listen", 30, TIMEOUT)]
)
async def test_a_transfer_may_take_several_timeouts_each_way(way, at_driver, at_worker):
    with slow_link(way, at_driver, at_worker) as (runtime, worker):
        result = await runtime.with_options(timeout=30).run(greatest, [VECTOR])
        assert worker.log.count("has opened") == 1
    np.testing.assert_array_equal(result.value, VECTOR)
    (traffic,) = result.report.workers.values()
    assert min(traffic.bytes_sent, traffic.bytes_received) >= VECTOR.nbytes
    assert result.report.attempts == 1


async def test_a_worker_that_freezes_during_a_transfer_is_lost():
    with slow_link("connect") as (runtime, worker):
        call = asyncio.create_task(runtime.call(greatest, [VECTOR]))
        await asyncio.to_thread(wait_until, lambda: "has opened" in worker.log)
        with worker.frozen(), pytest.raises(WorkerError):
            await asyncio.wait_for(call, 20)
