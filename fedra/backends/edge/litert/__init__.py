"""The LiteRT backend, on a driver or a worker.

It runs .tflite models as they are, and converts TensorFlow leaves to such models.
"""

import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from fedra.backends import options
from fedra.backends.compiling import CompilingBackend, Inputs, inputs_of
from fedra.backends.edge.isolated.engines import engine
from fedra.backends.edge.litert import conversion
from fedra.backends.options import option
from fedra.backends.protocol import Executable
from fedra.backends.reuse import fresh_each_call, pooled
from fedra.errors import TypeCheckError
from fedra.formats.effects import LITERT_FORMAT, TENSORFLOW_FORMAT, effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.types import Type, containers

# A model with one of these ops runs in a child process. A loop can be stopped only by ending its
# process, and REVERSE_SEQUENCE crashes on a bad length.
_RUN_IN_A_CHILD = {"REVERSE_SEQUENCE", "STABLEHLO_WHILE", "WHILE"}


@attrs.frozen(kw_only=True, cache_hash=True)
class LiteRT(CompilingBackend):
    """The backend that runs .tflite models and TensorFlow leaves on LiteRT.

    `fedra backends show litert` lists its options.
    """

    name: ClassVar[str] = "litert"
    formats: ClassVar[tuple[str, ...]] = (LITERT_FORMAT, TENSORFLOW_FORMAT)
    libraries: ClassVar[Mapping[str, str]] = {"ai_edge_litert": "ai-edge-litert"}
    _run_time_options: ClassVar[tuple[str, ...]] = (
        "debug",
        "delegate",
        "delegate_options",
        "kernels",
        "threads",
    )

    threads: int = option(options.COUNT, 1, "How many threads share one call.")
    kernels: str = option(
        options.one_of("xnnpack", "builtin", "reference"), "xnnpack", "Which kernels run the ops."
    )
    precision: str = option(
        options.one_of("float32", "float16"),
        "float32",
        "What the float32 weights of a TensorFlow leaf are stored as.",
    )
    delegate: str | None = option(options.PATH, None, "The shared library of an external delegate.")
    delegate_options: Mapping[str, Any] | Sequence[str] = option(
        options.SETTINGS, (), "What to pass to that delegate."
    )
    debug: bool = option(options.FLAG, False, "Whether to log the range of each op's output.")
    allow: tuple[str, ...] = option(
        options.any_of("assertions", "random", "unchecked"),
        (),
        "Accept dropped assertions, other seeded draws, or unchecked indices and divisors.",
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.delegate_options and self.delegate is None:
            raise ValueError("litert cannot honour delegate_options without a delegate.")
        if self.debug and self.delegate is not None:
            raise ValueError("litert cannot honour debug with a delegate, which hides its ops.")

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.format == LITERT_FORMAT and self.precision != "float32":
            return (
                f"it cannot apply precision={self.precision!r} to a model that is converted already"
            )
        return super().why_not(leaf)

    def translate(self, leaf: Leaf, inputs: Inputs) -> bytes:

        return conversion.model_of(leaf, inputs, self.precision)

    def load(self, artifact: bytes, leaf: Leaf, inputs: Inputs) -> Executable:
        from fedra.formats import litert_models

        settings: dict[str, Any] = {
            "shapes": [tensor.shape or () for tensor in inputs],
            "threads": self.threads,
            "kernels": self.kernels,
            "delegate": self.delegate,
            "delegate_options": dict(pair.split("=", 1) for pair in self.delegate_options),
        }
        show = functools.partial(self.show, logging.INFO) if self.debug else None
        is_stateful = bool(effects_of(leaf) & Effect.LOCAL_STATE)
        if litert_models.ops_in(artifact) & _RUN_IN_A_CHILD:
            children = engine(self.name, sys.executable, {"debug": self.debug})
            return children.load(artifact, is_stateful, show, settings)
        from fedra.backends.edge.litert.interpreter import Interpreter

        make = functools.partial(Interpreter, artifact, show=show, **settings)
        return fresh_each_call(make) if is_stateful else pooled(make)

    def _translated_for(self, leaf: Leaf, inputs: Inputs) -> Inputs:
        """The declared types, as one model serves all sizes. An unknown rank must be filled in."""
        pairs = zip(inputs_of(leaf), inputs, strict=True)
        return tuple(given if declared.shape is None else declared for declared, given in pairs)


def quantization_of(computation: Any) -> tuple[Any, Any]:
    """The scales of the parameter and of the result of a .tflite model that `from_model` wrapped.

    Each has the structure of its type. For a quantized tensor it holds an object with `scale`,
    `zero_point`, `quantize(real)` and `dequantize(integers)`, and for any other tensor None.
    """
    from fedra.formats import litert_models

    leaf = getattr(computation, "definition", None)
    if not isinstance(leaf, Leaf) or leaf.format != LITERT_FORMAT:
        raise TypeCheckError("Only a .tflite model has scales. Pass what from_model gave for one.")
    signature = leaf.type_signature
    inputs, outputs = litert_models.ports_of(leaf.payload)
    return _scales(signature.parameter, inputs), _scales(signature.result, outputs)


def _scales(type_: Type | None, ports: Sequence[Any]) -> Any:
    if type_ is None:
        return None
    return containers.nest(type_, (port.quantization for port in ports))
