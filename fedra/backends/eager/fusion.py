"""Makes a leaf or a whole stage into an executable that plays tapes, on a driver or a worker."""

from collections.abc import Sequence
from typing import Any

from fedra.backends.eager import sequences
from fedra.backends.eager.client_loop import ClientLoop
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.eager.machine import TapeMachine
from fedra.backends.lockstep import Library
from fedra.backends.protocol import Cancellation, Executable
from fedra.planner.lockstep.opened import Opener
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, Loop, types_of
from fedra.types import TensorType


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
            results = play([run, *sequences.placed_atoms(engine, arguments, types)])
            return [engine.result(x, at in play.fresh) for at, x in enumerate(results)]

    return execute


def library_of(engine: Engine, open_leaf: Opener, limits: Limits) -> Library:
    return Library(
        open_leaf,
        lambda stage, _: ClientLoop(stage, engine),
        lambda block: compile_block(block, engine),
        limits,
    )
