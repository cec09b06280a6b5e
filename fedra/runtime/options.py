"""Checks the options that a runtime, on the driver, applies to each call."""

import math
import numbers
from typing import Any, TypedDict

import attrs

from fedra.backends.registry import BackendSpec, to_backends
from fedra.executors.context import CallContext
from fedra.ranges import Range


class CallOptions(TypedDict, total=False):
    """The keywords of `Runtime.with_options`."""

    backends: BackendSpec
    num_clients: int | None
    timeout: float
    min_workers: int | None
    late_after: float | None
    wait_for_approval: float | None


def with_options(context: CallContext, options: CallOptions) -> CallContext:
    """A copy of the context with these options set."""
    if unknown := options.keys() - CallOptions.__optional_keys__:
        known = ", ".join(CallOptions.__annotations__)
        raise TypeError(
            f"There is no option {min(unknown)!r} here. The options of a call are {known}."
        )
    return attrs.evolve(context, **{name: _checked(name, value) for name, value in options.items()})


def whole_number(name: str, value: Any, least: int) -> int:
    return int(Range(least, is_whole=True).check(name, value))


def _checked(name: str, value: Any) -> Any:
    if value is None and name != "timeout":
        return None
    if name == "backends":
        return to_backends(value)
    if name == "num_clients":
        return whole_number(name, value, least=0)
    if name == "min_workers":
        return whole_number(name, value, least=1)
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)
