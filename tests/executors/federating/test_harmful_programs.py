"""Programs and clients that would kill or exhaust workers."""

import asyncio
import contextlib
import re
import signal
import threading

import numpy as np
import psutil
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import WorkerError
from fedra.executors import DeviceExecutor, FederatingExecutor
from fedra.executors.device.program_memory import ProgramMemory
from fedra.planner.plans import known_plan, plan_for
from tests.support.computations import total
from tests.support.crashing import total_or_abort
from tests.support.workers import Worker, wait_until


@pytest.fixture(scope="module")
def _four(tmp_path_factory):
    file = tmp_path_factory.mktemp("harmful") / "rows.npz"
    np.savez(file, n=[-1])
    with contextlib.ExitStack() as stack:
        flags = "--allow-op=Abort", "--threads=1", f"--data=rows={file}"
        yield [stack.enter_context(Worker(f"--name={name}", *flags)) for name in "abcd"]


@pytest.fixture
def four(_four):
    for worker in _four:
        if worker.process.poll() is not None:
            worker.restart()
    return [worker.ready() for worker in _four]


def connect(workers, **options):
    return fd.connect([worker.address for worker in workers], **options)


def dead(workers):
    return [worker for worker in workers if worker.process.poll() is not None]


@pytest.mark.parametrize("as_data", [list, fd.ClientData])
def test_a_client_that_aborts_its_process_is_stopped_after_two_workers(four, as_data):
    numbers = as_data([[-1 if client == 5 else 1] for client in range(12)])
    with connect(four) as runtime:
        with pytest.raises(WorkerError, match="died with the same clients") as caught:
            total_or_abort(numbers)
        suspects = re.findall(r"\d+", caught.value.message.partition("suspects are")[2])
        assert "5" in suspects
        assert len(suspects) <= 3
        wait_until(lambda: len(dead(four)) == 2)
        assert asyncio.run(runtime.run(total, [1, 2])).report.left_out.keys() == {
            worker.arguments[0][-1] for worker in dead(four)
        }


@pytest.mark.parametrize(
    ("numbers", "complaint"),
    [
        ([[-1]], "client 0: a died twice"),
        (fd.held("rows").select("n"), "a: It died twice in this call"),
    ],
)
async def test_a_worker_that_restarts_is_not_killed_a_third_time(four, numbers, complaint):
    worker = four[0]
    async with connect([worker]) as runtime:
        call = asyncio.create_task(runtime.call(total_or_abort, numbers))
        await asyncio.to_thread(worker.process.wait)
        await asyncio.to_thread(worker.restart)
        with pytest.raises(WorkerError, match=complaint):
            await call
        await asyncio.to_thread(worker.process.wait)


def test_workers_that_went_down_together_are_not_blamed_on_a_client(four):
    with connect(four[:3], timeout=2):
        assert total_or_abort([[1]] * 6) == 6
        with four[0].frozen(), four[1].frozen():
            # The first is found out at once, and the second only when its silence has lasted.
            threading.Timer(0.3, four[0].send_signal, [signal.SIGKILL]).start()
            assert total_or_abort([[2]] * 6) == 12


@pytest.mark.parametrize("late_after", [None, 60])
def test_an_executors_own_timeout_comes_out_as_it_is(late_after):
    class Impatient(DeviceExecutor):
        async def create_call(self, function, argument=None):
            raise TimeoutError("The database is slow.")

    executor = FederatingExecutor(DeviceExecutor(), {"site": Impatient()})
    with (
        fd.Runtime(executor, late_after=late_after),
        pytest.raises(TimeoutError, match="The database is slow"),
    ):
        total([1, 2])


def test_compiled_programs_count_towards_a_workers_memory_and_are_evicted():
    def scaled_sum(number):
        weights = np.full(2**18, number, np.float32) + np.arange(2**18, dtype=np.float32) % 2
        leaf = fd.tf_computation(lambda x: tf.reduce_max(x * weights), "float32")
        return fd.federated_computation(
            lambda x: fd.federated_sum(fd.federated_map(leaf, x)), "{float32}@CLIENTS"
        )

    limit, sizes = 60 * 10**6, []
    with Worker(f"--max-memory={limit}", "--threads=1") as worker, connect([worker]):
        for number in [*range(30), 0]:
            assert scaled_sum(number)([1.0, number]) == (number + 1) ** 2
            status = worker.status()
            assert 0 < status.program_bytes <= limit - status.value_bytes
            sizes.append(psutil.Process(worker.pid).memory_info().rss)
    assert sizes[-1] - sizes[0] < 2 * limit  # Keeping them all would take over 300 MB.


def test_the_program_used_longest_ago_is_evicted_with_its_plan_but_never_the_latest():
    programs = [
        fd.federated_computation(lambda x, n=n: x + n, "int32").definition for n in (71, 72, 73)
    ]
    room, dropped = [10**6], []
    memory = ProgramMemory(lambda: room[0])
    for index in (0, 1, 0, 2):
        plan_for(programs[index])
        memory.use_plan(programs[index])
        memory.use(programs[index], "code", lambda: 350_000, lambda i=index: dropped.append(i))
    assert dropped == [1]
    assert [known_plan(program) is not None for program in programs] == [True, False, True]
    room[0] = 0
    memory.trim()
    assert dropped == [1, 0]
