"""Plays the tapes of a client stage for each client of a shard, on a driver or a worker."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fedra.attributes import cached_property
from fedra.backends.eager import sequences
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.eager.machine import TapeMachine
from fedra.backends.eager.tape import Tape
from fedra.backends.protocol import Cancellation
from fedra.backends.quick_sums import quick_sums
from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, Slots, types_of
from fedra.values import packing


class _State(NamedTuple):
    """The lanes of the partial aggregates, and the positions of those that may be written over."""

    lanes: Sequence[Any] = ()
    fresh: frozenset[int] = frozenset()

    def beside(self, other: "_State") -> "_State":
        later = {len(self.lanes) + at for at in other.fresh}
        return _State([*self.lanes, *other.lanes], self.fresh | later)


# Plays a tape on a state, and on a client if there is one. Gives the next state.
_Advance = Callable[..., _State]
_Clients = Iterator[list[Any]]


class ClientLoop:
    """The executable of a client stage, which goes through a shard's clients or groups in turn.

    Each of its tapes takes the run, the shared values, a state, and then any inputs of a client. It
    gives the next state and then any outputs of the client.
    """

    def __init__(self, stage: ClientStage, engine: Engine) -> None:
        self._stage, self._engine = stage, engine
        self._shared, self._inputs = types_of(stage.shared), types_of(stage.inputs)
        self._outputs = types_of(stage.outputs)
        self._quick = quick_sums(stage) if engine.sums_quickly else None

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
        if self._quick is not None:
            results = self._run(self._summing_quickly, arguments, cancellation)
            if self._quick.can_be_trusted(results):
                return results
        return self._run(self._one_by_one, arguments, cancellation)

    def _run(
        self,
        loop: Callable[[_Advance, _State, _Clients], _State],
        arguments: Sequence[Any],
        cancellation: Cancellation,
    ) -> list[Any]:
        *shared, records = arguments
        engine, width, run = self._engine, len(self._stage.state), Run(cancellation)
        outputs: list[list[Any]] = []

        def advance(tape: Tape, state: _State, client: Sequence[Any] | None = None) -> _State:
            cancellation.check()
            play = tape.player(frozenset(len(before) + at for at in state.fresh))
            results = play([*before, *state.lanes, *(client or ())])
            if client is not None:
                outputs.append(list(map(engine.fetch, results[width:])))
            return _State(results[:width], frozenset(at for at in play.fresh if at < width))

        with engine.running(run):
            before = [run, *sequences.placed_atoms(engine, shared, self._shared)]
            clients = iter(sequences.each_in(engine, records, self._inputs))
            state = loop(advance, advance(self._start, _State()), clients)
            totals = [engine.result(x, at in state.fresh) for at, x in enumerate(state.lanes)]
        return [*totals, packing.stack(outputs, self._outputs)]

    def _one_by_one(self, advance: _Advance, state: _State, clients: _Clients) -> _State:
        for client in clients:
            state = advance(self._step, state, client)
        return state

    def _summing_quickly(self, advance: _Advance, state: _State, clients: _Clients) -> _State:
        for first in clients:
            begin, step, end = self._quick_tapes
            narrow = self._owned(advance(begin, state))
            for client in itertools.chain([first], itertools.islice(clients, RUN_LENGTH - 1)):
                narrow = advance(step, narrow, client)
            state = advance(end, state.beside(narrow))
        return state

    def _owned(self, state: _State) -> _State:
        """A state that may be written over, so that one recording serves the first client too."""
        lanes = [
            x if at in state.fresh else self._engine.copy(x) for at, x in enumerate(state.lanes)
        ]
        return _State(lanes, frozenset(range(len(lanes))))

    @cached_property
    def _start(self) -> Tape:
        return self._tape_of(self._stage.start)

    @cached_property
    def _step(self) -> Tape:
        return self._tape_of(self._stage.step, self._stage.inputs)

    @cached_property
    def _quick_tapes(self) -> tuple[Tape, Tape, Tape]:
        assert self._quick is not None
        _, begin, step, end = self._quick
        return self._tape_of(begin), self._tape_of(step, self._stage.inputs), self._tape_of(end)

    def _tape_of(self, block: Block, inputs: Slots = ()) -> Tape:
        machine = TapeMachine(self._engine, self._stage.has_piles)
        values = dict(zip(self._stage.shared, machine.inputs(self._shared), strict=True))
        state = machine.inputs(types_of(block.parameters))
        values.update(zip(inputs, machine.inputs(types_of(inputs)), strict=True))
        return machine.finish(block.evaluate(machine, values, state))
