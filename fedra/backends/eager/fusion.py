"""Makes a leaf or a whole stage into an executable that plays tapes, on a driver or a worker."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.arrays import batching
from fedra.arrays import namespace as xp
from fedra.arrays.array import trace
from fedra.arrays.graph import Graph
from fedra.attributes import cached_property
from fedra.backends.eager import lockstep, sequences
from fedra.backends.eager.engine import Engine, Run, Variable
from fedra.backends.eager.machine import TapeMachine
from fedra.backends.eager.tape import Tape
from fedra.backends.protocol import Cancellation, Executable
from fedra.errors import OutOfMemoryError
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, Loop, types_of
from fedra.types import TensorType, dtypes
from fedra.values import packing
from fedra.values.columns import Records, Stacked, longest_batch

_REDUCTIONS = {"sum": (xp.sum, xp.add), "min": (xp.min, xp.minimum), "max": (xp.max, xp.maximum)}


def why_not_fuse(stage: ServerStage | ClientStage) -> str | None:
    loops = [step for block in stage.blocks for step in block.walk() if isinstance(step, Loop)]
    given = [slot for block in (*stage.blocks, *(x.body for x in loops)) for slot in block.results]
    if not all(isinstance(type_, TensorType) for type_ in types_of(given)):
        return "the stage or one of its loops gives a sequence"
    return None


def compile_block(block: Block, engine: Engine) -> Executable:
    types, machine = types_of(block.parameters), TapeMachine(engine)
    with engine.running(Run(Cancellation())):  # Constants are worked out now.
        play = machine.finish(block.evaluate(machine, {}, machine.inputs(types))).player()

    def execute(arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
        run = Run(cancellation)
        with engine.running(run):
            results = play([run, *_placed(engine, arguments, types)])
            return [engine.result(x, at in play.fresh) for at, x in enumerate(results)]

    return execute


class ClientLoop:
    """The executable of a client stage, which goes through a shard in groups or one by one.

    Each tape takes the run, the shared values, the state, and then the inputs of the clients. It
    gives the next state and then their outputs.
    """

    def __init__(self, stage: ClientStage, engine: Engine) -> None:
        self._stage, self._engine = stage, engine
        self._shared, self._state = types_of(stage.shared), types_of(stage.state)
        self._inputs, self._outputs = types_of(stage.inputs), types_of(stage.outputs)
        self._group_size = functools.lru_cache(
            functools.partial(lockstep.group_size, stage, engine)
        )
        # Each time that a group does not fit in memory, this is halved.
        self._largest_group = 2**31

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
        *shared, records = arguments
        while True:
            size = 1
            if records.count >= lockstep.LEAST_GROUP:
                size = self._group_size(longest_batch(records))
                size = min(size, records.count, self._largest_group)
            try:
                return self._run(shared, records, size, Run(cancellation))
            except OutOfMemoryError:
                if size < lockstep.LEAST_GROUP:
                    raise
                self._largest_group = size // 2

    def _run(self, shared: Sequence[Any], records: Records, size: int, run: Run) -> list[Any]:
        engine, lanes = self._engine, len(self._state)
        with engine.running(run):
            placed = _placed(engine, shared, self._shared)
            clients = sequences.placed(engine, records, self._inputs)
            start = self._start.player()
            state, fresh = start([run, *placed]), start.fresh
            outputs: list[tuple[Any, list[np.ndarray]]] = []
            for positions in lockstep.groups(records, size):
                run.cancellation.check()
                if isinstance(positions, int):
                    tape, before = self._alone, [run, *placed]
                else:
                    tape, before = self._together, [run, engine.place(positions), *placed]
                play = tape.player(frozenset(len(before) + at for at in fresh if at < lanes))
                results = play([*before, *state, *clients.at(positions)])
                state, fresh = results[:lanes], play.fresh
                outputs.append((positions, list(map(engine.fetch, results[lanes:]))))
            totals = [engine.result(x, at in fresh) for at, x in enumerate(state)]
        return [*totals, self._records_of(outputs, records.count)]

    def _records_of(self, outputs: list[tuple[Any, list[np.ndarray]]], count: int) -> Records:
        """Puts the outputs of groups and of single clients back in the order of the shard."""
        if not self._outputs:
            return Records(count, ())
        types: list[Any] = self._outputs
        if all(type_.static_shape is not None for type_ in types):
            tables = [np.empty((count, *t.shape), dtypes.storage_of(t.dtype)) for t in types]
            for positions, tensors in outputs:
                for table, tensor in zip(tables, tensors, strict=True):
                    table[positions, ...] = tensor
            return Records(count, [Stacked(table, np.arange(count)) for table in tables])
        rows: list[Any] = [None] * count
        for positions, tensors in outputs:
            if isinstance(positions, int):
                rows[positions] = tensors
            else:
                for place, position in enumerate(positions.tolist()):
                    rows[position] = [tensor[place, ...] for tensor in tensors]
        return packing.stack(rows, types)

    @cached_property
    def _start(self) -> Tape:
        machine = TapeMachine(self._engine)
        return machine.finish(self._stage.start.evaluate(machine, self._values(machine), ()))

    @cached_property
    def _alone(self) -> Tape:
        machine = TapeMachine(self._engine)
        values, state = self._values(machine), machine.inputs(self._state)
        values.update(zip(self._stage.inputs, machine.inputs(self._inputs), strict=True))
        return machine.finish(self._stage.step.evaluate(machine, values, state))

    @cached_property
    def _together(self) -> Tape:
        """Each client is added to an empty state of its own, and those are then reduced to one."""
        stage, machine = self._stage, TapeMachine(self._engine, is_for_group=True)
        values, state = self._values(machine), machine.inputs(self._state)
        values.update(zip(stage.inputs, machine.inputs(self._inputs, True), strict=True))
        results = stage.step.evaluate(machine, values, stage.start.evaluate(machine, values, ()))
        results = machine.for_each_client(results, self._state + self._outputs)
        combiners = [str(fold.combiner) for fold in stage.folds for _ in fold.outputs]
        for lane, (combiner, type_) in enumerate(zip(combiners, self._state, strict=True)):
            each = Variable(results[lane].register)
            (results[lane],) = machine.compute(_combining(combiner, type_), [state[lane], each])
        return machine.finish(results)

    def _values(self, machine: TapeMachine) -> dict[Any, Any]:
        return dict(zip(self._stage.shared, machine.inputs(self._shared), strict=True))


def _placed(engine: Engine, atoms: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return [sequences.placed_atom(engine, x, type_) for x, type_ in zip(atoms, types, strict=True)]


def _combining(combiner: str, lane: Any) -> Graph:
    """A graph from a lane of the state, and that lane of each client in a group, to the next."""
    reduce, combine = _REDUCTIONS[combiner]
    types = [lane, batching.batched_type(lane)]
    return trace(lambda total, each: [combine(total, reduce(each, axis=0))], types)
