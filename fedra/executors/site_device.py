"""The device of a worker, which also has the site's data and its clients' state."""

from collections.abc import Mapping
from typing import Any

from fedra.backends.registry import BackendSpec
from fedra.data.state import Recall, Remember
from fedra.data.table import Table
from fedra.data.values import Value
from fedra.data.versions import Pin
from fedra.executors.device import DeviceExecutor
from fedra.executors.protocol import Callee
from fedra.executors.state_store import StateStore


class SiteDevice(DeviceExecutor):
    def __init__(
        self,
        backends: BackendSpec,
        *,
        datasets: Mapping[str, Table],
        states: StateStore,
        **options: Any,
    ) -> None:
        super().__init__(backends, **options)
        self._datasets = datasets
        self._states = states

    async def close(self) -> None:
        await super().close()
        self._states.close()

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        if isinstance(function, Recall | Remember | Pin):
            return await self._in_thread(self._states.apply, function, argument)
        return await super()._call(function, argument)
