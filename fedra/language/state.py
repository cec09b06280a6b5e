"""`ClientState`, the driver's handle on values that clients keep from one call to the next."""

import copy
import functools
from typing import Any, Self

import numpy as np

from fedra.data.state.contents import Memory, StateArgument, key_of
from fedra.errors import DataError
from fedra.language import pinning
from fedra.types import CLIENTS, FederatedType, Type, containers, dtypes
from fedra.types.inference import infer_type
from fedra.types.relations import require_assignable
from fedra.values.client_sources import ClientSource
from fedra.values.conversion import to_value
from fedra.values.reading import to_python
from fedra.values.value import Value


class ClientState(ClientSource):
    """A value for each client id that lasts between calls. It is kept where the clients' data is.

    Pass it for a `{T}@CLIENTS` parameter, and each client of the call gets its own value, or
    `default` if it has none yet. A `ClientState` never changes; `updated_by` gives a new one.
    """

    def __init__(self, default: Any) -> None:
        self._default = _Default(default)
        self._memory = Memory()
        self._target: tuple[str | int, ...] | None = None
        self._pin: str | None = None

    def updated_by(self, *path: str | int) -> Self:
        """This state as an argument that also says which `{T}@CLIENTS` result updates it.

        The path has a name or index for each level of the result, and is empty for the whole
        result. That part stays with the clients, and in its place the call returns a new
        `ClientState`.
        """
        argument = copy.copy(self)
        argument._target = path
        return argument

    def release(self) -> None:
        """Lets workers drop what they keep for the file that this state was loaded from."""
        if self._pin is not None:
            pinning.release(self._memory.versions, self._pin)

    @property
    def type_signature(self) -> FederatedType:
        return FederatedType(self._memory.member or self._default.type_signature, CLIENTS)

    def __getitem__(self, client: int | str) -> Any:
        """A copy of one client's value. State that goes with held data cannot be read like this."""
        if self._memory.versions:
            raise DataError("This state is at the workers. Read it with a computation.")
        member = self.type_signature.member
        atoms = self._memory.local.get(key_of(client))
        return to_python(self._default.of_type(member) if atoms is None else Value(member, atoms))

    __iter__ = None  # Every id has a value, so Python's fallback to indexing would never end.

    def __repr__(self) -> str:
        if self._memory.versions:
            return f"<ClientState at {len(self._memory.versions)} workers>"
        return f"<ClientState of {len(self._memory.local)} clients>"

    def _bind(self, member: Type, where: str) -> StateArgument:
        if self._memory.member is not None:
            require_assignable(member, self._memory.member, f"The state in {where}")
        default = self._default.of_type(member, f"The default of {where}")
        successor = functools.partial(self._of, default)
        return StateArgument(self._memory, default, self._target, successor)

    @classmethod
    def _of(cls, default: Value, memory: Memory) -> Self:
        state = cls(default)
        state._memory = memory
        return state


class _Default:
    """The value of a client that has none of its own.

    It may be as large as a model, so it is copied, converted and hashed only once.
    """

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Value):
            # Python's own numbers have no dtype until a call gives them one.
            given = to_value(given) if _is_all_arrays(given) else copy.deepcopy(given)
        self._given = given
        self._converted = self._given if isinstance(self._given, Value) else None

    @property
    def type_signature(self) -> Type:
        if isinstance(self._given, Value):
            return self._given.type_signature
        return infer_type(self._given, "The default")

    def of_type(self, member: Type, name: str = "The default") -> Value:
        value = self._converted
        if value is None or value.type_signature != member:
            given = to_python(self._given) if isinstance(self._given, Value) else self._given
            value = to_value(given, member, name=name)
        elif value.type_signature.containers != member.containers:
            value = value.with_equal_type(member)
        self._converted = value
        return value


def _is_all_arrays(given: Any) -> bool:
    if type(given) is np.ndarray:
        return dtypes.is_numeric(given.dtype)
    fields = containers.fields_of(given)
    return bool(fields) and all(_is_all_arrays(field) for _, field in fields or ())
