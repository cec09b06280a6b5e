"""The driver's references to client state at workers, and what it has yet to tell those workers.

A version never changes. A call writes new ones, which count only once its result refers to them,
so workers need not agree on whether it succeeded. A worker keeps a version until the driver says
that nothing refers to it any more. A pin makes it keep one for a saved file, even after that.
"""

from __future__ import annotations

import collections
import secrets
import weakref
from collections.abc import Iterable

import attrs

from fedra.data.site_functions.base import ANSWER, Reach, Reveals, SiteFunction
from fedra.types import FunctionType


@attrs.frozen(slots=False)
class Pin(SiteFunction):
    """The function that has a worker keep a version for one saved file, or stop keeping it."""

    reach = Reach.CHANGES_SITE
    reveals = Reveals.NOTHING

    token: str
    pin: str
    is_kept: bool

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, ANSWER)


@attrs.frozen(eq=False, slots=False)
class Version:
    """A reference to one version of a worker's client state. Its secret token gives access."""

    token: str

    @classmethod
    def at(cls, worker: str, token: str | None = None) -> Version:
        """The only `Version` object for a token, so that its finalizer tells when nothing uses it.

        Without a token, it is a new version.
        """
        token = token or secrets.token_hex(16)
        if (version := _versions.get(token)) is None:
            version = _versions[token] = cls(token)
            weakref.finalize(version, backlogs[worker].dropped.add, token)
        return version


@attrs.define(eq=False)
class Backlog:
    """The news that one worker has yet to get, which goes along with its next write of state.

    Attributes:
        dropped: The tokens of the versions that nothing in this process refers to any more.
    """

    dropped: set[str] = attrs.field(factory=set)
    # Each holds on to its version, so that the worker is not told to forget it before it is pinned.
    _pins: dict[Pin, Version] = attrs.field(factory=dict)

    def to_forget(self) -> tuple[str, ...]:
        return tuple(token for token in self.dropped.copy() if token not in _versions)

    def add_pin(self, pin: Pin, version: Version) -> None:
        """Queues a request to set or release a pin, in place of any earlier one for that pin."""
        self._pins.pop(attrs.evolve(pin, is_kept=not pin.is_kept), None)
        self._pins[pin] = version

    def pins_due(self, token: str | None) -> list[Pin]:
        """The requests to send to a worker that has the version `token`.

        Pins on other versions wait, since another worker of the same name may not have those.
        """
        return [pin for pin in self._pins.copy() if pin.token == token or not pin.is_kept]

    def remove_pins(self, pins: Iterable[Pin]) -> None:
        for pin in pins:
            self._pins.pop(pin, None)


_versions = weakref.WeakValueDictionary[str, Version]()
backlogs: dict[str, Backlog] = collections.defaultdict(Backlog)
