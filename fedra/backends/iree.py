"""The IREE backend: StableHLO, compiled for this CPU once for each shape."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from fedra.backends import options
from fedra.backends.compiling import CompilingBackend, Inputs
from fedra.backends.options import option
from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.reuse import pooled
from fedra.graph.effects import STABLEHLO_FORMAT, TENSORFLOW_FORMAT, effects_of
from fedra.graph.operations import Operation
from fedra.ir.leaf import Effect, Leaf
from fedra.types.relations import tensors_of

_flags_lock = threading.Lock()


@attrs.frozen(kw_only=True, cache_hash=True)
class IREE(CompilingBackend):
    """Runs TensorFlow and JAX leaves on IREE. `fedra backends show iree` has the options."""

    name: ClassVar[str] = "iree"
    formats: ClassVar[tuple[str, ...]] = (TENSORFLOW_FORMAT, STABLEHLO_FORMAT)
    libraries: ClassVar[Mapping[str, str]] = {
        "iree.compiler": "iree-base-compiler",
        "iree.runtime": "iree-base-runtime",
    }
    _run_time_options: ClassVar[tuple[str, ...]] = ("threads",)

    threads: int = option(options.COUNT, 1, "How many threads share one call.")
    precision: str = option(
        options.one_of("float32", "float16", "bfloat16"),
        "float32",
        "What the operands of float32 matrix products and convolutions are rounded to.",
    )
    allow: tuple[str, ...] = option(
        options.any_of("assertions", "float64", "random"),
        (),
        "Accept dropped assertions, float64 computed as float32, or other seeded draws.",
    )

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.format == STABLEHLO_FORMAT and effects_of(leaf) & Effect.RANDOM:
            return "it draws numbers with no seed, so its draws would repeat"
        return super().why_not(leaf)

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        return self.translate_for("llvm-cpu", ["--iree-llvmcpu-target-cpu=host"], leaf, inputs)

    def translate_for(self, target: str, flags: Sequence[str], leaf: Leaf, inputs: Inputs) -> bytes:
        """A module for one of IREE's target backends."""
        from iree import compiler

        from fedra.backends import stablehlo

        demotion = f"--iree-input-demote-f64-to-f32={options.as_text('float64' in self.allow)}"
        return compiler.compile_str(
            stablehlo.lower_leaf(leaf, inputs, self.precision),
            target_backends=[target],
            input_type="stablehlo",
            extra_args=[demotion, *flags],
        )

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        from iree import runtime

        results = [tensor.dtype for tensor in tensors_of(leaf.type_signature.result)]
        fed = [np.dtype(self._as_computed(tensor.dtype.name)) for tensor in inputs]

        def make() -> Executable:
            context = runtime.SystemContext(config=runtime.Config(device=_device(self.threads)))
            module = runtime.VmModule.copy_buffer(context.instance, artifact)
            context.add_vm_module(module)
            main = context.modules[module.name]["main"]

            def run(arguments: Sequence[Any], _: Cancellation) -> list[np.ndarray]:
                outputs = main(*map(np.asarray, arguments, fed))
                listed = [outputs] if len(results) == 1 else outputs or ()
                # The copy outlives IREE's buffer, and restores the sign of unsigned integers.
                return [a.to_host().astype(t) for a, t in zip(listed, results, strict=True)]

            return run

        return pooled(make)

    def _why_not_by_table(self, operation: Operation) -> str | None:
        computed = tuple((key, self._as_computed(dtype)) for key, dtype in operation.dtypes)
        return self.table().why_not(Operation(operation.op, computed))

    def _as_computed(self, dtype: str) -> str:
        narrower = {"float64": "float32", "complex128": "complex64"}
        return narrower.get(dtype, dtype) if "float64" in self.allow else dtype


@functools.cache
def _device(threads: int) -> Any:
    from iree.runtime import _binding, flags

    if threads == 1:
        return _binding.create_hal_driver("local-sync").create_default_device()
    # A driver reads the size of its pool from a flag that the whole process shares.
    with _flags_lock:
        flags.parse_flags(f"--task_topology_group_count={threads}")
        try:
            return _binding.create_hal_driver("local-task").create_default_device()
        finally:
            flags.parse_flags("--task_topology_group_count=0")
