import asyncio
import contextlib
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import ExecutionError, WorkerError
from fedra.executors.remote.grpc_link import CHUNK_BYTES
from tests.support.computations import busy_for, count_slowly, through_clients, total, total_of_rows
from tests.support.workers import Relay, free_address, python_process, status, wait_until

AGES = fd.held("patients").select("age").filter("age", "<", 100)
EAST, WEST = 30 + 40 + 50 + 61, 70 + 90


@pytest.fixture(scope="module")
def _three(start_site):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_site(name)) for name in ("east", "west", "pooled")]


@pytest.fixture
def three(_three):
    """Workers that a test may harm."""
    for worker in _three:
        if worker.process.poll() is not None:
            worker.kill()
            worker.start()
    return [worker.ready() for worker in _three]


def connect(workers, **options):
    return fd.connect([worker.address for worker in workers], **options)


async def running_at(worker):
    await asyncio.to_thread(wait_until, lambda: worker.status().running)


def test_an_address_where_nothing_listens_is_named(three):
    nowhere = free_address()
    with (
        fd.connect([three[0].address, nowhere], timeout=2),
        pytest.raises(WorkerError, match=f"Cannot reach {nowhere}"),
    ):
        total([1, 2])


def test_a_worker_that_exits_at_once_says_why(tmp_path):
    absent = tmp_path / "absent.csv"
    with (
        pytest.raises(WorkerError, match=f"(?s)exited at once.*no file {absent}"),
        fd.launch_workers(1, data={"x": absent}),
    ):
        pass


def test_one_worker_under_two_addresses_is_not_counted_twice(three):
    with (
        Relay(three[0].address) as relay,
        fd.connect([three[0].address, relay.address]),
        pytest.raises(WorkerError, match="same worker"),
    ):
        total_of_rows(AGES)


async def test_supplied_clients_move_when_a_worker_is_killed_in_a_round(three):
    async with connect(three) as runtime:
        round_ = asyncio.create_task(runtime.run(count_slowly, [0.3] * 9))
        await running_at(three[1])
        three[1].kill()
        result = await round_
    assert (result.value, result.report.clients, result.report.attempts) == (9, 9, 2)
    assert list(result.report.left_out) == ["west"]


async def test_held_data_fails_by_default_goes_on_with_min_workers_and_rejoins(three):
    async with connect(three[:2], timeout=3) as runtime:
        assert total_of_rows(AGES) == EAST + WEST
        three[1].kill()
        with pytest.raises(WorkerError, match=r"(?s)worker west.*min_workers"):
            total_of_rows(AGES)
        result = await runtime.with_options(min_workers=1).run(total_of_rows, AGES)
        assert (result.value, list(result.report.workers), list(result.report.left_out)) == (
            EAST,
            ["east"],
            ["west"],
        )
        three[1].start()
        three[1].ready()
        assert await runtime.with_options(min_workers=1).call(total_of_rows, AGES) == EAST + WEST


def test_a_restarted_worker_gets_its_data_again_and_its_held_data_is_read_afresh(
    start_site, tmp_path
):
    np.savez(tmp_path / "n.npz", n=[1], ward=[0])
    data = fd.ClientData(np.arange(40).reshape(4, 10))
    with start_site("east", f"--data=n={tmp_path / 'n.npz'}") as worker, connect([worker]):
        assert (total_of_rows(data), total_of_rows(fd.held("n").select("n"))) == (780, 1)
        np.savez(tmp_path / "n.npz", n=[2], ward=[0])
        worker.restart()
        assert (total_of_rows(data.subset([0])), total_of_rows(fd.held("n").select("n"))) == (45, 2)


async def test_a_cut_connection_is_made_again_within_the_call(three):
    with Relay(three[0].address) as relay:
        async with fd.connect(relay.address) as runtime:
            round_ = asyncio.create_task(runtime.run(count_slowly, [1]))
            await running_at(three[0])
            relay.cut()
            result = await round_
    assert (result.value, result.report.attempts) == (1, 2)


async def test_a_step_far_longer_than_the_timeout_finishes_but_a_frozen_worker_is_found(three):
    async with connect(three[:2], timeout=1.5) as runtime:
        assert (await runtime.run(count_slowly, [7.5])).report.attempts == 1
        round_ = asyncio.create_task(runtime.run(count_slowly, [0.5, 0.5]))
        await running_at(three[1])
        with three[1].frozen():
            result = await round_
    assert (result.value, list(result.report.left_out)) == (2, ["west"])


async def test_a_late_worker_is_left_out(three):
    @fd.federated_computation("{int64[?]}@CLIENTS")
    def slow_for_the_old(ages):
        def wait(own):
            return busy_for(tf.cast(tf.reduce_max(own) > 65, tf.float64) * 1000)

        return fd.federated_sum(fd.federated_map(wait, ages))

    async with connect(three[:2], min_workers=1, late_after=5) as runtime:
        result = await runtime.run(slow_for_the_old, AGES)
        assert result.value == 3
        assert "late" in result.report.left_out["west"]
        wait_until(lambda: not three[1].status().running)


async def test_sigterm_lets_a_round_of_several_stages_finish(three):
    @fd.federated_computation("{float64}@CLIENTS")
    def twice(seconds):
        first = fd.federated_broadcast(count_slowly(seconds))
        return fd.federated_sum(fd.federated_map(lambda n: n + 1, first))

    async with connect(three[:2]) as runtime:
        round_ = asyncio.create_task(runtime.run(twice, [1, 1]))
        await running_at(three[1])
        three[1].send_signal(signal.SIGTERM)
        result = await round_
        assert (result.value, result.report.attempts, result.report.left_out) == (6, 1, {})
        assert list((await runtime.run(total, [1, 2])).report.left_out) == ["west"]
        assert three[1].process.wait(30) == 0


@pytest.mark.parametrize(
    ("decorator", "cause"),
    [(fd.tf_computation, "division by zero"), (fd.array_computation, "divided by zero")],
)
def test_an_error_in_user_code_is_not_retried_and_harms_nothing(three, decorator, cause):
    attempts = fd.federated_computation(
        lambda x: total(fd.federated_map(decorator(lambda v: 6 // v), x)), "{int32}@CLIENTS"
    )
    with connect(three[:1]):
        opened = three[0].log.count("has opened")
        with pytest.raises(ExecutionError, match=f"(?s)client 1, worker east.*{cause}"):
            attempts([1, 0])
        assert attempts([1, 2]) == 9
        assert three[0].log.count("has opened") == opened + 1


def test_a_killed_driver_leaves_nothing_behind(three):
    script = """
        import sys, time, fedra as fd
        with fd.connect(sys.argv[1]):
            fd.federated_computation(fd.federated_sum, "{int32[100000]}@CLIENTS")([[1] * 100000])
            print(flush=True)
            time.sleep(600)
    """
    with python_process(script, three[0].address, is_forked=True) as driver:
        driver.stdout.readline()
        assert three[0].status().value_bytes > 400_000
    wait_until(lambda: not three[0].status().sessions)
    after = three[0].status()
    assert (after.handles, after.value_bytes, after.cache_bytes) == (0, 0, 0)
    with connect(three[:1]):
        assert total([1, 2]) == 3


def test_memory_levels_off_over_many_rounds_with_new_values(three):
    @fd.federated_computation("float32[1048576]@SERVER", "{float32}@CLIENTS")
    def round_(model, x):
        return fd.federated_mean(fd.federated_broadcast(model)), fd.federated_sum(x)

    worker, samples = three[0], []
    processes = psutil.Process(), psutil.Process(worker.pid)
    with connect([worker]):
        for number in range(1, 201):
            assert round_(np.full(2**20, number, np.float32), [1])[0][-1] == number
            if number % 100 == 0:
                time.sleep(0.2)
                samples.append([worker.status().handles, *(p.memory_info().rss for p in processes)])
    handles, *memory = np.subtract(*samples[::-1])
    assert abs(handles) <= 2
    assert max(memory) < 100 * 2**20  # A leak would be 400 MB.
    wait_until(lambda: not worker.status().handles)


@pytest.mark.parametrize(
    "size",
    [
        0,
        CHUNK_BYTES - 1,
        CHUNK_BYTES + 1,
        5_000_000,
        pytest.param(2_100_000_000, marks=pytest.mark.slow),
        pytest.param(2**31 + 1, marks=pytest.mark.slow),
    ],
)
def test_large_tensors_arrive_exactly(remote, size):
    tensor = np.resize(np.arange(251, dtype=np.uint8), size)
    assert np.array_equal(through_clients("uint8[?]")([tensor])[0], tensor)


def test_one_client_with_a_large_dataset(remote):
    count = 15_000_000
    assert total_of_rows(fd.ClientData([np.arange(count)])) == count * (count - 1) // 2


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_launched_workers_end_with_their_driver(ending):
    script = """
        import time, fedra as fd
        with fd.launch_workers(1):
            print(flush=True)
            time.sleep(600)
    """
    with python_process(script, stderr=subprocess.DEVNULL) as driver:
        driver.stdout.readline()
        (worker,) = psutil.Process(driver.pid).children()
        driver.send_signal(ending)
        wait_until(lambda: _is_gone(worker))


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_two_hundred_calls_from_eight_drivers(addresses):
    runtimes = [fd.connect(addresses) for _ in range(8)]
    calls = (runtimes[n % 8].call(total, [n, 1000, n]) for n in range(200))
    assert await asyncio.gather(*calls) == [2 * n + 1000 for n in range(200)]
    assert status(addresses[0]).sessions >= 8
    for runtime in runtimes:
        runtime.close()
