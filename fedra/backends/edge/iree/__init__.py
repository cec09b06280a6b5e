"""The IREE backend, on a driver or a worker. It compiles StableHLO for this CPU and each shape."""

import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from fedra import extras
from fedra.backends import mlir, options, stablehlo
from fedra.backends.compiling import CompilingBackend, Inputs
from fedra.backends.edge.isolated.engines import engine
from fedra.backends.options import option
from fedra.backends.protocol import Executable
from fedra.backends.reuse import pooled
from fedra.formats.effects import STABLEHLO_FORMAT, TENSORFLOW_FORMAT, effects_of
from fedra.formats.operations import Operation, has_loops
from fedra.ir.leaf import Effect, Leaf
from fedra.types.relations import tensors_of


@attrs.frozen(kw_only=True, cache_hash=True)
class IREE(CompilingBackend):
    """The backend that runs TensorFlow and JAX leaves on IREE.

    `fedra backends show iree` lists its options.
    """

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
        options.any_of("assertions", "float64", "random", "unchecked"),
        (),
        "Accept dropped assertions, float64 computed as float32, other seeded draws, or unchecked "
        "indices and divisors.",
    )

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.format == STABLEHLO_FORMAT and importlib.util.find_spec("jax") is None:
            return f"it needs jax to read a JAX leaf. {extras.how_to_install('xla')}"
        if leaf.format == STABLEHLO_FORMAT and effects_of(leaf) & Effect.RANDOM:
            return "it draws numbers with no seed, so its draws would repeat"
        return super().why_not(leaf)

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:
        return self.translate_for("llvm-cpu", ["--iree-llvmcpu-target-cpu=host"], leaf, inputs)

    def translate_for(self, target: str, flags: Sequence[str], leaf: Leaf, inputs: Inputs) -> bytes:
        """Compiles a leaf for one of IREE's target backends, with more flags for the compiler."""
        from iree import compiler

        from fedra.backends.edge.iree import indexing

        module = stablehlo.lower_leaf(leaf, inputs)
        module = mlir.with_precision(module, self.precision, indexing.BUILDER)
        demotion = f"--iree-input-demote-f64-to-f32={options.as_text('float64' in self.allow)}"
        return compiler.compile_str(
            indexing.kept_in_bounds(module),
            target_backends=[target],
            input_type="stablehlo",
            extra_args=[demotion, *flags],
        )

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        settings: dict[str, Any] = {
            "threads": self.threads,
            "fed": [self._as_computed(tensor.dtype.name) for tensor in inputs],
            "results": [tensor.dtype.name for tensor in tensors_of(leaf.type_signature.result)],
        }
        if has_loops(leaf):
            # A loop can be stopped only by ending its process, so it runs in a child.
            return engine(self.name, sys.executable, {}).load(artifact, settings=settings)
        from fedra.backends.edge.iree.runner import Runner

        return pooled(functools.partial(Runner, artifact, **settings))

    def _why_not_by_table(self, operation: Operation) -> str | None:
        computed = tuple((key, self._as_computed(dtype)) for key, dtype in operation.dtypes)
        return self.table().why_not(Operation(operation.op, computed))

    def _as_computed(self, dtype: str) -> str:
        """The dtype that IREE computes in, which is narrower if `allow` has float64."""
        narrower = {"float64": "float32", "complex128": "complex64"}
        return narrower.get(dtype, dtype) if "float64" in self.allow else dtype
