"""A session runs over any link. This one is a pair of queues, with the worker in this process."""

import asyncio

import numpy as np

import fedra as fd
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.data.tables.sources import read_table
from fedra.executors import DeviceExecutor, FederatingExecutor, tasks
from fedra.executors.federating.fleet import Fleet
from fedra.executors.remote.connections import WorkerConnection
from fedra.executors.remote.link import Link
from fedra.executors.remote.members import member_over
from fedra.runtime import background
from fedra.worker.budget import Budget
from fedra.worker.policy import Policy
from fedra.worker.site import Rights, Site
from fedra.worker.site_device import SiteDevice
from fedra.worker.state_store import StateStore
from fedra.worker.worker import Worker
from tests.support.computations import total, total_of_rows


class QueueLink(Link):
    def __init__(self, incoming, outgoing):
        self.incoming, self.outgoing = incoming, outgoing

    def send(self, message, buffers=()):
        pieces = [message.SerializeToString(), *map(bytes, buffers)]
        self.outgoing.put_nowait(pieces)
        return sum(map(len, pieces))

    async def receive(self, kind, max_bytes):
        message, *buffers = await self.incoming.get()
        return kind.FromString(message), buffers


async def join(worker, connection):
    down, up = asyncio.Queue(), asyncio.Queue()
    return [
        asyncio.create_task(worker.serve(QueueLink(down, up), driver=None, peer="a queue")),
        asyncio.create_task(connection.hold_session(QueueLink(up, down), worker.hello())),
    ]


def test_a_new_transport_needs_only_a_link(tmp_path):
    np.savez(tmp_path / "rows.npz", ward=[1, 1, 2], age=[10, 20, 50])
    datasets = {"rows": read_table(tmp_path / "rows.npz", client_column="ward")}
    device = SiteDevice(backends=None, states=StateStore())
    worker = Worker(
        name="near",
        device=device,
        site=Site(Rights(Policy(), ServedTables(datasets))),
        budget=Budget(),
    )
    connection = WorkerConnection("near")
    fleet = Fleet([member_over(connection)])
    ends = background.wait(join(worker, connection))
    try:
        with fd.Runtime(FederatingExecutor(DeviceExecutor(), fleet, masked=True)) as runtime:
            assert total([1, 2, 3]) == 6
            assert total_of_rows(fd.held("rows").select("age")) == 80
            held = worker.status().handles
            result = background.wait(runtime.run(total, [4, 5]))
            assert (result.value, result.report.workers["near"].round_trips) == (9, 1)
            assert worker.status().handles == held
    finally:
        background.wait(tasks.cancel(ends))
        background.wait(worker.device.close())
    assert worker.budget.used_bytes == 0
