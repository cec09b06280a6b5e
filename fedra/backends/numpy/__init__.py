"""The NumPy backend, on a driver or a worker. It runs array leaves, and needs no framework."""

from typing import ClassVar

import attrs

from fedra.backends import options
from fedra.backends.eager import fusion
from fedra.backends.eager.client_loop import ClientLoop
from fedra.backends.lockstep import Lockstep
from fedra.backends.numpy.engine import NumPyEngine
from fedra.backends.options import Configured, option
from fedra.backends.protocol import Executable
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.explaining import WeightExplanation, explained
from fedra.planner.lockstep.opened import Opened
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, is_quick
from fedra.values.columns import Records

_LIMITS = Limits(group_bytes=2**21)


@attrs.frozen(kw_only=True, cache_hash=True)
class NumPy(Configured):
    """The backend that runs array leaves with NumPy.

    `fedra backends show numpy` lists its options.
    """

    name: ClassVar[str] = "numpy"

    fuse: bool = option(options.FLAG, True, "Whether to run a whole stage in one call.")
    lockstep: bool = options.lockstep_option()

    def why_not(self, leaf: Leaf) -> str | None:
        return None if leaf.format == ARRAY_FORMAT else f"it cannot read {leaf.format!r}"

    def compile(self, leaf: Leaf) -> Executable:
        return fusion.compile_block(Block.of_leaf(leaf), NumPyEngine())

    def is_quick(self, leaf: Leaf) -> bool:
        return is_quick(array_graphs.runnable(leaf))

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        return fusion.why_not_fuse(stage) if self.fuse else "its option fuse is false"

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        return fusion.compile_block(stage.block, NumPyEngine())

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        if not self.lockstep:
            return ClientLoop(stage, NumPyEngine())
        return Lockstep(stage, fusion.library_of(NumPyEngine(), self._open_leaf, _LIMITS))

    def explain_lockstep(self, stage: ClientStage) -> tuple[WeightExplanation, ...]:
        return explained(stage, self._open_leaf, _LIMITS)

    def _open_leaf(self, leaf: Leaf) -> Opened:
        return Opened(array_graphs.runnable(leaf))
