"""The XLA backend, on a driver or a worker. It compiles StableHLO with the XLA that JAX ships."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs

from fedra.backends import mlir, options, stablehlo
from fedra.backends.compiling import CompilingBackend, Inputs
from fedra.backends.options import option
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.xla import array_graphs, fusion
from fedra.formats.array_graphs import runnable
from fedra.formats.effects import ARRAY_FORMAT, STABLEHLO_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.explaining import WeightExplanation
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import Compute, types_of
from fedra.types import TensorType, dtypes
from fedra.values.columns import Records
from fedra.values.device_arrays import on_host


@attrs.frozen(kw_only=True, cache_hash=True)
class XLA(CompilingBackend):
    """The backend that runs TensorFlow and JAX leaves on XLA.

    `fedra backends show xla` lists its options.
    """

    name: ClassVar[str] = "xla"
    formats: ClassVar[tuple[str, ...]] = (TENSORFLOW_FORMAT, STABLEHLO_FORMAT, ARRAY_FORMAT)
    libraries: ClassVar[Mapping[str, str]] = {"jax": "jax", "jaxlib": "jaxlib"}
    _run_time_options: ClassVar[tuple[str, ...]] = ("fuse", "lockstep", "zero_copy")

    device: str | Sequence[str] = option(options.DEVICES, ("CPU",), "Where shards run, in turn.")
    fuse: bool = option(options.FLAG, True, "Whether to compile loops over clients and batches.")
    lockstep: bool = options.lockstep_option()
    fast_math: bool = option(
        options.FLAG, False, "Whether to reorder arithmetic, and assume no NaN or infinity."
    )
    precision: str = option(
        options.one_of("float32", "float16", "bfloat16"),
        "float32",
        "What the operands of float32 matrix products and convolutions are rounded to.",
    )
    zero_copy: bool = option(
        options.FLAG,
        True,
        "Whether a CPU reads arguments where they are. If not, it acts as a GPU.",
    )
    allow: tuple[str, ...] = option(
        options.any_of("assertions", "random", "unchecked"),
        (),
        "Accept dropped assertions, other seeded draws, or unchecked indices and divisors.",
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        names = (re.sub(r"^CUDA\b", "GPU", name) for name in self.device)
        object.__setattr__(self, "device", tuple(dict.fromkeys(names)))

    @functools.cached_property
    def holds_values(self) -> bool:
        """Whether the results of fused stages stay in the memory of a device."""
        return not (self.zero_copy and all(map(_is_cpu, self.device)))

    def by_device(self) -> dict[str, Self]:
        from fedra.backends.xla import engine

        names = options.devices_named(self.device, engine.device_count)
        # Beside an accelerator, a CPU is given `DeviceArray`s too.
        zero_copy = not self.holds_values
        return {name: attrs.evolve(self, device=name, zero_copy=zero_copy) for name in names}

    def devices_present(self) -> list[str]:
        from fedra.backends.xla import engine

        return options.devices_present(engine.device_count)

    def why_not(self, leaf: Leaf) -> str | None:
        reason = super().why_not(leaf)
        if reason is None and leaf.format == ARRAY_FORMAT:
            return array_graphs.why_not(runnable(leaf))
        return reason

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        if leaf.format != ARRAY_FORMAT:
            return self.compile_module(stablehlo.lower_leaf(leaf, inputs))
        from fedra.backends.xla import lowering

        return self.compile_module(lowering.lower_graph(runnable(leaf), inputs, self.device[0]))

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        executable = self.load_module(artifact)
        if leaf.format != ARRAY_FORMAT:
            return lambda *call: on_host(executable(*call))
        graph = runnable(leaf)
        return lambda *call: array_graphs.without_status(graph, on_host(executable(*call)))

    def compile_module(self, module: str, is_serial: bool = False) -> bytes:
        """Compiles a StableHLO module to an artifact.

        Its first byte says whether the program takes stop flags, and the rest is the program.
        """
        from fedra.backends.xla import engine, stopping

        module = mlir.with_precision(module, self.precision, engine.BUILDER)
        is_cpu = _is_cpu(self.device[0])
        if not is_cpu:
            module = mlir.without_hidden_rounding(module, engine.BUILDER)
        # Any device but the CPU would get a copy of the flags, and never see them change.
        can_stop = is_cpu and stopping.has_loops(module)
        if can_stop:
            module = stopping.with_flags(module)
        program = engine.compiled(module, self.device[0], self.fast_math, is_cpu and is_serial)
        return bytes([can_stop]) + program

    def load_module(self, artifact: bytes) -> Executable:
        """An executable for an artifact. It gives `DeviceArray`s if the backend holds values."""
        from fedra.backends.xla import engine, stopping

        can_stop, program = artifact[0], engine.Program(artifact[1:], self.device[0])
        memory = self.memory()

        def run_until_stopped(buffers: list[Any], cancellation: Cancellation) -> list[Any]:
            flags = stopping.new_flags()
            with cancellation.calling(lambda: flags.fill(1)):
                results = program.run([*buffers, engine.place(flags, memory.device)])
            cancellation.check()  # A loop that was stopped gives wrong results.
            return results

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
            with memory.allocating():
                buffers = list(map(memory.place, arguments))
                if self.is_logging(logging.DEBUG):
                    copied = engine.bytes_copied(arguments, buffers)
                    self.show(logging.DEBUG, f"copied {copied} bytes of arguments")
                if can_stop:
                    return list(map(memory.result, run_until_stopped(buffers, cancellation)))
                return list(map(memory.result, program.run(buffers)))

        return run

    def memory(self) -> Any:
        """The `Memory` of the first device."""
        from fedra.backends.xla import memory

        return memory.of_device(self.device[0], self.holds_values)

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        if not self.fuse:
            return "its option fuse is false"
        slots = [slot for block in stage.blocks for slot in (*block.parameters, *block.free)]
        slots += [slot for block in stage.blocks for step in block.walk() for slot in step.outputs]
        if any(_has_strings(type_) for type_ in types_of(slots)):
            return "the stage handles strings"
        for step in (step for block in stage.blocks for step in block.walk()):
            if isinstance(step, Compute) and (reason := array_graphs.why_not(step.graph)):
                return reason
        for result in types_of(slot for block in stage.blocks for slot in block.results):
            if not isinstance(result, TensorType) or (
                isinstance(stage, ClientStage) and result.static_shape is None
            ):
                return f"the stage gives {result}, whose size is not fixed"
        return None

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        return fusion.fuse_server_stage(stage, self)

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        return fusion.fuse_client_stage(stage, self)

    def explain_lockstep(self, stage: ClientStage) -> tuple[WeightExplanation, ...]:
        return fusion.explained(stage, self)

    def _hardware(self) -> str:
        from fedra.backends.xla import engine

        return super()._hardware() if _is_cpu(self.device[0]) else engine.describe(self.device[0])


def _is_cpu(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def _has_strings(type_: Any) -> bool:
    if isinstance(type_, TensorType):
        return type_.dtype == dtypes.STRING
    return any(map(_has_strings, type_.children))
