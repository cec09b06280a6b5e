"""Tapes: flat lists of calls to an array library, which a driver or a worker plays many times.

A tape leaves out calls whose results are unused, lets each value go after its last use, and writes
a large result over an operand that nothing needs any more.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import attrs

_UNKNOWN: Any = object()


@attrs.define(eq=False)
class Register:
    """One value on a tape.

    Attributes:
        value: The value itself, if it is a constant.
        sources: The registers whose memory it may share.
        is_writable: Whether it can be written over if they can. A broadcast view cannot.
    """

    value: Any = _UNKNOWN
    sources: tuple[Register, ...] = ()
    is_writable: bool = True

    @property
    def is_constant(self) -> bool:
        return self.value is not _UNKNOWN


class _Call(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Register, ...]
    outputs: Register | tuple[Register, ...]
    has_effect: bool
    overwrites: tuple[int, ...]

    @property
    def registers(self) -> tuple[Register, ...]:
        return (self.outputs,) if isinstance(self.outputs, Register) else self.outputs


class Tape:
    """A list of calls, which is first written and then played.

    Attributes:
        inputs: The registers that arguments go to. A register of another tape that is used here is
            added to them, so a loop's body can read the values around it.
    """

    def __init__(self) -> None:
        self.inputs: list[Register] = []
        self._own: set[Register] = set()
        self._calls: list[_Call] = []
        self._results: Sequence[Register] = ()
        self._players: dict[frozenset[int], Player] = {}

    def input(self, register: Register | None = None) -> Register:
        self.inputs.append(register or Register())
        self._own.add(self.inputs[-1])
        return self.inputs[-1]

    def call(
        self,
        function: Callable[..., Any],
        operands: Sequence[Register],
        outputs: Any = None,
        *,
        has_effect: bool = False,
        overwrites: Sequence[int] = (),
    ) -> Any:
        """Adds a call, and returns its outputs.

        Args:
            outputs: A register, or a tuple of them if the function gives several values. By
                default, one for a value in new memory.
            overwrites: The positions of the operands that the function can take as its `out`.
        """
        call = _Call(function, self._used(operands), outputs, has_effect, tuple(overwrites))
        if outputs is None:
            call = call._replace(outputs=Register())
        self._calls.append(call)
        self._own.update(call.registers)
        return call.outputs

    def finish(self, results: Sequence[Register]) -> Tape:
        self._results = self._used(results)
        needed, kept = set(results), []
        for call in reversed(self._calls):
            if call.has_effect or not needed.isdisjoint(call.registers):
                kept.append(call)
                needed.update(call.operands)
        self._calls = kept[::-1]
        return self

    @property
    def has_effect(self) -> bool:
        return any(call.has_effect for call in self._calls)

    def player(self, donated: frozenset[int] = frozenset()) -> Player:
        """A function that plays the tape, and may write over the arguments at these positions."""
        if donated not in self._players:
            self._players[donated] = Player(self.inputs, self._calls, self._results, donated)
        return self._players[donated]

    def _used(self, registers: Sequence[Register]) -> tuple[Register, ...]:
        for register in registers:
            if register not in self._own and not register.is_constant:
                self.input(register)
        return tuple(registers)


class Player:
    """A tape in the form that is quickest to play. Any number of threads may call it at once.

    Attributes:
        fresh: The positions of the results that share no memory with anything else.
    """

    def __init__(
        self,
        inputs: Sequence[Register],
        calls: Sequence[_Call],
        results: Sequence[Register],
        donated: Collection[int],
    ) -> None:
        memory = _Memory(inputs, calls, results, donated)
        written = [*inputs, *(register for call in calls for register in call.registers)]
        read = [*(register for call in calls for register in call.operands), *results]
        places = {register: at for at, register in enumerate(dict.fromkeys(written + read))}
        self._rest = [x.value if x.is_constant else None for x in list(places)[len(inputs) :]]
        self._steps = []
        for number, call in enumerate(calls):
            function, target = call.function, memory.operand_to_overwrite(number, call)
            if target is not None:
                function = _writing_over(function, target)
            first = places[call.registers[0]] if call.registers else 0
            is_single = isinstance(call.outputs, Register)
            where = first if is_single else slice(first, first + len(call.registers))
            used = dict.fromkeys(call.operands + call.registers)
            finished = [places[x] for x in used if memory.last_use.get(x, number) == number]
            self._steps.append((function, _getter(places, call.operands), where, finished))
        self._results = _getter(places, results)
        self.fresh = memory.fresh(results)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        frame = [*arguments, *self._rest]
        for function, operands, where, finished in self._steps:
            frame[where] = function(*operands(frame))
            for place in finished:
                frame[place] = None
        return self._results(frame)


class _Memory:
    """An account of which registers of a tape share memory, and until when each is needed."""

    def __init__(
        self,
        inputs: Sequence[Register],
        calls: Sequence[_Call],
        results: Sequence[Register],
        donated: Collection[int],
    ) -> None:
        self.last_use = {x: number for number, call in enumerate(calls) for x in call.operands}
        self.last_use.update(dict.fromkeys(results, len(calls)))
        # For each register, those that allocated the memory which it may be in. A view is not among
        # its own, or else a chain of n views would take room in proportion to n squared.
        self._owners = {register: frozenset([register]) for register in inputs}
        self._writable = {inputs[position] for position in donated}
        for register in (x for call in calls for x in call.registers):
            shared = [self._owners_of(source) for source in register.sources]
            self._owners[register] = frozenset().union(*shared) or frozenset([register])
            if register.is_writable and self._writable.issuperset(register.sources):
                self._writable.add(register)
        self._needed_until: dict[Register, int] = {}
        for register, last in self.last_use.items():
            for owner in self._owners_of(register):
                self._needed_until[owner] = max(last, self._needed_until.get(owner, last))

    def operand_to_overwrite(self, number: int, call: _Call) -> int | None:
        for position in call.overwrites:
            target = call.operands[position]
            owners = self._owners_of(target)
            others = (self._owners_of(x) for x in call.operands if x is not target)
            if (
                target in self._writable
                and all(self._needed_until[owner] == number for owner in owners)
                and all(map(owners.isdisjoint, others))
            ):
                return position
        return None

    def fresh(self, results: Sequence[Register]) -> frozenset[int]:
        uses: dict[Register, int] = {}
        for owner in (owner for result in results for owner in self._owners_of(result)):
            uses[owner] = uses.get(owner, 0) + 1
        return frozenset(
            position
            for position, result in enumerate(results)
            if result in self._writable and all(uses[x] == 1 for x in self._owners_of(result))
        )

    def _owners_of(self, register: Register) -> frozenset[Register]:
        return self._owners.get(register, frozenset())


def _getter(places: dict[Register, int], registers: Sequence[Register]) -> Callable[..., Any]:
    """A function from a frame to the values of some registers."""
    wanted = [places[register] for register in registers]
    if len(wanted) > 1:
        return operator.itemgetter(*wanted)
    return operator.itemgetter(slice(wanted[0], wanted[0] + 1) if wanted else slice(0))


def _writing_over(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        target = operands[position]
        shape = target.shape
        for other in operands:
            # An unknown size may turn out to be 1, and be broadcast to a larger result.
            if other.shape != shape and not _broadcasts_to(other.shape, shape):
                return function(*operands)
        return function(*operands, out=target)

    return call


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
