"""Builds the driver's stack of executors for one worker."""

from fedra.executors.caching import CachingExecutor
from fedra.executors.federating.fleet import Member
from fedra.executors.remote.connections import WorkerConnection
from fedra.executors.remote.executor import RemoteExecutor


def member_over(
    connection: WorkerConnection, cache_class: type[CachingExecutor] = CachingExecutor
) -> Member:
    """A cache in front of the worker. It starts afresh with each session, at the worker's size."""
    cache = cache_class(RemoteExecutor(connection))
    connection.observers.append(lambda: cache.clear(max_bytes=connection.room))
    return Member(cache, connection)
