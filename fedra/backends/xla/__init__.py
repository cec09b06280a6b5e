"""The XLA backend, on a driver or a worker. It compiles StableHLO with the XLA that JAX ships."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from fedra.backends import mlir, options
from fedra.backends.compiling import CompilingBackend, Inputs
from fedra.backends.options import option
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.xla import fusion
from fedra.formats.effects import STABLEHLO_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.planner.steps import types_of
from fedra.types import TensorType, dtypes
from fedra.values.columns import Records


@attrs.frozen(kw_only=True, cache_hash=True)
class XLA(CompilingBackend):
    """The backend that runs TensorFlow and JAX leaves on XLA.

    `fedra backends show xla` lists its options.
    """

    name: ClassVar[str] = "xla"
    formats: ClassVar[tuple[str, ...]] = (TENSORFLOW_FORMAT, STABLEHLO_FORMAT)
    libraries: ClassVar[Mapping[str, str]] = {"jax": "jax", "jaxlib": "jaxlib"}
    _run_time_options: ClassVar[tuple[str, ...]] = ("fuse", "zero_copy")

    device: str | Sequence[str] = option(options.DEVICES, ("CPU",), "Where shards run, in turn.")
    fuse: bool = option(options.FLAG, True, "Whether to compile loops over clients and batches.")
    fast_math: bool = option(
        options.FLAG, False, "Whether to reorder arithmetic, and assume no NaN or infinity."
    )
    precision: str = option(
        options.one_of("float32", "float16", "bfloat16"),
        "float32",
        "What the operands of float32 matrix products and convolutions are rounded to.",
    )
    zero_copy: bool = option(options.FLAG, True, "Whether to read arguments where they are.")
    allow: tuple[str, ...] = option(
        options.any_of("assertions", "random", "unchecked"),
        (),
        "Accept dropped assertions, other seeded draws, or unchecked indices and divisors.",
    )

    def by_device(self) -> dict[str, Self]:
        from fedra.backends.xla import engine

        names = options.devices_named(self.device, engine.device_count)
        return {name: attrs.evolve(self, device=name) for name in names}

    def devices_present(self) -> list[str]:
        from fedra.backends.xla import engine

        return options.devices_present(engine.device_count)

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        from fedra.backends import stablehlo

        return self.compile_module(stablehlo.lower_leaf(leaf, inputs))

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        return self.load_module(artifact)

    def compile_module(self, module: str, is_serial: bool = False) -> bytes:
        """Compiles a StableHLO module to an artifact.

        Its first byte says whether the program takes stop flags, and the rest is the program.
        """
        from fedra.backends.xla import engine, stopping

        module = mlir.with_precision(module, self.precision, engine.BUILDER)
        # Any device but the CPU would get a copy of the flags, and never see them change.
        can_stop = self.device[0].startswith("CPU") and stopping.has_loops(module)
        if can_stop:
            module = stopping.with_flags(module)
        program = engine.compiled(module, self.device[0], self.fast_math, is_serial)
        return bytes([can_stop]) + program

    def load_module(self, artifact: bytes) -> Executable:
        from fedra.backends.xla import engine, stopping

        can_stop, program = artifact[0], engine.Program(artifact[1:], self.device[0])

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[np.ndarray]:
            buffers = [program.place(a if self.zero_copy else a.copy()) for a in arguments]
            if self.is_logging(logging.DEBUG):
                copied = engine.bytes_copied(arguments, buffers)
                self.show(logging.DEBUG, f"copied {copied} bytes of arguments")
            if not can_stop:
                return program.run(buffers)
            flags = stopping.new_flags()
            with cancellation.calling(lambda: flags.fill(1)):
                results = program.run([*buffers, program.place(flags)])
            cancellation.check()  # A loop that was stopped gives wrong results.
            return results

        return run

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        if not self.fuse:
            return "its option fuse is false"
        slots = [slot for block in stage.blocks for slot in (*block.parameters, *block.free)]
        slots += [slot for block in stage.blocks for step in block.walk() for slot in step.outputs]
        if any(_has_strings(type_) for type_ in types_of(slots)):
            return "the stage handles strings"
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


def _has_strings(type_: Any) -> bool:
    if isinstance(type_, TensorType):
        return type_.dtype == dtypes.STRING
    return any(map(_has_strings, type_.children))
