"""Makes a leaf or a whole stage into an executable that plays tapes, on a driver or a worker."""

from collections.abc import Sequence
from typing import Any

from fedra.attributes import cached_property
from fedra.backends.eager import sequences
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.eager.machine import TapeMachine
from fedra.backends.eager.tape import Tape
from fedra.backends.lockstep import Library
from fedra.backends.protocol import Cancellation, Executable
from fedra.planner.lockstep.opened import Opener
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, Loop, types_of
from fedra.types import TensorType
from fedra.values import packing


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


def library_of(engine: Engine, open_leaf: Opener, limits: Limits) -> Library:
    return Library(
        open_leaf,
        lambda stage, _: ClientLoop(stage, engine),
        lambda block: compile_block(block, engine),
        limits,
    )


class ClientLoop:
    """The executable of a client stage, which goes through a shard's clients or groups in turn.

    Its tape takes the run, the shared values, the state, and then the inputs of a client. It gives
    the next state and then the client's outputs.
    """

    def __init__(self, stage: ClientStage, engine: Engine) -> None:
        self._stage, self._engine = stage, engine
        self._shared, self._state = types_of(stage.shared), types_of(stage.state)
        self._inputs, self._outputs = types_of(stage.inputs), types_of(stage.outputs)

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
        *shared, records = arguments
        engine, lanes, run = self._engine, len(self._state), Run(cancellation)
        with engine.running(run):
            before = [run, *_placed(engine, shared, self._shared)]
            start = self._start.player()
            state, fresh, outputs = start(before), start.fresh, []
            for client in sequences.each_in(engine, records, self._inputs):
                cancellation.check()
                play = self._step.player(frozenset(len(before) + at for at in fresh if at < lanes))
                results = play([*before, *state, *client])
                state, fresh = results[:lanes], play.fresh
                outputs.append(list(map(engine.fetch, results[lanes:])))
            totals = [engine.result(x, at in fresh) for at, x in enumerate(state)]
        return [*totals, packing.stack(outputs, self._outputs)]

    @cached_property
    def _start(self) -> Tape:
        machine = TapeMachine(self._engine)
        return machine.finish(self._stage.start.evaluate(machine, self._values(machine), ()))

    @cached_property
    def _step(self) -> Tape:
        machine = TapeMachine(self._engine, self._stage.has_piles)
        values, state = self._values(machine), machine.inputs(self._state)
        values.update(zip(self._stage.inputs, machine.inputs(self._inputs), strict=True))
        return machine.finish(self._stage.step.evaluate(machine, values, state))

    def _values(self, machine: TapeMachine) -> dict[Any, Any]:
        return dict(zip(self._stage.shared, machine.inputs(self._shared), strict=True))


def _placed(engine: Engine, atoms: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return [sequences.placed_atom(engine, x, type_) for x, type_ in zip(atoms, types, strict=True)]
