"""The options that say how a worker reports on itself: its log, its audit log and its metrics."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import IO

import attrs
import click

from fedra.cli.parameters import OUTPUT_FILE, option_group
from fedra.executors.remote.addresses import Address
from fedra.worker.audit import AuditFile

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


@attrs.frozen
class Logs:
    """A worker's logs, once they are open."""

    log: IO[str]
    level: str
    audit: IO[str] | None

    def use(self, audit_file: AuditFile) -> None:
        """Has everything go to these from now on."""
        logging.basicConfig(format=_FORMAT, stream=self.log, force=True)
        logging.getLogger("fedra").setLevel(self.level.upper())
        audit_file.stream = self.audit

    def close(self) -> None:
        for stream in filter(None, (self.log, self.audit)):
            with contextlib.suppress(OSError):  # A full disk must not stop the new logs' use.
                stream.close()


@attrs.frozen
class Reporting:
    audit_log: Path | None
    log_file: Path | None
    log_level: str
    metrics: Address | None

    def check(self) -> None:
        """Checks that the logs could be opened. It makes no file, which might get another owner."""
        for flag, path in {"--audit-log": self.audit_log, "--log-file": self.log_file}.items():
            if path and not os.access(path if path.exists() else path.parent, os.W_OK):
                raise click.BadParameter(f"{path} cannot be written.", param_hint=flag)

    def opened(self, standard_error: int) -> Logs:
        """`standard_error` is a copy of descriptor 2, which is muted while TensorFlow loads."""
        audit = _appended_to(self.audit_log, "--audit-log") if self.audit_log else None
        log = _appended_to(self.log_file, "--log-file") if self.log_file else None
        return Logs(log or _copy_of(standard_error), self.log_level, audit)


def _appended_to(path: Path, flag: str) -> IO[str]:
    if str(path) == "-":
        return _copy_of(sys.stdout.fileno())
    try:
        return path.open("a", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise click.BadParameter(f"{path}: {error.strerror}", param_hint=flag) from None


def _copy_of(descriptor: int) -> IO[str]:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")


def _metrics_address(text: str) -> Address:
    return Address.parse(f"127.0.0.1:{text}" if text.isdigit() else text)


reporting_options = option_group(
    "reporting",
    Reporting,
    click.option(
        "--audit-log",
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        help="Append who ran what on which data, as JSON Lines.",
    ),
    click.option("--log-file", type=OUTPUT_FILE, help="Log here, and not to standard error."),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        help="What to log.",
    ),
    click.option(
        "--metrics",
        type=_metrics_address,
        metavar="[HOST:]PORT",
        help="Serve metrics for Prometheus, on loopback unless a host is given.",
    ),
)
