"""Has TensorFlow lower one of its leaves to StableHLO, on a driver or a worker."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from fedra.backends import mlir_text
from fedra.errors import BackendError
from fedra.formats.tensorflow import graph_defs
from fedra.ir.leaf import Leaf
from fedra.types import TensorType


def lower(leaf: Leaf, inputs: Sequence[TensorType | np.ndarray]) -> str:
    """The text of a module whose `main` calls the leaf. An input that is an array is built in."""

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        given = iter(tensors)
        arguments = [next(given) if isinstance(x, TensorType) else tf.constant(x) for x in inputs]
        return graph_defs.inline(leaf, arguments)[0]

    compiled = tf.function(call, jit_compile=True, autograph=False)
    specs = [graph_defs.spec_of(x) for x in inputs if isinstance(x, TensorType)]
    with _functions_registered(leaf):
        module: str = compiled.experimental_get_compiler_ir(*specs)("stablehlo")
    # Such a result would come back padded to its largest size, with no sign that it was padded.
    if mlir_text.has_result_of_varying_size(module):
        raise BackendError("the shape of a result depends on the values of the arguments")
    return module


@contextlib.contextmanager
def _functions_registered(leaf: Leaf) -> Iterator[None]:
    """Puts the functions of the leaf's graph, such as loop bodies, in TensorFlow's eager context.

    The compiler looks for them there, and importing a graph does not add them.
    """
    context.ensure_initialized()
    with contextlib.ExitStack() as stack:
        for function in graph_defs.runnable(leaf).library.function:
            # LiteRT's converter may have left an optimized copy under this name. That works too.
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                context.context().add_function_def(function)
                stack.callback(context.remove_function, function.signature.name)
        yield
