import asyncio
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from tests.support.computations import total
from tests.support.workers import python_process, run_python, status, wait_until

count = fd.federated_computation(lambda: fd.federated_sum(fd.federated_value(1, fd.CLIENTS)))


@fd.federated_computation("{int64}@CLIENTS")
def forever(starts):
    def spin(n):
        while n >= 0:
            n = (n + 1) % 1000
        return n

    return fd.federated_sum(fd.federated_map(spin, starts))


async def test_a_sync_call_works_inside_a_running_loop(anywhere):
    assert total([1, 2]) == 3


def test_threads_can_share_a_runtime(anywhere):
    def call(n):
        with anywhere:
            return total([n, n, 1])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(40))) == [2 * n + 1 for n in range(40)]


async def test_many_calls_can_be_in_flight(anywhere):
    results = await asyncio.gather(*(anywhere.call(total, values=[n, 1]) for n in range(100)))
    assert results == list(range(1, 101))


def test_the_innermost_runtime_is_used():
    with fd.local(num_clients=2) as outer:
        with fd.local(num_clients=3):
            assert count() == 3
        with outer.with_options(num_clients=4):
            assert count() == 4
        assert count() == 2


async def test_a_closed_runtime_says_so():
    async with fd.local() as runtime:
        pending = asyncio.create_task(runtime.call(forever, [0]))
        await asyncio.sleep(0.5)
    with pytest.raises(RuntimeError, match="closed during the call"):
        await pending
    with pytest.raises(RuntimeError, match="is closed"):
        await runtime.call(total, [1])


def _is_idle():
    before = time.process_time()
    time.sleep(0.3)
    return time.process_time() - before < 0.02


async def test_cancelling_stops_the_work_and_spares_other_calls(anywhere, addresses):
    assert await anywhere.call(forever, [-1, -2]) == -3
    endless = asyncio.create_task(anywhere.call(forever, [0, 0]))
    await asyncio.sleep(0.5)
    assert await anywhere.call(total, [1, 2]) == 3
    endless.cancel()
    await asyncio.wait([endless])
    wait_until(_is_idle)
    wait_until(lambda: not any(status(address).running for address in addresses))
    assert await anywhere.call(forever, [-1, -5]) == -6


@fd.federated_computation("{float32[?]*}@CLIENTS")
def churn(batches):
    """Array code has no endless loop, but this one takes a millisecond or so for each batch."""

    def step(carried, batch):
        return carried.__array_namespace__().sin(carried) + batch.sum()

    ends = fd.sequence_reduce(batches, np.zeros(2**18, np.float32), step)
    return fd.federated_sum(fd.federated_map(lambda end: end[0], ends))


@pytest.mark.parametrize("way", ["fused", "general", "workers"])
async def test_cancelling_stops_array_code_too(way, remote, addresses):
    here = fd.backends.NumPy(fuse=way == "fused")
    with remote if way == "workers" else fd.local(backends=here, threads=2) as runtime:
        data = fd.ClientData([np.float32([1]), np.float32([2])])
        result = await runtime.run(churn, data.batch(1))
        assert result.value == 3
        assert {name for stage in result.report.stages for name in stage.backends} == {"numpy"}
        slow = asyncio.create_task(runtime.call(churn, data.repeat(10**6).batch(1)))
        await asyncio.sleep(0.5)
        assert not slow.done()
        slow.cancel()
        await asyncio.wait([slow])
        wait_until(_is_idle)
        wait_until(lambda: not any(status(address).running for address in addresses))
        assert await runtime.call(churn, data.batch(1)) == 3


def test_ctrl_c_ends_a_call_and_the_process():
    script = """
        import fedra as fd, tensorflow as tf

        @fd.tf_computation("int32")
        def spin(n):
            while n >= 0:
                n = (n + 1) % 1000
            return n

        spin(-1)
        print(flush=True)
        spin(1)
    """
    with python_process(script, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_reports_are_collected_for_plain_calls_on_that_runtime_within_the_block(remote):
    with remote.reports() as reports:
        assert total([1, 2, 3]) == 6
        with fd.local():
            total([1])
        with remote.reports() as inner:
            total([1, 2])
    total([1, 2, 3, 4])
    assert [report.clients for report in reports] == [3, 2]
    assert inner == reports[1:]
    assert all(worker.bytes_sent > 0 for worker in reports[0].workers.values())


async def test_the_report_says_what_ran_where(remote, addresses):
    stateful = fd.tf_computation(lambda x: tf.Variable(x) + 0, "int32")
    program = fd.federated_computation(
        lambda x: total(fd.federated_map(stateful, x)), "{int32}@CLIENTS"
    )
    report = (await remote.run(program, np.arange(6))).report
    assert {name: worker.clients for name, worker in report.workers.items()} == dict.fromkeys(
        addresses, 3
    )
    assert (report.attempts, report.left_out) == (1, {})
    at_workers = [stage for stage in report.stages if stage.worker in addresses]
    assert [(s.path, s.backends, s.graph_calls) for s in at_workers] == [
        ("general", ("tensorflow",), 3)
    ] * 2
    assert all(0 < stage.seconds <= report.seconds for stage in report.stages)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: fd.local(num_clients=-1), "num_clients"),
        (lambda: fd.local(timeout=0), "timeout"),
        (lambda: fd.local().with_options(min_workers=1.5), "min_workers"),
        (lambda: fd.local().with_options(colour=1), "no option 'colour'"),
        (lambda: fd.connect([]), "at least one"),
        (lambda: fd.connect(["127.0.0.1"]), "HOST:PORT"),
        (lambda: fd.connect(["127.0.0.1:1"] * 2), "only once"),
        (lambda: fd.listen("0.0.0.0:0"), "insecure=True"),
    ],
)
def test_bad_options_are_named(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_importing_fedra_imports_nothing_heavy():
    script = "import sys, fedra; print({'tensorflow', 'grpc', 'duckdb', 'jax'} & set(sys.modules))"
    assert run_python(script) == "set()"
