"""Starts a Ray cluster on the driver's machine, but only if it can be confined to that machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from unittest import mock

import ray

from fedra.errors import WorkerError

_LOOPBACK = "127.0.0.1"
_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_ADVICE = "To use it all the same, call ray.init() before on_ray()."


def start(cpus: int | None) -> None:
    with confined_to_this_machine():
        try:
            ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises nothing narrower.
            raise WorkerError(
                "Ray could not start a cluster on this machine. It gives up if the machine is "
                "very busy, so try again, or look in its logs.",
                detail=str(error),
            ) from error
    if (host := ray.util.get_node_ip_address()) != _LOOPBACK:
        ray.shutdown()
        raise WorkerError(
            f"Ray {ray.__version__} listened on {host}, not on loopback alone, so it was "
            f"stopped. {_ADVICE}"
        )


@contextlib.contextmanager
def confined_to_this_machine() -> Iterator[None]:
    """Makes Ray nodes that start in this block listen on loopback only, and contact no other host.

    Ray has no option for either, so two of its private names are patched:

    - Ray replaces a loopback address by the machine's own, except in the single-machine mode that
      it has for macOS and Windows. That mode is switched on.
    - Ray's dashboard process, which also reports usage, contacts cloud metadata services even when
      reporting is off. That process is not started.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise WorkerError(
                f"Fedra cannot keep a cluster of Ray {ray.__version__} to this machine, so it "
                f"started none. Ray 2.61 is known to work. {_ADVICE}",
                detail=str(error),
            ) from None
        # Only these are restored, since Ray sets variables of its own that must stay.
        before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        os.environ.update(_VARIABLES)
        try:
            yield
        finally:
            for name in _VARIABLES:
                del os.environ[name]
            os.environ.update(before)
