"""The TensorFlow backend. TensorFlow itself is imported when something is first compiled."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, ClassVar

import attrs

from fedra.errors import BackendError
from fedra.graph.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Effect, Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Apply, Block, Loop, slots_for, types_of
from fedra.types import StructType, TensorType

if TYPE_CHECKING:
    from fedra.backends.protocol import Executable
    from fedra.data.columns import Records


def _device_name(name: str) -> str:
    match = re.fullmatch(r"/?(?:device:)?([A-Za-z_]+)(?::(\d+))?", str(name))
    if match is None:
        raise BackendError(f"{name!r} does not name a device. Use a name such as CPU:0 or GPU:1.")
    return f"{match[1].upper()}:{match[2] or 0}"


@attrs.frozen(kw_only=True)
class TensorFlow:
    """Runs TensorFlow leaves as they were traced.

    Args:
        device: Where to run, such as "CPU:0" or "GPU:1". Ops that it lacks run on the CPU.
        fuse: Whether to build the loops over clients and sequences into one graph.
    """

    name: ClassVar[str] = "tensorflow"

    device: str = attrs.field(default="CPU:0", converter=_device_name)
    fuse: bool = True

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
            Block(inputs, [Apply(leaf, inputs, outputs)], outputs), self.device
        )

    def can_fuse(self, stage: ServerStage | ClientStage) -> bool:
        loops = [step for block in stage.blocks for step in block.walk() if isinstance(step, Loop)]
        carried = [slot for loop in loops if loop.initial for slot in loop.outputs]
        carried += stage.state if isinstance(stage, ClientStage) else ()
        return (
            self.fuse
            and not stage.effects & (Effect.LOCAL_STATE | Effect.EXTERNAL)
            and all(isinstance(type_, TensorType) for type_ in types_of(carried))
        )

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_block(stage.block, self.device)

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        from fedra.backends.tensorflow import fusion

        return fusion.compile_client_stage(stage, example, self.device)
