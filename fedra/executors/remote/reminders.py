"""Warnings about credentials that need someone's attention, repeated once a day."""

import datetime
import logging
import time

_NOTICE = datetime.timedelta(days=30)
_REPEAT_SECONDS = 24 * 3600


class Reminders:
    """Logs each warning at most once a day, however often it is given."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until: dict[str, float] = {}

    def warn(self, message: str) -> None:
        now = time.monotonic()
        if self._quiet_until.get(message, now) <= now:
            self._quiet_until = {old: end for old, end in self._quiet_until.items() if end > now}
            self._quiet_until[message] = now + _REPEAT_SECONDS
            self._log.warning("%s", message)

    def warn_if_near(self, subject: str, expiry: datetime.datetime, advice: str) -> None:
        left = expiry - datetime.datetime.now(datetime.UTC)
        if left < _NOTICE:
            verb = "expires" if left > datetime.timedelta() else "expired"
            self.warn(f"{subject} {verb} on {expiry:%Y-%m-%d at %H:%M} UTC. {advice}")
