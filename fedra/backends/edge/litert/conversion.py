"""Converts TensorFlow leaves to .tflite models of built-in ops, on a driver or a worker."""

import threading
from collections.abc import Sequence

from fedra.formats.effects import LITERT_FORMAT
from fedra.ir.leaf import Leaf
from fedra.types import TensorType

_lock = threading.Lock()  # The converter collects its errors in a global.


def model_of(leaf: Leaf, inputs: Sequence[TensorType], precision: str = "float32") -> bytes:
    """A model whose inputs and outputs are the leaf's atoms, in order."""
    if leaf.format == LITERT_FORMAT:
        return leaf.payload
    import tensorflow as tf

    from fedra.formats.tensorflow import graph_defs

    function = tf.function(lambda *tensors: graph_defs.inline(leaf, tensors)[0], autograph=False)
    traced = function.get_concrete_function(*map(graph_defs.spec_of, inputs))
    # Passing a tf.Module as the second argument would add a signature, which sorts the inputs.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], function)
    if precision == "float16":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16]
    with _lock:
        return bytes(converter.convert())
