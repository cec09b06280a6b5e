"""`ClientState`: a value at each client that lasts between calls."""

import copy
import secrets
from typing import Any, Self

from fedra.data.conversion import to_value
from fedra.data.reading import to_python
from fedra.data.sources import ClientSource
from fedra.data.state import BoundState, Memory, Pin
from fedra.data.values import Value
from fedra.errors import DataError
from fedra.language import calling
from fedra.types import CLIENTS, FederatedType, Type
from fedra.types.inference import infer_type
from fedra.types.relations import require_assignable


class ClientState(ClientSource):
    """What each client remembers, by its id. It is kept where the clients' data is.

    Pass it for a `{T}@CLIENTS` parameter, and each client of the call gets its own value, or else
    `default`. It never changes: see `updated_by`.
    """

    def __init__(self, default: Any) -> None:
        self._default = copy.deepcopy(default)
        self._memory = Memory()
        self._target: tuple[str | int, ...] | None = None
        self._pin: str | None = None

    def updated_by(self, *path: str | int) -> Self:
        """An argument that also names the `{T}@CLIENTS` part of the result that updates this state.

        The path has a name or index for each level of the result, and is empty for all of it. That
        part stays with the clients, and in its place the result has a new `ClientState`.
        """
        argument = copy.copy(self)
        argument._target = path
        return argument

    def release(self) -> None:
        """Lets workers drop what they keep for the file that this state was loaded from."""
        if self._pin is not None:
            self._set_pin(self._pin, is_kept=False)

    @property
    def type_signature(self) -> FederatedType:
        return FederatedType(
            self._memory.member or infer_type(self._default, "The default"), CLIENTS
        )

    def __getitem__(self, client: int | str) -> Any:
        """A copy of one client's value. State that goes with held data cannot be read like this."""
        if self._memory.versions:
            raise DataError("This state is at the workers. Read it with a computation.")
        member = self.type_signature.member
        atoms = self._memory.local.get(client)
        return to_python(to_value(self._default, member) if atoms is None else Value(member, atoms))

    __iter__ = None  # Every id has a value, so Python's fallback to indexing would never end.

    def __repr__(self) -> str:
        memory = self._memory
        return (
            f"<ClientState at {len(memory.versions)} workers>"
            if memory.versions
            else f"<ClientState of {len(memory.local)} clients>"
        )

    def _bind(self, member: Type, where: str) -> BoundState:
        if self._memory.member is not None:
            require_assignable(member, self._memory.member, f"The state in {where}")
        default = to_value(self._default, member, name=f"The default of {where}")
        return BoundState(self._memory, default, self._target, self._with_memory)

    def _with_memory(self, memory: Memory) -> Self:
        successor = copy.copy(self)
        successor._memory, successor._target, successor._pin = memory, None, None
        return successor

    def _new_pin(self) -> str:
        """Has workers keep this state until a state that is loaded with the pin is released."""
        pin = secrets.token_hex(16) if self._memory.versions else ""
        self._set_pin(pin, is_kept=True)
        return pin

    def _set_pin(self, pin: str, is_kept: bool) -> None:
        pins = {
            worker: Pin(version.token, pin, is_kept)
            for worker, version in self._memory.versions.items()
        }
        if pins:
            calling.ask_workers("ClientState", pins.get, required=pins)
