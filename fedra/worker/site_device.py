"""The device of a worker, which also has the site's data and its clients' state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedra.backends.registry import BackendSpec
from fedra.data.state.contents import Recall, Remember, key_of
from fedra.data.state.persistent_map import Key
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
        datasets: Mapping[str, Table],
        states: StateStore,
        programs: ProgramMemory | None = None,
        **options: Any,
    ) -> None:
        super().__init__(backends, **options)
        self.tables = datasets if isinstance(datasets, ServedTables) else ServedTables(datasets)
        self._datasets = self.tables
        self._states = states
        self._compiler = Compiler(memory=programs or ProgramMemory(lambda: DEFAULT_MAX_BYTES))

    async def close(self) -> None:
        await super().close()
        self._states.close()

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        if isinstance(function, Recall | Remember | Pin):
            return await self._in_thread(self._states.apply, function, argument, self._key_of)
        return await super()._call(function, argument)

    def _key_of(self, id_: bytes | np.integer) -> Key:
        return key_of(self.tables.without_number(id_))
