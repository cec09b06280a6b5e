"""Has a running worker read its configuration, data and credentials again, and reopen its logs."""

import asyncio
import logging
from collections.abc import Callable

import attrs
import click

from fedra.cli.worker.endpoint import Endpoint
from fedra.cli.worker.reporting import Logs
from fedra.cli.worker.settings import Settings
from fedra.errors import FedraError
from fedra.worker.audit import Audit
from fedra.worker.site import Site
from fedra.worker.worker import Worker

_log = logging.getLogger("fedra.worker")


@attrs.define(eq=False)
class Reloader:
    """It changes nothing until all has been read, so a mistake leaves the old settings in force.

    Attributes:
        first: The settings that the worker started with.
        standard_error: As for `Reporting.opened`.
    """

    worker: Worker
    endpoint: Endpoint
    read: Callable[[], Settings]
    first: Settings
    logs: Logs
    standard_error: int
    _in_force: Settings = attrs.Factory(lambda self: self.first, takes_self=True)

    async def run(self, is_asked: asyncio.Event) -> None:
        """Reloads each time that the event is set. Requests during a reload make one more."""
        while True:
            await is_asked.wait()
            is_asked.clear()
            try:
                await self._reload()
            except Exception as error:
                self._report(error)

    async def _reload(self) -> None:
        self._reopen_logs(self._in_force)  # A rotated log needs that even if the rest fails.
        settings, site, use_credentials = await asyncio.to_thread(self._prepared)
        self._reopen_logs(settings)
        self._audit.record("reloaded")
        self._in_force = settings
        self.worker.reload(site)
        use_credentials()
        if fixed := settings.needing_restart(self.first):
            _log.warning("These changes take effect only at a restart: %s.", ", ".join(fixed))
        _log.info("Reloaded the settings, the data and the credentials.")

    def _prepared(self) -> tuple[Settings, Site, Callable[[], None]]:
        settings, use_credentials = self.read(), self.endpoint.reread()
        return settings, settings.site(self.worker.name, self.worker.ledger), use_credentials

    def _reopen_logs(self, settings: Settings) -> None:
        with settings.file.locating():
            logs = settings.groups().reporting.opened(self.standard_error)
        logs.use(self.worker.audit_file)
        self.logs.close()
        self.logs = logs

    def _report(self, error: Exception) -> None:
        text = error.format_message() if isinstance(error, click.ClickException) else str(error)
        is_foreseen = isinstance(error, click.ClickException | FedraError | ValueError | OSError)
        message = "Nothing was reloaded, and the old settings stay in force. %s"
        _log.error(message, text, exc_info=None if is_foreseen else error)
        try:
            self._audit.record("not-reloaded")  # The reason may quote data.
        except OSError as failure:
            _log.error("The audit log cannot be written: %s", failure)

    @property
    def _audit(self) -> Audit:
        return Audit(self.worker.audit_file, None, "this machine")
