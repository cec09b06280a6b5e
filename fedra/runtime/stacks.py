"""The runtimes that Fedra offers, each a particular stack of executors."""

import functools
from collections.abc import Iterable
from typing import Unpack

from fedra.backends.registry import BackendSpec
from fedra.executors.caching import CachingExecutor
from fedra.executors.context import DEFAULT_TIMEOUT, CallContext
from fedra.executors.debugging import DebuggingExecutor
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.device.tuning import TuningLevel
from fedra.executors.federating.executor import FederatingExecutor
from fedra.executors.federating.fleet import Fleet
from fedra.executors.layers import Layer
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.connections import DialledConnection
from fedra.executors.remote.credentials import Credentials, checked_name
from fedra.executors.remote.listener import ListeningFleet
from fedra.executors.remote.members import member_over
from fedra.paths import FilePath
from fedra.runtime import background
from fedra.runtime.explaining import Topology
from fedra.runtime.options import CallOptions, whole_number, with_options
from fedra.runtime.runtime import Runtime


def local(
    *,
    backends: BackendSpec = None,
    num_clients: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    min_workers: int | None = None,
    threads: int | None = None,
    cache: bool = False,
    tuning_file: FilePath | None = None,
    tuning_level: TuningLevel | None = None,
    debug: bool = False,
) -> Runtime:
    """A runtime that simulates the server and all clients in this process.

    Args:
        backends: A preference list of names or backend objects. By default, each leaf runs on
            the engine that it was made for.
        num_clients: The number of clients in a call whose arguments do not show it.
        timeout: As for `connect`. It has no effect here.
        min_workers: As for `connect`. This process is the one worker.
        threads: Into how many shards to cut the clients. By default, one for each core.
        cache: Whether to reuse the results of equal calls that draw no random numbers.
        tuning_file: Has each stage timed on each of the backends, and the winner kept in this file.
        tuning_level: How long to time for: "rapid", "normal" or "exhaustive". With "none", the
            file is only read.
        debug: Whether to run the Python function of each leaf, such as a model, on real tensors and
            for one client at a time. It is slow, but `print` and breakpoints work.
    """
    if debug:
        threads, cache, tuning_file, tuning_level = 1, False, None, None
    device = DeviceExecutor(
        backends,
        threads=None if threads is None else whole_number("threads", threads, 1),
        tuning_file=tuning_file,
        tuning_level=tuning_level,
    )
    clients = CachingExecutor(device) if cache else device
    executor: Layer = FederatingExecutor(clients, {"local": clients})
    if debug:
        executor = DebuggingExecutor(executor, device.backends)
    runtime = Runtime(executor, num_clients=num_clients, timeout=timeout, min_workers=min_workers)
    runtime._topology, runtime._server = Topology(device), None if cache or debug else device
    return runtime


@functools.cache
def default(process: int) -> Runtime:
    """The runtime outside all `with` blocks. A forked child gets its own."""
    return local()


def connect(
    addresses: str | Iterable[str],
    *,
    backends: BackendSpec = None,
    num_clients: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    credentials: FilePath | None = None,
    min_workers: int | None = None,
    late_after: float | None = None,
    wait_for_approval: float | None = None,
    tuning_file: FilePath | None = None,
    tuning_level: TuningLevel | None = None,
) -> Runtime:
    """A runtime whose clients are at workers that listen. It dials them on the first call.

    Args:
        addresses: Each worker's `HOST:PORT`.
        backends: The preference list for the server's steps. Each worker has its own.
        num_clients: The number of clients in a call whose arguments do not show it.
        timeout: After how many seconds of silence a worker counts as lost, and for how long a call
            waits for a worker that it needs. A worker that is busy is not silent.
        credentials: A folder that `fedra certs` made for a driver.
        min_workers: Lets a call go on without some workers, as long as this many are left.
        late_after: Counts a worker as lost to a call if a stage takes it more seconds than this.
        wait_for_approval: For how many seconds a call waits while its program is in a site's
            approval queue. By default it raises `ApprovalPendingError` at once.
        tuning_file: As for `local`, for the server's steps. So is `tuning_level`.
    """
    options = _checked(
        num_clients=num_clients,
        timeout=timeout,
        min_workers=min_workers,
        late_after=late_after,
        wait_for_approval=wait_for_approval,
    )
    parsed = [
        Address.parse(text) for text in ([addresses] if isinstance(addresses, str) else addresses)
    ]
    if not parsed or len(set(parsed)) < len(parsed):
        raise ValueError("connect() needs the address of at least one worker, and each only once.")
    own = (
        None
        if credentials is None
        else Credentials.read(credentials, "driver", must_identify=False)
    )
    fleet = Fleet([member_over(DialledConnection(address, own, timeout)) for address in parsed])
    device = DeviceExecutor(backends, tuning_file=tuning_file, tuning_level=tuning_level)
    runtime = Runtime(FederatingExecutor(device, fleet, masked=True), **options)
    runtime._topology, runtime._server = Topology(device, fleet), device
    return runtime


def listen(
    address: str,
    *,
    workers: Iterable[str] | None = None,
    backends: BackendSpec = None,
    num_clients: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    credentials: FilePath | None = None,
    insecure: bool = False,
    min_workers: int | None = None,
    late_after: float | None = None,
    wait_for_approval: float | None = None,
    tuning_file: FilePath | None = None,
    tuning_level: TuningLevel | None = None,
) -> Runtime:
    """A runtime whose clients are at workers that dial it, with `fedra worker --connect`.

    The other options are those of `connect`.

    Args:
        address: The `HOST:PORT` to listen on. Port 0 picks one; see `Runtime.address`.
        workers: The names of the workers to admit, and to wait for. By default, any may join, and
            a call uses those that have joined so far.
        insecure: Allows an address other than loopback without credentials.
    """
    options = _checked(
        num_clients=num_clients,
        timeout=timeout,
        min_workers=min_workers,
        late_after=late_after,
        wait_for_approval=wait_for_approval,
    )
    parsed = Address.parse(address)
    if not (parsed.is_loopback or credentials or insecure):
        raise ValueError(
            f"Anyone who can reach {parsed} could join as a worker. "
            "Pass credentials (see `fedra certs`), or insecure=True."
        )
    names = [workers] if isinstance(workers, str) else workers
    fleet = ListeningFleet(None if names is None else list(map(checked_name, names)))
    device = DeviceExecutor(backends, tuning_file=tuning_file, tuning_level=tuning_level)
    executor = FederatingExecutor(device, fleet, masked=True)
    own = None if credentials is None else Credentials.read(credentials, "driver")
    background.wait(fleet.start(parsed, own, timeout))
    runtime = Runtime(executor, **options)
    runtime.address = str(fleet.address)
    runtime._topology, runtime._server = Topology(device, fleet), device
    return runtime


def _checked(**options: Unpack[CallOptions]) -> CallOptions:
    with_options(CallContext(), options)
    return options
