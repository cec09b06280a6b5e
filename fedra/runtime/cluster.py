"""The runtime whose clients are simulated in Ray actors."""

import math
import numbers
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fedra import extras
from fedra.backends.registry import BackendSpec
from fedra.cores import core_count
from fedra.data.tables import file_shares, sources
from fedra.executors.context import DEFAULT_TIMEOUT, CallContext
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.device.tuning import TuningLevel
from fedra.executors.federating.executor import FederatingExecutor
from fedra.executors.ray.start_up import Settings
from fedra.paths import FilePath
from fedra.runtime import background
from fedra.runtime.explaining import Topology
from fedra.runtime.options import CallOptions, whole_number, with_options
from fedra.runtime.runtime import Runtime

if TYPE_CHECKING:
    from fedra.executors.ray.ray_session import RaySession


def on_ray(
    address: str | None = None,
    *,
    workers: int | None = None,
    resources: Mapping[str, float] | None = None,
    data: Mapping[str, FilePath | Iterable[FilePath]] | None = None,
    client_column: str | None = None,
    state_dir: FilePath | None = None,
    backends: BackendSpec = None,
    num_clients: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    min_workers: int | None = None,
    late_after: float | None = None,
    tuning_file: FilePath | None = None,
    tuning_level: TuningLevel | None = None,
) -> Runtime:
    """A runtime that simulates the clients in Ray actors. It returns once they are ready.

    It uses this process's Ray session if there is one, and leaves that running. The options that
    are not listed here are those of `connect`.

    Args:
        address: The `HOST:PORT` of a cluster's head, or "auto". By default `RAY_ADDRESS`, or else
            a new cluster on this machine, which listens on loopback and ends with the runtime.
        workers: The number of actors. By default, as many as the cluster has room for.
        resources: What each actor needs, by Ray's names, as in `{"CPU": 4, "GPU": 1}`. It has one
            CPU unless this says otherwise, and cuts its clients into a shard for each.
        data: The datasets for `held`: by name, a file, a pattern or a list of them, at paths that
            all nodes can read. Each actor reads its own share of the clients.
        client_column: The column that says which client a row belongs to. Without it, each file
            is one client.
        state_dir: A shared folder for the `ClientState` of held data, so that it outlasts an actor.
        backends: The preference list of the actors and the server.
        timeout: As for `connect`. It is also how long to wait for a cluster to make room.
    """
    options = CallOptions(
        num_clients=num_clients, timeout=timeout, min_workers=min_workers, late_after=late_after
    )
    with_options(CallContext(), options)
    if not isinstance(address, str | None):
        raise TypeError(f"address must be HOST:PORT, not {address!r}. Did you mean workers=?")
    if workers is not None:
        workers = whole_number("workers", workers, min_workers or 1)
    needs, paths = _needs(resources), _paths(data)
    if isinstance(backends, Iterable) and not isinstance(backends, str):
        backends = list(backends)
    device = DeviceExecutor(backends, tuning_file=tuning_file, tuning_level=tuning_level)

    extras.require("ray", extra="ray", purpose="on_ray()")
    from fedra.executors.ray.fleet import ActorFleet
    from fedra.worker.actor import Actor

    # More actors than cores is a fair thing to ask of a cluster that is started for a trial.
    cpus = math.ceil((workers or min_workers or 1) * needs.get("CPU", 0))
    session = _session(address, cpus if cpus > core_count() else None, timeout)
    fleet = ActorFleet(session, Actor)
    runtime = Runtime(FederatingExecutor(device, fleet), **options)
    runtime._topology, runtime._server = Topology(device, fleet), device
    try:
        count = workers or max(session.capacity(needs), min_workers or 1)
        settings = [
            Settings(
                backends=backends,
                threads=max(1, int(needs.get("CPU", 0))),
                datasets={
                    name: file_shares.share_of(files, client_column, index, count)
                    for name, files in paths.items()
                },
                # With another count an actor has other clients, and must not find this state.
                state_dir=None
                if state_dir is None
                else Path(state_dir, f"{index}-of-{count}").expanduser().absolute(),
            )
            for index in range(count)
        ]
        background.wait(fleet.start(settings, needs, timeout, min_workers))
    except BaseException:
        runtime.close()
        raise
    return runtime


def _session(address: str | None, cpus: int | None, timeout: float) -> "RaySession":
    from fedra.executors.ray.ray_session import RaySession

    async def enter() -> RaySession:
        return RaySession.enter(address, cpus, timeout)

    if threading.current_thread() is threading.main_thread():
        return RaySession.enter(address, cpus, timeout)
    # Ray's processes die with the thread that starts them, and the loop's thread lasts.
    return background.wait(enter())


def _needs(resources: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(resources, Mapping | None):
        raise TypeError(f"resources must be a mapping such as {{'CPU': 2}}, not {resources!r}.")
    needs = {"CPU": 1, **(resources or {})}
    for name, amount in needs.items():
        if not (isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf):
            raise ValueError(f"resources[{name!r}] must be a number from 0 up, not {amount!r}.")
        own = str(name).upper().removeprefix("NUM_").removesuffix("S")
        if own in ("CPU", "GPU") and name != own:
            raise ValueError(f"Ray calls that resource {own!r}, not {name!r}.")
        if amount > 1 and amount % 1:
            raise ValueError(f"resources[{name!r}] must be whole if it is over 1, not {amount}.")
    if not any(needs.values()):
        raise ValueError("An actor must need some of at least one resource.")
    return {name: float(amount) for name, amount in needs.items() if amount}


def _paths(data: Mapping[str, FilePath | Iterable[FilePath]] | None) -> dict[str, list[Path]]:
    if not isinstance(data, Mapping | None):
        raise TypeError(
            "data must give files by name, as in {'images': 'part-*.parquet'}. "
            "Pass ClientData to the computation itself."
        )
    return {name: sources.paths_of(files) for name, files in (data or {}).items()}
