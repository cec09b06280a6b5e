"""Executors: the layers that a runtime is stacked from, and the protocol for writing another."""

from fedra.data.conversion import to_value
from fedra.data.reading import to_python
from fedra.data.values import Value
from fedra.executors.caching import CachingExecutor
from fedra.executors.device import DeviceExecutor
from fedra.executors.federating import FederatingExecutor
from fedra.executors.protocol import Executor, Handle
from fedra.executors.remote.executor import RemoteExecutor

__all__ = [
    "CachingExecutor",
    "DeviceExecutor",
    "Executor",
    "FederatingExecutor",
    "Handle",
    "RemoteExecutor",
    "Value",
    "to_python",
    "to_value",
]
