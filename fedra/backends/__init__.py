"""Backends: the engines that run leaves."""

from fedra.backends.protocol import Backend, Cancellation, Executable
from fedra.backends.tensorflow import TensorFlow

__all__ = ["Backend", "Cancellation", "Executable", "TensorFlow"]
