"""Lowers leaves to StableHLO with static shapes, for XLA and IREE, on a driver or a worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context

from fedra.backends import mlir_text
from fedra.errors import BackendError
from fedra.formats.effects import STABLEHLO_FORMAT, TENSORFLOW_FORMAT
from fedra.formats.stablehlo_modules import CALLING_CONVENTION
from fedra.formats.tensorflow import graph_defs
from fedra.ir.leaf import Leaf
from fedra.types import TensorType


def lower(
    function: Callable[..., Sequence[tf.Tensor]],
    inputs: Sequence[TensorType],
    leaves: Sequence[Leaf],
) -> str:
    """The text of a StableHLO module whose `main` is `function`, which calls the given leaves."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    with _functions_registered(leaves):
        stages = compiled.experimental_get_compiler_ir(*map(graph_defs.spec_of, inputs))
        module: str = stages("stablehlo")
    # Such a result would come back padded to its largest size, with no sign that it was padded.
    if mlir_text.has_result_of_varying_size(module):
        raise BackendError("the shape of a result depends on the values of the arguments")
    return module


def lower_leaf(leaf: Leaf, inputs: Sequence[TensorType]) -> str:
    return lower(lambda *tensors: call(leaf, tensors), inputs, [leaf])


def call(leaf: Leaf, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds a call of a leaf to the function that is being lowered, and returns its outputs."""
    if leaf.format != STABLEHLO_FORMAT:
        return graph_defs.inline(leaf, inputs)[0]
    specs = [graph_defs.spec_of(atom) for atom in leaf.type_signature.result.atoms]
    outputs = xla.call_module(
        list(inputs),
        version=CALLING_CONVENTION,
        module=leaf.payload,
        Tout=[spec.dtype for spec in specs],
        Sout=[spec.shape for spec in specs],
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    return list(outputs) if specs else []


@contextlib.contextmanager
def _functions_registered(leaves: Sequence[Leaf]) -> Iterator[None]:
    """Puts the functions of the leaves' graphs, such as loop bodies, in TensorFlow's eager context.

    The compiler looks for them there, and importing a graph does not add them.
    """
    graphs = (graph_defs.runnable(leaf) for leaf in leaves if leaf.format == TENSORFLOW_FORMAT)
    context.ensure_initialized()
    with contextlib.ExitStack() as stack:
        for function in (function for graph in graphs for function in graph.library.function):
            # LiteRT's converter may have left an optimized copy under this name. That works too.
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                context.context().add_function_def(function)
                stack.callback(context.remove_function, function.signature.name)
        yield
