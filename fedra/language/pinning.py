"""Asks workers, from the driver, to keep their part of a saved `ClientState`, or to let it go.

A worker drops a version of client state once the driver no longer refers to it. A pin is a random
id, stored in the saved file, under which the worker keeps that version until the pin is released.
"""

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
    """A query that may go ahead without the workers that cannot be reached.

    Attributes:
        waits: Whether it waits for absent workers, and fails without them, as any call does.
    """

    waits: bool = True


def new_pin(versions: Versions) -> str:
    """A new pin, or "" for a state that has nothing at any worker."""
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
    """Releases the pin of a save that failed. It raises nothing that would hide that failure."""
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
    """Sets or releases a pin at the workers that can be reached, and returns the others' names.

    Those are told when they next write client state.
    """
    return _send(versions, pin, is_kept=is_kept, waits=False)


def set_later(versions: Versions, pin: str, *, is_kept: bool) -> None:
    """Has each worker set or release a pin when it next writes client state."""
    for worker, version in versions.items():
        backlogs[worker].add_pin(Pin(version.token, pin, is_kept), version)


def _send(
    versions: Versions, pin: str, *, is_kept: bool, waits: bool, requires_all: bool = False
) -> list[str]:
    """Sets or releases a pin, and returns the names of the workers that it did not reach."""
    if not versions:
        return []
    set_later(versions, pin, is_kept=is_kept)
    pins = {worker: Pin(version.token, pin, is_kept) for worker, version in versions.items()}
    query = OptionalWorkerQuery("ClientState", pins.get, pins if requires_all else (), waits)
    reached = calling.ask_workers(query).keys()
    for worker in reached:
        backlogs[worker].remove_pins([pins[worker]])
    return sorted(pins.keys() - reached)
