"""Executors: the layers that make up a runtime, and the protocol for writing your own.

Each layer has one job, such as caching, talking to a worker or computing. The driver and each
worker have their own stack of them.
"""

from fedra.executors.caching import CachingExecutor
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.federating.executor import FederatingExecutor
from fedra.executors.protocol import Executor, Handle
from fedra.executors.remote.executor import RemoteExecutor
from fedra.values.conversion import to_value
from fedra.values.reading import to_python
from fedra.values.value import Value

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
