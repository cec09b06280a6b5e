"""Tapes: flat lists of calls to an array library, which a driver or a worker plays many times.

A tape leaves out calls whose results are unused, lets each value go after its last use, and writes
a large result over an operand that nothing needs any more.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

# A function from the values that some calls need to those that they give.
Play = Callable[[Sequence[Any]], Sequence[Any]]
# Gives a quicker function with the same results. It is told the positions of the piles.
Shortcut = Callable[[Play, Collection[int]], Play]

_UNKNOWN: Any = object()


@attrs.define(eq=False)
class Register:
    """One value on a tape.

    Attributes:
        value: The value itself, if it is a constant.
        sources: The registers whose memory it may share.
        is_writable: Whether it can be written over if they can. A broadcast view cannot.
        factors: The two matrices whose product it is, if it is known to be one.
        is_pile: Whether it is a factor of a weight, to which each step adds rows.
    """

    value: Any = _UNKNOWN
    sources: tuple[Register, ...] = ()
    is_writable: bool = True
    factors: tuple[Register, ...] = ()
    is_pile: bool = False

    @property
    def is_constant(self) -> bool:
        return self.value is not _UNKNOWN


class _Call(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Register, ...]
    outputs: Register | tuple[Register, ...]
    has_effect: bool
    overwrites: tuple[int, ...]
    may_broadcast: bool
    is_loop: bool

    @property
    def registers(self) -> tuple[Register, ...]:
        return (self.outputs,) if isinstance(self.outputs, Register) else self.outputs


class Tape:
    """A list of calls, which is first written and then played.

    Args:
        shortcut: Is applied to each stretch of calls with no loop among them.

    Attributes:
        inputs: The registers that arguments go to. A register of another tape that is used here is
            added to them, so a loop's body can read the values around it.
    """

    def __init__(self, shortcut: Shortcut | None = None) -> None:
        self._shortcut = shortcut
        self.inputs: list[Register] = []
        self._own: set[Register] = set()
        self._calls: list[_Call] = []
        self._results: Sequence[Register] = ()
        self._players: dict[frozenset[int], Player] = {}
        # Players that write over the same operands share their shortcuts, which take time to make.
        self._shortened: dict[tuple[int | None, ...], list[_Call]] = {}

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
        may_broadcast: bool = True,
        is_loop: bool = False,
    ) -> Any:
        """Adds a call, and returns its outputs.

        Args:
            outputs: A register, or a tuple of them if the function gives several values. By
                default, one for a value in new memory.
            overwrites: The positions of the operands that the function can take as its `out`.
            may_broadcast: Whether the result may turn out to be larger than such an operand.
        """
        used = self._used(operands)
        call = _Call(function, used, outputs, has_effect, tuple(overwrites), may_broadcast, is_loop)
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

    def is_flat(self, most_calls: int) -> bool:
        """Whether it has no loop, and no more than some number of calls."""
        return len(self._calls) <= most_calls and not any(call.is_loop for call in self._calls)

    def fresh(self) -> frozenset[int]:
        """The positions of the results that share no memory with anything else."""
        return _Memory(self.inputs, self._calls, self._results, ()).fresh(self._results)

    def player(self, donated: frozenset[int] = frozenset()) -> Player:
        """A function that plays the tape, and may write over the arguments at these positions."""
        if donated not in self._players:
            self._players[donated] = self._new_player(donated, self._shortcut)
        return self._players[donated]

    def plain_player(self, donated: frozenset[int]) -> Player:
        """Like `player`, but without the shortcut."""
        return self._new_player(donated, None)

    def _new_player(self, donated: frozenset[int], shortcut: Shortcut | None) -> Player:
        memory = _Memory(self.inputs, self._calls, self._results, donated)
        targets = tuple(itertools.starmap(memory.spare_operand, enumerate(self._calls)))
        calls = list(map(_in_place, self._calls, targets))
        if shortcut is not None:
            stretches = list(_in_stretches(calls, memory.last_use, shortcut))
            calls = self._shortened.setdefault(targets, stretches)
        return Player(self.inputs, calls, self._results, memory.fresh(self._results))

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
        fresh: frozenset[int] = frozenset(),
    ) -> None:
        last_use = _last_uses(calls, results)
        written = [*inputs, *(register for call in calls for register in call.registers)]
        read = [*(register for call in calls for register in call.operands), *results]
        places = {register: at for at, register in enumerate(dict.fromkeys(written + read))}
        self._rest = [x.value if x.is_constant else None for x in list(places)[len(inputs) :]]
        self._steps = []
        for number, call in enumerate(calls):
            first = places[call.registers[0]] if call.registers else 0
            is_single = isinstance(call.outputs, Register)
            where = first if is_single else slice(first, first + len(call.registers))
            used = dict.fromkeys(call.operands + call.registers)
            finished = [places[x] for x in used if last_use.get(x, number) == number]
            self._steps.append((call.function, _getter(places, call.operands), where, finished))
        self._results = _getter(places, results)
        self.fresh = fresh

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
        self.last_use = _last_uses(calls, results)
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

    def spare_operand(self, number: int, call: _Call) -> int | None:
        """The position of an operand that a call may write over, as nothing needs it afterwards."""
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


def _last_uses(calls: Sequence[_Call], results: Sequence[Register]) -> dict[Register, int]:
    last_use = {x: number for number, call in enumerate(calls) for x in call.operands}
    return last_use | dict.fromkeys(results, len(calls))


def _in_stretches(
    calls: Sequence[_Call], last_use: Mapping[Register, int], shortcut: Shortcut
) -> Iterator[_Call]:
    """The loops among some calls, and a single call for each stretch between them."""
    end = 0
    for is_loop, group in itertools.groupby(calls, operator.attrgetter("is_loop")):
        stretch = list(group)
        end += len(stretch)
        if is_loop:
            yield from stretch
            continue
        made = dict.fromkeys(x for call in stretch for x in call.registers)
        read = dict.fromkeys(x for call in stretch for x in call.operands)
        inputs = tuple(x for x in read if x not in made and not x.is_constant)
        outputs = tuple(x for x in made if last_use.get(x, -1) >= end)
        piles = {at for at, x in enumerate(inputs) if x.is_pile}
        play = shortcut(Player(inputs, stretch, outputs), piles)
        function = functools.partial(_with_operands, play)
        yield stretch[0]._replace(function=function, operands=inputs, outputs=outputs)


def _with_operands(play: Play, *operands: Any) -> Sequence[Any]:
    return play(operands)


def _getter(places: dict[Register, int], registers: Sequence[Register]) -> Callable[..., Any]:
    """A function from a frame to the values of some registers."""
    wanted = [places[register] for register in registers]
    if len(wanted) > 1:
        return operator.itemgetter(*wanted)
    return operator.itemgetter(slice(wanted[0], wanted[0] + 1) if wanted else slice(0))


def _in_place(call: _Call, position: int | None) -> _Call:
    if position is None:
        return call
    write = _writing_over_if_it_fits if call.may_broadcast else _writing_over
    return call._replace(function=write(call.function, position))


def _writing_over(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    return lambda *operands: function(*operands, out=operands[position])


def _writing_over_if_it_fits(function: Callable[..., Any], position: int) -> Callable[..., Any]:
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
