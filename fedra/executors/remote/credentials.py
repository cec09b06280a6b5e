"""The TLS credentials in force at a driver or a worker, and the role and name in a certificate.

A certificate has the DNS name `NAME.ROLE.fedra.invalid`. It names no real host, so that its holder
can move or sit behind a tunnel, and so that it works whichever end opens the connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import attrs
import grpc

from fedra.errors import RefusedError
from fedra.executors.remote.reminders import Reminders
from fedra.paths import FilePath

if TYPE_CHECKING:  # They load `cryptography`, which is slow to import, and only TLS needs it.
    from fedra.executors.remote.credential_files import CredentialFiles
    from fedra.executors.remote.trust import Certificate

Role = Literal["driver", "worker"]

NAME_PATTERN = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"

_UPKEEP_SECONDS = 5.0


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            f"{name!r} cannot name a worker or a driver. Use up to 63 lower-case letters, digits "
            "and inner hyphens, as in st-marys."
        )
    return name


def dns_name(name: str, role: Role) -> str:
    return f"{name}.{role}.fedra.invalid"


def name_among(dns_names: Iterable[str], role: Role) -> str | None:
    """The holder's name, from the first of a certificate's DNS names that has this role."""
    pattern = f"({NAME_PATTERN}){re.escape(dns_name('', role))}"
    for text in dns_names:
        if match := re.fullmatch(pattern, text):
            return match[1]
    return None


@attrs.frozen
class Party:
    """A driver or a worker, as its certificate describes it."""

    name: str
    role: Role
    certificate: Certificate

    @classmethod
    def holding(cls, certificate: Certificate, *roles: Role) -> Party | None:
        """The holder of a certificate, if it has one of these roles."""
        for role in roles:
            if name := name_among(certificate.dns_names, role):
                return cls(name, role, certificate)
        return None

    def __str__(self) -> str:
        return f"the {self.role} {self.name}"


class LapsedError(RefusedError):
    """The other end's certificate is no longer in force, for example because it was revoked."""

    def __init__(self, party: Party, lapse: str) -> None:
        super().__init__(
            f"The certificate of {party} (serial {party.certificate.serial}) {lapse}. "
            "It needs a new one from `fedra certs`."
        )
        self.party = party


class Credentials:
    """The credentials in force at one end. They can be replaced while connections are open.

    A worker replaces them when its operator says so. A driver has no signal to wait for, so it
    follows the changes in its folder.

    Attributes:
        name: The name in the holder's certificate, or None if it has only the authority's.
    """

    def __init__(self, folder: Path, role: Role, files: CredentialFiles) -> None:
        self.folder, self.role, self.files = folder, role, files
        self.name = self._name_in(files)
        self._reminders = Reminders(logging.getLogger(f"fedra.{role}"))
        self._sessions: dict[asyncio.Timeout, Party] = {}
        # TLS checks the issuer once, but a connection can open sessions long afterwards.
        self._issuers_ever_trusted = files.authority.names
        self._upkeep_users = 0
        self._upkeep_timer: asyncio.TimerHandle | None = None

    @classmethod
    def read(cls, folder: FilePath, role: Role, *, must_identify: bool = True) -> Credentials:
        """Checks a folder. Unless `must_identify`, it may have only the authority's certificate."""
        from fedra.executors.remote.credential_files import CredentialFiles

        folder = Path(folder).expanduser()
        files = CredentialFiles.read(folder, role, must_identify=must_identify)
        credentials = cls(folder, role, files)
        if lapse := credentials._own_lapse(files):
            raise ValueError(lapse)
        credentials._remind()
        return credentials

    def reread(self) -> Callable[[], None]:
        """Checks the folder again, and gives a function that puts what it holds now in force.

        It raises `ValueError` if that will not do. Call the function on the event loop.
        """
        old = self.files
        new = type(old).read(self.folder, self.role, must_identify=self.name is not None)
        if (name := self._name_in(new)) != self.name:
            raise ValueError(
                f"The certificate in {self.folder} is now for {name}, but this {self.role} is "
                f"{self.name or 'anonymous'}. To change its name, restart it."
            )
        if new.authority.is_behind(old.authority):
            raise ValueError(
                f"The revocation list in {self.folder} is gone, or is older than the one in force. "
                "Put the authority's newest ca.crl there."
            )
        # A list that revokes the certificate in use is taken, since it may revoke others too.
        if new.chain != old.chain and (lapse := self._own_lapse(new)):
            raise ValueError(lapse)
        if _is_own_issuer_trusted(old) and not _is_own_issuer_trusted(new):
            raise ValueError(
                f"The certificate in {self.folder} is not from the authority in that folder. "
                "Replace both, or neither."
            )
        return functools.partial(self._put_in_force, new)

    def follow_folder(self) -> None:
        """At a driver, puts any change to the folder in force, or warns that it cannot."""
        try:
            if self.role == "driver" and self.files.have_changed():
                self.reread()()
        except ValueError as error:
            self._reminders.warn(f"The earlier credentials stay in force. {error}")

    def admit(self, party: Party) -> None:
        """Refuses a party whose certificate TLS has accepted, if that is no longer in force."""
        authority = self.files.authority
        if lapse := authority.lapse_of(party.certificate):
            raise LapsedError(party, lapse)
        if party.certificate.parsed.issuer in self._issuers_ever_trusted - authority.names:
            raise LapsedError(party, "is from an authority that is no longer trusted")
        self._remind_of(party)

    @contextlib.asynccontextmanager
    async def trusting(self, party: Party) -> AsyncIterator[None]:
        """Cancels the block with a `LapsedError` as soon as the party's certificate is revoked."""
        self.admit(party)
        try:
            async with asyncio.timeout(None) as scope:
                self._sessions[scope] = party
                try:
                    with self.upkeep():
                        yield
                finally:
                    del self._sessions[scope]
        except TimeoutError:
            if not scope.expired():
                raise
            raise LapsedError(party, "has been revoked") from None

    @contextlib.contextmanager
    def upkeep(self) -> Iterator[None]:
        """Within the block, repeats warnings from time to time, and follows a driver's folder."""
        self._upkeep_users += 1
        if self._upkeep_timer is None:
            self._schedule_upkeep()
        try:
            yield
        finally:
            self._upkeep_users -= 1
            if self._upkeep_timer and not self._upkeep_users:
                self._upkeep_timer.cancel()
                self._upkeep_timer = None

    def for_server(self, *, is_mutual: bool) -> grpc.ServerCredentials:
        """Credentials with which each new connection gets the files that are in force then."""
        served = self.files

        def replacement() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            if served is self.files:
                return None
            served = self.files
            return served.for_server(is_mutual=is_mutual)

        first = served.for_server(is_mutual=is_mutual)
        return grpc.dynamic_ssl_server_credentials(first, replacement, is_mutual)  # type: ignore[arg-type]

    def _put_in_force(self, files: CredentialFiles) -> None:
        self.files = files
        self._issuers_ever_trusted |= files.authority.names
        for scope, party in self._sessions.items():
            if files.authority.has_revoked(party.certificate) and not scope.expired():
                scope.reschedule(0)
        self._remind()

    def _schedule_upkeep(self) -> None:
        self._upkeep_timer = asyncio.get_running_loop().call_later(_UPKEEP_SECONDS, self._keep_up)

    def _keep_up(self) -> None:
        self._schedule_upkeep()
        self.follow_folder()
        self._remind()
        for party in self._sessions.values():
            self._remind_of(party)

    def _remind(self) -> None:
        files, warn_if_near = self.files, self._reminders.warn_if_near
        if lapse := self._own_lapse(files):
            self._reminders.warn(lapse)
        elif files.chain:
            subject = f"This {self.role}'s own certificate, in {self.folder},"
            warn_if_near(subject, files.chain[0].expires, "Renew it with `fedra certs`.")
        warn_if_near(
            f"The authority's certificate in {self.folder}",
            max(each.expires for each in files.authority.certificates),
            "Every party needs credentials from a new authority.",
        )
        for revocations in files.authority.lists:
            if (due := revocations.next_update_utc) and due.timestamp() < time.time():
                self._reminders.warn(
                    f"The revocation list in {self.folder} was due for an update on "
                    f"{due:%Y-%m-%d}. It stays in force. Ask the authority for a new one."
                )

    def _remind_of(self, party: Party) -> None:
        self._reminders.warn_if_near(
            f"The certificate of {party}", party.certificate.expires, "Ask its holder to renew it."
        )

    def _own_lapse(self, files: CredentialFiles) -> str | None:
        if files.chain and (lapse := files.authority.lapse_of(files.chain[0])):
            return f"The certificate in {self.folder} {lapse}. Get a new one from `fedra certs`."
        return None

    def _name_in(self, files: CredentialFiles) -> str | None:
        if not files.chain:
            return None
        if (name := name_among(files.chain[0].dns_names, self.role)) is None:
            raise ValueError(
                f"The certificate in {self.folder} is not a {self.role}'s certificate. "
                f"Make one with `fedra certs --{self.role} NAME`."
            )
        return name


def _is_own_issuer_trusted(files: CredentialFiles) -> bool:
    """It need not be, where drivers and workers have an authority each."""
    return any(map(files.authority.has_issued, files.chain))
