"""The libraries of the extra `stats`. Only the driver needs them, and only once it is asked to."""

from typing import Any

from fedra import extras


def formulaic() -> Any:
    return _required("formulaic")


def pandas() -> Any:
    return _required("pandas")


def special() -> Any:
    """SciPy's distribution functions."""
    return _required("scipy.special")


def _required(module: str) -> Any:
    return extras.require(module, extra="stats", purpose="fd.stats")
