"""Has workers keep their versions of a `ClientState` for a saved file, or stop doing so."""

import contextlib
import secrets
import warnings
from collections.abc import Mapping

import attrs

from fedra.data.state.versions import Pin, Version, backlogs
from fedra.errors import CohortError, FedraError, WorkerError
from fedra.language import calling

Versions = Mapping[str, Version]


@attrs.frozen(eq=False)
class OptionalWorkerQuery(calling.WorkerQuery):
    """A survey that may go ahead without the workers that are away.

    Attributes:
        waits: Whether it waits for absent workers, and fails without them, as any call does.
    """

    waits: bool = True


def new_pin(versions: Versions) -> str:
    return secrets.token_hex(16) if versions else ""


def keep(versions: Versions, pin: str) -> None:
    """Pins the versions at all of their workers, or else at none."""
    try:
        if missed := _send(versions, pin, is_kept=True, waits=True, requires_all=True):
            raise WorkerError(
                f"This ClientState cannot be saved now. Part of it is at {', '.join(missed)}, "
                "which cannot be reached to keep that part. Save it when every worker is back."
            )
    except FedraError:
        undo(versions, pin)
        raise


def undo(versions: Versions, pin: str) -> None:
    """Takes back the pin of a save that failed, without hiding why it failed."""
    with contextlib.suppress(FedraError):
        set_where_possible(versions, pin, is_kept=False)


def release(versions: Versions, pin: str) -> None:
    missed = _send(versions, pin, is_kept=False, waits=True)
    names = ", ".join(missed)
    if missed and len(missed) == len(versions):
        raise CohortError(
            f"This ClientState is at {names}, which this runtime lacks or cannot reach. "
            "Release it on the runtime whose workers keep it."
        )
    if missed:
        warnings.warn(
            f"The part of this ClientState at {names} is not released, since that cannot be "
            "reached. Release it again later, or have the operator there run `fedra state drop`.",
            stacklevel=3,
        )


def set_where_possible(versions: Versions, pin: str, *, is_kept: bool) -> list[str]:
    """Tells the workers that are there. Gives the others, which learn with their next write."""
    return _send(versions, pin, is_kept=is_kept, waits=False)


def set_later(versions: Versions, pin: str, *, is_kept: bool) -> None:
    """Tells each worker with its next write."""
    for worker, version in versions.items():
        backlogs[worker].add_pin(Pin(version.token, pin, is_kept), version)


def _send(
    versions: Versions, pin: str, *, is_kept: bool, waits: bool, requires_all: bool = False
) -> list[str]:
    """Gives the workers that it did not reach."""
    if not versions:
        return []
    set_later(versions, pin, is_kept=is_kept)
    pins = {worker: Pin(version.token, pin, is_kept) for worker, version in versions.items()}
    errand = OptionalWorkerQuery("ClientState", pins.get, pins if requires_all else (), waits)
    reached = calling.ask_workers(errand).keys()
    for worker in reached:
        backlogs[worker].remove_pins([pins[worker]])
    return sorted(pins.keys() - reached)
