"""The TensorFlow backend. TensorFlow itself is imported when something is first compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import attrs

from fedra.backends import options
from fedra.backends.options import Configured, option
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Effect, Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Apply, Block, Loop, slots_for, types_of
from fedra.types import StructType, TensorType

if TYPE_CHECKING:
    from fedra.backends.protocol import Executable
    from fedra.values.columns import Records


@attrs.frozen(kw_only=True, cache_hash=True)
class TensorFlow(Configured):
    """Runs TensorFlow leaves as traced. `fedra backends show tensorflow` has the options."""

    name: ClassVar[str] = "tensorflow"

    device: str | Sequence[str] = option(
        options.DEVICES, ("CPU",), "Where shards run, in turn. Ops that it lacks run on the CPU."
    )
    fuse: bool = option(options.FLAG, True, "Whether to build loops over clients into one graph.")

    def by_device(self) -> dict[str, Self]:
        names = options.devices_named(self.device, _device_count)
        return {name: attrs.evolve(self, device=name) for name in names}

    def devices_present(self) -> list[str]:
        return options.devices_present(_device_count)

    def why_not(self, leaf: Leaf) -> str | None:
        return None if leaf.format == TENSORFLOW_FORMAT else f"it cannot read {leaf.format!r}"

    def compile(self, leaf: Leaf) -> Executable:
        signature = leaf.type_signature
        inputs, outputs = (
            slots_for(signature.parameter or StructType([])),
            slots_for(signature.result),
        )
        from fedra.backends.tensorflow import fusion

        return fusion.compile_block(
            Block(inputs, [Apply(leaf, inputs, outputs)], outputs), self._first_device
        )

    def is_quick(self, leaf: Leaf) -> bool:
        from fedra.backends.tensorflow import quick_graphs

        return quick_graphs.is_quick(leaf.payload)

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        loops = [step for block in stage.blocks for step in block.walk() if isinstance(step, Loop)]
        carried = [slot for loop in loops if loop.initial for slot in loop.outputs]
        carried += stage.state if isinstance(stage, ClientStage) else ()
        if not self.fuse:
            return "it was told not to"
        if stage.effects & (Effect.LOCAL_STATE | Effect.EXTERNAL):
            return "a leaf has variables or tables, or may reach outside the computation"
        if not all(isinstance(type_, TensorType) for type_ in types_of(carried)):
            return "the state of a loop holds a sequence"
        return None

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_block(stage.block, self._first_device)

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_client_stage(stage, example, self._first_device)

    @property
    def _first_device(self) -> str:
        return options.devices_named(self.device, lambda _: 1)[0]


def _device_count(kind: str) -> int:
    """Counts logical devices without listing them, which would fix TensorFlow's settings."""
    import tensorflow as tf

    return sum(
        len(tf.config.get_logical_device_configuration(device) or [device])
        for device in tf.config.get_visible_devices(kind)
    )
