"""The settings that are in force at a worker: what each driver may do, and which data it sees."""

import time
from collections.abc import Mapping

import attrs

from fedra.data.tables.duplicate_ids import ServedTables
from fedra.errors import RefusedError
from fedra.worker.policy import Policy


@attrs.frozen(eq=False)
class Rights:
    """The rules for one driver, and the datasets as it sees them.

    Attributes:
        since: When they were read, by the monotonic clock.
    """

    policy: Policy
    tables: ServedTables
    since: float = attrs.field(factory=time.monotonic)


@attrs.frozen(eq=False)
class Site:
    """All the drivers' rights. A reload replaces it as a whole.

    Attributes:
        general: The rights before any driver's own settings.
        drivers: The rights of some drivers, by the names in their certificates.
        others: Those of any other driver, or None if it has none.
    """

    general: Rights
    drivers: Mapping[str, Rights] = attrs.field(factory=dict)
    others: Rights | None = attrs.Factory(lambda self: self.general, takes_self=True)

    def rights_of(self, driver: str | None) -> Rights:
        rights = self.drivers.get(driver or "", self.others)
        if rights is None:
            raise RefusedError(
                f"This site has given no rights to {driver or 'a driver without a certificate'}. "
                "Ask it to add that to the drivers in its configuration."
            )
        return rights
