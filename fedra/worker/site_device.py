"""The device of a worker, which also has the site's data and its clients' state."""

from collections.abc import Mapping
from typing import Any

from fedra.backends.registry import BackendSpec
from fedra.data.site_functions.base import SiteFunction
from fedra.data.state.contents import Recall, Remember, key_of
from fedra.data.state.versions import Pin
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.data.tables.table import Table
from fedra.executors.device.compilation import Compiler
from fedra.executors.device.executor import DeviceExecutor
from fedra.executors.device.program_memory import DEFAULT_MAX_BYTES, ProgramMemory
from fedra.executors.protocol import Callee
from fedra.values.value import Value
from fedra.worker.state_store import StateStore


class SiteDevice(DeviceExecutor):
    """A device that can also read a site's datasets, and keep its clients' state."""

    def __init__(
        self,
        backends: BackendSpec,
        *,
        states: StateStore,
        datasets: Mapping[str, Table] | None = None,
        programs: ProgramMemory | None = None,
        **options: Any,
    ) -> None:
        super().__init__(backends, **options)
        self._tables = ServedTables(datasets or {})
        self._states = states
        self._compiler = Compiler(memory=programs or ProgramMemory(lambda: DEFAULT_MAX_BYTES))

    async def close(self) -> None:
        await super().close()
        self._states.close()

    async def call_on(
        self, tables: ServedTables, function: Callee, argument: Value | None
    ) -> Value:
        """Makes a call for which the site's datasets are `tables`."""
        if isinstance(function, Recall | Remember | Pin):
            return await self._in_thread(
                self._states.apply, function, argument, lambda id_: key_of(tables.own_id(id_))
            )
        if isinstance(function, SiteFunction):
            return await self._call_site_function(function, argument, tables)
        return await super()._call(function, argument)

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        return await self.call_on(self._tables, function, argument)
