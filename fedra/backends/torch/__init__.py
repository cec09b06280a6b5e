"""The PyTorch backend, on a driver or a worker.

PyTorch itself is imported when something is first compiled.
"""

import functools
import importlib.util
from collections.abc import Sequence
from typing import ClassVar, Self

import attrs

from fedra import extras
from fedra.backends import options
from fedra.backends.eager import fusion
from fedra.backends.eager.client_loop import ClientLoop
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.lockstep import Lockstep
from fedra.backends.options import Configured, option
from fedra.backends.protocol import Cancellation, Executable
from fedra.errors import ExecutionError
from fedra.formats.effects import ARRAY_FORMAT, ATEN_FORMAT, effects_of
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.explaining import WeightExplanation, explained
from fedra.planner.lockstep.opened import Opened, UnsuitableError
from fedra.planner.lockstep.schedule import Limits
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Block, types_of
from fedra.types import TensorType, Type, dtypes
from fedra.values.columns import Records

# On a CPU, a group's tensors should stay in the cache. A GPU wants much work in few calls.
_LIMITS = {"CPU": Limits(2**24, op_bytes=2**14), "GPU": Limits(2**28, factors_alone=False)}


@attrs.frozen(kw_only=True, cache_hash=True)
class Torch(Configured):
    """The backend that runs PyTorch leaves, one op at a time.

    `fedra backends show torch` lists its options.
    """

    name: ClassVar[str] = "torch"

    device: str | Sequence[str] = option(
        options.DEVICES, ("CPU",), "Where shards run, in turn. `cuda` stands for each visible GPU."
    )
    fuse: bool = option(options.FLAG, True, "Whether to run a whole stage in one call.")
    lockstep: bool = options.lockstep_option()
    zero_copy: bool = option(
        options.FLAG,
        True,
        "Whether a CPU reads values where they are, or copies them as a GPU does.",
    )

    @functools.cached_property
    def holds_values(self) -> bool:
        return not self.zero_copy or not all(name.startswith("CPU") for name in self.device)

    def why_unavailable(self) -> str | None:
        if importlib.util.find_spec("torch") is None:
            return f"it needs torch. {extras.how_to_install('torch')}"
        return None

    def by_device(self) -> dict[str, Self]:
        from fedra.backends.torch import devices

        names = options.devices_named(self.device, devices.count_of)
        return {name: attrs.evolve(self, device=name) for name in names}

    def devices_present(self) -> list[str]:
        from fedra.backends.torch import devices

        return options.devices_present(devices.count_of)

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.format not in (ATEN_FORMAT, ARRAY_FORMAT):
            return f"it cannot read {leaf.format!r}"
        effects_of(leaf)  # This raises for an op that is not allowed, which no option changes.
        for atom in (atom for part in leaf.type_signature.children for atom in part.atoms):
            if not isinstance(atom, TensorType) or _has_strings(atom):
                return f"it works on tensors of numbers, not on {atom}"
        return None

    def compile(self, leaf: Leaf) -> Executable:
        return fusion.compile_block(Block.of_leaf(leaf), self._engine(is_fused=False))

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        if not self.fuse:
            return "its option fuse is false"
        slots = [slot for block in stage.blocks for slot in (*block.parameters, *block.free)]
        slots += [slot for block in stage.blocks for step in block.walk() for slot in step.outputs]
        slots += stage.inputs if isinstance(stage, ClientStage) else ()
        if any(map(_has_strings, types_of(slots))):
            return "the stage handles strings"
        return fusion.why_not_fuse(stage)

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        return fusion.compile_block(stage.block, self._engine(is_fused=True))

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        engine = self._engine(is_fused=True)
        if not self.lockstep:
            return ClientLoop(stage, engine)
        return Lockstep(stage, fusion.library_of(engine, self._open_leaf, self._limits))

    def explain_lockstep(self, stage: ClientStage) -> tuple[WeightExplanation, ...]:
        return explained(stage, self._open_leaf, self._limits)

    def _open_leaf(self, leaf: Leaf) -> Opened:
        from fedra.backends.torch import devices, engine, opening

        on_cpu = engine.TorchEngine(devices.named("CPU:0", True), stays_on_device=False)
        try:
            with on_cpu.running(Run(Cancellation())):
                return opening.opened(leaf)
        except ExecutionError:
            raise UnsuitableError(f"{leaf.name} does not take a small batch of zeros") from None

    @property
    def _limits(self) -> Limits:
        return _LIMITS["CPU" if self.device[0].startswith("CPU") else "GPU"]

    def _engine(self, is_fused: bool) -> Engine:
        from fedra.backends.torch import devices, engine

        device = devices.named(next(iter(self.by_device())), self.zero_copy)
        # The general path, which runs single leaves, needs their results and errors at once.
        return engine.TorchEngine(device, stays_on_device=is_fused and self.holds_values)


def _has_strings(type_: Type) -> bool:
    if isinstance(type_, TensorType):
        return type_.dtype == dtypes.STRING
    return any(map(_has_strings, type_.children))
