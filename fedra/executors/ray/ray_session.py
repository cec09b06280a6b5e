"""The driver's session with Ray, which either the user or Fedra has opened."""

import logging
import os
import socket
import threading
from collections.abc import Mapping
from typing import ClassVar, Self

import attrs
import ray

from fedra.errors import RefusedError, WorkerError
from fedra.executors.ray import local_cluster
from fedra.executors.remote.addresses import Address

_lock = threading.Lock()


def _current() -> tuple[str, str] | None:
    """The node id and job id that identify the open session, or None if there is none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


@attrs.define(eq=False)
class RaySession:
    """The connection of this process to a Ray cluster. All the runtimes in the process share it.

    Attributes:
        address: The address with which Fedra opened it, or None if the user opened it.
    """

    address: str | None
    _identity: tuple[str, str] | None = attrs.field(factory=_current, init=False)
    _users: int = attrs.field(default=0, init=False)
    _latest: ClassVar["RaySession | None"] = None

    @classmethod
    def enter(cls, address: str | None, cpus: int | None, timeout: float) -> "RaySession":
        """Joins the session that is open, or opens one. A new cluster gets `cpus`, if given."""
        with _lock:
            if not ray.is_initialized():
                cls._latest = cls._open(address or os.environ.get("RAY_ADDRESS"), cpus, timeout)
            elif cls._latest is None or not cls._latest.is_open:
                cls._latest = cls(None)
            session, joined = cls._latest, ray.get_runtime_context().gcs_address
            if address not in (None, "auto", joined, session.address):
                raise ValueError(
                    f"This process is connected to Ray at {joined}, so it cannot use {address}. "
                    "Leave out the address, or call ray.shutdown() first."
                )
            session._users += 1
            return session

    def leave(self) -> None:
        """Ends one use of the session. The last one closes it, if Fedra opened it."""
        with _lock:
            self._users -= 1
            if not self._users and self.address is not None and self.is_open:
                ray.shutdown()

    @property
    def is_open(self) -> bool:
        return _current() == self._identity

    @property
    def can_grow(self) -> bool:
        """Whether nodes may yet join the cluster."""
        return self.address != "local"

    @property
    def ending(self) -> RefusedError | None:
        """The error to raise if the session is over."""
        if self.is_open:
            return None
        return RefusedError("Ray has been shut down. Make a new runtime with on_ray().")

    def require_open(self) -> None:
        """Raises an error if the session is over. Most Ray functions would start a new cluster."""
        if (ending := self.ending) is not None:
            raise ending

    def smallest_store(self) -> int:
        """The bytes of the smallest object store among the nodes."""
        return int(min(node.get("object_store_memory", 0) for node in _resources_of_nodes()))

    def node_count(self) -> int:
        return len(_resources_of_nodes())

    def capacity(self, resources: Mapping[str, float]) -> int:
        """How many actors with these needs the nodes have room for, when they are idle."""
        return sum(
            min(int(node.get(name, 0) / need + 1e-9) for name, need in resources.items())
            for node in _resources_of_nodes()
        )

    @classmethod
    def _open(cls, address: str | None, cpus: int | None, timeout: float) -> Self:
        if address and address != "local":
            _connect(address, timeout)
            return cls(address)
        local_cluster.start(cpus)
        return cls("local")


def _connect(address: str, timeout: float) -> None:
    if "://" in address:
        raise ValueError(
            f"{address} is for Ray Client, but the driver must be on a node of the cluster. Run it "
            "there, as `ray job submit` does, and give the head's HOST:PORT or no address."
        )
    try:
        if address != "auto":
            # Ray itself would try a wrong address for many minutes.
            socket.create_connection(attrs.astuple(Address.parse(address)), timeout).close()
        ray.init(address, logging_level=logging.WARNING)
    except OSError as error:
        raise WorkerError(
            f"Cannot join a Ray cluster at {address}. Check that its head is running, and that "
            f"this machine is one of its nodes. ({error})"
        ) from None


def _resources_of_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
