"""The TensorFlow backend, on a driver or a worker.

TensorFlow itself is imported when something is first compiled.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import attrs

from fedra.backends import options
from fedra.backends.eager.fusion import compile_block
from fedra.backends.lockstep import Library, Lockstep
from fedra.backends.numpy.engine import NumPyEngine
from fedra.backends.options import Configured, option
from fedra.backends.protocol import Executable
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Effect, Leaf
from fedra.planner.lockstep.explaining import WeightExplanation, explained
from fedra.planner.lockstep.opened import Opened
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, Loop, is_quick, types_of
from fedra.types import TensorType
from fedra.values.columns import Records

_LIMITS = Limits(group_bytes=2**24, least_steps=512, op_bytes=2**14)


@attrs.frozen(kw_only=True, cache_hash=True)
class TensorFlow(Configured):
    """The backend that runs TensorFlow leaves as they were traced.

    `fedra backends show tensorflow` lists its options.
    """

    name: ClassVar[str] = "tensorflow"

    device: str | Sequence[str] = option(
        options.DEVICES, ("CPU",), "Where shards run, in turn. Ops that it lacks run on the CPU."
    )
    fuse: bool = option(options.FLAG, True, "Whether to build loops over clients into one graph.")
    lockstep: bool = options.lockstep_option()

    def by_device(self) -> dict[str, Self]:
        names = options.devices_named(self.device, _device_count)
        return {name: attrs.evolve(self, device=name) for name in names}

    def devices_present(self) -> list[str]:
        return options.devices_present(_device_count)

    def why_not(self, leaf: Leaf) -> str | None:
        is_known = leaf.format in (TENSORFLOW_FORMAT, ARRAY_FORMAT)
        return None if is_known else f"it cannot read {leaf.format!r}"

    def compile(self, leaf: Leaf) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_block(Block.of_leaf(leaf), self._first_device)

    def is_quick(self, leaf: Leaf) -> bool:
        from fedra.backends.tensorflow import quick_graphs

        if leaf.format == ARRAY_FORMAT:
            return is_quick(array_graphs.runnable(leaf))
        return quick_graphs.is_quick(leaf.payload)

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        if not self.fuse:
            return "its option fuse is false"
        if stage.effects & (Effect.LOCAL_STATE | Effect.EXTERNAL):
            return "a leaf has variables or tables, or may reach outside the computation"
        loops = [step for block in stage.blocks for step in block.walk() if isinstance(step, Loop)]
        carried = [slot for loop in loops if loop.initial for slot in loop.outputs]
        if isinstance(stage, ClientStage):
            carried += stage.state
        if not all(isinstance(type_, TensorType) for type_ in types_of(carried)):
            return "the state of a loop holds a sequence"
        return None

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_block(stage.block, self._first_device)

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        from fedra.backends.tensorflow import fusion

        compile_stage = functools.partial(fusion.compile_client_stage, device=self._first_device)
        if not self.lockstep:
            return compile_stage(stage, example)
        in_numpy = functools.partial(compile_block, engine=NumPyEngine())
        return Lockstep(stage, Library(self._open_leaf, compile_stage, in_numpy, _LIMITS))

    def explain_lockstep(self, stage: ClientStage) -> tuple[WeightExplanation, ...]:
        return explained(stage, self._open_leaf, _LIMITS)

    def _open_leaf(self, leaf: Leaf) -> Opened:
        from fedra.backends.tensorflow import opening

        return opening.opened(leaf)

    @property
    def _first_device(self) -> str:
        return options.devices_named(self.device, lambda _: 1)[0]


def _device_count(kind: str) -> int:
    """Counts logical devices without listing them, as that would freeze TensorFlow's settings."""
    import tensorflow as tf

    return sum(
        len(tf.config.get_logical_device_configuration(device) or [device])
        for device in tf.config.get_visible_devices(kind)
    )
